"""Follow the regularised leader."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._base import checks as check
from ._row import RowOptimizer


class FTRL(RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term sets weak weights to exactly zero.

    For each element w with gradient g, and with n' = n + g²:

        z += g - (√n' - √n) / lr * w
        w = -(z - sign(z) * l1) / ((beta + √n') / lr + l2) if |z| > l1, and otherwise 0

    A row is worked out from z afresh at each step. So its first step keeps only the fraction
    |g| / (beta + |g|) of its initial values; with `beta=0` and no penalty, the rule is Adagrad.

    Args:
        module: holds the tables.
        lr: the paper's alpha, above 0.
        beta, l1, l2: as above.
    """

    row_state: ClassVar = {"z": None, "n": None}

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.05,
        *,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        super().__init__(module, lr=lr, beta=beta, l1=l1, l2=l2)

    def _check_settings(self, settings: dict[str, Any]) -> None:
        for name in ("lr", "beta", "l1", "l2"):
            check.number(name, settings[name])
        if settings["lr"] == 0:
            raise ValueError("lr must be above 0, since FTRL divides by it")

    def update(
        self, vectors: Tensor, grad: Tensor, state: dict[str, Tensor], settings: dict[str, Any]
    ) -> None:
        self._check_settings(settings)  # A scheduler may have taken lr to 0.
        lr = settings["lr"]
        z = state["z"]
        old_root = state["n"].sqrt()
        new_root = state["n"].addcmul_(grad, grad).sqrt()
        z += grad - (new_root - old_root) / lr * vectors
        shrunk = z - z.clamp(-settings["l1"], settings["l1"])
        curvature = (settings["beta"] + new_root) / lr + settings["l2"]
        # With beta and l2 at 0, an element that has had no gradient has no curvature. It stays.
        vectors.copy_(torch.where(curvature == 0, vectors, -shrunk / curvature))
