"""Streaming metrics for click prediction."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._base import checks as check
from ._base.notes import NO_USER
from ._base.ranks import Ranks

__all__ = ["CTRMetrics"]

_EPS = 1e-7
_NUM_SUMS = 6  # log loss, |p - y|, (p - y)², p, samples, bad samples
_BAD = "a probability outside [0, 1], a label outside it, or a negative or infinite weight"


class _Histogram(NamedTuple):
    """The buckets that hold anything, in order. Of a million, most are usually empty."""

    size: int  # with the empty ones
    buckets: np.ndarray
    negative: np.ndarray  # for each of those buckets, the weight of the samples labelled 0
    positive: np.ndarray

    @classmethod
    def of(cls, counts: Tensor) -> "_Histogram":
        negative, positive = counts.view(2, -1).numpy()
        buckets = np.flatnonzero((negative != 0) | (positive != 0))
        return cls(len(positive), buckets, negative[buckets], positive[buckets])


def _shortest_window(
    counts: np.ndarray, expected_clicks: np.ndarray
) -> tuple[int, float, float] | None:
    """How many of these buckets it takes to measure a rate to 5%; their two totals."""
    # With much data a window ends early, so look at a few buckets before looking at all.
    for reach in (500, 2500, len(counts)):
        samples = counts[:reach].cumsum()
        expected = expected_clicks[:reach].cumsum()
        # The relative standard error, sqrt((1 - rate) / expected), is below 0.05.
        precise = (expected > 0) & (samples - expected < 0.05**2 * samples * expected)
        if precise.any():
            last = int(precise.argmax())
            return last + 1, samples[last], expected[last]
        if reach >= len(counts):
            break
    return None


def _bucket_error(histogram: _Histogram) -> float:
    """PaddleBox's calibration error: the mean of |clicks / expected clicks - 1| over windows.

    A window takes in buckets until its click rate can be measured to 5%, at some 400 expected
    clicks. It is dropped if its predictions spread over more than 0.01 before that.
    """
    size, buckets, negative, positive = histogram
    counts = positive + negative
    expected_clicks = counts * buckets / size
    widest = size // 100 + 1
    start = 0
    errors = 0.0
    weight = 0.0
    while start < size:
        first, end = buckets.searchsorted([start, start + widest])
        window = _shortest_window(counts[first:end], expected_clicks[first:end])
        if window is None:
            start += widest
            continue
        length, samples, expected = window
        clicks = positive[first : first + length].sum()
        errors += abs(clicks / expected - 1) * samples
        weight += samples
        start = buckets[first + length - 1] + 1
    return errors / weight if weight else 0.0


def _user_auc(
    users: Tensor, probabilities: Tensor, labels: Tensor, weights: Tensor
) -> tuple[float, float]:
    """The mean AUC of users with both labels: plain, and weighted by their samples."""
    if not len(users):
        return math.nan, math.nan
    # A tie is one user's samples with one prediction. Ties are sorted by user, then prediction.
    user_ids, user_of_sample = users.unique(return_inverse=True)
    levels, level_of_sample = probabilities.unique(return_inverse=True)
    sort_keys = user_of_sample * len(levels) + level_of_sample
    ties, tie_of_sample = sort_keys.unique(return_inverse=True)
    user_of_tie = ties // len(levels)

    tie_positives = tie_of_sample.bincount(weights * labels)
    tie_negatives = tie_of_sample.bincount(weights * (1 - labels))
    positives = user_of_tie.bincount(tie_positives, len(user_ids))
    negatives = user_of_tie.bincount(tie_negatives, len(user_ids))

    # A positive beats its user's negatives in lower ties, and half of those in its own.
    of_earlier_users = negatives.cumsum(0) - negatives
    beaten = tie_negatives.cumsum(0) - tie_negatives / 2 - of_earlier_users[user_of_tie]
    wins = user_of_tie.bincount(tie_positives * beaten)
    has_both = (positives > 0) & (negatives > 0)
    auc = (wins / (positives * negatives))[has_both]
    sizes = (positives + negatives)[has_both]
    return float(auc.mean()), float((auc * sizes).sum() / sizes.sum())


def _bad_samples(probabilities: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Which samples are invalid. On the CPU, where looking costs no stall, the first raises."""
    valid = (probabilities >= 0) & (probabilities <= 1)
    valid &= (labels >= 0) & (labels <= 1)
    valid &= (weights >= 0) & (weights < math.inf)
    bad = ~valid
    if bad.is_cpu and bad.any():
        at = int(bad.nonzero()[0])
        found = f"probability {probabilities[at]:g}, label {labels[at]:g}, weight {weights[at]:g}"
        raise ValueError(f"sample {at} has {_BAD}: {found}")
    return bad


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
            labels: 0 or 1, of the same shape, as are the rest. A label of 0.3 counts as 0.3 of a
                click and 0.7 of a miss.
            mask: samples where it is 0 are left out, whatever they hold.
            weights: each sample's weight in every metric.
            users: integer ids, for per-user AUC.
        """
        device = None if self._totals is None else self._totals.device
        probabilities = check.floats("probabilities", probabilities, None, device).detach()
        device = probabilities.device
        check.shaped("labels", check.tensor("labels", labels, device), probabilities.shape)
        for name, value in {"mask": mask, "weights": weights, "users": users}.items():
            if value is not None:
                check.shaped(name, check.tensor(name, value, device), probabilities.shape)
        if users is not None:
            users = check.int64s("users", users).flatten().clone()

        probabilities = probabilities.double().flatten()
        labels = labels.detach().double().flatten()
        if weights is None:
            weights = torch.ones_like(probabilities)
        weights = weights.detach().double().flatten()
        if mask is None:
            used = torch.ones_like(probabilities, dtype=torch.bool)
        else:
            used = mask.flatten() != 0
        # Masked samples are zeroed rather than removed, since removing them would stall a GPU.
        probabilities = torch.where(used, probabilities, 0)
        labels = torch.where(used, labels, 0)
        weights = torch.where(used, weights, 0)

        self._add(probabilities, labels, weights, used)
        if users is not None:
            self._samples.append((users, probabilities, labels, weights * (users != NO_USER)))

    def _add(self, probabilities: Tensor, labels: Tensor, weights: Tensor, used: Tensor) -> None:
        """Add flat float64 samples to the sums and the histograms."""
        bad = _bad_samples(probabilities, labels, weights)
        totals = self._totals_on(probabilities.device)
        error = probabilities - labels
        loss_if_clicked = -probabilities.clamp(min=_EPS).log()
        loss_if_missed = -(1 - probabilities).clamp(min=_EPS).log()
        loss = labels * loss_if_clicked + (1 - labels) * loss_if_missed
        weighted = [weights * term for term in (loss, error.abs(), error.square(), probabilities)]
        totals[:_NUM_SUMS] += torch.stack([*weighted, used, bad]).sum(1)

        bucket = (probabilities * self._buckets).long().clamp_(0, self._buckets - 1)
        negative, positive = totals[_NUM_SUMS:].view(2, -1)
        negative.index_add_(0, bucket, weights * (1 - labels))
        positive.index_add_(0, bucket, weights * labels)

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
        sizes = {buckets for buckets, _ in parts}
        if len(sizes) > 1:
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
        if self._totals is None:
            totals = CTRMetrics(self._buckets)._totals_on(torch.device("cpu"))
        else:
            totals = self._totals.cpu()
        loss, absolute, squared, predicted, samples, bad = totals[:_NUM_SUMS]
        if bad:
            raise ValueError(f"{int(bad)} samples had {_BAD}")
        histogram = _Histogram.of(totals[_NUM_SUMS:])
        negative = torch.from_numpy(histogram.negative)
        positive = torch.from_numpy(histogram.positive)
        clicks = positive.sum()
        others = negative.sum()
        weight = clicks + others
        # For each bucket, the clicks that are predicted higher. Those tied with it count half.
        above = clicks - positive.cumsum(0) + positive / 2
        has_both = bool(clicks and others)
        result = {
            "auc": (negative * above).sum() / (clicks * others),
            "logloss": loss / weight,
            "mae": absolute / weight,
            "rmse": (squared / weight).sqrt(),
            "actual_ctr": clicks / weight,
            "predicted_ctr": predicted / weight,
            "copc": clicks / predicted if predicted else math.nan,
            "bucket_error": _bucket_error(histogram) if has_both else math.nan,
            "samples": samples,
        }
        if self._samples:
            result["user_auc"], result["weighted_user_auc"] = _user_auc(*self._host_samples())
        return {name: float(value) for name, value in result.items()}
