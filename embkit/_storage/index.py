"""The growing hash map from (table id, key) to row, and the columns that follow its rows."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.capture import is_capturing, refuse_lasting_memory
from embkit_kernels.layout import MAX_ROWS, SUM, FirstValues, Ids, Index
from embkit_kernels.workspace import Workspace

from .._base.locks import TableLock
from .column import Column, zeros
from .graphs import Graphs
from .size import SizeBound

CHUNK_ROWS = 1 << 20
_FEW_TABLES = 64  # Up to here, each table finds its rows by a scan, which takes no lasting memory.

Slots = tuple[tuple[int, int, int], ...]
"""For each slot of a batch: its table id (-1 to ignore it), its output column and its pooling."""

KeysByTable = list[tuple[int, Tensor]]
"""Table ids, each with some keys."""

RowFilter = Callable[[Tensor, Tensor], Tensor]
"""Given rows and their table ids, says which are wanted."""


class BackingTable(Protocol):
    """The whole of a tiered table, while an index holds only the keys of one pass."""

    def __len__(self) -> int: ...

    def fetch(self, ids: Ids) -> None: ...

    def erase(self, ids: Ids) -> None: ...

    def paused(self, awaited: list[Tensor]) -> AbstractContextManager[list[Tensor]]: ...

    def end(self, version: int) -> None: ...


def _pushed(stack: Tensor, height: int, rows: Tensor) -> Tensor:
    """The stack with these rows on top. It grows by doubling, so many small erasures stay cheap."""
    needed = height + len(rows)
    if needed > len(stack):
        larger = zeros(max(needed, 2 * height), stack.dtype, stack.device)
        larger[:height] = stack[:height]
        stack = larger
    stack[height:needed] = rows
    return stack


class KeyIndex:
    """Gives each (table id, key) a row, which it keeps until erased.

    Attributes:
        raw: the tensors that kernels take. `layout.py` describes them.
        keys, table_ids: whose each row is. The latter holds id + 1, so that 0 marks a free row.
        columns: every column that follows these rows.
        generation: goes up whenever a row number may have changed its meaning.
        folder: where added columns keep their files, if they are not in memory.
        room: the size up to which `reserve` has nothing to do.
        graphs: guards against CUDA graphs that point at these tensors.
    """

    def __init__(
        self, num_tables: int, capacity: int, device: torch.device, folder: Path | None = None
    ) -> None:
        self.num_tables = num_tables
        self.folder = folder
        self.keys = Column(1, torch.int64, device)
        self.table_ids = Column(1, torch.int16, device)
        self.columns = weakref.WeakSet([self.keys, self.table_ids])
        self.active_pass: BackingTable | None = None
        self.generation = 0
        self.graphs = Graphs()
        self._table_lock = TableLock()
        entries = backend_for(device).new_entries(device, zeros)
        size = zeros(1, torch.int32, device)
        free = zeros(1, torch.int32, device)
        self.adopt(Index(entries, self.keys.blocks, self.table_ids.blocks, size, free, 0), 0)
        self.reserve(max(capacity, 1))

    def adopt(self, raw: Index, size: int) -> None:
        """Start from these tensors, after rows have moved. Whatever was cached is dropped."""
        self.graphs.memory_moves(raw.size.device)
        self.raw = raw._replace(keys=self.keys.blocks, table_ids=self.table_ids.blocks)
        self.device = raw.size.device
        self.kernels = backend_for(self.device)
        self.scratch = Workspace(self.device)
        self.generation += 1
        self._bound = SizeBound(size)
        self._plans: dict[tuple[Slots, frozenset[int]], Tensor] = {}
        self._listing: tuple[int, dict[int, Tensor]] | None = None  # With the size that it is of.
        self.room = 0

    def catch_up(self) -> None:
        """Learn what replayed graphs have done, and raise if they lost steps.

        Every eager use starts here. Once a step has been captured, this stalls.
        """
        if self.graphs.watched and not is_capturing(self.device):
            self._bound = SizeBound(int(self.raw.size))
            self.graphs.report()

    def lasting_tensors(self) -> list[Tensor]:
        """What a step touches even if it has no row to work on."""
        return [self.raw.size, *self._plans.values(), *self.scratch.buffers()]

    def __len__(self) -> int:
        """The number of keys. This stalls a GPU."""
        self.catch_up()
        return int(self.raw.size)

    def num_keys(self) -> int:
        """The same, but during a pass it is the whole table's."""
        return len(self if self.active_pass is None else self.active_pass)

    def size_bound(self) -> int:
        """At least `len(self)`, with no stall."""
        # With a lease, a step must have the same shapes whether it is captured or not.
        return self.room if self.graphs.lease else self._bound.get()

    @property
    def top(self) -> int:
        """No row from this one on is in use."""
        return max(self.raw.top, len(self))

    def check_not_staged(self) -> None:
        if self.active_pass is not None:
            raise RuntimeError(
                "this needs the whole table, so it cannot be done inside stage(), "
                "nor between the steps of an epoch of fit"
            )

    def add_column(self, width: int, dtype: torch.dtype) -> Column:
        """A column that grows, moves and is erased with the rows, for as long as it is held."""
        self.check_not_staged()
        column = Column(width, dtype, self.device, self.folder)
        column.grow(min(other.num_rows for other in self.columns))
        self.columns.add(column)
        return column

    def reserve(self, count: int) -> Index:
        """Make room for `count` more keys. A failed allocation leaves everything usable."""
        if self.graphs.step is None:  # A captured step has its room already.
            self._grow(self._bound.get(wanted=self.room - count) + count)
        return self.raw

    def make_room(self, num_keys: int) -> None:
        """The same, for that many keys in all."""
        self.catch_up()
        self._grow(num_keys)

    def _grow(self, needed: int) -> None:
        if needed <= self.room:
            return
        if needed > MAX_ROWS:
            raise ValueError(f"a module holds at most {MAX_ROWS:,} keys; {needed:,} were asked for")
        refuse_lasting_memory(self.device)
        self.graphs.memory_moves(self.device)
        top = max(self.raw.top, self._bound.get())
        rows_in_use = min(self.keys.num_rows, self.table_ids.num_rows, top)
        try:
            for column in self.columns:
                column.grow(needed)
        finally:
            self.raw = self.raw._replace(keys=self.keys.blocks, table_ids=self.table_ids.blocks)
        self.raw.entries.reserve(self.raw, needed, rows_in_use)
        self.room = min(self.raw.entries.room, *(column.num_rows for column in self.columns))

    def plan(self, slots: Slots, learning: frozenset[int]) -> Tensor:
        """`slots` as kernels read them. Only the `learning` tables get keys and gradients."""
        self.catch_up()
        plan = self._plans.get((slots, learning))
        if plan is None:
            refuse_lasting_memory(self.device)
            fields = [(table_id, *rest, table_id in learning) for table_id, *rest in slots]
            plan = torch.tensor(fields, dtype=torch.int32, device=self.device)
            self._plans[slots, learning] = plan
        return plan

    def ids(self, keys: Tensor, table_id: int) -> Ids:
        """Flat keys of one table, as kernels take them."""
        plan = self.plan(((table_id, 0, SUM),), frozenset([table_id]))
        return Ids(keys, plan, self.num_tables)

    def mixed_ids(self, keys: Tensor, table_ids: Tensor) -> tuple[Ids, Tensor]:
        """Keys of any tables and device, sorted into one bag for each table; and that order."""
        table_ids, order = table_ids.to(self.device).sort(stable=True)
        every = range(self.num_tables)
        plan = self.plan(tuple((table_id, 0, SUM) for table_id in every), frozenset(every))
        edges = torch.arange(self.num_tables + 1, dtype=table_ids.dtype, device=self.device)
        offsets = torch.searchsorted(table_ids, edges)
        return Ids(keys.to(self.device)[order], plan, self.num_tables, offsets), order

    def gated(self, ids: Ids) -> Ids:
        """`ids` for a kernel that inserts keys or sums gradients, which a replay may forbid."""
        return ids._replace(plan=self.graphs.gated(ids.plan)) if is_capturing(self.device) else ids

    def find(self, ids: Ids, fetch: bool = True) -> Tensor:
        """Every id's row, or -1. During a pass, `fetch` first brings keys from the whole table."""
        if self.active_pass is not None and fetch:
            self.active_pass.fetch(ids)
        if self.graphs.read_lease is not None and is_capturing(self.device):
            ids = ids._replace(plan=self.graphs.read_lease.gated(ids.plan))
        rows = torch.empty_like(ids.keys, dtype=torch.int32)
        self.kernels.find(self.raw, ids, rows)
        return rows

    def insert(
        self, ids: Ids, first_values: Callable[[], FirstValues] | None = None, fetch: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """Every id's row, and any rows that are new. On a GPU the latter are padded with -1."""
        if self.active_pass is not None and fetch:
            self.active_pass.fetch(ids)
        ids = self.gated(ids)
        rows = torch.empty_like(ids.keys, dtype=torch.int32)
        new = self.kernels.insert(self.raw, ids, rows, self.reserve, first_values, self.scratch)
        if new is not None and self.graphs.step is None:
            self._bound.record(self.raw.size, new.shape[0])
            self._listing = None
        return rows, new

    def erase(self, ids: Ids) -> Tensor:
        """Free the rows of one table's ids, and zero them in every column. Returns those rows."""
        if self.active_pass is not None:
            self.active_pass.erase(ids)
        size = len(self)
        rows = torch.empty_like(ids.keys, dtype=torch.int32)
        self.kernels.erase(self.raw, ids, rows)
        rows = rows[rows >= 0]
        if not len(rows):
            return rows
        self.graphs.revoke()
        top = max(self.raw.top, size)
        self.raw = self.raw._replace(free=_pushed(self.raw.free, top - size, rows), top=top)
        self._listing = None
        self.raw.size.sub_(len(rows))
        self._bound = SizeBound(size - len(rows))
        self.room -= len(rows)
        self.raw.entries.note_erased(len(rows))
        self.generation += 1
        for column in self.columns:
            column.clear(rows)
        return rows

    def keys_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's key and table id."""
        return self.keys.read(rows).view(-1), self.table_ids.read(rows).view(-1).int() - 1

    def keys_by_table(self, rows: Tensor) -> KeysByTable:
        """The keys of rows that are in use, for each table that has some."""
        ids, _ = self.mixed_ids(*self.keys_of(rows))
        assert ids.offsets is not None
        parts = ids.keys.split(ids.offsets.diff().tolist())
        return [(table_id, keys) for table_id, keys in enumerate(parts) if len(keys)]

    def _scan(self) -> Iterator[tuple[int, Tensor]]:
        """The stored table ids, a part at a time, each with the number of its first row."""
        self.check_not_staged()
        self.catch_up()
        start = 0
        for slab in self.table_ids.slabs:
            for part in slab.view(-1).split(CHUNK_ROWS):
                yield start, part
                start += len(part)

    def sizes(self) -> list[int]:
        """Each table's number of keys."""
        counts = sum(part.bincount(minlength=self.num_tables + 1) for _, part in self._scan())
        return counts[1:].tolist()  # type: ignore[index]

    def used_rows(self, where: RowFilter | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """In chunks, the rows of all tables and their table ids."""
        for start, part in self._scan():
            rows = part.nonzero().view(-1).int().add_(start)
            table_ids = part[rows - start].int() - 1
            chosen = slice(None) if where is None else where(rows, table_ids)
            yield rows[chosen], table_ids[chosen]

    def rows_by_table(self, where: RowFilter | None = None) -> dict[int, Tensor]:
        """The same rows, for each table that has some."""
        pieces = defaultdict(list)
        for rows, table_ids in self.used_rows(where):
            table_ids, order = table_ids.sort(stable=True)
            present, counts = table_ids.unique_consecutive(return_counts=True)
            parts = rows[order].split(counts.tolist())
            for table_id, part in zip(present.tolist(), parts, strict=True):
                pieces[table_id].append(part)
        return {table_id: torch.cat(parts) for table_id, parts in pieces.items()}

    def _parts_of(self, table_id: int) -> Iterator[Tensor]:
        """A table's rows, in parts of any length."""
        if self.num_tables <= _FEW_TABLES:
            for start, part in self._scan():
                yield (part == table_id + 1).nonzero().view(-1).int().add_(start)
            return
        # A scan for each of many tables would be quadratic, so they share one until keys change.
        # A replayed graph inserts without the host's knowing, which only the size shows.
        self.check_not_staged()
        size = len(self)
        listing = self._listing
        if listing is None or listing[0] != size:
            listing = self._listing = (size, self.rows_by_table())
        if table_id in listing[1]:
            yield from listing[1][table_id].split(CHUNK_ROWS)

    def chunks(self, table_id: int, size: int = CHUNK_ROWS) -> Iterator[Tensor]:
        """A table's rows, at most `size` at a time."""
        found = self.raw.free[:0]
        for rows in self._parts_of(table_id):
            found = torch.cat([found, rows])
            while len(found) >= size:
                yield found[:size].clone()  # A copy is aligned, as kernels expect.
                found = found[size:]
        yield found.clone()

    def rows_of(self, table_id: int) -> Tensor:
        return torch.cat(list(self.chunks(table_id)))

    def items(self, table_id: int) -> tuple[Tensor, Tensor]:
        """A table's keys in ascending order, and their rows."""
        rows = self.rows_of(table_id)
        keys, order = self.keys.read(rows).view(-1).sort()
        return keys, rows[order]
