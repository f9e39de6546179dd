"""Optimisers whose rule is built into the `update` kernel."""

from typing import Any

from embkit_kernels.layout import Number, Update

from .._storage.step import Apply, Step, kernel_update
from ._base import SparseOptimizer


class KernelOptimizer(SparseOptimizer):
    _CAN_FUSE = True

    def _kernel_settings(self, settings: dict[str, Any], lr: Number, step: Step) -> Update:
        """The rule and its numbers. `lr` and `step.number` may be tensors, and must not be read."""
        raise NotImplementedError

    def _prepare(self, step: Step) -> Apply:
        rule, lr, *numbers = self._kernel_settings(self.param_groups[0], self._lr(step), step)
        # An int among the floats would make the kernel compile again.
        return kernel_update(step, Update(rule, lr, *map(float, numbers)))
