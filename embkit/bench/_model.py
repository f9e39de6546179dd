"""Inference with a whole model, frozen against its training table."""

from functools import partial

import torch

from .. import datasets, models
from .._frozen.freeze import freeze
from ._records import Record, environment
from ._run import BATCHES, summary, timed


def dcnv2(device: torch.device, rounds: int, sizes: tuple[int, ...] = (2048, 8192)) -> list[Record]:
    """DeepRec's reference shape on Criteo-shaped data. `table_share` is the lookup's part."""
    data = datasets.synthetic(BATCHES * max(sizes), ids_per_slot=1_000_000)
    shape = {"num_dense": data.num_dense, "hidden": (1024, 512, 256), "rank": 256}
    model = models.DCNv2(data.slots, 64, device=device, **shape)  # type: ignore[arg-type]
    for batch in data.batches(max(sizes), device=device):
        model.bag(batch.sparse)
    versions = {"embkit": model.eval(), "embkit-frozen": freeze(model)}
    records = []
    for size in sizes:
        batches = list(data.batches(size, device=device))[:BATCHES]
        times = {(name, alone): list[float]() for name in versions for alone in (False, True)}
        with torch.no_grad():
            torch.testing.assert_close(*(each(batches[0]) for each in versions.values()))
            for _ in range(rounds):
                for (name, alone), taken in times.items():
                    action = versions[name].bag if alone else versions[name]
                    taken += [
                        timed(partial(action, b.sparse if alone else b), device) for b in batches
                    ]
        for name in versions:
            whole, table = (summary(times[name, alone]) for alone in (False, True))
            labels = {"workload": "dcnv2", "mode": f"B={size}", "contender": name, "status": "ok"}
            share = {"table_share": round(table["median_ms"] / whole["median_ms"], 3)}
            records.append(labels | whole | share | {"batch_size": size} | environment(device))
    return records
