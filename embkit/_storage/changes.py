"""What has changed since a checkpoint. Nothing is allocated until there is one."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from .column import Column
from .index import KeyIndex


class Changes:
    def __init__(self, index: KeyIndex) -> None:
        self._index = index
        self.stored = index.add_column(1, torch.int16)  # the checkpoint has this key
        self.current = index.add_column(1, torch.int16)  # and has it as it is now
        self.erased: dict[int, list[Tensor]] = {}
        self._since: dict[int, tuple[str, list[weakref.ref[Column]]]] = {}

    def touch(self, rows: Tensor) -> None:
        self._index.write(self.current, rows, torch.zeros_like(rows, dtype=torch.int16))

    def erasing(self, keys: Tensor, table_id: int) -> None:
        if table_id in self.erased:
            rows = self._index.find(self._index.ids(keys, table_id))
            if len(stored := keys[self._index.read(self.stored, rows).view(-1) > 0]):
                self.erased[table_id].append(stored.cpu())

    def settle(self, table_id: int, checkpoint: str, columns: Iterable[Column]) -> None:
        """Note that a checkpoint now holds these columns of a table."""
        for rows in self._index.chunks(table_id, 1 << 20):
            for marks in (self.stored, self.current):
                self._index.write(marks, rows, torch.ones_like(rows, dtype=torch.int16))
        self.erased[table_id] = []
        self._since[table_id] = (checkpoint, [*map(weakref.ref, columns)])

    def follows(self, table_id: int, checkpoint: str, columns: Iterable[Column]) -> bool:
        """Whether the changes noted are all that separates these columns from that checkpoint."""
        return self._since.get(table_id) == (checkpoint, [*map(weakref.ref, columns)])
