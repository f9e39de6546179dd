"""The pending gradients and counts of tables that are stepped together."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embkit_kernels.layout import Ids

from .._base import checks as check
from .._base.locks import writes
from .._base.saved_tensors import Form, check_form, form_of
from .._base.torch_internals import backward_pass_id, has_alias, version_of
from .index import KeyIndex
from .sums import Entries, RowSums

_UNASSIGNED: Any = object()


class Unsummed(NamedTuple):
    """One backward's gradients, kept as they came so that a fused step can sum and apply them.

    `upstream` is not copied, so this notices when its owner changes it.
    """

    ids: Ids
    rows: Tensor
    upstream: Tensor
    version: int
    form: Form

    def checked(self) -> tuple[Ids, Tensor, Tensor]:
        if version_of(self.upstream) != self.version or _is_shared_with_numpy(self.upstream):
            raise RuntimeError(
                "with fused=True, the gradient given to backward() is read by step(), but it was "
                "changed in place or handed to NumPy before that. Call zero_grad(), and from now "
                "on step first, pass a copy, or use fused=False"
            )
        check_form("the gradient given to backward()", self.upstream, self.form)
        return self.ids, self.rows, self.upstream


def _is_shared_with_numpy(tensor: Tensor) -> bool:
    """torch would not see a write from there. It forbids resizing such memory, which tells."""
    return not tensor.untyped_storage().resizable()


class Handle(nn.Parameter):
    """Stands for a group's rows among an optimiser's parameters.

    `GradScaler` and clipping look for gradients in the `.grad` of those. Here it is the sums by
    row, which for a fused step are worked out only if someone asks.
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

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    # A copy belongs to no group, so it is an ordinary tensor.
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        gradient = self.grad
        copy = self.detach().clone()
        copy.grad = None if gradient is None else gradient.clone()
        return copy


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
        self._index = index
        self._table_lock = index._table_lock
        self.table_ids = table_ids
        self.handle = handle
        handle.group = weakref.ref(self)
        self.gradients = RowSums(index, handle.shape[1], torch.float32)
        self.counts = RowSums(index, num_counters, torch.float64)
        self._last_pass = -1
        self._samples_in_last_pass = 0
        self.clear()

    @property
    def is_clear(self) -> bool:
        return not self.has_gradients and self._assigned is _UNASSIGNED

    def clear(self, discarded: bool = False) -> None:
        self.gradients.clear(suspect=discarded)
        self.counts.clear(suspect=discarded)
        self.has_gradients = False
        self.unsummed: Unsummed | None = None
        self.samples: int | None = None
        self._shown: Tensor | None = None  # The sums, as `handle.grad` shows them.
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
        self.show()

    def keep_unsummed(
        self, ids: Ids, rows: Tensor, upstream: Tensor, overflow: Tensor | None
    ) -> None:
        """As `add_gradients`, but leave the summing to the step if that is safe."""
        self.follow_handle()
        if self.has_gradients or upstream.is_inference() or _is_shared_with_numpy(upstream):
            self.add_gradients(ids, rows, upstream, overflow)
            return
        self._overflow = overflow
        # A loader may reuse the offsets, and another optimiser's step may change the weights.
        ids = self._index.kernels.detach_ids(ids, rows, upstream, self._index.scratch)
        self.unsummed = Unsummed(ids, rows, upstream, version_of(upstream), form_of(upstream))
        self.has_gradients = True

    def sum_if_aliased(self) -> None:
        """Autograd may have made that memory a parameter's `.grad`, which gets unscaled unseen."""
        unsummed = self.unsummed
        if unsummed is not None and has_alias(unsummed.upstream):
            self._table_lock.write(self.sum_now)

    def sum_now(self) -> None:
        """Give up on a fused step, since someone needs the sums."""
        if self.unsummed is not None:
            self.gradients.add(*self.unsummed.checked())
            self.unsummed = None
            self.show()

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
            self.gradients.merge()
            self.show()
        return self.gradients.entries()

    def show(self) -> None:
        """Make `handle.grad` a view of the sums, after a change to them."""
        self.has_gradients = True
        if self._overflow is None:
            _, self._shown = self.gradients.entries()
        else:
            # Every rank's GradScaler must see an overflow, so that all skip the same steps.
            self._shown = self.gradients.with_flag(self._overflow)
        # A parameter is shaped like its gradient, but this one needs no memory of its own.
        self.handle.data = self._shown.new_empty(()).expand_as(self._shown)

    @writes
    def shown_gradients(self) -> Tensor | None:
        if self._assigned is not _UNASSIGNED:
            return self._assigned
        self.sum_now()
        return self._shown

    @writes
    def assign(self, gradient: Tensor | None) -> None:
        """`handle.grad = gradient`. It takes effect at the next `follow_handle`."""
        if gradient is not None and self.has_gradients:
            self.sum_now()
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
