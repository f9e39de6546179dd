"""Adam."""

from typing import Any, ClassVar

from torch import nn

from embkit_kernels import layout
from embkit_kernels.layout import Number, Update

from .._storage.step import Step
from ._kernel import KernelOptimizer


class Adam(KernelOptimizer):
    """`torch.optim.SparseAdam`: only touched rows' moments move. Steps are counted by module.

    With `lazy=False` it is `torch.optim.Adam`: every stored row moves and decays at every step.
    """

    _ROW_STATE: ClassVar = {"exp_avg": None, "exp_avg_sq": None}

    def __init__(
        self,
        module: nn.Module,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        fused: bool = False,
        capturable: bool = False,
        lazy: bool = True,
    ) -> None:
        self._set_flags(fused, capturable)
        self._set_lazy(lazy, module)
        super().__init__(module, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _kernel_settings(self, settings: dict[str, Any], lr: Number, step: Step) -> Update:
        beta1, beta2 = settings["betas"]
        # Both bias corrections fold into the learning rate.
        number = step.number
        lr = lr * (1 - beta2**number) ** 0.5 / (1 - beta1**number)
        decay = settings["weight_decay"]
        # torch's dense Adam adds eps to the corrected root, and its sparse one to the plain root.
        eps = settings["eps"] if self._lazy else settings["eps"] * (1 - beta2**number) ** 0.5
        return Update(layout.ADAM, lr, decay, eps, rate1=1 - beta1, rate2=1 - beta2)
