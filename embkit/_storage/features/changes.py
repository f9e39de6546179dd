"""What has changed since each of a few checkpoints, so that a delta can hold only that."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..column import Column
from ..index import KeyIndex
from .base import Feature

MOST_CHECKPOINTS = 8


class Save(NamedTuple):
    """One state of a checkpoint: the id of its base, how many deltas follow, and the last's id."""

    base: str
    number: int
    id: str


class _Baseline(NamedTuple):
    """A table's latest save in one checkpoint."""

    save: Save
    bit: int  # Stands for this checkpoint in each row's marks.
    columns: list[weakref.ref[Column]]
    erased: list[Tensor]  # The keys that the checkpoint has, and the table no longer does.


class Changes(Feature):
    """A store gets this feature at its first save or load, and pays nothing for it before."""

    def __init__(self, index: KeyIndex) -> None:
        self._index = index
        self._in_checkpoint = index.add_column(1, torch.int16)
        self._up_to_date = index.add_column(1, torch.int16)  # It has the row as it is now.
        # By table id, and then by the checkpoint's base. The longest unused comes first.
        self._baselines: dict[int, dict[str, _Baseline]] = defaultdict(dict)
        # A CUDA graph from before this moment does not mark the rows that it changes.
        lease = index.graphs.lease
        self._unaware = lease if lease in index.graphs.watched else None

    def changed(self, rows: Tensor) -> None:
        self._up_to_date.fill(rows, 0)

    def erasing(self, keys: Tensor, table_id: int) -> None:
        if not self._baselines[table_id]:
            return
        rows = self._index.find(self._index.ids(keys, table_id))
        marks = self._in_checkpoint.read(rows).view(-1).cpu()
        keys = keys.cpu()
        for baseline in self._baselines[table_id].values():
            if len(saved_keys := keys[marks & baseline.bit > 0]):
                baseline.erased.append(saved_keys)

    def _bits(self, base: str, table_ids: Iterable[int]) -> Tensor:
        """A checkpoint's bit for each of these tables, by table id. The others get 0."""
        bits = [0] * self._index.num_tables
        for table_id in table_ids:
            bits[table_id] = self._baselines[table_id][base].bit
        return torch.tensor(bits, dtype=torch.int16, device=self._index.device)

    def _outdated(self, bits: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda rows, table_ids: bits[table_ids] & ~self._up_to_date.read(rows).view(-1) > 0

    def changed_rows(self, base: str) -> dict[int, Tensor]:
        """What a delta must hold, by table id. If such a graph may have run, that is every row."""
        if self._unaware is not None:
            for slab in self._up_to_date.slabs:
                slab.zero_()
            self._unaware = None if self._unaware.is_revoked else self._unaware
        table_ids = [table_id for table_id, own in self._baselines.items() if base in own]
        return self._index.rows_by_table(where=self._outdated(self._bits(base, table_ids)))

    def erased_keys(self, base: str, table_id: int) -> list[Tensor]:
        return self._baselines[table_id][base].erased

    def equal_saves(self) -> dict[int, list[Save]]:
        """For each table, the saves since which nothing in it has changed."""
        bases = {base for own in self._baselines.values() for base in own}
        changed = {base: self.changed_rows(base).keys() for base in bases}
        return {
            table_id: [
                baseline.save
                for base, baseline in own.items()
                if not baseline.erased and table_id not in changed[base]
            ]
            for table_id, own in self._baselines.items()
        }

    def _free_bit(self, table_id: int, replaced: str | None) -> int:
        own = self._baselines[table_id]
        if replaced in own:
            return own.pop(replaced).bit
        if len(own) == MOST_CHECKPOINTS:
            del own[next(iter(own))]
        free = {1 << place for place in range(MOST_CHECKPOINTS)} - {b.bit for b in own.values()}
        return min(free)

    def start_from(
        self, save: Save, tables: Mapping[int, Iterable[Column]], replaced: str | None
    ) -> None:
        """Note that a save holds these columns of these tables, in place of that checkpoint."""
        for table_id, columns in tables.items():
            bit = self._free_bit(table_id, replaced)
            references = [weakref.ref(column) for column in columns]
            self._baselines[table_id][save.base] = _Baseline(save, bit, references, [])
        # A row that is up to date in a bit is always marked as in its checkpoint too.
        bits = self._bits(save.base, tables)
        for rows, table_ids in self._index.used_rows(where=self._outdated(bits)):
            for marks in (self._in_checkpoint, self._up_to_date):
                marks.write(rows, marks.read(rows).view(-1) | bits[table_ids])

    def continues(self, save: Save, table_id: int, columns: Iterable[Column]) -> bool:
        """Whether the changes noted are all that separates these columns from that save."""
        baseline = self._baselines[table_id].get(save.base)
        references = [weakref.ref(column) for column in columns]
        return baseline is not None and (baseline.save, baseline.columns) == (save, references)

    def forget_checkpoints(self, table_ids: Iterable[int] | None = None) -> None:
        """After a change to every row, only a full save will do."""
        for table_id in list(self._baselines) if table_ids is None else table_ids:
            self._baselines[table_id].clear()
