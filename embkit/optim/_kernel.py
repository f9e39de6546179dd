"""Optimisers whose rule is built into the `update` kernel."""

import functools
from collections.abc import Callable
from typing import Any

from embkit_kernels.layout import Update

from .._storage.step import Step
from ._base import SparseOptimizer


class KernelOptimizer(SparseOptimizer):
    def _kernel_settings(self, settings: dict[str, Any], step: int) -> Update:
        """The rule and its numbers for this step, which is counted from 1."""
        raise NotImplementedError

    def _prepare(self, step: Step) -> Callable[[], None]:
        rule, *numbers = self._kernel_settings(self.param_groups[0], step.number)
        # An int among the floats would make the kernel compile again.
        how = Update(rule, *map(float, numbers))
        return functools.partial(
            step.store.index.kernels.update,
            step.store.vectors.blocks,
            [column.blocks for column in step.state.columns.values()],
            step.rows,
            step.gradients,
            how,
            step.rounding,
        )
