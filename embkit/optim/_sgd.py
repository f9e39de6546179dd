"""Stochastic gradient descent."""

from typing import Any

from torch import nn

from embkit_kernels import layout
from embkit_kernels.layout import Number, Update

from .._storage.step import Step
from ._kernel import KernelOptimizer


class SGD(KernelOptimizer):
    """`row -= lr * g`, with no state. With `lazy=False`, weight decay reaches every stored row."""

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.05,
        *,
        weight_decay: float = 0.0,
        fused: bool = False,
        capturable: bool = False,
        lazy: bool = True,
    ) -> None:
        self._set_flags(fused, capturable)
        self._set_lazy(lazy, module)
        super().__init__(module, lr=lr, weight_decay=weight_decay)

    def _kernel_settings(self, settings: dict[str, Any], lr: Number, step: Step) -> Update:
        return Update(layout.SGD, lr, settings["weight_decay"])
