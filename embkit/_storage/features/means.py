"""`ShardedEmbedding(reduce="mean")`: a row's gradient is the mean over its occurrences."""

import torch
from torch import Tensor

from ..group import Group
from ..index import KeyIndex
from .base import Feature


class MeanGradients(Feature):
    edits_gradients = True

    def __init__(self, index: KeyIndex) -> None:
        self._occurrences = index.add_column(1, torch.float32)

    def rescaled(self, group: Group, rows: Tensor, gradients: Tensor) -> Tensor:
        # Counts and gradients may list their rows in different orders. A column lines them up.
        self._occurrences.write(*group.counts.merge())
        return gradients / self._occurrences.read(rows).clamp_(min=1)
