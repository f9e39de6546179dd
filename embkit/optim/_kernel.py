"""Optimisers whose rule is built into the `update` kernel."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from embkit_kernels.layout import Number, RowUpdate, Update

from .._base import checks as check
from .._nn.module import stores_in
from .._storage.step import Apply, Step, kernel_update
from .._storage.store import Store
from ._base import SparseOptimizer
from ._dense import NOT_TIERED, update_every_row


class KernelOptimizer(SparseOptimizer):
    _CAN_FUSE = True
    _lazy = True  # Like `_fused`, this is not a setting, so that loading never changes it.

    def _set_lazy(self, lazy: bool, module: nn.Module) -> None:
        """Call this after `_set_flags`."""
        check.choice("lazy", lazy, (False, True))
        if not lazy and self._capturable:
            raise ValueError("lazy=False needs the host to list the rows, so it is not capturable")
        if not lazy and any(store.tier for store in stores_in(module)):
            raise ValueError(NOT_TIERED)
        self._lazy = lazy

    def _attach(self, stores: Mapping[Store, frozenset[int]], settings: dict[str, Any]) -> None:
        super()._attach(stores, settings)
        for state in self._states.values():
            state.is_lazy = self._lazy

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"]["_lazy"] = self._lazy
        return state

    def _kernel_settings(self, settings: dict[str, Any], lr: Number, step: Step) -> Update:
        """The rule and its numbers. `lr` and `step.number` may be tensors, and must not be read."""
        raise NotImplementedError

    def _prepare(self, step: Step) -> Apply:
        rule, lr, *numbers = self._kernel_settings(self.param_groups[0], self._lr(step), step)
        # An int among the floats would make the kernel compile again.
        how = Update(rule, lr, *map(float, numbers))
        state = [column.blocks for column in step.state.columns.values()]
        update = RowUpdate(step.store.vectors.blocks, state, how, step.rounding)
        return kernel_update(step, update) if self._lazy else update_every_row(step, update)
