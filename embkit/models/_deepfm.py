"""DeepFM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from ._base import Model, pool, tower


class DeepFM(Model):
    """DeepFM (Guo et al., 2017): a factorisation machine and a ReLU tower on the same vectors.

    A key's row holds its first-order weight, followed by its vector. A dense feature has such a
    row too, which its value multiplies.

    Args:
        slots: the slots to embed.
        dim: the width of each vector. The tables are `num_labels` wider.
        num_dense: how many dense features a batch has.
        num_labels: above 1, the output is `[B, num_labels]`. Labels share the pairwise term.
        hidden: the tower's widths.
        **table: passed to `HashEmbeddingBag`, such as `pooling`, `shared` and `device`.
    """

    _MULTIPLIES_VECTORS = True

    def __init__(
        self,
        slots: Sequence[str],
        dim: int = 16,
        *,
        num_dense: int = 0,
        num_labels: int = 1,
        hidden: Sequence[int] = (128, 64),
        **table: Any,
    ) -> None:
        hidden = list(hidden)
        width = check.integer("dim", dim, 1) + check.integer("num_labels", num_labels, 1)
        super().__init__(slots, width, num_dense, num_labels, table, dim=dim, hidden=hidden)
        if table.get("cvm") is not None:
            raise ValueError("DeepFM multiplies the slots' vectors, so it cannot take cvm")
        device = check.resolve_device(table.get("device"))
        self.dense_rows = nn.Parameter(torch.empty(num_dense, width, device=device))
        nn.init.uniform_(self.dense_rows, -0.01, 0.01)
        num_fields = num_dense + (0 if self.bag is None else len(self.bag.slots))
        self.tower = tower([num_fields * dim, *hidden], num_labels, device)

    def forward(self, batch: Batch) -> Tensor:
        self._check(batch)
        fields = [] if self.bag is None else [pool(self.bag, batch)]
        # With no dense features this adds nothing, but DDP needs every parameter to be used.
        dense = fields[0][:, 0, :0] if batch.dense is None else batch.dense
        fields.append(dense[..., None].to(self.dense_rows.dtype) * self.dense_rows)
        rows = torch.cat(fields, dim=1)
        weights, vectors = rows.tensor_split([self.num_labels], dim=2)
        # The sum of the dot products of all pairs, in time that grows only with the fields.
        pairwise = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True) / 2
        return (weights.sum(1) + pairwise + self.tower(vectors.flatten(1))).squeeze(1)
