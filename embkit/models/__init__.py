"""Reference models. Each takes a `Batch` and gives logits `[B]`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from .._nn.bag import HashEmbeddingBag
from ..ops import fused_seq_tensor

__all__ = ["DIN", "DCNv2"]


def _tower(widths: Sequence[int], device: torch.device) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, check.integer("hidden", outputs, 1), device=device), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1, device=device))


def _inputs(bag: nn.Module, batch: Batch, num_dense: int) -> Tensor:
    """Pooled slots beside dense features. Labels go to the counters, if there are any."""
    found = 0 if batch.dense is None else batch.dense.shape[-1]
    if found != num_dense:
        raise ValueError(
            f"batch has {found} dense features, but the model has num_dense={num_dense}"
        )
    counted = "click" in getattr(bag, "counters", ())
    features = (bag(batch.sparse, clicks=batch.labels) if counted else bag(batch.sparse)).flatten(1)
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
        crossed = inputs = _inputs(self.bag, batch, self.num_dense)
        for layer in self.cross:
            crossed = torch.addcmul(crossed, inputs, layer(crossed))
        return (self.cross_head(crossed) + self.tower(inputs)).squeeze(1)


class DIN(nn.Module):
    """Deep Interest Network (Zhou et al., 2018): the candidate decides which past items matter.

    A small network weighs each item of the history from the item, the candidate, their difference
    and product, and how recent the item is. The weighted mean joins the pooled slots in a tower.

    Args:
        slots: the slots to embed, `history` and `target` among them.
        dim: the width of each slot's vector.
        history: the slot of past items, oldest first. It shares the table of `target`.
        target: the slot of the candidate item.
        max_len: how many of the latest items attention sees.
        num_dense: how many dense features a batch has.
        hidden: the tower's widths.
        attention: the attention network's widths.
        **table: passed to `HashEmbeddingBag`.
    """

    def __init__(
        self,
        slots: Sequence[str],
        dim: int = 16,
        *,
        history: str = "history",
        target: str = "movie",
        max_len: int = 20,
        num_dense: int = 0,
        hidden: Sequence[int] = (128, 64),
        attention: Sequence[int] = (32,),
        **table: Any,
    ) -> None:
        super().__init__()
        slots = check.names("slots", slots)
        check.choice("history", history, slots)
        check.choice("target", target, [slot for slot in slots if slot != history])
        table["shared"] = {**(table.get("shared") or {}), history: target}
        self.bag = HashEmbeddingBag(slots, dim, **table)
        self.history = history
        self.target = target
        device = self.bag.device
        self.num_dense = check.integer("num_dense", num_dense)
        self.recency = nn.Embedding(check.integer("max_len", max_len, 1), dim, device=device)
        nn.init.normal_(self.recency.weight, std=0.1)
        self.attention = _tower([5 * dim, *attention], device)
        self.tower = _tower([len(slots) * self.bag.width + num_dense + 2 * dim, *hidden], device)

    def forward(self, batch: Batch) -> Tensor:
        inputs = _inputs(self.bag, batch, self.num_dense)
        (steps, dim) = self.recency.weight.shape
        items, present = self.bag.sequence(batch.sparse, self.history, steps)
        candidate, _ = self.bag.sequence(batch.sparse, self.target, 1)
        lengths = present.sum(1)
        ages = lengths[:, None] - present.cumsum(1)
        history = torch.stack([items, self.recency(ages)], 1)
        pairs, mask, recency, items = fused_seq_tensor(
            history[:, None], candidate[:, None], 1, steps, 2, dim, 1, lengths=lengths
        )
        weights = self.attention(torch.cat([pairs, recency], 2)).sigmoid() * mask[..., None]
        interest = (weights * items).sum(1) / lengths.clamp(min=1)[:, None]
        return self.tower(torch.cat([inputs, interest, interest * candidate[:, 0]], 1)).squeeze(1)
