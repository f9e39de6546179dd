"""Streaming metrics for click prediction."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._base import checks as check
from ._base.ranks import Ranks

__all__ = ["CTRMetrics"]

_EPS = 1e-7
_NUM_SUMS = 6  # log loss, |p - y|, (p - y)², p, samples, bad samples
_BAD = "a probability outside [0, 1], a label not 0 or 1, or a negative or infinite weight"


def _bucket_error(negative: np.ndarray, positive: np.ndarray) -> float:
    """PaddleBox's calibration error: over windows of buckets with some 400 expected clicks."""
    buckets = len(positive)
    counts = positive + negative
    expected = counts * np.arange(buckets) / buckets
    start = 0
    errors = 0.0
    weight = 0.0
    while start < buckets:
        window = slice(start, start + buckets // 100 + 1)  # predictions up to 0.01 apart
        m = counts[window].cumsum()
        e = expected[window].cumsum()
        closed = np.flatnonzero((e > 0) & (m - e < 0.05**2 * m * e))  # sqrt((1 - e/m) / e) < 0.05
        last = closed[0] if len(closed) else len(m) - 1
        if len(closed):
            errors += abs(positive[start : start + last + 1].sum() / e[last] - 1) * m[last]
            weight += m[last]
        start += last + 1
    return errors / weight if weight else 0.0


def _user_auc(users: Tensor, p: Tensor, y: Tensor, weights: Tensor) -> tuple[float, float]:
    """The mean AUC of users with both labels: plain, and weighted by their samples."""
    if not len(users):
        return math.nan, math.nan
    (ids, user) = users.unique(return_inverse=True)
    (levels, level) = p.unique(return_inverse=True)
    ties, tie = (user * len(levels) + level).unique(return_inverse=True)
    positive, negative = (tie.bincount(weights * share) for share in (y, 1 - y))
    owner = ties // len(levels)
    positives = owner.bincount(positive, len(ids))
    negatives = owner.bincount(negative, len(ids))
    below = negative.cumsum(0) - negative / 2 - (negatives.cumsum(0) - negatives)[owner]
    both = (positives > 0) & (negatives > 0)
    auc = (owner.bincount(positive * below) / (positives * negatives))[both]
    sizes = (positives + negatives)[both]
    return float(auc.mean()), float((auc * sizes).sum() / sizes.sum())


class CTRMetrics:
    """Metrics gathered on the predictions' device, with no stall until `compute()`.

    Args:
        buckets: the size of the histogram behind AUC; predictions in one bucket count as tied.
            Memory does not grow with the data, except by 32 bytes a sample that names a user.
    """

    def __init__(self, buckets: int = 1_000_000) -> None:
        self._buckets = check.integer("buckets", buckets, 1)
        self.reset()

    def reset(self) -> None:
        self._totals: Tensor | None = None  # the sums, then a histogram for each label
        self._samples: list[tuple[Tensor, ...]] = []

    def _totals_on(self, device: torch.device) -> Tensor:
        if self._totals is None:
            with torch.inference_mode(False):
                size = _NUM_SUMS + 2 * self._buckets
                self._totals = torch.zeros(size, dtype=torch.float64, device=device)
        return self._totals

    def update(
        self,
        probabilities: Tensor,
        labels: Tensor,
        *,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        users: Tensor | None = None,
    ) -> None:
        """Add a batch. A bad value raises here on the CPU, and in `compute()` on a GPU.

        Args:
            probabilities: predictions in [0, 1].
            labels: 0 or 1, of the same shape, as are the rest.
            mask: samples where it is 0 are left out, whatever they hold.
            weights: each sample's weight in every metric.
            users: integer ids, for per-user AUC.
        """
        held = None if self._totals is None else self._totals.device
        p = check.floats("probabilities", probabilities, None, held).detach()
        given = {"labels": labels, "mask": mask, "weights": weights, "users": users}
        for name, value in given.items():
            if value is not None or name == "labels":
                check.shaped(name, check.tensor(name, value, p.device), p.shape)
        users = None if users is None else check.int64s("users", users).flatten().clone()
        p = p.double().flatten()
        y = labels.detach().double().flatten()
        w = torch.ones_like(p) if weights is None else weights.detach().double().flatten()
        used = torch.ones_like(p, dtype=torch.bool) if mask is None else mask.flatten() != 0
        p, y, w = (torch.where(used, part, 0) for part in (p, y, w))
        bad = ~((p >= 0) & (p <= 1) & ((y == 0) | (y == 1)) & (w >= 0) & (w < math.inf))
        if bad.is_cpu and bad.any():
            at = int(bad.nonzero()[0])
            found = f"probability {p[at]:g}, label {y[at]:g}, weight {w[at]:g}"
            raise ValueError(f"sample {at} has {_BAD}: {found}")

        totals = self._totals_on(p.device)
        error = p - y
        loss = -torch.where(y == 1, p, 1 - p).clamp(min=_EPS).log()
        parts = [w * loss, w * error.abs(), w * error.square(), w * p, used, bad]
        totals[:_NUM_SUMS] += torch.stack(parts).sum(1)
        bucket = (p * self._buckets).long().clamp_(0, self._buckets - 1) + (y == 1) * self._buckets
        totals[_NUM_SUMS:].index_add_(0, bucket, w)
        if users is not None:
            self._samples.append((users, p, y, w))

    def merge(self, other: "CTRMetrics") -> None:
        """Add everything that another has gathered."""
        if not isinstance(other, CTRMetrics):
            raise TypeError(f"other must be a CTRMetrics, got {type(other).__name__}")
        if other._buckets != self._buckets:
            raise ValueError(f"other has {other._buckets} buckets; expected {self._buckets}")
        if other._totals is not None:
            totals = self._totals_on(other._totals.device)
            totals += other._totals.to(totals.device)
            self._samples += other._samples

    def all_reduce(self, group: Any = None) -> "CTRMetrics":
        """A new CTRMetrics of all ranks' samples. Every rank must call this, even with none."""
        result = CTRMetrics(self._buckets)
        ranks = Ranks(group)
        if not ranks.joined:
            result.merge(self)
            return result
        parts = ranks.all_gather_object((self._buckets, self._host_samples()))
        if len(sizes := {buckets for buckets, _ in parts}) > 1:
            raise ValueError(f"the ranks must have the same buckets, got {sorted(sizes)}")
        totals = result._totals_on(ranks.device)
        result.merge(self)
        ranks.all_reduce(totals)
        result._samples = [samples for _, samples in parts if samples]
        return result

    def _host_samples(self) -> tuple[Tensor, ...]:
        columns = zip(*self._samples, strict=True)
        return tuple(torch.cat([part.cpu() for part in column]) for column in columns)

    def compute(self) -> dict[str, float]:
        """The metrics so far, with NaN for what is undefined. Nothing is reset.

        They are `auc`, `logloss`, `mae`, `rmse`, `actual_ctr`, `predicted_ctr`, `copc` (actual over
        predicted), `bucket_error` and `samples`; and if there were users, `user_auc` and
        `weighted_user_auc`.
        """
        empty = CTRMetrics(self._buckets)._totals_on(torch.device("cpu"))
        totals = empty if self._totals is None else self._totals.cpu()
        loss, absolute, squared, predicted, samples, bad = totals[:_NUM_SUMS]
        if bad:
            raise ValueError(f"{int(bad)} samples had {_BAD}")
        negative, positive = totals[_NUM_SUMS:].view(2, -1)
        clicks = positive.sum()
        others = negative.sum()
        weight = clicks + others
        above = clicks - positive.cumsum(0) + positive / 2
        both = bool(clicks and others)
        result = {
            "auc": (negative * above).sum() / (clicks * others),
            "logloss": loss / weight,
            "mae": absolute / weight,
            "rmse": (squared / weight).sqrt(),
            "actual_ctr": clicks / weight,
            "predicted_ctr": predicted / weight,
            "copc": clicks / predicted if predicted else math.nan,
            "bucket_error": _bucket_error(negative.numpy(), positive.numpy()) if both else math.nan,
            "samples": samples,
        }
        if self._samples:
            result["user_auc"], result["weighted_user_auc"] = _user_auc(*self._host_samples())
        return {name: float(value) for name, value in result.items()}
