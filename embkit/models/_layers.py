"""The parts that the models share."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch


def tower(widths: Sequence[int], device: torch.device) -> nn.Sequential:
    """A multilayer perceptron with ReLUs, from `widths[0]` inputs to one logit."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Linear(inputs, check.integer("hidden", outputs, 1), device=device))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1, device=device))


def input_features(bag: nn.Module, batch: Batch, num_dense: int) -> Tensor:
    """Pooled slots beside dense features. Labels go to the counters, if there are any."""
    found = 0 if batch.dense is None else batch.dense.shape[-1]
    if found != num_dense:
        raise ValueError(
            f"batch has {found} dense features, but the model has num_dense={num_dense}"
        )
    if "click" in getattr(bag, "counters", ()):
        pooled = bag(batch.sparse, clicks=batch.labels)
    else:
        pooled = bag(batch.sparse)
    features = pooled.flatten(1)
    if batch.dense is None:
        return features
    return torch.cat([features, batch.dense.to(features.dtype)], dim=1)
