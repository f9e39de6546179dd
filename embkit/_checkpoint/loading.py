"""Reading checkpoints: check everything, and only then change anything."""

import contextlib
import copy
import os
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.guards import uninterrupted
from .._frozen.store import Fields, FrozenStore
from .._nn.module import dense_only, ranks_of, unwrapped
from .._storage.saved import RestorePlan, SavedTable
from .._storage.store import Store
from ..optim._base import SparseOptimizer
from .folder import Content, locked, read_manifest, read_segment
from .parts import Table, as_folder, describe_optimizer, start_from, tables_of, track_changes
from .segments import for_frozen, for_training
from .tree import decode


class _Prepared(NamedTuple):
    """A checkpoint that has passed every check, and for which there is room."""

    tables: dict[str, Table]
    dense: dict[str, Any]
    plans: dict[Store, RestorePlan]
    frozen_buffers: dict[FrozenStore, Fields]


def _same_names(folder: Path, what: str, saved: Any, own: Any) -> None:
    lacking = sorted(set(own) - set(saved))
    extra = sorted(set(saved) - set(own))
    if lacking or extra:
        raise ValueError(
            f"{folder} does not fit the module: of the {what}, it lacks {lacking} and adds {extra}"
        )


def _check_table(folder: Path, name: str, table: Table, saved: Content) -> None:
    store = table.store
    needed = {"vectors": store.dim} | {field: each.width for field, each in table.state.items()}
    # A frozen table may leave saved counters behind, but a training table may not.
    if store.counters or isinstance(store, Store):
        needed["counts"] = len(store.counters)
    # What has no seed was frozen or exported, and never has this field.
    if isinstance(store, Store) and saved["seed"] is not None:
        needed["has_vector"] = int("has_vector" in store.columns)
    for field, width in needed.items():
        found = saved["fields"][field]["width"] if field in saved["fields"] else 0
        if found != width:
            raise ValueError(
                f"table {name!r} in {folder} has {field} of width {found}; expected {width}"
            )


def _checked_dense(folder: Path, content: Content, module: nn.Module) -> dict[str, Any]:
    pieces: Fields = {}
    for segment in content["dense"]["segments"]:
        pieces |= read_segment(folder, segment)
    dense = decode(content["dense"]["state"], pieces)
    with dense_only():
        own = module.state_dict()
    _same_names(folder, "dense state", dense["module"], own)
    for name, value in own.items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            continue
        shape = getattr(dense["module"][name], "shape", None)
        if shape != value.shape:
            raise ValueError(
                f"{name!r} in {folder} has shape {tuple(shape or ())}; "
                f"expected {tuple(value.shape)}"
            )
    return dense


def _prepare(
    folder: Path, content: Content, module: nn.Module, optimizers: Sequence[Any]
) -> _Prepared:
    tables = tables_of(module, optimizers)
    _same_names(folder, "tables", content["tables"], tables)
    found = [each["class"] for each in content["optimizers"]]
    given = [type(optimizer).__name__ for optimizer in optimizers]
    if given and given != found:
        raise ValueError(f"{folder} has the optimisers {found}, not {given}")
    for name, table in tables.items():
        _check_table(folder, name, table, content["tables"][name])
    dense = _checked_dense(folder, content, module)
    for place, optimizer in enumerate(optimizers):
        if describe_optimizer(optimizer, tables) != content["optimizers"][place]:
            raise ValueError(f"optimizers[{place}] covers other parameters than in {folder}")

    training: dict[Store, dict[int, SavedTable]] = defaultdict(dict)
    frozen: dict[FrozenStore, dict[int, Fields]] = defaultdict(dict)
    for name, table in tables.items():
        store = table.store
        saved = content["tables"][name]
        if isinstance(store, Store):
            training[store][table.table_id] = for_training(folder, name, table, saved)
            track_changes(store)  # Its columns need room too.
        elif isinstance(store, FrozenStore):
            frozen[store][table.table_id] = for_frozen(folder, name, store, saved)
    plans = {store: store.prepare_restore(saved) for store, saved in training.items()}
    frozen_buffers = {store: store.replaced(saved) for store, saved in frozen.items()}
    return _Prepared(tables, dense, plans, frozen_buffers)


def _load_all_or_none(pairs: list[tuple[Any, Any]]) -> None:
    """Code that is not ours may yet refuse its state dict, so keep the old ones to put back."""
    with dense_only():
        kept = copy.deepcopy([owner.state_dict() for owner, _ in pairs])
        try:
            for owner, saved in pairs:
                owner.load_state_dict(saved)
        except Exception:
            for (owner, _), before in zip(pairs, kept, strict=True):
                with contextlib.suppress(Exception):
                    owner.load_state_dict(before)
            raise


@uninterrupted
def _apply(
    checkpoint: str, module: nn.Module, optimizers: Sequence[Any], prepared: _Prepared
) -> None:
    weights = OrderedDict(prepared.dense["module"])
    weights._metadata = prepared.dense.get("versions", {})  # type: ignore[attr-defined]
    pairs = list(zip(optimizers, prepared.dense["optimizers"], strict=False))
    dense_pairs = [pair for pair in pairs if not isinstance(pair[0], SparseOptimizer)]
    _load_all_or_none([(module, weights), *dense_pairs])

    # An optimiser that was left out loses its rows' state, so its count of steps must go too.
    for store, plan in prepared.plans.items():
        for state in store.optimizer_states:
            if state.table_ids <= plan.tables.keys():
                state.steps = 0
    # The rest has been checked. An embkit optimiser's state by key comes with the rows.
    for optimizer, saved in pairs:
        if isinstance(optimizer, SparseOptimizer):
            for state, steps in zip(optimizer._states.values(), saved.pop("steps"), strict=True):
                state.steps = steps
            torch.optim.Optimizer.load_state_dict(optimizer, saved)
    for frozen, buffers in prepared.frozen_buffers.items():
        frozen.adopt(buffers)
    for store, plan in prepared.plans.items():
        store.restore(plan, clear_other_columns=True)
        store.pending.discard(frozenset(plan.tables))
    start_from(checkpoint, prepared.tables)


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
            _apply(content["id"], module, optimizers, prepared)
    return content["metadata"]
