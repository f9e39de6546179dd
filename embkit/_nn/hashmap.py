"""The hash map on its own."""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._base import checks as check
from .._base.guards import eager, uninterrupted
from .._base.locks import TableLock, reads, writes
from .._storage import relocation
from .._storage.index import KeyIndex


class HashMap:
    """A growing map from int64 keys to rows. Every int64 is a key.

    A key keeps its row until it is erased, and freed rows are given out again first. Which new
    key gets which row is not specified.

    Args:
        capacity: how many keys to make room for at once. Only a hint.
        device: where the map lives; keys must be there too.
    """

    def __init__(self, capacity: int = 1024, device: torch.device | str | None = None) -> None:
        capacity = check.integer("capacity", capacity)
        self._index = KeyIndex(1, capacity, check.resolve_device(device))

    @property
    def _table_lock(self) -> TableLock:
        return self._index._table_lock

    def _ids(self, keys: Tensor) -> Any:
        return self._index.ids(check.int64s("keys", keys, self._index.device).view(-1), 0)

    @eager
    @writes
    @uninterrupted
    def insert(self, keys: Tensor) -> Tensor:
        """Each key's row, as int64 of the same shape. Absent keys are added."""
        return self._index.insert(self._ids(keys))[0].long().view(keys.shape)

    @eager
    @reads
    def find(self, keys: Tensor) -> Tensor:
        """Each key's row, or -1."""
        return self._index.find(self._ids(keys)).long().view(keys.shape)

    @eager
    @writes
    @uninterrupted
    def erase(self, keys: Tensor) -> None:
        """Remove keys. Absent ones are ignored."""
        self._index.erase(self._ids(keys))

    @reads
    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"HashMap({len(self)} keys, device='{self._index.device}')"

    @reads
    def __getstate__(self) -> dict[str, Any]:
        """By key, with the free rows in their order, so that a copy hands out the same rows."""
        index = self._index
        keys, rows = index.items(0)
        free = index.raw.free[: index.top - len(keys)].clone()
        return _compat.versioned({"keys": keys, "rows": rows, "free": free})

    def __setstate__(self, state: dict[str, Any]) -> None:
        _compat.check_format(state)
        self._index = relocation.index_with_rows(state["keys"], state["rows"], state["free"])
