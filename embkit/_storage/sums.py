"""Sums by row, of gradients or of counts, in memory that is reused from step to step."""

import torch
from torch import Tensor

from embkit_kernels.layout import Ids
from embkit_kernels.workspace import allocate

from .._base.torch_internals import version_of
from .index import KeyIndex

Entries = tuple[Tensor, Tensor]
"""Rows `[n]` and their sums `[n, width]`. An entry of row -1 is padding, and holds zeros.

A GPU leaves padding because the host cannot learn the number of distinct rows without a stall.
"""


class _Buffer:
    def __init__(self, size: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.size = size
        self.rows = allocate(size, torch.int32, device).zero_()
        self.values = allocate(size * width, dtype, device).view(size, width)
        self._seen_version = version_of(self.values)

    def release(self, count: int, suspect: bool = False) -> None:
        """Be done with the first entries. `suspect` says that they may have been written to."""
        # Kernels trust padding to be zero still, but scaling by infinity or NaN spoils it.
        # So give padding row 0, as a kernel writes afresh every entry that has a row.
        if suspect or version_of(self.values) != self._seen_version:
            self.rows[:count].clamp_(min=0)
            self._seen_version = version_of(self.values)


class RowSums:
    """Each `add` appends an entry for each distinct row. `merge` joins the entries of one row."""

    def __init__(self, index: KeyIndex, width: int, dtype: torch.dtype) -> None:
        self._index = index
        self._layout = (width, dtype, index.device)
        self._buffer = _Buffer(0, *self._layout)
        self._spare = self._buffer  # A merge cannot work in place.
        self.count = 0
        self.is_merged = True

    def entries(self) -> Entries:
        return self._buffer.rows[: self.count], self._buffer.values[: self.count]

    def _make_room(self, more: int) -> None:
        if self.count + more < self._buffer.size:  # One entry stays free, for `with_flag`.
            return
        rows, values = self.merge()
        needed = 2 * self.count + more + 1
        if needed > self._buffer.size:
            self._buffer = _Buffer(needed + needed // 8, *self._layout)
            self._buffer.rows[: self.count] = rows
            self._buffer.values[: self.count] = values
            self._spare = _Buffer(0, *self._layout)

    def add(self, ids: Ids, rows: Tensor, upstream: Tensor) -> None:
        """Give each id's row what `upstream`, `[B, columns, width]`, has for the id's bag."""
        self._make_room(rows.shape[0])
        out_rows = self._buffer.rows
        out = self._buffer.values
        if self.count:
            out_rows = out_rows[self.count :]
            out = out[self.count :]
        index = self._index
        added = index.kernels.reduce_gradients(ids, rows, upstream, out_rows, out, index.scratch)
        self.is_merged = self.count == 0
        self.count += added

    def add_entries(self, entries: Entries, table_ids: frozenset[int]) -> None:
        """Add those of another's entries that belong to these tables."""
        index = self._index
        rows, values = (part.to(index.device) for part in entries)
        tables = index.table_ids.read(rows).view(-1) - 1
        wanted = torch.isin(tables, tables.new_tensor(sorted(table_ids)))
        rows = torch.where(wanted, rows, -1)
        self.add(index.ids(rows, 0), rows, values.unsqueeze(1))

    def merge(self) -> Entries:
        """The entries, with no row twice."""
        if self.is_merged:
            return self.entries()
        if self._spare.size != self._buffer.size:
            self._spare = _Buffer(self._buffer.size, *self._layout)
        index = self._index
        target = self._spare
        rows, values = self.entries()
        # To the kernel, each entry is a bag of one id.
        used = index.kernels.reduce_gradients(
            index.ids(rows, 0), rows, values.unsqueeze(1), target.rows, target.values, index.scratch
        )
        self._buffer.release(self.count)
        self._buffer, self._spare = target, self._buffer
        self.is_merged = True
        # No more rows than keys can be distinct, so the rest is padding. The bound on the keys
        # depends on timing, and the padding that it leaves changes the order of a norm's sum.
        if not torch.are_deterministic_algorithms_enabled():
            self.count = min(used, 1 + index.size_bound())
        elif index.graphs.lease is None:
            self.count = min(used, 1 + len(index))
        else:  # A step that may be captured cannot ask.
            self.count = used
        return self.entries()

    def with_flag(self, flag: Tensor) -> Tensor:
        """The sums, and after them one more entry, filled with `flag`, that no step applies."""
        self._buffer.rows[self.count].zero_()  # It is not padding, so it will be written afresh.
        self._buffer.values[self.count].copy_(flag)
        return self._buffer.values[: self.count + 1]

    def forget(self, erased: Tensor) -> None:
        """Turn the entries of erased rows into padding."""
        rows, values = self.entries()
        gone = torch.isin(rows, erased)
        rows.masked_fill_(gone, -1)
        values.masked_fill_(gone.unsqueeze(1), 0)

    def clear(self, suspect: bool) -> None:
        if self.count:
            self._buffer.release(self.count, suspect)
        self.count = 0
        self.is_merged = True

    def buffers(self) -> list[Tensor]:
        return [part for each in (self._buffer, self._spare) for part in (each.rows, each.values)]
