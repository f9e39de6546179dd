"""Evict the keys that were least recently trained."""

import dataclasses

from torch import Tensor

from .base import Rows
from .key_limit import KeyLimit


@dataclasses.dataclass(frozen=True)
class LRU(KeyLimit):
    """When a step leaves more than `max_keys`, keep the nine tenths of that last trained.

    The limit is for the whole module, over all ranks. Among equals, lower keys go first. Keys
    of a table with `requires_grad_` off count towards it, but are never evicted.
    """

    max_keys: int

    _AGES = True

    def _scores(self, rows: Rows) -> Tensor:
        return -rows.age
