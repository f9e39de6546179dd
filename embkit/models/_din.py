"""Deep Interest Network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from ..ops import fused_seq_tensor
from ._base import Model, tower


class DIN(Model):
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
        num_labels: above 1, the output is `[B, num_labels]`.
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
        num_labels: int = 1,
        hidden: Sequence[int] = (128, 64),
        attention: Sequence[int] = (32,),
        **table: Any,
    ) -> None:
        slots = check.names("slots", slots)
        check.choice("history", history, slots)
        check.choice("target", target, [slot for slot in slots if slot != history])
        table["shared"] = {**(table.get("shared") or {}), history: target}
        hidden = list(hidden)
        attention = list(attention)
        roles = {"history": history, "target": target, "max_len": max_len}
        widths = {"dim": dim, "hidden": hidden, "attention": attention}
        super().__init__(slots, dim, num_dense, num_labels, table, **roles, **widths)
        self.history = history
        self.target = target
        device = self.bag.device
        self.recency = nn.Embedding(check.integer("max_len", max_len, 1), dim, device=device)
        nn.init.normal_(self.recency.weight, std=0.1)
        # Attention sees the item, the candidate, their difference and product, and the recency.
        self.attention = tower([5 * dim, *attention], 1, device)
        # The tower sees the usual features, the interest, and its product with the candidate.
        self.tower = tower([self._num_features + 2 * dim, *hidden], num_labels, device)

    def forward(self, batch: Batch) -> Tensor:
        inputs = self._features(batch)
        max_len, dim = self.recency.weight.shape
        items, present = self.bag.sequence(batch.sparse, self.history, max_len)
        candidate, _ = self.bag.sequence(batch.sparse, self.target, 1)
        lengths = present.sum(1)
        ages = lengths[:, None] - present.cumsum(1)  # 0 for the latest item

        # Each step has two slots: the item, which is compared with the candidate, and its recency.
        history = torch.stack([items, self.recency(ages)], dim=1)
        pairs, mask, recency, items = fused_seq_tensor(
            history[:, None],
            candidate[:, None],
            batch_count=1,
            max_length=max_len,
            slot_num=2,
            fea_emb_dim=dim,
            ad_slot_num=1,
            lengths=lengths,
        )
        scores = self.attention(torch.cat([pairs, recency], dim=2))
        weights = scores.sigmoid() * mask[..., None]
        interest = (weights * items).sum(1) / lengths.clamp(min=1)[:, None]
        features = torch.cat([inputs, interest, interest * candidate[:, 0]], dim=1)
        return self.tower(features).squeeze(1)
