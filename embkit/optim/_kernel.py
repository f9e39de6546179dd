"""Optimisers whose rule is built into the `update` kernel."""

from typing import Any

from embkit_kernels.layout import Update

from .._storage.step import Apply, Step, kernel_update
from ._base import SparseOptimizer


class KernelOptimizer(SparseOptimizer):
    _CAN_FUSE = True

    def _kernel_settings(self, settings: dict[str, Any], step: int) -> Update:
        """The rule and its numbers for this step, which is counted from 1."""
        raise NotImplementedError

    def _prepare(self, step: Step) -> Apply:
        rule, *numbers = self._kernel_settings(self.param_groups[0], step.number)
        # An int among the floats would make the kernel compile again.
        return kernel_update(step, Update(rule, *map(float, numbers)))
