"""Pooling with counters, one row at a time, and random options for it."""

import torch


def draw_options(rng, slots, values):
    """Any combination that is not a contradiction."""
    flags = ["need_filter", "embedx_concate_filter", "fill_zero"]
    options = {name: rng.random() < 0.6 for name in flags} | {
        "use_cvm": rng.random() < 0.7,
        "threshold": rng.choice([0.96, 2.0]),
        "pad_value": rng.choice([0.0, 0.5]),
        "embedx_concate_size": rng.choice([1, 1, 2, 3]),
        "overflow": rng.choice(["drop", "add"]),
    }
    if rng.random() < 0.3:
        options |= {"threshold_vec": [rng.uniform(0, 3) for _ in range(slots)], "show_coeff": 0.25}
    if options["embedx_concate_size"] == 1:
        options["embed_thres_size"] = rng.randrange(values)
    if rng.random() < 0.25:
        return options | {"cvm_offset": 3, "show_filter": rng.random() < 0.5}
    return options | {
        "clk_filter": rng.random() < 0.2,
        "fix_ctr_to_click": rng.random() < 0.4,
        "embed_threshold_filter": options["need_filter"] and rng.random() < 0.5,
        "embed_threshold": 1.3,
        "quant_ratio": rng.choice([None, 0, 10]),
        "rounding": rng.choice(["trunc", "nearest"]),
    }


def seqpool_cvm(rows, offsets, size, **given):
    """`[B, slots, width]`. Filters and quantising pass gradients straight through."""
    get, offsets = given.get, offsets.tolist()
    counters, positions, m = (
        get("cvm_offset", 2),
        get("embedx_concate_size", 1),
        get("embed_thres_size", 0),
    )
    asked = get("need_filter") or "threshold_vec" in given
    filtering = asked and (positions == 1 or get("embedx_concate_filter"))
    ratio = get("quant_ratio")
    if ratio is None:
        ratio = 128 if asked and counters == 2 else 0

    def passes(row, slot):
        score = get("show_coeff", 0.2) * (row[0] - row[1]) + row[1]
        if score < (
            given["threshold_vec"][slot] if "threshold_vec" in given else get("threshold", 0.96)
        ):
            return False
        values = row[counters:][: m or None]
        return not get("embed_threshold_filter") or values[0].abs() + values[1:].norm() >= get(
            "embed_threshold"
        )

    def block(members):
        kept = [row.detach().clone() for row, passed in members if passed]
        for row in kept if ratio else ():
            rounding = torch.floor if get("rounding") == "nearest" else torch.trunc
            row[counters:] = rounding(row[counters:] * ratio + 0.5) / ratio
        pooled = (
            torch.stack(kept).double().sum(0).float()
            if kept
            else torch.full(rows.shape[1:], get("pad_value", 0.0))
        )
        values = pooled[counters:] + sum((row - row.detach())[counters:] for row, _ in members)
        if not get("use_cvm", True):
            return values[m:]
        logs = pooled[:counters].log1p().tolist()
        if counters == 3:
            head = [logs[0], logs[1], logs[2] - logs[1]][get("show_filter", False) :]
        elif get("clk_filter"):
            head = logs[:1]
        else:
            head = logs if get("fix_ctr_to_click") else [logs[0], logs[1] - logs[0]]
        return torch.cat([torch.tensor(head), values])

    bags = []
    for bag in range(len(offsets) - 1):
        members = [
            (row, not filtering or passes(row, bag // size))
            for row in rows[offsets[bag] : offsets[bag + 1]]
        ]
        if positions > 1 and not get("fill_zero", True):
            members = [member for member in members if member[1]]
        groups = [members[j : j + 1] for j in range(positions)]
        if positions == 1 or get("overflow") == "add":
            groups[-1] = members[positions - 1 :]
        bags.append(torch.cat([block(group) for group in groups]))
    return torch.stack(bags).unflatten(0, (-1, size)).transpose(0, 1) + 0 * rows.sum()


def draw_counters(count, counters):
    shows = torch.randint(0, 12, (count, 1))
    return torch.cat([shows, (shows * torch.rand(count, counters - 1) ** 2).round()], 1)
