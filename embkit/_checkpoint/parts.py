"""What a module and its optimisers put in a checkpoint, under which names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .._base import checks as check
from .._nn.module import TableModule
from .._storage.column import Column
from .._storage.shards import Shards
from .._storage.store import Store
from ..optim import _SparseOptimizer


class Table(NamedTuple):
    module: TableModule
    table_id: int
    state: dict[str, Column]  # the optimisers' columns, by their name in a segment

    def columns(self) -> dict[str, Column]:
        return {**self.module._store.columns, **self.state}

    @property
    def shards(self) -> Shards | None:
        return store.shards if isinstance(store := self.module._store, Store) else None

    @property
    def is_split(self) -> bool:
        return self.shards is not None and self.shards.size > 1

    def settle(self, checkpoint: str) -> None:
        """From now on, note what differs from that checkpoint."""
        if isinstance(store := self.module._store, Store):
            store.track().settle(self.table_id, checkpoint, self.columns().values())


def as_folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a folder's path, got {type(path).__name__}")
    return Path(path)


def tables_of(module: nn.Module, optimizers: Sequence[Any]) -> dict[str, Table]:
    """Each table once, named by its first place in the module."""
    found: dict[tuple[Any, int], Table] = {}
    tables: dict[str, Table] = {}
    for path, child in module.named_modules():
        for table_id, prefix in child._prefixes.items() if isinstance(child, TableModule) else ():
            if (child._store, table_id) not in found:
                name = ".".join(part for part in (path, prefix[:-1]) if part)
                if name in tables:
                    raise ValueError(f"module has two tables named {name!r}; rename a slot")
                tables[name] = found[child._store, table_id] = Table(child, table_id, {})
    for place, optimizer in enumerate(optimizers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"optimizers[{place}] must be an optimiser, got {check.describe(optimizer)}"
            )
        for member in optimizer._members if isinstance(optimizer, _SparseOptimizer) else ():
            for table_id in member.table_ids:
                if (table := found.get((member.store, table_id))) is None:
                    raise ValueError(f"optimizers[{place}] covers a table that is not in module")
                table.state.update({f"optimizer{place}.{k}": c for k, c in member.state.items()})
    return tables


def describe_optimizer(
    optimizer: torch.optim.Optimizer, tables: dict[str, Table]
) -> dict[str, Any]:
    """What must be the same for saved state to fit an optimiser."""
    if isinstance(optimizer, _SparseOptimizer):
        names = {(table.module._store, table.table_id): name for name, table in tables.items()}
        covers: list[Any] = [
            sorted(names[m.store, s] for s in m.table_ids) for m in optimizer._members
        ]
    else:
        covers = [[list(p.shape) for p in group["params"]] for group in optimizer.param_groups]
    return {"class": type(optimizer).__name__, "covers": covers}
