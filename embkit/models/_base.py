"""What the built-in models share."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from .._nn.bag import HashEmbeddingBag


def tower(widths: Sequence[int], outputs: int, device: torch.device) -> nn.Sequential:
    """A multilayer perceptron with ReLUs, from `widths[0]` inputs to that many outputs."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        layers.append(nn.Linear(before, check.integer("hidden", after, 1), device=device))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs, device=device))


def pool(bag: nn.Module, batch: Batch) -> Tensor:
    """`[B, slots, width]`. Counters take the first label as clicks, the second as conversions."""
    counted = [f"{name}s" for name in getattr(bag, "counters", ())[1:]]
    if not counted or batch.labels is None:
        return bag(batch.sparse)
    if batch.task == "regression":
        raise ValueError(f"the tables count {counted[0]}, but the labels are those of a regression")
    labels = [batch.labels] if batch.labels.ndim == 1 else batch.labels.unbind(1)
    return bag(batch.sparse, **dict(zip(counted, labels, strict=False)))


class Model(nn.Module):
    """A model of a batch's slots and dense features, which `save_model` can describe.

    Attributes:
        bag: the tables, or None if there are no slots.
    """

    # Adagrad's first step moves every value of a row by its whole rate, 0.05. Products of such
    # rows drown the signal, so a model that multiplies them has `default_optimizers` use Adam.
    _MULTIPLIES_VECTORS = False
    # These stand in for what an older pickle lacks.
    num_labels = 1
    _arguments: dict[str, Any] | None = None

    def __init__(
        self,
        slots: Sequence[str],
        width: int,
        num_dense: int,
        num_labels: int,
        table: dict[str, Any],
        **shape: Any,
    ) -> None:
        """`table` has the bag's options, and `shape` the subclass's other arguments."""
        super().__init__()
        self.num_dense = check.integer("num_dense", num_dense)
        self.num_labels = check.integer("num_labels", num_labels, 1)
        is_dense_only = num_dense > 0 and isinstance(slots, list | tuple) and not slots
        self.bag: Any = None if is_dense_only else HashEmbeddingBag(slots, width, **table)
        self._arguments = {
            "slots": [] if self.bag is None else list(self.bag.slots),
            "num_dense": num_dense,
            "num_labels": num_labels,
            **shape,
            **{name: value for name, value in table.items() if name != "device"},
        }

    @property
    def _num_features(self) -> int:
        """The width of what `_features` gives."""
        return self.num_dense + (0 if self.bag is None else len(self.bag.slots) * self.bag.width)

    def _features(self, batch: Batch) -> Tensor:
        """The pooled slots, followed by the dense features."""
        self._check(batch)
        if self.bag is None:
            assert batch.dense is not None
            return batch.dense.to(next(self.parameters()).dtype)
        features = pool(self.bag, batch).flatten(1)
        if batch.dense is None:
            return features
        return torch.cat([features, batch.dense.to(features.dtype)], dim=1)

    def _check(self, batch: Batch) -> None:
        found = 0 if batch.dense is None else batch.dense.shape[-1]
        if found != self.num_dense:
            raise ValueError(
                f"batch has {found} dense features, but the model has num_dense={self.num_dense}"
            )
