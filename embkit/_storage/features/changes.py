"""What has changed since a checkpoint, so that a delta can hold only that."""

import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..column import Column
from ..index import KeyIndex
from .base import Feature


class Changes(Feature):
    """A store gets this feature at its first save or load, and pays nothing for it before.

    Attributes:
        erased: for each table, the keys that the checkpoint has and the table no longer does.
    """

    def __init__(self, index: KeyIndex) -> None:
        self._index = index
        self._in_checkpoint = index.add_column(1, torch.int16)
        self._up_to_date = index.add_column(1, torch.int16)  # It has the row as it is now.
        self.erased: dict[int, list[Tensor]] = {}
        self._baselines: dict[int, tuple[str, list[weakref.ref[Column]]]] = {}
        # A CUDA graph from before this moment does not mark the rows that it changes.
        lease = index.graphs.lease
        self._unaware = lease if lease in index.graphs.watched else None

    def changed_rows(self) -> dict[int, Tensor]:
        """What a delta must hold, by table id. If such a graph may have run, that is every row."""
        if self._unaware is not None:
            for slab in self._up_to_date.slabs:
                slab.zero_()
            self._unaware = None if self._unaware.is_revoked else self._unaware
        return self._index.rows_by_table(unless=self._up_to_date)

    def changed(self, rows: Tensor) -> None:
        self._up_to_date.fill(rows, 0)

    def erasing(self, keys: Tensor, table_id: int) -> None:
        if table_id not in self.erased:
            return
        rows = self._index.find(self._index.ids(keys, table_id))
        saved_keys = keys[self._in_checkpoint.read(rows).view(-1) > 0]
        if len(saved_keys):
            self.erased[table_id].append(saved_keys.cpu())

    def start_from(self, checkpoint: str, tables: Mapping[int, Iterable[Column]]) -> None:
        """Note that a checkpoint now holds these columns of these tables."""
        saved = torch.tensor(list(tables), dtype=torch.int32, device=self._index.device)
        for rows, table_ids in self._index.used_rows(unless=self._up_to_date):
            rows = rows[torch.isin(table_ids, saved)]
            self._in_checkpoint.fill(rows, 1)
            self._up_to_date.fill(rows, 1)
        for table_id, columns in tables.items():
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
