"""Deep & Cross Network v2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from .._nn.bag import HashEmbeddingBag
from ._layers import input_features, tower


def _cross_linear(width: int, rank: int | None, device: torch.device) -> nn.Module:
    """The `W x + b` of a cross layer."""
    if rank is None:
        return nn.Linear(width, width, device=device)
    down = nn.Linear(width, check.integer("rank", rank, 1), bias=False, device=device)
    up = nn.Linear(rank, width, device=device)
    return nn.Sequential(down, up)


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
        **table: passed to `HashEmbeddingBag`, such as `pooling`, `shared`, `cvm` and `device`.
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
        self.num_dense = check.integer("num_dense", num_dense)
        device = self.bag.device
        width = len(self.bag.slots) * self.bag.width + num_dense
        depth = check.integer("cross_layers", cross_layers)
        self.cross = nn.ModuleList(_cross_linear(width, rank, device) for _ in range(depth))
        self.cross_head = nn.Linear(width, 1, bias=False, device=device)
        self.tower = tower([width, *hidden], device)

    def forward(self, batch: Batch) -> Tensor:
        inputs = input_features(self.bag, batch, self.num_dense)
        crossed = inputs
        for layer in self.cross:
            crossed = torch.addcmul(crossed, inputs, layer(crossed))
        return (self.cross_head(crossed) + self.tower(inputs)).squeeze(1)
