"""Choosing the best epoch by a metric of the validation data."""

import math
import warnings
from collections.abc import Sequence

from .._base import checks as check
from .._base.batch import Batch
from .scores import comparable_metrics

Record = dict[str, float]


class Monitor:
    """Checks the metric's name when it is made, so that a slip costs no training.

    Attributes:
        metric: its name, as `evaluate` has it.
    """

    def __init__(self, metric: str | None, example: Batch, has_own_loss: bool = False) -> None:
        self._more_is_better = comparable_metrics(example) | (
            {"loss": False} if has_own_loss else {}
        )
        self._fallback = "rmse" if example.task == "regression" else "logloss"
        if metric is None:
            metric = next(iter(self._more_is_better))
        if not isinstance(metric, str):
            raise TypeError(f"monitor must be a metric's name, got {check.describe(metric)}")
        self.metric = metric.removeprefix("valid_")
        if "user_auc" in self.metric and example.task == "binary" and example.user is None:
            raise ValueError(f"monitor is {metric!r}, but valid has no users; read it with user=")
        check.choice("monitor", self.metric, self._more_is_better)

    @property
    def key(self) -> str:
        return f"valid_{self.metric}"

    def warn_if_undefined(self, first: Record) -> None:
        if not math.isnan(first[self.key]) or self.metric == self._fallback:
            return
        if self.metric == "auc":
            reason = "valid has only one class, so it has no AUC"
        else:
            reason = f"valid has no {self.metric}, as its labels vary too little"
        instead = {"logloss": "log loss", "rmse": "RMSE"}[self._fallback]
        warnings.warn(f"{reason}. fit chooses by {instead}", stacklevel=3)

    def best(self, history: Sequence[Record]) -> Record:
        """The record of the epoch that `fit` ends at. Of equals, it is the first."""
        metric = self._fallback if math.isnan(history[0][self.key]) else self.metric
        choose = max if self._more_is_better[metric] else min
        # A NaN never wins a comparison, so an epoch that diverged is passed over.
        return choose(history, key=lambda record: record[f"valid_{metric}"])
