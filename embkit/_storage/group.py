"""The pending gradients and counts of tables that are stepped together."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embkit_kernels.layout import Ids

from .._base import checks as check
from .._base.torch_internals import backward_pass_id, version_of
from .index import KeyIndex
from .sums import Entries, RowSums

_UNASSIGNED: Any = object()


class Unsummed(NamedTuple):
    """One backward's gradients, kept as they came so that a fused step can sum and apply them.

    They are not copied, so this notices when their owner changes them.
    """

    ids: Ids
    rows: Tensor
    upstream: Tensor
    fingerprint: tuple[Any, ...]

    def checked(self) -> tuple[Ids, Tensor, Tensor]:
        if _fingerprint(self.ids, self.upstream) != self.fingerprint:
            raise RuntimeError(
                "with fused=True, the gradient given to backward() and the batch's offsets are "
                "read by step(), but one was changed in place or handed to NumPy before that. "
                "Call zero_grad(), and from now on step first, pass a copy, or use fused=False"
            )
        return self.ids, self.rows, self.upstream


def _fingerprint(ids: Ids, upstream: Tensor) -> tuple[Any, ...]:
    offsets = None if ids.offsets is None else version_of(ids.offsets)
    return version_of(upstream), offsets, _is_shared_with_numpy(upstream)


def _is_shared_with_numpy(tensor: Tensor) -> bool:
    """torch would not see a write from there. It forbids resizing such memory, which tells."""
    return not tensor.untyped_storage().resizable()


class Handle(nn.Parameter):
    """Stands for a group's rows among an optimiser's parameters.

    `GradScaler` and clipping look for gradients in the `.grad` of those. Here it is the sums by
    row, which are worked out only when someone asks.
    """

    group: Any = None  # A weak reference, as the group holds its handle.

    @property
    def grad(self) -> Tensor | None:
        group = self.group and self.group()
        return None if group is None else group.shown_gradients()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if group := self.group and self.group():
            group.assign(value)


class Group:
    """What is pending for some tables that one optimiser steps together.

    Counts are kept apart from gradients, so that nothing scales or clips them.

    Attributes:
        has_gradients: whether a backward has come since the last step.
        unsummed: that backward, if it has been the only one and is waiting for a fused step.
        samples: how many were counted, if any lookup was.
    """

    def __init__(
        self, index: KeyIndex, table_ids: frozenset[int], handle: Handle, num_counters: int
    ) -> None:
        self.table_ids = table_ids
        self.handle = handle
        handle.group = weakref.ref(self)
        self.gradients = RowSums(index, handle.shape[1], torch.float32)
        self.counts = RowSums(index, num_counters, torch.float64)
        self._last_pass = -1
        self._samples_in_last_pass = 0
        self.clear()

    def clear(self, discarded: bool = False) -> None:
        self.gradients.clear(suspect=discarded)
        self.counts.clear(suspect=discarded)
        self.has_gradients = False
        self.unsummed: Unsummed | None = None
        self.samples: int | None = None
        self._shown: Tensor | None = None  # What `handle.grad` last gave out.
        self._assigned = _UNASSIGNED  # What a user has set `handle.grad` to since.
        self._overflow: Tensor | None = None  # NaN if any rank's gradient was not finite, or 0.

    def add_gradients(
        self, ids: Ids, rows: Tensor, upstream: Tensor, overflow: Tensor | None
    ) -> None:
        """Sum one backward's gradients by row."""
        self.follow_handle()
        self.sum_now()
        if overflow is not None:
            self._overflow = overflow if self._overflow is None else self._overflow + overflow
        self.gradients.add(ids, rows, upstream)
        self.has_gradients = True
        self._shown = None

    def keep_unsummed(self, ids: Ids, rows: Tensor, upstream: Tensor) -> None:
        """As `add_gradients`, but leave the summing to the step if that is safe."""
        self.follow_handle()
        if self.has_gradients or upstream.is_inference() or _is_shared_with_numpy(upstream):
            self.add_gradients(ids, rows, upstream, None)
            return
        if ids.weights is not None:  # They may be a parameter, which is stepped before the table.
            ids = ids._replace(weights=ids.weights.detach().clone())
        self.unsummed = Unsummed(ids, rows, upstream, _fingerprint(ids, upstream))
        self.has_gradients = True

    def sum_now(self) -> None:
        """Give up on a fused step, since someone needs the sums."""
        if self.unsummed is not None:
            self.gradients.add(*self.unsummed.checked())
            self.unsummed = None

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
        self.sum_now()
        if not self.gradients.is_merged:
            self._shown = None
        return self.gradients.merge()

    def shown_gradients(self) -> Tensor | None:
        """The value of `handle.grad`: a view of the sums, so that changes to it count."""
        if self._assigned is not _UNASSIGNED:
            return self._assigned
        if self.has_gradients and self._shown is None:
            self.sum_now()
            if self._overflow is None:
                _, self._shown = self.gradients.entries()
            else:
                # Every rank's GradScaler must see an overflow, so that all skip the same steps.
                self._shown = self.gradients.with_flag(self._overflow)
            # A parameter is shaped like its gradient, but this one needs no memory of its own.
            self.handle.data = self._shown.new_empty(()).expand_as(self._shown)
        return self._shown

    def assign(self, gradient: Tensor | None) -> None:
        """`handle.grad = gradient`. It takes effect at the next `follow_handle`."""
        if gradient is not None and self.has_gradients:
            self._assigned = _UNASSIGNED
            self.shown_gradients()
            check.shaped("grad", check.tensor("grad", gradient), self.handle.shape)
        self._assigned = gradient

    def follow_handle(self) -> None:
        """Obey a user who has set `handle.grad`: to None, or to other values."""
        gradient = self._assigned
        if gradient is _UNASSIGNED:
            return
        self._assigned = _UNASSIGNED
        if gradient is None or self._shown is None:
            self.clear(discarded=True)
        elif gradient is not self._shown:
            self._shown.copy_(gradient.detach())
