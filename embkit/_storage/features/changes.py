"""What has changed since a checkpoint, so that a delta can hold only that."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from ..column import Column
from ..index import KeyIndex
from .base import Feature


class Changes(Feature):
    """A store gets this feature at its first save or load, and pays nothing for it before.

    Attributes:
        up_to_date: marks the rows that the checkpoint has as they are now.
        erased: for each table, the keys that the checkpoint has and the table no longer does.
    """

    def __init__(self, index: KeyIndex) -> None:
        self._index = index
        self._in_checkpoint = index.add_column(1, torch.int16)
        self.up_to_date = index.add_column(1, torch.int16)
        self.erased: dict[int, list[Tensor]] = {}
        self._baselines: dict[int, tuple[str, list[weakref.ref[Column]]]] = {}
        # A CUDA graph from before this moment does not mark the rows that it changes.
        lease = index.graphs.lease
        self._unaware = lease if lease in index.graphs.watched else None

    def catch_up(self) -> None:
        """Before a delta: if such a graph may have run, take every row as changed."""
        if self._unaware is not None:
            for slab in self.up_to_date.slabs:
                slab.zero_()
            self._unaware = None if self._unaware.is_revoked else self._unaware

    def changed(self, rows: Tensor) -> None:
        self.up_to_date.fill(rows, 0)

    def erasing(self, keys: Tensor, table_id: int) -> None:
        if table_id not in self.erased:
            return
        rows = self._index.find(self._index.ids(keys, table_id))
        saved_keys = keys[self._in_checkpoint.read(rows).view(-1) > 0]
        if len(saved_keys):
            self.erased[table_id].append(saved_keys.cpu())

    def start_from(self, checkpoint: str, table_id: int, columns: Iterable[Column]) -> None:
        """Note that a checkpoint now holds these columns of a table."""
        for rows in self._index.chunks(table_id):
            self._in_checkpoint.fill(rows, 1)
            self.up_to_date.fill(rows, 1)
        self.erased[table_id] = []
        self._baselines[table_id] = (checkpoint, [weakref.ref(column) for column in columns])

    def continues(self, checkpoint: str, table_id: int, columns: Iterable[Column]) -> bool:
        """Whether the changes noted are all that separates these columns from that checkpoint."""
        baseline = (checkpoint, [weakref.ref(column) for column in columns])
        return self._baselines.get(table_id) == baseline

    def forget_checkpoints(self) -> None:
        """After a change to every row, only a full save will do."""
        self.erased.clear()
        self._baselines.clear()
