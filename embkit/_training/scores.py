"""The metrics of a task, for each label."""

import math
import statistics

import torch
from torch import Tensor

from .._base.batch import Batch
from .._base.notes import Notes
from .._base.ranks import Ranks
from ..metrics import CTRMetrics

# The metrics that can choose between models, and whether more is better.
_BINARY = {"auc": True, "logloss": False, "mae": False, "rmse": False, "bucket_error": False}
_BY_USER = {"user_auc": True, "weighted_user_auc": True}
_REGRESSION = {"rmse": False, "mse": False, "mae": False, "r2": True}


def label_names(example: Batch) -> tuple[str, ...]:
    """Their columns' names, or else their positions. A lone label needs none."""
    if example.labels is None or example.labels.ndim == 1:
        return ()
    positions = tuple(map(str, range(example.labels.shape[1])))
    return example.sparse._notes.get("label_names", positions)


def comparable_metrics(example: Batch) -> dict[str, bool]:
    """Those that such data has, and whether more is better. The usual one comes first."""
    metrics = _REGRESSION
    if example.task == "binary":
        metrics = _BINARY | ({} if example.user is None else _BY_USER)
    labels = label_names(example)
    return metrics | {f"{name}/{label}": up for label in labels for name, up in metrics.items()}


class _RegressionMetrics:
    """Sums on the predictions' device, used as `CTRMetrics` is."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None

    def update(
        self, values: Tensor, labels: Tensor, *, weights: Tensor | None, users: Tensor | None
    ) -> None:
        labels = labels.double()
        ones = torch.ones_like(labels)
        weights = ones if weights is None else weights.double()
        error = values.double() - labels
        terms = torch.stack([ones, error.abs(), error.square(), labels, labels.square()])
        sums = torch.cat([terms @ weights, ones.sum().view(1)])
        self._sums = sums if self._sums is None else self._sums + sums

    def all_reduce(self, group: object) -> "_RegressionMetrics":
        ranks = Ranks(group)
        result = _RegressionMetrics()
        result._sums = ranks.all_reduce(self._on_host().to(ranks.device, copy=True))
        return result

    def _on_host(self) -> Tensor:
        nothing = torch.zeros(6, dtype=torch.float64, device="cpu")
        return nothing if self._sums is None else self._sums.cpu()

    def compute(self) -> dict[str, float]:
        weight, *sums, samples = self._on_host()
        mae, mse, mean, mean_square = (float(each / weight) for each in sums)
        variance = mean_square - mean**2
        varies = variance > 1e-14 * mean_square  # Any less is only rounding.
        r2 = 1 - mse / variance if varies else math.nan
        return {"rmse": math.sqrt(mse), "mse": mse, "mae": mae, "r2": r2, "samples": float(samples)}


def _mean_where_defined(values: list[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return statistics.fmean(defined) if defined else math.nan


class Scores:
    """Gathers the metrics of batches that are like `example`."""

    def __init__(self, example: Batch) -> None:
        self._labels = label_names(example)
        kind = _RegressionMetrics if example.task == "regression" else CTRMetrics
        self._metrics = [kind() for _ in self._labels or [None]]

    def update(self, predictions: Tensor, all_labels: Tensor, notes: Notes) -> None:
        shape = (len(predictions), len(self._metrics))
        columns = (predictions.reshape(shape).T, all_labels.reshape(shape).T)
        for metrics, values, labels in zip(self._metrics, *columns, strict=True):
            metrics.update(
                values, labels, weights=notes.get("sample_weight"), users=notes.get("user")
            )

    def compute(self, ranks: Ranks) -> dict[str, float]:
        """With several labels, `auc/click` is one label's, and `auc` the mean over them."""
        joined = [m.all_reduce(ranks.group) if ranks.size > 1 else m for m in self._metrics]
        results = [metrics.compute() for metrics in joined]
        if not self._labels:
            return results[0]
        scores = {name: _mean_where_defined([r[name] for r in results]) for name in results[0]}
        for label, result in zip(self._labels, results, strict=True):
            del result["samples"]
            scores |= {f"{name}/{label}": value for name, value in result.items()}
        return scores
