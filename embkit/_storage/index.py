"""The growing map from (table, key) to row, and the columns that follow its rows."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import MAX_ENTRIES, MAX_ROWS, SUM, Ids, Index
from embkit_kernels.workspace import Workspace

from .column import Column, zeros
from .size import SizeBound

if TYPE_CHECKING:
    from .tier import Pass

# A rebuilt index is at the low load, and is rebuilt at the high one: 13 to 20 bytes a key.
LOW_LOAD = 0.4
HIGH_LOAD = 0.6

Slots = tuple[tuple[int, int, int], ...]
"""Each slot's table (or -1), output column and pooling."""


class KeyIndex:
    """Gives each (table, key) a row, which it keeps until erased."""

    def __init__(self, num_tables: int, capacity: int, device: torch.device) -> None:
        self.num_tables = num_tables
        self.device = device
        self.kernels = backend_for(device)
        self.keys = Column(1, torch.int64, device)
        self.table_ids = Column(1, torch.int16, device)
        self.folder: Path | None = None  # for the files of added columns, if they are in files
        self.active_pass: Pass | None = None  # the whole table, while this is one pass of it
        self.generation = 0  # goes up whenever a row number may have changed its meaning
        self.columns = weakref.WeakSet([self.keys, self.table_ids])
        self._plans: dict[tuple[Slots, frozenset[int]], Tensor] = {}
        self._bound = SizeBound()
        self.scratch = Workspace(device)
        self._num_rows = self._erased = self._room = 0
        entries = zeros(1, torch.int64, device)
        size = zeros(1, torch.int32, device)
        free = zeros(1, torch.int32, device)
        self.raw = Index(entries, self.keys.blocks, self.table_ids.blocks, size, free, 0)
        self.reserve(max(capacity, 1))

    def __len__(self) -> int:
        return int(self.raw.size)

    @property
    def top(self) -> int:
        """No row from this one on is in use."""
        return max(self.raw.top, len(self))

    @property
    def nbytes(self) -> int:
        own = self.raw.entries.nbytes + self.raw.free.nbytes
        return own + sum(column.nbytes for column in self.columns)

    def need_whole(self) -> None:
        if self.active_pass is not None:
            raise RuntimeError("this needs the whole table, so it cannot be done inside stage()")

    def size_bound(self) -> int:
        """At least `len(self)`, with no stall."""
        return self._bound.get()

    def add_column(self, width: int, dtype: torch.dtype) -> Column:
        """A column that grows, moves and is erased with the rows, for as long as it is held."""
        self.need_whole()
        column = Column(width, dtype, self.device, self.folder)
        column.grow(self._num_rows)
        self.columns.add(column)
        return column

    def _entries_for(self, count: int) -> Tensor:
        return zeros(min(int(count / LOW_LOAD) + 64, MAX_ENTRIES), torch.int64, self.device)

    def reserve(self, count: int) -> Index:
        """Make room for `count` more keys. A failed allocation leaves everything usable."""
        needed = self._bound.get(self._room - count) + count
        if needed <= self._room:
            return self.raw
        if needed > MAX_ROWS:
            raise ValueError(f"a module holds at most {MAX_ROWS:,} keys; {needed:,} were asked for")
        used = self._num_rows
        try:
            for column in self.columns:
                column.grow(needed)
        finally:
            self.raw = self.raw._replace(keys=self.keys.blocks, table_ids=self.table_ids.blocks)
        self._num_rows = min(column.num_rows for column in self.columns)
        if needed + self._erased > HIGH_LOAD * len(self.raw.entries):
            rebuilt = self.raw._replace(entries=self._entries_for(needed))
            self.kernels.rebuild(rebuilt, min(used, max(self.raw.top, needed - count)))
            self.raw = rebuilt
            self._erased = 0
        self._room = min(self._num_rows, int(HIGH_LOAD * len(self.raw.entries)) - self._erased)
        return self.raw

    def plan(self, slots: Slots, learning: frozenset[int]) -> Tensor:
        if (plan := self._plans.get((slots, learning))) is None:
            fields = [(*slot, slot[0] in learning) for slot in slots]
            plan = torch.tensor(fields, dtype=torch.int32, device=self.device)
            self._plans[slots, learning] = plan
        return plan

    def ids(self, keys: Tensor, table_id: int) -> Ids:
        """Flat keys of one table."""
        return Ids(keys, self.plan(((table_id, 0, SUM),), frozenset([table_id])), self.num_tables)

    def mixed_ids(self, keys: Tensor, table_ids: Tensor) -> tuple[Ids, Tensor]:
        """Keys of any tables and device, as ids sorted by table. Gives that order too."""
        table_ids, order = table_ids.to(self.device).sort(stable=True)
        every = range(self.num_tables)
        edges = torch.arange(self.num_tables + 1, dtype=table_ids.dtype, device=self.device)
        plan = self.plan(tuple((table_id, 0, SUM) for table_id in every), frozenset(every))
        offsets = torch.searchsorted(table_ids, edges)
        return Ids(keys.to(self.device)[order], plan, self.num_tables, offsets), order

    def names_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's key and table."""
        return self.read(self.keys, rows).view(-1), self.read(self.table_ids, rows).view(
            -1
        ).int() - 1

    def keys_by_table(self, rows: Tensor) -> list[tuple[int, Tensor]]:
        ids, _ = self.mixed_ids(*self.names_of(rows))
        assert ids.offsets is not None
        parts = ids.keys.split(ids.offsets.diff().tolist())
        return [(table_id, keys) for table_id, keys in enumerate(parts) if len(keys)]

    def find(self, ids: Ids, fetch: bool = True) -> Tensor:
        if self.active_pass is not None and fetch:
            self.active_pass.fetch(ids)
        rows = torch.empty_like(ids.keys, dtype=torch.int32)
        self.kernels.find(self.raw, ids, rows)
        return rows

    def insert(self, ids: Ids, fetch: bool = True) -> tuple[Tensor, Tensor]:
        """Every id's row, and the rows that are new."""
        if self.active_pass is not None and fetch:
            self.active_pass.fetch(ids)
        rows = torch.empty_like(ids.keys, dtype=torch.int32)
        new = self.kernels.insert(self.raw, ids, rows, self.reserve)
        if new.shape[0]:
            self._bound.record(self.raw.size, new.shape[0])
        return rows, new

    def erase(self, ids: Ids) -> Tensor:
        """Free the ids' rows and zero them in every column. Returns those rows."""
        if self.active_pass is not None:
            self.active_pass.erase(ids)
        size = len(self)
        rows = torch.empty_like(ids.keys, dtype=torch.int32)
        self.kernels.erase(self.raw, ids, rows)
        rows = rows[rows >= 0]
        if count := len(rows):
            top = max(self.raw.top, size)
            self.raw = self.raw._replace(
                free=torch.cat([self.raw.free[: top - size], rows]), top=top
            )
            self.raw.size.sub_(count)
            self._bound = SizeBound(size - count)
            self._erased += count
            self._room -= count
            self.generation += 1
            self.clear(self.columns, rows)
        return rows

    def clear(self, columns: Iterable[Column], rows: Tensor) -> None:
        for column in columns:
            blank = rows.new_zeros(min(len(rows), 1 << 16), column.width, dtype=column.dtype)
            for part in rows.split(1 << 16):
                self.write(column, part, blank)

    def read(self, column: Column, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows), column.width, dtype=column.dtype)
        self.kernels.read_rows(column.blocks, rows, out)
        return out

    def write(self, column: Column, rows: Tensor, values: Tensor) -> None:
        values = values.detach().to(self.device, column.dtype).contiguous()
        self.kernels.write_rows(column.blocks, rows, values)

    def values(self, column: Column) -> Tensor:
        """A copy of a column, up to `top`."""
        starts = itertools.accumulate(map(len, column.slabs), initial=0)
        top = self.top
        return torch.cat(
            [s[: max(top - start, 0)] for s, start in zip(column.slabs, starts, strict=False)]
        )

    def chunks(self, table_id: int, size: int, unless: Column | None = None) -> Iterator[Tensor]:
        """A table's rows, at most `size` at a time, leaving out those marked in `unless`."""
        self.need_whole()
        found = self.raw.free[:0]
        start = 0
        for slab in self.table_ids.slabs:
            for part in slab.view(-1).split(1 << 20):
                rows = (part == table_id + 1).nonzero().view(-1).int().add_(start)
                if unless is not None:
                    rows = rows[self.read(unless, rows).view(-1) == 0]
                found = torch.cat([found, rows])
                start = start + len(part)
                while len(found) >= size:
                    yield found[:size].clone()
                    found = found[size:]
        yield found.clone()

    def rows_of(self, table_id: int) -> Tensor:
        return torch.cat(list(self.chunks(table_id, 1 << 20)))

    def items(self, table_id: int) -> tuple[Tensor, Tensor]:
        """A table's keys in ascending order, and their rows."""
        rows = self.rows_of(table_id)
        keys, order = self.read(self.keys, rows).view(-1).sort()
        return keys, rows[order]

    def compact(self) -> None:
        """Move the last rows into the holes, and give back what is then unused."""
        self.need_whole()
        size = len(self)
        entries = self._entries_for(size)
        used = self.values(self.table_ids).view(-1) > 0
        targets = (~used[:size]).nonzero().view(-1)
        sources = used[size:].nonzero().view(-1) + size
        # Copies in the holes belong to no key until their tables are written, so that comes last.
        others = [column for column in self.columns if column is not self.table_ids]
        targets = targets.int()
        sources = sources.int()
        try:
            for column in others:
                for to, start in zip(targets.split(1 << 16), sources.split(1 << 16), strict=True):
                    self.write(column, to, self.read(column, start))
            self.write(self.table_ids, targets, self.read(self.table_ids, sources))
        except BaseException:
            self.clear(others, targets)
            raise
        self.clear(self.columns, sources)
        self.raw = self.raw._replace(entries=entries, free=self.raw.free[:1].clone(), top=0)
        self.kernels.rebuild(self.raw, size)
        self.generation = self.generation + 1
        self._erased = 0
        self.scratch = Workspace(self.device)
        try:
            for column in self.columns:
                column.truncate(size + 1)
        finally:
            self.raw = self.raw._replace(keys=self.keys.blocks, table_ids=self.table_ids.blocks)
            self._num_rows = min(column.num_rows for column in self.columns)
            self._room = 0

    def move(
        self, device: torch.device, casts: dict[Column, torch.dtype], folder: Path | None = None
    ) -> None:
        """Move to a device or to files, and cast columns. Nothing changes until all is copied."""
        self.need_whole()
        kernels = backend_for(device)
        size = len(self)
        changing = list(casts if (device, folder) == (self.device, self.folder) else self.columns)
        copies = [
            c.converted(
                device, casts.get(c, c.dtype), None if c in (self.keys, self.table_ids) else folder
            )
            for c in changing
        ]
        entries = self.raw.entries
        counter = self.raw.size
        free = self.raw.free
        if device != self.device:
            entries, counter, free = (
                zeros(len(part), part.dtype, device).copy_(part)
                for part in (entries, counter, free)
            )
        for column, copy in zip(changing, copies, strict=True):
            column.exchange(copy)
        self.raw = Index(
            entries, self.keys.blocks, self.table_ids.blocks, counter, free, self.raw.top
        )
        self.device = device
        self.kernels = kernels
        self._bound = SizeBound(size)
        self._plans = {}
        self.generation = self.generation + 1
        self.folder = folder
        self.scratch = Workspace(device)

    def exchange(self, other: "KeyIndex", pairs: Iterable[tuple[Column, Column]]) -> None:
        """Trade contents with another index, whose added columns pair off with this one's."""
        for own, theirs in ((self.keys, other.keys), (self.table_ids, other.table_ids), *pairs):
            own.exchange(theirs)
        for name in vars(self).keys() - {
            "keys",
            "table_ids",
            "columns",
            "active_pass",
            "generation",
        }:
            vars(self)[name], vars(other)[name] = vars(other)[name], vars(self)[name]
        self.generation += 1
