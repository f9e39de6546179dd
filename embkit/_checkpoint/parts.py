"""What a module and its optimisers put in a checkpoint, under which names."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base import checks as check
from .._nn.module import AnyStore, TableModule
from .._storage.column import Column
from .._storage.features.changes import Changes, Save
from .._storage.partition import Shards
from .._storage.store import Store
from ..optim._base import SparseOptimizer
from .names import plain_name


def track_changes(store: Store) -> Changes:
    changes = store.feature(Changes)
    if changes is None:
        changes = Changes(store.index)
        store.features.append(changes)
    return changes


class Table(NamedTuple):
    """One table of a module, with the state that optimisers keep for it."""

    module: TableModule
    table_id: int
    state: dict[str, Column]  # By their names in a segment.

    @property
    def store(self) -> AnyStore:
        return self.module._store

    def columns(self) -> dict[str, Column]:
        """All that is saved for each key of a training table."""
        assert isinstance(self.store, Store)
        return self.store.columns | self.state

    @property
    def shards(self) -> Shards | None:
        return self.store.shards if isinstance(self.store, Store) else None

    @property
    def is_split(self) -> bool:
        return self.store.ranks.size > 1

    def continues(self, save: Save) -> bool:
        """Whether all that differs from that save has been noted."""
        changes = self.store.feature(Changes) if isinstance(self.store, Store) else None
        if changes is None:
            return False
        return changes.continues(save, self.table_id, self.columns().values())


def by_store(tables: dict[str, Table]) -> dict[Store, dict[int, Table]]:
    """The training tables of each store, by table id."""
    found: dict[Store, dict[int, Table]] = defaultdict(dict)
    for table in tables.values():
        if isinstance(table.store, Store):
            found[table.store][table.table_id] = table
    return found


def start_from(save: Save, tables: dict[str, Table], replaced: str | None = None) -> None:
    """From now on, note what differs from that save, and no longer from the replaced base."""
    for store, own in by_store(tables).items():
        columns = {table_id: table.columns().values() for table_id, table in own.items()}
        track_changes(store).start_from(save, columns, replaced)


def as_folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a folder's path, got {type(path).__name__}")
    return Path(path)


def check_same_names(
    folder: Path, what: str, saved: Iterable[str], own: Iterable[str], advice: str = ""
) -> None:
    lacking = sorted(set(own) - set(saved))
    extra = sorted(set(saved) - set(own))
    if lacking or extra:
        raise ValueError(
            f"{folder} does not fit the module: of the {what}, it lacks {lacking} and adds "
            f"{extra}{advice}"
        )


def tables_of(module: nn.Module, optimizers: Sequence[Any]) -> dict[str, Table]:
    """Each table once, named by its first place in the module."""
    found: dict[tuple[AnyStore, int], Table] = {}
    tables: dict[str, Table] = {}
    for path, child in module.named_modules():
        if not isinstance(child, TableModule):
            continue
        path = plain_name(module, path)
        for table_id, prefix in child._prefixes.items():
            if (child._store, table_id) in found:
                continue
            name = ".".join(part for part in (path, prefix.removesuffix(".")) if part)
            if name in tables:
                raise ValueError(f"module has two tables named {name!r}; rename a slot")
            tables[name] = found[child._store, table_id] = Table(child, table_id, {})

    for place, optimizer in enumerate(optimizers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"optimizers[{place}] must be an optimiser, got {check.describe(optimizer)}"
            )
        if not isinstance(optimizer, SparseOptimizer):
            continue
        for store, state in optimizer._states.items():
            columns = {f"optimizer{place}.{name}": each for name, each in state.columns.items()}
            for table_id in state.table_ids:
                if (store, table_id) not in found:
                    raise ValueError(f"optimizers[{place}] covers a table that is not in module")
                found[store, table_id].state.update(columns)
    return tables


def describe_optimizer(
    optimizer: torch.optim.Optimizer, tables: dict[str, Table]
) -> dict[str, Any]:
    """What must be the same for saved state to fit an optimiser."""
    covers: list[Any] = []
    if isinstance(optimizer, SparseOptimizer):
        names = {(table.store, table.table_id): name for name, table in tables.items()}
        for store, state in optimizer._states.items():
            covers.append(sorted(names[store, table_id] for table_id in state.table_ids))
    else:
        for group in optimizer.param_groups:
            covers.append([list(parameter.shape) for parameter in group["params"]])
    return {"class": type(optimizer).__name__, "covers": covers}
