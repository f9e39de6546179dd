"""Gradients and counts between `backward()` and `step()`."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import Ids

from .._base.guards import eager
from .._base.locks import writes
from .group import Group, Handle
from .index import KeyIndex, Slots
from .sums import Entries


class BagGradients(NamedTuple):
    """What one backward has for each bag. Every id's row is to get its bag's part of `upstream`."""

    slots: Slots
    ids: Ids
    rows: Tensor
    upstream: Tensor  # [B, output columns, width]

    def of_tables(self, index: KeyIndex, table_ids: frozenset[int]) -> tuple[Ids, Tensor, Tensor]:
        """The arguments of a sum by row that passes over all other tables."""
        plan = index.plan(self.slots, table_ids)
        ids = self.ids if plan is self.ids.plan else self.ids._replace(plan=plan)
        return index.gated(ids), self.rows, self.upstream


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
    """All that is pending for a store, in groups. There is one until optimisers split it.

    Attributes:
        fused: the tables whose newest optimiser takes fused steps.
    """

    def __init__(self, index: KeyIndex, dim: int, num_counters: int) -> None:
        self._index = index
        self._table_lock = index._table_lock
        self._num_counters = num_counters
        self.fused: frozenset[int] = frozenset()
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        with torch.inference_mode(False):
            # One for each table, so that any choice of tables has one. A group uses its first.
            self.handles = [
                Handle(torch.empty(0, dim, dtype=torch.float32, device=index.device), False)
                for _ in range(index.num_tables)
            ]
        self.regroup([frozenset(range(index.num_tables))], [])

    def groups_of(self, table_ids: frozenset[int]) -> list[Group]:
        """The groups that hold exactly these tables between them."""
        if len(self.groups) == 1 and self.groups[0].table_ids == table_ids:
            return self.groups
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
        # A step has usually cleared everything, and looking is quicker than taking the lock.
        for group in self.groups:
            if not group.is_clear:
                self._discard(table_ids)
                return

    @eager
    @writes
    def _discard(self, table_ids: frozenset[int]) -> None:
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
            handle.group = None
        self.groups = [
            Group(self._index, part, self.handles[min(part)], self._num_counters) for part in parts
        ]
        for old in snapshots:
            for group in self.groups:
                if not group.table_ids <= old.table_ids:
                    continue
                group.gradients.add_entries(old.gradients, group.table_ids)
                group.show()
                if old.samples is not None:
                    group.counts.add_entries(old.counts, group.table_ids)
                    group.samples = old.samples

    def forget(self, erased: Tensor) -> None:
        """Drop the summed entries of erased rows, which other keys may be given next."""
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
            yield group.unsummed.rows if group.unsummed else group.gradients.entries()[0]
            yield group.counts.entries()[0]
        for hold in self._holds:
            if hold.generation == self._index.generation:
                yield hold.rows

    def buffers(self) -> list[Tensor]:
        sums = [each for group in self.groups for each in (group.gradients, group.counts)]
        return [buffer for each in sums for buffer in each.buffers()]
