"""Reading checkpoints: check everything, and only then change anything."""

import contextlib
import copy
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._base.guards import uninterrupted
from .._frozen.store import Fields, FrozenStore, decoded, encoded
from .._nn.module import dense_only, ranks_of, unwrapped
from .._storage.shards import Shards, own_rows
from .._storage.store import Store, checked_rows
from ..optim import _SparseOptimizer
from .folder import Content, Segment, locked, read_manifest, read_segment
from .parts import Table, as_folder, describe_optimizer, tables_of
from .tree import decode


def _same_names(folder: Path, what: str, saved: Any, own: Any) -> None:
    lacking = sorted(set(own) - set(saved))
    extra = sorted(set(saved) - set(own))
    if lacking or extra:
        raise ValueError(
            f"{folder} does not fit the module: of the {what}, it lacks {lacking} and adds {extra}"
        )


def _check_table(folder: Path, name: str, table: Table, saved: Content) -> None:
    widths = {field: spec["width"] for field, spec in saved["fields"].items()}
    module = table.module
    needed = {"vectors": module.dim} | {field: c.width for field, c in table.state.items()}
    if module.counters or isinstance(module._store, Store):  # a frozen table may do without
        needed["counts"] = len(module.counters)
    if isinstance(module._store, Store) and saved["seed"] is not None:
        needed["has_vector"] = int("has_vector" in module._store.columns)
    for field, width in needed.items():
        if (found := widths.get(field, 0)) != width:
            raise ValueError(
                f"table {name!r} in {folder} has {field} of width {found}; expected {width}"
            )


def _relevant(segments: Sequence[Segment], shards: Shards | None) -> Iterator[Segment]:
    """Leaves out what other ranks wrote, if keys were split as they are now."""
    for segment in segments:
        rank, *split = segment.get("shard", [0])
        if shards is None or split != shards.signature[1:] or rank == shards.rank:
            yield segment


def segments_of(
    folder: Path, saved: Content, shards: Shards | None = None
) -> Iterator[tuple[bool, Fields]]:
    """In order, whether each segment erases, and those of its checked rows that belong here."""
    for segment in _relevant(saved["segments"], shards):
        fields = read_segment(folder, segment)
        erases = segment["holds"] == "erased"
        widths = {} if erases else {field: spec["width"] for field, spec in saved["fields"].items()}
        keys = checked_rows(f"in {folder / segment['file']}, ", fields, widths, distinct=False)
        own = own_rows(shards, {"keys": keys})
        yield erases, {field: values[own] for field, values in fields.items()}


def _policy_state(folder: Path, saved: Content, shards: Shards | None) -> Iterator[Fields]:
    return (read_segment(folder, segment) for segment in _relevant(saved.get("policy", ()), shards))


def _latest(folder: Path, name: str, store: FrozenStore, saved: Content) -> Fields:
    """A table as its last delta left it, converted for a frozen store."""
    parts = [store.converted(name, store.read(store.keys.new_empty(0)))]
    keys = [parts[0]["keys"]]
    present = [parts[0]["keys"].bool()]
    for erases, fields in segments_of(folder, saved):
        keys.append(fields["keys"])
        present.append(torch.full_like(fields["keys"], not erases, dtype=torch.bool))
        parts += [] if erases else [store.converted(name, fields)]
    (ordered, order) = torch.cat(keys).sort(stable=True)
    is_row = torch.cat(present)
    is_last = torch.ones_like(is_row)
    is_last[:-1] = ordered[:-1] != ordered[1:]
    chosen = (is_row.cumsum(0) - 1)[order[is_last & is_row[order]]]
    return {
        field: torch.cat([part.pop(field) for part in parts])[chosen] for field in list(parts[0])
    }


def _check_dense(folder: Path, module: nn.Module, saved: dict[str, Any]) -> None:
    with dense_only():
        own = module.state_dict()
    _same_names(folder, "dense state", saved, own)
    for name, value in own.items():
        lazy = nn.parameter.is_lazy(value)
        if (
            isinstance(value, Tensor)
            and not lazy
            and value.shape != getattr(saved[name], "shape", None)
        ):
            found = tuple(getattr(saved[name], "shape", ()))
            raise ValueError(
                f"{name!r} in {folder} has shape {found}; expected {tuple(value.shape)}"
            )


def _fill(folder: Path, table: Table, saved: Content) -> None:
    store = table.module._store
    table_id = table.table_id
    index = table.module._store.index
    store.track().erased.pop(table_id, None)
    for rows in list(index.chunks(table_id, 1 << 22)):
        store.erase(index.read(index.keys, rows).view(-1), table_id)
    for erases, fields in segments_of(folder, saved, table.shards):
        keys = fields["keys"].to(index.device, torch.int64)
        if erases:
            store.erase(keys, table_id)
            continue
        fields["vectors"] = decoded(fields)
        if "has_vector" in store.columns and "has_vector" not in fields:  # from a frozen table
            fields["has_vector"] = fields["vectors"][:, store.ctr_rows.share :].any(1, keepdim=True)
        rows = store.set(keys, table_id, fields)
        for name, column in table.state.items():
            index.write(column, rows, fields[name])
    if saved["seed"] is not None:
        store.set_seeds(
            [saved["seed"] if s == table_id else old for s, old in enumerate(store.seeds)]
        )
    index.generation += 1


@uninterrupted
def _apply(
    folder: Path,
    content: Content,
    module: nn.Module,
    optimizers: Sequence[Any],
    state: dict[str, Any],
    rebuilt: dict[FrozenStore, Fields],
) -> None:
    tables = tables_of(module, optimizers)
    weights = OrderedDict(state["module"])
    weights._metadata = state.get("versions", {})  # type: ignore[attr-defined]
    pairs = list(zip(optimizers, state["optimizers"], strict=False))
    # Code that is not ours may yet refuse what it is given, so its state is kept to put back.
    foreign = [(module, weights), *(p for p in pairs if not isinstance(p[0], _SparseOptimizer))]
    with dense_only():
        kept = copy.deepcopy([owner.state_dict() for owner, _ in foreign])
        try:
            for owner, saved in foreign:
                owner.load_state_dict(saved)
        except Exception:
            for (owner, _), before in zip(foreign, kept, strict=True):
                with contextlib.suppress(Exception):
                    owner.load_state_dict(before)
            raise
    for optimizer, saved in pairs:
        if isinstance(optimizer, _SparseOptimizer):
            for member, steps in zip(optimizer._members, saved.pop("steps"), strict=True):
                member.steps = steps
            torch.optim.Optimizer.load_state_dict(optimizer, saved)
    for store, buffers in rebuilt.items():
        store.adopt(buffers)
    policies: dict[Store, dict[int, Iterator[Fields]]] = {}
    for name, table in tables.items():
        if isinstance(table.module._store, Store):
            own = policies.setdefault(table.module._store, {})
            own[table.table_id] = _policy_state(folder, content["tables"][name], table.shards)
            _fill(folder, table, content["tables"][name])
            table.module.zero_grad()
            table.settle(content["id"])
    for trained, parts in policies.items():
        trained.restore_policy_state(parts)


def _prepare(
    folder: Path, content: Content, module: nn.Module, optimizers: Sequence[Any]
) -> tuple[dict[str, Any], dict[FrozenStore, Fields]]:
    """Check all of a checkpoint, and make room. Gives the dense state and new frozen buffers."""
    tables = tables_of(module, optimizers)
    saved_tables = content["tables"]
    _same_names(folder, "tables", saved_tables, tables)
    found = [each["class"] for each in content["optimizers"]]
    if (given := [type(optimizer).__name__ for optimizer in optimizers]) not in ([], found):
        raise ValueError(f"{folder} has the optimisers {found}, not {given}")
    for name, table in tables.items():
        _check_table(folder, name, table, saved_tables[name])

    pieces = {
        k: v for s in content["dense"]["segments"] for k, v in read_segment(folder, s).items()
    }
    state = decode(content["dense"]["state"], pieces)
    _check_dense(folder, module, state["module"])
    for place, (optimizer, saved) in enumerate(
        zip(optimizers, content["optimizers"], strict=False)
    ):
        if describe_optimizer(optimizer, tables) != saved:
            raise ValueError(f"optimizers[{place}] covers other parameters than in {folder}")
    frozen: dict[FrozenStore, dict[int, Fields]] = {}
    growth: dict[Store, int] = {}
    for name, table in tables.items():
        store = table.module._store
        saved = saved_tables[name]
        count = 0
        if isinstance(store, FrozenStore):
            frozen.setdefault(store, {})[table.table_id] = _latest(folder, name, store, saved)
            continue
        for erases, fields in segments_of(folder, saved, table.shards):  # twice, to hold no copy
            if not erases:
                count += len(encoded(name, fields, table.module.dtype)["vectors"])
        for part in _policy_state(folder, saved, table.shards):
            store.check_policy_state(part)
        if store.shards and store.shards.limit is not None:
            store.shards.check_complete(saved["keys"], store.shards.limit)
        more = min(count, saved["keys"]) - store.size(table.table_id)
        growth[store] = growth.get(store, 0) + max(more, 0)
    rebuilt = {store: store.replaced(table_ids) for store, table_ids in frozen.items()}
    for store, count in growth.items():
        store.track()
        store.index.reserve(count)
    return state, rebuilt


def load(
    path: str | os.PathLike[str], module: nn.Module, *optimizers: torch.optim.Optimizer
) -> Any:
    """Replace what a module and its optimisers hold by a checkpoint, with all its deltas.

    Give the optimisers in the order that they were saved, or none. A frozen module can load a
    training checkpoint, and keeps its own dtype and `min_count`. If a file is damaged or the
    module does not fit, the error names it and nothing has changed. No other thread may be
    using the module. Returns the `metadata` that was saved.

    With sharded tables this is collective. Any number of ranks can load any checkpoint.
    """
    module = unwrapped(module)
    ranks = ranks_of(module)
    with contextlib.ExitStack() as stack:
        with ranks.raise_together():
            folder = as_folder(path)
            stack.enter_context(locked(folder, writing=False))
            content = read_manifest(folder)
            prepared = _prepare(folder, content, module, optimizers)
        ranks.check_same("the checkpoint", content["id"])
        with ranks.raise_together():
            _apply(folder, content, module, optimizers, *prepared)
    return content["metadata"]
