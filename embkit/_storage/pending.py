"""Gradients and counts between `backward()` and `step()`."""

import torch
from torch import Tensor

from embkit_kernels.layout import Ids
from embkit_kernels.workspace import Workspace, allocate

from .index import KeyIndex


class _Buffer:
    """Reused memory for (row, sum) entries. An entry of row -1 holds zeros."""

    def __init__(self, size: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.size = size
        self.rows = allocate(size, torch.int32, device).zero_()
        self.values = allocate(size * width, dtype, device).view(size, width)
        self._version = self.values._version

    def release(self, count: int, suspect: bool = False) -> None:
        # Scaling by infinity or NaN spoils padding. With a row number, it will be zeroed again.
        if suspect or self.values._version != self._version:
            self.rows[:count].clamp_(min=0)
            self._version = self.values._version


class Sums:
    """Sums by row. Each `add` appends an entry a distinct row; `merge` joins those of one row."""

    def __init__(self, index: KeyIndex, width: int, dtype: torch.dtype) -> None:
        self._index = index
        self._shape = (width, dtype, index.device)
        self._buffer = self._spare = _Buffer(0, *self._shape)
        self.count = 0
        self._merged = True

    def entries(self) -> tuple[Tensor, Tensor]:
        return self._buffer.rows[: self.count], self._buffer.values[: self.count]

    def add(self, ids: Ids, rows: Tensor, upstream: Tensor) -> None:
        if self.count + rows.shape[0] >= self._buffer.size:  # one entry stays free, for `flagged`
            old_rows, old_values = self.merge()
            if (needed := 2 * self.count + rows.shape[0] + 1) > self._buffer.size:
                self._buffer = _Buffer(needed + needed // 8, *self._shape)
                self._buffer.rows[: self.count] = old_rows
                self._buffer.values[: self.count] = old_values
                self._spare = _Buffer(0, *self._shape)
        rest = self._buffer.rows, self._buffer.values
        free = (rest[0][self.count :], rest[1][self.count :]) if self.count else rest
        added = self._index.kernels.reduce_gradients(
            ids, rows, upstream, *free, self._index.scratch
        )
        self.count, self._merged = self.count + added, not self.count

    def merge(self) -> tuple[Tensor, Tensor]:
        """The distinct rows, among padding, and their sums."""
        if not self._merged:
            if self._spare.size != self._buffer.size:
                self._spare = _Buffer(self._buffer.size, *self._shape)
            (rows, values) = self.entries()
            index = self._index
            target = self._spare
            arguments = (index.ids(rows, 0), rows, values.unsqueeze(1), target.rows, target.values)
            used = index.kernels.reduce_gradients(*arguments, index.scratch)
            self._buffer.release(self.count)
            self._buffer, self._spare, self._merged = target, self._buffer, True
            # The bound depends on timing, and the count on it decides the order of a norm's sum.
            exact = torch.are_deterministic_algorithms_enabled()
            self.count = min(used, (len(index) if exact else index.size_bound()) + 1)
        return self.entries()

    def flagged(self, flag: Tensor) -> Tensor:
        """The sums, and after them an entry that no step applies, filled with `flag`."""
        self._buffer.rows[self.count].zero_()  # not padding, so it will be overwritten
        self._buffer.values[self.count].copy_(flag)
        return self._buffer.values[: self.count + 1]

    def take(self, merged: tuple[Tensor, Tensor], table_ids: frozenset[int]) -> None:
        """Add those of another's entries that belong to these tables."""
        index = self._index
        rows, values = (part.to(index.device) for part in merged)
        owners = index.read(index.table_ids, rows).view(-1) - 1
        rows = torch.where(torch.isin(owners, owners.new_tensor(sorted(table_ids))), rows, -1)
        self.add(index.ids(rows, 0), rows, values.unsqueeze(1))

    def clear(self, suspect: bool) -> None:
        if self.count:
            self._buffer.release(self.count, suspect)
        if not Workspace.reuse:
            self._buffer = self._spare = _Buffer(0, *self._shape)
        self.count = 0
        self._merged = True

    @property
    def nbytes(self) -> int:
        return sum(b.rows.nbytes + b.values.nbytes for b in (self._buffer, self._spare))

    def forget(self, erased: Tensor) -> None:
        rows, values = self.entries()
        gone = torch.isin(rows, erased)
        rows.masked_fill_(gone, -1)
        values.masked_fill_(gone.unsqueeze(1), 0)


class Pending:
    """What the next step applies to the tables that one optimiser steps together.

    The gradients are `handle.grad`, where GradScaler and clipping find them. Counts are kept
    apart, so that neither scales them.
    """

    def __init__(
        self, index: KeyIndex, width: int, counters: int, table_ids: frozenset[int], handle: Tensor
    ) -> None:
        self.table_ids = table_ids
        self.handle = handle
        self.gradients = Sums(index, width, torch.float32)
        self.counts = Sums(index, counters, torch.float64)
        self.samples: int | None = None  # in the lookups that were counted, if any was
        self._exposed: Tensor | None = None
        self._overflow: Tensor | None = None  # NaN if any rank's gradient was not finite, or 0
        self._latest = (-1, 0)  # a backward pass, and its samples

    def __bool__(self) -> bool:
        """Whether a backward has come since the last step. Follows a replaced `handle.grad`."""
        if self.handle.grad is not self._exposed:
            if self.handle.grad is None or self._exposed is None:
                self.clear(discarded=True)
            else:
                self.handle.grad = self._exposed.copy_(self.handle.grad.detach())
        return self._exposed is not None

    def expose(self) -> None:
        """Point `handle.grad` at the gradients, after a change to them."""
        self._exposed = self.gradients.entries()[1]
        self.handle.grad = None
        if self._overflow is not None:  # so that every rank's GradScaler skips the same steps
            self._exposed = self.gradients.flagged(self._overflow)
        # A tensor must be shaped like its gradient, but needs no memory of its own.
        self.handle.data = self._exposed.new_empty(()).expand_as(self._exposed)
        self.handle.grad = self._exposed

    def add(self, ids: Ids, rows: Tensor, upstream: Tensor, overflow: Tensor | None) -> None:
        bool(self)
        if overflow is not None:
            self._overflow = overflow if self._overflow is None else self._overflow + overflow
        self.gradients.add(ids, rows, upstream)
        self.expose()

    def count_samples(self, samples: int) -> None:
        """Lookups that meet in one backward pass are of the same samples; passes add up."""
        task = torch._C._current_graph_task_id()
        counted = self._latest[1] if self._latest[0] == task else 0
        self.samples = (self.samples or 0) + max(samples - counted, 0)
        self._latest = (task, max(samples, counted))

    def merge(self) -> tuple[Tensor, Tensor]:
        if self and not self.gradients._merged:
            self.gradients.merge()
            self.expose()
        return self.gradients.entries()

    def clear(self, discarded: bool = False) -> None:
        self.gradients.clear(discarded)
        self.counts.clear(discarded)
        self.handle.grad = self._exposed = self._overflow = self.samples = None

    def forget(self, erased: Tensor) -> None:
        """Drop the entries of erased rows, which other keys may be given next."""
        if self:
            self.gradients.forget(erased)
            self.counts.forget(erased)
