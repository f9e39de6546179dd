"""The Deep Learning Recommendation Model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import checks as check
from .._base.batch import Batch
from ._base import Model, pool, tower


class DLRM(Model):
    """DLRM (Naumov et al., 2019): a tower on the dot products of all pairs of vectors.

    A first tower turns the dense features into one more vector, which the second also sees whole.

    Args:
        slots: the slots to embed.
        dim: the width of each vector.
        num_dense: how many dense features a batch has.
        num_labels: above 1, the output is `[B, num_labels]`.
        bottom: the widths of the first tower, before its last of `dim`.
        hidden: the widths of the second.
        **table: passed to `HashEmbeddingBag`, such as `pooling`, `shared` and `device`.
    """

    _MULTIPLIES_VECTORS = True
    _pairs: Tensor

    def __init__(
        self,
        slots: Sequence[str],
        dim: int = 16,
        *,
        num_dense: int = 0,
        num_labels: int = 1,
        bottom: Sequence[int] = (64,),
        hidden: Sequence[int] = (128, 64),
        **table: Any,
    ) -> None:
        bottom = list(bottom)
        hidden = list(hidden)
        shape = {"dim": dim, "bottom": bottom, "hidden": hidden}
        super().__init__(slots, dim, num_dense, num_labels, table, **shape)
        device = check.resolve_device(table.get("device"))
        width = dim if self.bag is None else self.bag.width
        count = bool(num_dense) + (0 if self.bag is None else len(self.bag.slots))
        if count < 2 and not num_dense:
            raise ValueError("DLRM multiplies pairs, so it needs two slots, or dense features")
        self.bottom = tower([num_dense, *bottom], width, device) if num_dense else None
        first, second = torch.triu_indices(count, count, offset=1, device=device)
        self.register_buffer("_pairs", first * count + second, persistent=False)
        self.top = tower([len(first) + width * bool(num_dense), *hidden], num_labels, device)

    def forward(self, batch: Batch) -> Tensor:
        self._check(batch)
        vectors = [] if self.bag is None else [pool(self.bag, batch)]
        features = []
        if self.bottom is not None:
            assert batch.dense is not None
            features.append(self.bottom(batch.dense.to(next(self.parameters()).dtype)).relu())
            vectors.insert(0, features[0][:, None])
        stacked = torch.cat(vectors, dim=1)
        products = (stacked @ stacked.transpose(1, 2)).flatten(1)
        features.append(products.index_select(1, self._pairs))
        return self.top(torch.cat(features, dim=1)).squeeze(1)
