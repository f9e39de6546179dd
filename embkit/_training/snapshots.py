"""Remembering a model and its optimisers, so that `fit` can go back to its best epoch."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._base.locks import writes
from .._checkpoint.loading import load
from .._checkpoint.saving import save
from .._nn.module import dense_only, stores_in
from .._storage.optimizer_state import OptimizerState
from .._storage.store import Store
from ..optim._base import SparseOptimizer
from ..optim._combine import separated

Restore = Callable[[], Any]


def _remember_model(model: nn.Module) -> Restore:
    state = model.state_dict()  # its tables are copies already
    with dense_only():
        state.update(copy.deepcopy(model.state_dict()))
    return lambda: model.load_state_dict(state)


def _remember_optimizer(optimizer: torch.optim.Optimizer) -> Restore:
    if not isinstance(optimizer, SparseOptimizer):
        copied = copy.deepcopy(optimizer.state_dict())
        return lambda: optimizer.load_state_dict(copied)
    saved = optimizer.state_dict()
    modules = saved.pop("modules")
    settings = copy.deepcopy(saved)

    def restore() -> None:
        torch.optim.Optimizer.load_state_dict(optimizer, settings)
        for (store, state), module in zip(optimizer._states.items(), modules, strict=True):
            _write_back(store, state, module)

    return restore


@writes
def _write_back(store: Store, state: OptimizerState, saved: dict[str, Any]) -> None:
    """In place, and only rows that differ, so that a delta can follow and stays small."""
    state.steps = saved["steps"]
    table_ids = {name: table_id for table_id, name in enumerate(store.names)}
    for name, table in saved["tables"].items():
        rows = store.index.find(store.index.ids(table["keys"], table_ids[name]))
        for field, column in state.columns.items():
            differs = (column.read(rows) != table[field]).any(1)
            column.write(rows[differs], table[field][differs])
            store.mark_changed(rows[differs])


def _is_within(optimizer: Any, model: nn.Module) -> bool:
    """Whether this is an embkit optimiser that steps no table outside the model."""
    if not isinstance(optimizer, SparseOptimizer):
        return False
    reached = stores_in(model)
    states = optimizer._states.items()
    return all(state.table_ids <= reached.get(store, set()) for store, state in states)


def _on_own_share(
    action: Callable[..., Any], folder: str, model: nn.Module, optimizers: Sequence[Any]
) -> None:
    """Save or load as if this rank's rows were all, since its scratch folder may be its own."""
    shards = {store: store.shards for store in stores_in(model)}
    try:
        for store in shards:
            store.shards = None
        action(folder, model, *optimizers)
    finally:
        for store, own in shards.items():
            store.shards = own


@contextlib.contextmanager
def snapshots(model: nn.Module, optimizers: Sequence[Any]) -> Iterator[Callable[[], Restore]]:
    """Gives a function that remembers them all, and returns one that restores them."""
    optimizers = separated(optimizers)
    of_tables = [each for each in optimizers if _is_within(each, model)]
    # `fit` takes any object with `step` and `zero_grad`, and some keep no state.
    others = [each for each in optimizers if each not in of_tables and hasattr(each, "state_dict")]

    def in_memory() -> list[Restore]:
        return [_remember_model(model), *map(_remember_optimizer, of_tables)]

    def on_disk() -> list[Restore]:
        _on_own_share(save, folder, model, of_tables)
        return [lambda: _on_own_share(load, folder, model, of_tables)]

    def remember() -> Restore:
        parts = on_disk() if folders else in_memory()
        parts += map(_remember_optimizer, others)
        return lambda: [restore() for restore in parts]

    folders = [store.tier.folder for store in stores_in(model) if store.tier and store.tier.folder]
    if not folders:
        yield remember
        return
    with tempfile.TemporaryDirectory(dir=folders[0], prefix="embkit-") as folder:
        yield remember
