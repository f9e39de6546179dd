"""Gradients between `backward()` and `step()`."""

import torch
from torch import Tensor

from embkit_kernels.layout import Ids

from .column import zeros
from .index import KeyIndex


class _Buffer:
    """Reused memory for (row, gradient) entries. An entry of row -1 holds zeros."""

    def __init__(self, size: int, width: int, device: torch.device) -> None:
        self.rows = zeros(size, torch.int32, device).fill_(-1)
        self.values = zeros(size * width, torch.float32, device).view(size, width)
        self._version = self.values._version

    def release(self, count: int, suspect: bool = False) -> None:
        # Scaling by infinity or NaN spoils padding. With a row number, it will be zeroed again.
        if suspect or self.values._version != self._version:
            self.rows[:count].clamp_(min=0)
            self._version = self.values._version


class Pending:
    """The gradients of the spaces that one optimiser steps together.

    Each backward appends one entry a distinct row, and `merge` sums entries that share a row.
    The gradients are `handle.grad`, where GradScaler and clipping find them.
    """

    def __init__(self, index: KeyIndex, width: int, spaces: frozenset[int], handle: Tensor) -> None:
        self.spaces, self.handle = spaces, handle
        self._index, self._width = index, width
        self._buffer = self._spare = _Buffer(0, width, index.device)
        self._exposed: Tensor | None = None
        self._count, self._merged = 0, True

    def __bool__(self) -> bool:
        """Whether a backward has come since the last step. Follows a replaced `handle.grad`."""
        if self.handle.grad is not self._exposed:
            if self.handle.grad is None or self._exposed is None:
                self.clear(discarded=True)
            else:
                self.handle.grad = self._exposed.copy_(self.handle.grad.detach())
        return self._exposed is not None

    def _expose(self, count: int) -> None:
        self._count, self._exposed = count, self._buffer.values[:count]
        self.handle.grad = None
        # A tensor must be shaped like its gradient, but needs no memory of its own.
        self.handle.data = self._exposed.new_empty(()).expand(count, self._width)
        self.handle.grad = self._exposed

    def add(self, ids: Ids, rows: Tensor, upstream: Tensor) -> None:
        first, length = not self, rows.shape[0]
        if self._count + length > self._buffer.rows.shape[0]:
            self.merge()
            if (needed := 2 * self._count + length) > self._buffer.rows.shape[0]:
                old, count = self._buffer, self._count
                self._buffer = _Buffer(needed + needed // 8, self._width, rows.device)
                self._buffer.rows[:count] = old.rows[:count]
                self._buffer.values[:count] = old.values[:count]
                self._spare = _Buffer(0, self._width, rows.device)
        free = (self._buffer.rows[self._count :], self._buffer.values[self._count :])
        added = self._index.kernels.reduce_gradients(ids, rows, upstream, *free)
        self._merged = first
        self._expose(self._count + added)

    def add_entries(self, rows: Tensor, values: Tensor) -> None:
        self.add(self._index.ids(rows, 0), rows, values.unsqueeze(1))

    def merge(self) -> tuple[Tensor, Tensor]:
        """The distinct rows, among padding, and their gradients."""
        if self and not self._merged:
            source, count = self._buffer, self._count
            if self._spare.rows.shape != source.rows.shape:
                self._spare = _Buffer(source.rows.shape[0], self._width, source.rows.device)
            rows, target = source.rows[:count], self._spare
            used = self._index.kernels.reduce_gradients(
                self._index.ids(rows, 0),
                rows,
                source.values.unsqueeze(1),
                target.rows,
                target.values,
            )
            source.release(count)
            self._buffer, self._spare, self._merged = target, source, True
            self._expose(min(used, self._index.size_bound() + 1))
        return self._buffer.rows[: self._count], self._buffer.values[: self._count]

    def clear(self, discarded: bool = False) -> None:
        if self._count:
            self._buffer.release(self._count, discarded)
        self.handle.grad = self._exposed = None
        self._count, self._merged = 0, True

    def forget(self, erased: Tensor) -> None:
        """Drop the gradients of erased rows, which other keys may be given next."""
        if self:
            rows = self._buffer.rows[: self._count]
            gone = torch.isin(rows, erased)
            rows.masked_fill_(gone, -1)
            self._buffer.values[: self._count].masked_fill_(gone.unsqueeze(1), 0)
