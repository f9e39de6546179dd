"""Reading checkpoints: check everything, and only then change anything."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base.guards import uninterrupted
from .._base.locks import lock_of
from .._frozen.store import Fields, FrozenStore
from .._nn.module import all_stores_in, holds_tables_still, unwrapped
from .._nn.slots import Slotted
from .._storage.saved import RestorePlan, SavedTable
from .._storage.store import Store
from ..optim._base import SparseOptimizer
from . import dense
from .folder import Content, Reader, read_manifest
from .lock import locked
from .names import with_plain_tables
from .parts import (
    Table,
    as_folder,
    check_same_names,
    describe_optimizer,
    start_from,
    tables_of,
    track_changes,
)
from .segments import for_frozen, for_training


class _Prepared(NamedTuple):
    """A checkpoint that has passed every check, and for which there is room."""

    tables: dict[str, Table]
    dense_states: list[dense.State]
    plans: dict[Store, RestorePlan]
    frozen_buffers: dict[FrozenStore, Fields]


def _check_table_names(folder: Path, content: Content, tables: dict[str, Table]) -> None:
    new_slots = [
        table.store.names[table.table_id]
        for name, table in tables.items()
        if name not in content["tables"] and isinstance(table.module, Slotted)
    ]
    advice = ""
    if new_slots:
        advice = (
            ". If the model was trained without those columns, leave them out when reading, with "
            f"ignore={new_slots} or like= the schema that it was trained with"
        )
    check_same_names(folder, "tables", content["tables"], tables, advice)


def _check_table(folder: Path, name: str, table: Table, saved: Content) -> None:
    store = table.store
    widths = {field: spec["width"] for field, spec in saved["fields"].items()}
    needed = {"vectors": store.dim} | {field: each.width for field, each in table.state.items()}
    if "scales" in widths:
        needed["scales"] = 1
    # A frozen table may leave saved counters behind, but a training table may not.
    if store.counters or isinstance(store, Store):
        needed["counts"] = len(store.counters)
    if isinstance(store, Store):
        needed |= {field: each.width for field, each in store.columns.items() if field in widths}
        # What has no seed was frozen or exported, and never has this field.
        if saved["seed"] is not None:
            needed["has_vector"] = int("has_vector" in store.columns)
    for field, width in needed.items():
        if widths.get(field, 0) != width:
            raise ValueError(
                f"table {name!r} in {folder} has {field} of width {widths.get(field, 0)}; "
                f"expected {width}"
            )


def _prepare(
    reader: Reader, content: Content, module: nn.Module, optimizers: Sequence[Any]
) -> _Prepared:
    folder = reader.folder
    tables = tables_of(module, optimizers)
    content = with_plain_tables(content, tables)
    _check_table_names(folder, content, tables)
    found = [each["class"] for each in content["optimizers"]]
    given = [type(optimizer).__name__ for optimizer in optimizers]
    if given and given != found:
        raise ValueError(f"{folder} has the optimisers {found}, not {given}")
    for name, table in tables.items():
        _check_table(folder, name, table, content["tables"][name])
    dense_states = dense.read_dense(reader, content, module, optimizers)
    for place, optimizer in enumerate(optimizers):
        covers = describe_optimizer(optimizer, tables)["covers"]
        if covers != content["optimizers"][place]["covers"]:
            raise ValueError(f"optimizers[{place}] covers other parameters than in {folder}")

    training: dict[Store, dict[int, SavedTable]] = defaultdict(dict)
    frozen: dict[FrozenStore, dict[int, Fields]] = defaultdict(dict)
    for name, table in tables.items():
        store = table.store
        saved = content["tables"][name]
        if isinstance(store, Store):
            training[store][table.table_id] = for_training(reader, name, table, saved)
            track_changes(store)  # Its columns need room too.
        elif isinstance(store, FrozenStore):
            frozen[store][table.table_id] = for_frozen(reader, name, store, saved)
    plans = {store: store.prepare_restore(saved) for store, saved in training.items()}
    frozen_buffers = {store: store.replaced(saved) for store, saved in frozen.items()}
    return _Prepared(tables, dense_states, plans, frozen_buffers)


def _restart_optimizers_left_out(prepared: _Prepared, optimizers: Sequence[Any]) -> None:
    """They lose their rows' state. A count of steps that stayed would mislead Adam's correction."""
    of_tables = [each for each in optimizers if isinstance(each, SparseOptimizer)]
    given = {state for each in of_tables for state in each._states.values()}
    for store, plan in prepared.plans.items():
        for state in store.optimizer_states:
            if state not in given and state.table_ids <= plan.tables.keys():
                state.steps = 0


@uninterrupted
def _apply(
    checkpoint: str, module: nn.Module, optimizers: Sequence[Any], prepared: _Prepared
) -> None:
    dense.load_all_or_none([module, *optimizers], prepared.dense_states)
    # The rest has been checked. An embkit optimiser's state by key comes with the rows.
    _restart_optimizers_left_out(prepared, optimizers)
    for frozen, buffers in prepared.frozen_buffers.items():
        frozen.adopt(buffers)
    for store, plan in prepared.plans.items():
        store.restore(plan, clear_other_columns=True)
        store.pending.discard(frozenset(plan.tables))
    start_from(checkpoint, prepared.tables)


@holds_tables_still
def _load(module: nn.Module, path: Any, optimizers: Sequence[Any]) -> Any:
    ranks = dense.ranks_for_checkpoint(module)
    with contextlib.ExitStack() as stack:
        with ranks.raise_together():
            folder = as_folder(path)
            stack.enter_context(locked(folder, writing=False))
            content = read_manifest(folder)
            prepared = _prepare(stack.enter_context(Reader(folder)), content, module, optimizers)
        ranks.check_same("the checkpoint", content["id"])
        with ranks.raise_together():
            lock = lock_of(all_stores_in(module))
            lock.write(_apply, content["id"], module, optimizers, prepared)
    return content["metadata"]


def load(
    path: str | os.PathLike[str], module: nn.Module, *optimizers: torch.optim.Optimizer
) -> Any:
    """Replace what a module and its optimisers hold by a checkpoint, with all its deltas.

    Give the optimisers in the order that they were saved, or none. A frozen module can load a
    training checkpoint, and keeps its own dtype and `min_count`. If a file is damaged or the
    module does not fit, the error names it and nothing has changed. Another thread's lookup sees
    the rows from before or after. Returns the `metadata` that was saved.

    With sharded tables or `fully_shard`, this is collective. Any number of ranks can load any
    checkpoint.
    """
    return _load(unwrapped(module), path, optimizers)
