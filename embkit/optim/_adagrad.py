"""Adagrad, with a sum for each element or for each row."""

from typing import Any, ClassVar

from torch import nn

from embkit_kernels import layout
from embkit_kernels.layout import Number, Update

from .._storage.step import Step
from ._kernel import KernelOptimizer


class _AdagradFamily(KernelOptimizer):
    _RULE: ClassVar[int]

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.05,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        fused: bool = False,
        capturable: bool = False,
    ) -> None:
        self._set_flags(fused, capturable)
        super().__init__(
            module,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def _kernel_settings(self, settings: dict[str, Any], lr: Number, step: Step) -> Update:
        if settings["lr_decay"]:
            lr = lr / (1 + (step.number - 1) * settings["lr_decay"])
        initial = settings["initial_accumulator_value"]
        return Update(self._RULE, lr, settings["weight_decay"], settings["eps"], initial)


class Adagrad(_AdagradFamily):
    """`torch.optim.Adagrad`: `s += g²; row -= lr * g / (√s + eps)`, with a sum for each element."""

    _RULE = layout.ADAGRAD
    _ROW_STATE: ClassVar = {"sum": None}


class RowwiseAdagrad(_AdagradFamily):
    """Adagrad with one sum a row, `s += mean(g²)`: 4 bytes of state a key at any width."""

    _RULE = layout.ROWWISE_ADAGRAD
    _ROW_STATE: ClassVar = {"row_sum": 1}
