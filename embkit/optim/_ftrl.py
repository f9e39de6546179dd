"""Follow the regularised leader."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._base import checks as check
from ._row import RowOptimizer


class FTRL(RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose L1 term sets weak weights to exactly zero.

    For each element w with gradient g, and with n' = n + g²:

        z += lr * g - (√n' - √n) * w
        w = -(z - sign(z) * lr * l1) / (beta + √n' + lr * l2) if |z| > lr * l1, and otherwise 0

    This z is the paper's times `lr`. The weights are the same, and a scheduler can lower `lr`
    without rescaling what has been learnt.

    A row is worked out from z afresh at each step. So its first step keeps only the fraction
    |g| / (beta + |g|) of its initial values; with `beta=0` and no penalty, the rule is Adagrad.

    Args:
        module: holds the tables.
        lr: the paper's alpha.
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

    def update(
        self, vectors: Tensor, grad: Tensor, state: dict[str, Tensor], settings: dict[str, Any]
    ) -> None:
        lr = settings["lr"]
        z = state["z"]
        old_root = state["n"].sqrt()
        new_root = state["n"].addcmul_(grad, grad).sqrt()
        z += lr * grad - (new_root - old_root) * vectors
        shrunk = z - z.clamp(-lr * settings["l1"], lr * settings["l1"])
        curvature = settings["beta"] + new_root + lr * settings["l2"]
        # With beta and l2 at 0, an element that has had no gradient has no curvature. It stays.
        vectors.copy_(torch.where(curvature == 0, vectors, -shrunk / curvature))
