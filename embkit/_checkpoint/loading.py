"""Reading checkpoints: check everything, and only then change anything."""

import contextlib
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base import checks as check
from .._base.guards import uninterrupted
from .._base.locks import lock_of
from .._frozen.store import Fields, FrozenStore
from .._nn.module import all_stores_in, holds_tables_still, unwrapped
from .._storage.features.changes import Save
from .._storage.saved import RestorePlan, SavedTable
from .._storage.store import Store
from ..optim._base import SparseOptimizer
from ..optim._combine import separated
from . import dense
from .folder import Reader
from .lock import locked
from .manifest import Content, read_manifest, save_of
from .matching import Match, check_covers, partial_match, whole_match
from .names import with_plain_tables
from .parts import as_folder, start_from, tables_of, track_changes
from .segments import for_frozen, for_training


class _Prepared(NamedTuple):
    """A checkpoint that has passed every check, and for which there is room."""

    match: Match
    dense_states: list[dense.State]
    plans: dict[Store, RestorePlan]
    frozen_buffers: dict[FrozenStore, Fields]


def _prepare(
    reader: Reader, content: Content, module: nn.Module, optimizers: Sequence[Any], strict: bool
) -> _Prepared:
    folder = reader.folder
    tables = tables_of(module, optimizers)
    content = with_plain_tables(content, tables)
    match = (whole_match if strict else partial_match)(folder, content, tables, optimizers)
    dense_states = dense.read_dense(reader, content, module, match.optimizers, match.skipped)
    if strict:
        check_covers(folder, content, match)

    training: dict[Store, dict[int, SavedTable]] = defaultdict(dict)
    frozen: dict[FrozenStore, dict[int, Fields]] = defaultdict(dict)
    for name, table in match.tables.items():
        store = table.store
        saved = content["tables"][name]
        if isinstance(store, Store):
            training[store][table.table_id] = for_training(reader, name, table, saved)
            track_changes(store)  # Its columns need room too.
        elif isinstance(store, FrozenStore):
            frozen[store][table.table_id] = for_frozen(reader, name, store, saved)
    plans = {store: store.prepare_restore(saved) for store, saved in training.items()}
    frozen_buffers = {store: store.replaced(saved) for store, saved in frozen.items()}
    return _Prepared(match, dense_states, plans, frozen_buffers)


def _restart_optimizers_left_out(prepared: _Prepared, optimizers: Sequence[Any]) -> None:
    """They lose their rows' state. A count of steps that stayed would mislead Adam's correction."""
    of_tables = [each for each in optimizers if isinstance(each, SparseOptimizer)]
    given = {state for each in of_tables for state in each._states.values()}
    for store, plan in prepared.plans.items():
        for state in store.optimizer_states:
            if state not in given and state.table_ids <= plan.tables.keys():
                state.steps = 0


@uninterrupted
def _apply(save: Save, module: nn.Module, prepared: _Prepared) -> None:
    optimizers = list(prepared.match.optimizers.values())
    dense.load_all_or_none([module, *optimizers], prepared.dense_states)
    # The rest has been checked. An embkit optimiser's state by key comes with the rows.
    _restart_optimizers_left_out(prepared, optimizers)
    for frozen, buffers in prepared.frozen_buffers.items():
        frozen.adopt(buffers)
    for table in prepared.match.tables.values():
        if isinstance(table.store, FrozenStore):
            table.store.note_saves(table.table_id, [] if prepared.match.skipped else [save])
    for store, plan in prepared.plans.items():
        store.restore(plan, clear_other_columns=True)
        store.pending.discard(frozenset(plan.tables))
        track_changes(store).forget_checkpoints(plan.tables)
    if not prepared.match.skipped:  # Or this is another model, and no delta may follow.
        start_from(save, prepared.match.tables)


@holds_tables_still
def _load(
    module: nn.Module, path: Any, optimizers: Sequence[Any], strict: bool, upto: int | None
) -> tuple[Any, Any]:
    """Gives the metadata, and the names of what was skipped."""
    ranks = dense.ranks_for_checkpoint(module)
    with contextlib.ExitStack() as stack:
        with ranks.raise_together():
            folder = as_folder(path)
            stack.enter_context(locked(folder, writing=False))
            content = read_manifest(folder, upto)
            reader = stack.enter_context(Reader(folder))
            prepared = _prepare(reader, content, module, optimizers, strict)
        ranks.check_same("the checkpoint", content["id"])
        with ranks.raise_together():
            lock = lock_of(all_stores_in(module))
            lock.write(_apply, save_of(content), module, prepared)
    return content["metadata"], prepared.match.skipped


def load(
    path: str | os.PathLike[str],
    module: nn.Module,
    *optimizers: torch.optim.Optimizer,
    strict: bool = True,
    upto: int | None = None,
) -> Any:
    """Replace what a module and its optimisers hold by a checkpoint, with all its deltas.

    Give the optimisers in the order that they were saved, or none. A frozen module can load a
    training checkpoint, and keeps its own dtype and `min_count`. If a file is damaged or the
    module does not fit, the error names it and nothing has changed. Another thread's lookup sees
    the rows from before or after. Returns the `metadata` of the last save that it applied.

    With `upto=n`, it stops after n deltas, and needs none of the later files. 0 is the base alone.

    With `strict=False`, only what has the same name and shape on both sides is loaded, and a
    warning names the rest. That is how to start a changed model from an old one.

    With sharded tables or `fully_shard`, this is collective. Any number of ranks can load any
    checkpoint.
    """
    check.choice("strict", strict, (False, True))
    upto = None if upto is None else check.integer("upto", upto)
    metadata, skipped = _load(unwrapped(module), path, separated(optimizers), strict, upto)
    if skipped:
        message = f"skipped what {path} and the module do not both have in one shape: {skipped}"
        warnings.warn(message, stacklevel=2)
    return metadata
