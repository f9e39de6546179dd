"""Streaming metrics for click prediction."""

import torch
from torch import Tensor

from . import _checks as check

__all__ = ["CTRMetrics"]

_BUCKETS = 1_000_000
_EPS = 1e-7


class CTRMetrics:
    """AUC and log loss, gathered on the predictions' device with no stall until `compute()`.

    AUC comes from a histogram of a million buckets, so memory does not grow with the data.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._state: tuple[Tensor, Tensor] | None = None

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        """Add predictions in [0, 1] and labels of 0 or 1. Other values make `compute()` raise."""
        p = check.floats("probabilities", probabilities).detach()
        check.shaped("labels", check.tensor("labels", labels, p.device), p.shape)
        p, y = p.double().flatten(), labels.detach().double().flatten()
        if self._state is None:
            self._state = (p.new_zeros(2 * _BUCKETS), p.new_zeros(2))
        histogram, sums = self._state
        wrong = ~((p >= 0) & (p <= 1) & ((y == 0) | (y == 1)))
        bucket = (p * _BUCKETS).long().clamp_(0, _BUCKETS - 1) + (y == 1) * _BUCKETS
        histogram.index_add_(0, bucket, torch.ones_like(p))
        loss = -torch.where(y == 1, p, 1 - p).clamp(min=_EPS).log()
        sums += torch.stack([loss.sum(), wrong.sum()])

    def compute(self) -> dict[str, float]:
        """`auc` and `logloss` so far. What is undefined is NaN."""
        if self._state is None:
            return {"auc": float("nan"), "logloss": float("nan")}
        (negative, positive), (loss, wrong) = self._state[0].view(2, -1), self._state[1]
        if wrong:
            raise ValueError(
                f"{int(wrong)} samples had a probability outside [0, 1], or a label not 0 or 1"
            )
        above = positive.sum() - positive.cumsum(0) + positive / 2
        auc = (negative * above).sum() / (positive.sum() * negative.sum())
        return {"auc": float(auc), "logloss": float(loss / (positive.sum() + negative.sum()))}
