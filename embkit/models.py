"""Reference models. Each takes a `Batch` and gives logits `[B]`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _checks as check
from ._bag import HashEmbeddingBag
from ._batch import Batch

__all__ = ["DCNv2"]


def _tower(widths: Sequence[int], device: torch.device) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, check.integer("hidden", outputs, 1), device=device), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1, device=device))


def _with_dense(features: Tensor, batch: Batch, num_dense: int) -> Tensor:
    found = 0 if batch.dense is None else batch.dense.shape[-1]
    if found != num_dense:
        raise ValueError(
            f"batch has {found} dense features, but the model has num_dense={num_dense}"
        )
    if batch.dense is None:
        return features
    return torch.cat([features, batch.dense.to(features.dtype)], dim=1)


class DCNv2(nn.Module):
    """Deep & Cross Network v2 (Wang et al., 2021): cross layers beside a ReLU tower.

    A cross layer is `x = x0 * (W x + b) + x`. The two branches' logits are added.

    Args:
        slots: the slots to embed.
        dim: the width of each slot's vector.
        num_dense: how many dense features a batch has.
        hidden: the tower's widths.
        cross_layers: how many cross layers.
        rank: if given, each W is the product of two matrices of this rank.
        **table: passed to `HashEmbeddingBag`, such as `pooling`, `shared`, `seed` and `device`.
    """

    def __init__(
        self,
        slots: Sequence[str],
        dim: int = 16,
        *,
        num_dense: int = 0,
        hidden: Sequence[int] = (128, 64),
        cross_layers: int = 2,
        rank: int | None = None,
        **table: Any,
    ) -> None:
        super().__init__()
        self.bag = HashEmbeddingBag(slots, dim, **table)
        self.num_dense, device = check.integer("num_dense", num_dense), self.bag.device
        width = len(self.bag.slots) * dim + num_dense

        def cross() -> nn.Module:
            if rank is None:
                return nn.Linear(width, width, device=device)
            down = nn.Linear(width, check.integer("rank", rank, 1), bias=False, device=device)
            return nn.Sequential(down, nn.Linear(rank, width, device=device))

        self.cross = nn.ModuleList(
            cross() for _ in range(check.integer("cross_layers", cross_layers))
        )
        self.cross_head = nn.Linear(width, 1, bias=False, device=device)
        self.tower = _tower([width, *hidden], device)

    def forward(self, batch: Batch) -> Tensor:
        crossed = inputs = _with_dense(self.bag(batch.sparse).flatten(1), batch, self.num_dense)
        for layer in self.cross:
            crossed = torch.addcmul(crossed, inputs, layer(crossed))
        return (self.cross_head(crossed) + self.tower(inputs)).squeeze(1)
