"""What a model's outputs are compared with, and by which loss."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from .._base import checks as check
from .._base.batch import Batch
from ..models._base import Model

Loss = Callable[[Tensor, Tensor], Tensor]

_DEFAULT_LOSSES: dict[str, Any] = {
    "binary": binary_cross_entropy_with_logits,
    "regression": mse_loss,
}


def check_num_labels(model: nn.Module, name: str, example: Batch) -> None:
    """A built-in model says how many it predicts. Any other shows that at its first batch."""
    assert example.labels is not None
    found = math.prod(example.labels.shape[1:])
    if isinstance(model, Model) and model.num_labels != found:
        raise ValueError(
            f"{name} has {found} label{'s' * (found != 1)} a sample, "
            f"but the model has num_labels={model.num_labels}"
        )


def outputs_for(model: nn.Module, batch: Batch) -> Tensor:
    """Shaped like the labels, which the model sees only in training, to count them."""
    assert batch.labels is not None
    inputs = batch if model.training else batch._replace(labels=None)
    outputs = check.floats("the model's output", model(inputs))
    check.shaped("the model's output", outputs, batch.labels.shape)
    return outputs.float()


def predictions_of(outputs: Tensor, task: str) -> Tensor:
    return outputs if task == "regression" else outputs.sigmoid()


class Objective:
    """A user's loss, or else the usual one for the data's task."""

    def __init__(self, loss: Loss | None, example: Batch) -> None:
        if loss is not None and not callable(loss):
            raise TypeError(
                f"loss must be a function of outputs and labels, got {check.describe(loss)}"
            )
        usual = _DEFAULT_LOSSES[example.task]
        self._summed = functools.partial(usual, reduction="sum") if loss is None else None
        self._loss = functools.partial(usual, reduction="none") if loss is None else loss

    def try_out(self, example: Batch, device: torch.device) -> None:
        """Refuse a loss that cannot be weighted, before the model has seen anything."""
        if self._summed is None and example.sample_weight is not None:
            assert example.labels is not None
            labels = torch.zeros(2, *example.labels.shape[1:], device=device)
            self._weighted_sum(torch.zeros_like(labels), labels, labels.new_ones(2))

    def total(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """The weighted sum of the samples' losses, and the sum of their weights.

        A sample's loss is the mean over its labels.
        """
        labels = batch.labels
        assert labels is not None
        weights = batch.sample_weight
        if weights is not None:
            return self._weighted_sum(outputs, labels, weights), weights.sum()
        if self._summed is not None and labels.ndim == 1:
            return self._summed(outputs, labels), len(labels)
        return self._weighted_sum(outputs, labels, None), len(labels)

    def _weighted_sum(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        if not len(labels):  # Their mean would be NaN.
            return outputs.sum()
        losses = check.floats("what loss returned", self._loss(outputs, labels))
        if losses.ndim == 0:
            if weights is not None:
                raise ValueError(
                    "the samples have weights, so loss must give a value for each sample, "
                    "as with reduction='none'; it gave one for the whole batch"
                )
            return losses * len(labels)
        if losses.shape == labels.shape and losses.ndim == 2:
            losses = losses.mean(1)
        check.shaped("what loss returned", losses, labels.shape[:1])
        return losses.sum() if weights is None else (losses * weights).sum()
