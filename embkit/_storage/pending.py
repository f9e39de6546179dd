"""Gradients and counts between `backward()` and `step()`."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import Ids

from .._base.torch_internals import backward_pass_id
from .index import KeyIndex, Slots
from .sums import Entries, RowSums


class BagGradients(NamedTuple):
    """What one backward has for each bag. Every id's row is to get its bag's part of `upstream`."""

    slots: Slots
    ids: Ids
    rows: Tensor
    upstream: Tensor  # [B, output columns, width]

    def of_tables(self, index: KeyIndex, table_ids: frozenset[int]) -> tuple[Ids, Tensor, Tensor]:
        """The arguments of a sum by row that passes over all other tables."""
        ids = self.ids._replace(plan=index.plan(self.slots, table_ids))
        return ids, self.rows, self.upstream


class Group:
    """What is pending for some tables that one optimiser steps together.

    `GradScaler` and clipping look for gradients in the `.grad` of an optimiser's parameters. Rows
    are not parameters, so a *handle* stands in: a tensor whose `.grad` is the sums by row.
    Counts are kept apart, so that neither tool scales them.
    """

    def __init__(
        self, index: KeyIndex, table_ids: frozenset[int], handle: Tensor, num_counters: int
    ) -> None:
        self.table_ids = table_ids
        self.handle = handle
        self.gradients = RowSums(index, handle.shape[1], torch.float32)
        self.counts = RowSums(index, num_counters, torch.float64)
        self.samples: int | None = None  # How many were counted, if any lookup was.
        self._exposed: Tensor | None = None  # What `handle.grad` was last set to.
        self._overflow: Tensor | None = None  # NaN if any rank's gradient was not finite, or 0.
        self._last_pass = -1
        self._samples_in_last_pass = 0

    @property
    def has_gradients(self) -> bool:
        """Whether a backward has come since the last step."""
        return self.handle.grad is not None

    def follow_handle(self) -> None:
        """Obey a user who has set `handle.grad`: to None, or to other values."""
        gradient = self.handle.grad
        if gradient is self._exposed:
            return
        if gradient is None or self._exposed is None:
            self.clear(discarded=True)
        else:
            self.handle.grad = self._exposed.copy_(gradient.detach())

    def expose(self) -> None:
        """Point `handle.grad` at the gradients, after a change to them."""
        if self._overflow is None:
            _, self._exposed = self.gradients.entries()
        else:
            # Every rank's GradScaler must see an overflow, so that all skip the same steps.
            self._exposed = self.gradients.with_flag(self._overflow)
        # A tensor must be shaped like its gradient, but needs no memory of its own.
        self.handle.grad = None
        self.handle.data = self._exposed.new_empty(()).expand_as(self._exposed)
        self.handle.grad = self._exposed

    def add_gradients(
        self, ids: Ids, rows: Tensor, upstream: Tensor, overflow: Tensor | None
    ) -> None:
        self.follow_handle()
        if overflow is not None:
            self._overflow = overflow if self._overflow is None else self._overflow + overflow
        self.gradients.add(ids, rows, upstream)
        self.expose()

    def add_counts(self, ids: Ids, rows: Tensor, events: Tensor, samples: int) -> None:
        self.counts.add(ids, rows, events)
        # Lookups that meet in one backward pass are of the same samples. Separate passes add up.
        if backward_pass_id() != self._last_pass:
            self._last_pass = backward_pass_id()
            self._samples_in_last_pass = 0
        more = max(samples - self._samples_in_last_pass, 0)
        self._samples_in_last_pass += more
        self.samples = (self.samples or 0) + more

    def summed_gradients(self) -> Entries:
        """One entry for each distinct row."""
        if not self.gradients.is_merged:
            self.gradients.merge()
            self.expose()
        return self.gradients.entries()

    def clear(self, discarded: bool = False) -> None:
        self.gradients.clear(suspect=discarded)
        self.counts.clear(suspect=discarded)
        self.handle.grad = None
        self.samples = None
        self._exposed = None
        self._overflow = None


class Snapshot(NamedTuple):
    """A group's contents, to be carried into new groups."""

    table_ids: frozenset[int]
    gradients: Entries
    counts: Entries
    samples: int | None


class Hold:
    """Marks a lookup's rows as awaiting their gradient, for as long as someone keeps it."""

    def __init__(self, rows: Tensor, generation: int) -> None:
        self.rows = rows
        self.generation = generation


class Pending:
    """All that is pending for a store, in groups. There is one until optimisers split it."""

    def __init__(self, index: KeyIndex, dim: int, num_counters: int) -> None:
        self._index = index
        self._num_counters = num_counters
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        with torch.inference_mode(False):
            # One for each table, so that any choice of tables has one. A group uses its first.
            self.handles = [
                torch.empty(0, dim, dtype=torch.float32, device=index.device)
                for _ in range(index.num_tables)
            ]
        self.regroup([frozenset(range(index.num_tables))], [])

    def groups_of(self, table_ids: frozenset[int]) -> list[Group]:
        """The groups that hold exactly these tables between them."""
        # Two optimisers may each own some of a bag's tables. Keep their gradients apart,
        # so that one's step leaves the other's untouched.
        inside = [group.table_ids & table_ids for group in self.groups]
        outside = [group.table_ids - table_ids for group in self.groups]
        if any(these and others for these, others in zip(inside, outside, strict=True)):
            self.regroup([part for part in inside + outside if part], self.snapshots())
        return [group for group in self.groups if group.table_ids <= table_ids]

    def with_gradients(self, table_ids: frozenset[int] | None = None) -> list[Group]:
        """The groups, of these tables or of all, that a step would now apply."""
        groups = self.groups if table_ids is None else self.groups_of(table_ids)
        for group in groups:
            group.follow_handle()
        return [group for group in groups if group.has_gradients]

    def discard(self, table_ids: frozenset[int]) -> None:
        for group in self.groups_of(table_ids):
            group.clear(discarded=True)

    def snapshots(self) -> list[Snapshot]:
        return [
            Snapshot(group.table_ids, group.summed_gradients(), group.counts.merge(), group.samples)
            for group in self.with_gradients()
        ]

    def regroup(self, parts: list[frozenset[int]], snapshots: list[Snapshot]) -> None:
        """Make a new group for each part, on the index's device, and fill it from `snapshots`."""
        for handle in self.handles:
            handle.grad = None
        self.groups = [
            Group(self._index, part, self.handles[min(part)], self._num_counters) for part in parts
        ]
        for old in snapshots:
            for group in self.groups:
                if not group.table_ids <= old.table_ids:
                    continue
                group.gradients.add_entries(old.gradients, group.table_ids)
                group.expose()
                if old.samples is not None:
                    group.counts.add_entries(old.counts, group.table_ids)
                    group.samples = old.samples

    def forget(self, erased: Tensor) -> None:
        """Drop the entries of erased rows, which other keys may be given next."""
        for group in self.with_gradients():
            group.gradients.forget(erased)
            group.counts.forget(erased)

    def hold(self, rows: Tensor) -> Hold:
        hold = Hold(rows, self._index.generation)
        self._holds.add(hold)
        return hold

    def awaited_rows(self) -> Iterator[Tensor]:
        """The rows that have a pending gradient or count, or await a backward; padded with -1."""
        for group in self.with_gradients():
            yield group.gradients.entries()[0]
            yield group.counts.entries()[0]
        for hold in self._holds:
            if hold.generation == self._index.generation:
                yield hold.rows

    @property
    def nbytes(self) -> int:
        return sum(group.gradients.nbytes + group.counts.nbytes for group in self.groups)
