"""Deep & Cross Network v2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from ._base import Model, tower


def _cross_linear(width: int, rank: int | None, device: torch.device) -> nn.Module:
    """The `W x + b` of a cross layer."""
    if rank is None:
        return nn.Linear(width, width, device=device)
    down = nn.Linear(width, check.integer("rank", rank, 1), bias=False, device=device)
    up = nn.Linear(rank, width, device=device)
    return nn.Sequential(down, up)


class DCNv2(Model):
    """Deep & Cross Network v2 (Wang et al., 2021): cross layers beside a ReLU tower.

    A cross layer is `x = x0 * (W x + b) + x`. The two branches' logits are added.

    Args:
        slots: the slots to embed. There may be none, if there are dense features.
        dim: the width of each slot's vector.
        num_dense: how many dense features a batch has.
        num_labels: above 1, the output is `[B, num_labels]`.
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
        num_labels: int = 1,
        hidden: Sequence[int] = (128, 64),
        cross_layers: int = 2,
        rank: int | None = None,
        **table: Any,
    ) -> None:
        hidden = list(hidden)
        shape = {"dim": dim, "hidden": hidden, "cross_layers": cross_layers, "rank": rank}
        super().__init__(slots, dim, num_dense, num_labels, table, **shape)
        device = check.resolve_device(table.get("device"))
        width = self._num_features
        depth = check.integer("cross_layers", cross_layers)
        self.cross = nn.ModuleList(_cross_linear(width, rank, device) for _ in range(depth))
        self.cross_head = nn.Linear(width, num_labels, bias=False, device=device)
        self.tower = tower([width, *hidden], num_labels, device)

    def forward(self, batch: Batch) -> Tensor:
        inputs = self._features(batch)
        crossed = inputs
        for layer in self.cross:
            crossed = torch.addcmul(crossed, inputs, layer(crossed))
        return (self.cross_head(crossed) + self.tower(inputs)).squeeze(1)
