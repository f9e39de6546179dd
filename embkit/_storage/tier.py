"""A pass over a tiered table: a small index on the device stands in for the whole one.

The two swap their contents, so whoever holds the index or a column follows without knowing.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from embkit_kernels.layout import TABLE_ID, Ids

from .column import Column
from .index import KeyIndex

T = TypeVar("T")
_CHUNK_ROWS = 1 << 17
# What makes an index the object that others hold. The rest of its attributes are its contents.
_IDENTITY = {"keys", "table_ids", "columns", "active_pass", "generation", "graphs", "_table_lock"}


class Tier(NamedTuple):
    """The options of `embkit.tier`."""

    device: torch.device  # where passes run
    folder: Path | None
    pass_size: int

    def where_possible(self, fallback: torch.device) -> "Tier":
        """For a pickle on another machine: a GPU or folder that is gone must not lock rows in."""
        gpu_is_gone = self.device.type == "cuda" and self.device.index >= torch.cuda.device_count()
        folder = self.folder if self.folder and self.folder.is_dir() else None
        return Tier(fallback if gpu_is_gone else self.device, folder, self.pass_size)


class Gathered(NamedTuple):
    """Some rows of the whole table, and their values, which were read ahead of their pass."""

    rows: Tensor
    values: dict[Column, Tensor]


def rows_named(index: KeyIndex, keys: Tensor, table_ids: Tensor) -> Tensor:
    """The distinct rows of those of these keys that exist."""
    rows = index.find(index.mixed_ids(keys, table_ids)[0])
    return rows[rows >= 0].unique()


class Pass:
    """Until `end`, `index` holds only the rows fetched from the whole table, and new ones.

    Attributes:
        version: the store's, when the pass began.
    """

    def __init__(self, index: KeyIndex, device: torch.device, version: int) -> None:
        self.version = version
        self._staged = index
        self._whole = KeyIndex(index.num_tables, 0, device)  # It is empty until the swap.
        self._staged_columns = [c for c in index.columns if c not in (index.keys, index.table_ids)]
        self._whole_columns = [
            self._whole.add_column(column.width, column.dtype) for column in self._staged_columns
        ]
        self._num_fetched = 0  # These keys are in both indexes.
        self._written = index.raw.free.new_empty(0)  # The whole table's rows that it has changed.
        self._swap_contents()
        index.active_pass = self
        index.generation += 1

    def _swap_contents(self) -> None:
        staged = self._staged
        whole = self._whole
        staged.keys.swap_contents(whole.keys)
        staged.table_ids.swap_contents(whole.table_ids)
        for one, other in zip(self._staged_columns, self._whole_columns, strict=True):
            one.swap_contents(other)
        for name in vars(staged).keys() - _IDENTITY:
            vars(staged)[name], vars(whole)[name] = vars(whole)[name], vars(staged)[name]

    def __len__(self) -> int:
        return len(self._whole) + len(self._staged) - self._num_fetched

    def _bring(self, rows: Tensor, values: list[Tensor]) -> None:
        """Insert rows of the whole table, given their values in each column."""
        ids, order = self._staged.mixed_ids(*self._whole.keys_of(rows))
        # Copy before inserting, so that running out of memory leaves no key without its row.
        values = [value.to(self._staged.device)[order] for value in values]
        new_rows, _ = self._staged.insert(ids, fetch=False)
        for column, value in zip(self._staged_columns, values, strict=True):
            column.write(new_rows, value)
        self._num_fetched += len(rows)

    def _write_back(self) -> None:
        staged = self._staged
        used = staged.table_ids.head(staged.top).view(-1) > 0
        for chunk in used.nonzero().view(-1).int().split(_CHUNK_ROWS):
            ids, order = self._whole.mixed_ids(*staged.keys_of(chunk))
            chunk = chunk[order.to(chunk.device)]
            values = [column.read(chunk).cpu() for column in self._staged_columns]
            rows, _ = self._whole.insert(ids)
            for column, value in zip(self._whole_columns, values, strict=True):
                column.write(rows, value)
            self._written = torch.cat([self._written, rows])
        self._written = self._written.unique()
        self._num_fetched = len(staged)

    def stage(self, rows: Tensor) -> None:
        """Bring distinct rows of the whole table, but for those that are here already."""
        if self._num_fetched:
            ids, order = self._staged.mixed_ids(*self._whole.keys_of(rows))
            absent = self._staged.find(ids, fetch=False) < 0
            rows = rows[order[absent].cpu()]
        self._staged.reserve(len(rows))
        for chunk in rows.split(_CHUNK_ROWS):
            self._bring(chunk, [column.read(chunk) for column in self._whole_columns])

    def _read(self, function: Callable[..., T], *arguments: Tensor) -> T:
        """For another thread, which Ctrl-C may leave running after the pass has ended."""

        def if_active() -> T:
            if self._staged.active_pass is not self:
                raise RuntimeError("the pass has ended")
            return function(*arguments)

        return self._staged._table_lock.read(if_active)

    def _whole_rows(self, keys: Tensor, table_ids: Tensor) -> Tensor:
        return rows_named(self._whole, keys, table_ids)

    def gather(self, keys: Tensor, table_ids: Tensor) -> list[Gathered]:
        """Read the next pass's rows into host memory. Another thread may do so during this one."""
        pieces = zip(keys.split(_CHUNK_ROWS), table_ids.split(_CHUNK_ROWS), strict=True)
        rows = torch.cat([self._read(self._whole_rows, *piece) for piece in pieces]).unique()
        # Reading is what takes long. It needs no lock, since a column's memory never moves, and a
        # row that is written meanwhile will be read again.
        sources = self._read(lambda: [copy.copy(column) for column in self._whole_columns])
        pairs = list(zip(self._staged_columns, sources, strict=True))
        return [
            Gathered(chunk, {column: source.read(chunk) for column, source in pairs})
            for chunk in rows.split(_CHUNK_ROWS)
        ]

    def stage_gathered(self, parts: list[Gathered], previous: "Pass") -> None:
        """Start with what the previous pass gathered, apart from what it then changed or erased."""
        self._staged.reserve(sum(len(part.rows) for part in parts))
        while parts:
            rows, values = parts.pop()
            is_used = self._whole.table_ids.read(rows).view(-1) > 0
            outdated = torch.isin(rows, previous._written).nonzero().view(-1)
            current = [values[column] for column in self._staged_columns]
            for value, source in zip(current, self._whole_columns, strict=True):
                value[outdated] = source.read(rows[outdated])
            if not is_used.all():
                rows, *current = (each[is_used] for each in (rows, *current))
            self._bring(rows, current)

    def fetch(self, ids: Ids) -> None:
        """Stage what a lookup would otherwise miss. This stalls a GPU."""
        absent = self._staged.find(ids, fetch=False) < 0
        if ids.mask is not None:
            absent &= ids.mask
        positions = absent.nonzero().view(-1)
        if not len(positions):
            return
        slots = torch.zeros_like(positions)
        if ids.offsets is not None:
            slot_ends = ids.offsets[:: ids.batch_size][1:-1].contiguous()
            slots = torch.searchsorted(slot_ends, positions, right=True)
        table_ids = ids.plan[slots, TABLE_ID]
        used = table_ids >= 0
        wanted, _ = self._whole.mixed_ids(ids.keys[positions][used], table_ids[used])
        found = self._whole.find(wanted)
        self.stage(found[found >= 0].unique())
        # Make room for whatever may be inserted next, so that writing back cannot run out of it.
        num_new = len(self._staged) - self._num_fetched
        self._whole.reserve(num_new + int((found < 0).sum()))

    def erase(self, ids: Ids) -> None:
        self.fetch(ids)
        table_id = int(ids.plan[0, TABLE_ID])
        erased = self._whole.erase(self._whole.ids(ids.keys.cpu(), table_id))
        self._num_fetched -= len(erased)

    @contextlib.contextmanager
    def paused(self, awaited: list[Tensor]) -> Iterator[list[Tensor]]:
        """Let the index hold the whole table, up to date, for reading. Gives those rows there."""
        staged = self._staged
        self._write_back()
        rows = [rows_named(self._whole, *staged.keys_of(each[each >= 0])) for each in awaited]
        staged.active_pass = None
        self._swap_contents()
        try:
            yield rows
        finally:
            self._swap_contents()
            staged.active_pass = self

    def end(self, version: int) -> None:
        """Write back if the store has changed, and let the index hold the whole table again."""
        staged = self._staged
        if version != self.version or len(staged) > self._num_fetched:
            self._write_back()
        staged.active_pass = None
        self._swap_contents()
        staged.generation += 1
        del self._whole, self._whole_columns  # They now hold the pass's memory on the device.
