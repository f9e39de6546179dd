"""Evict the keys that were least often shown."""

import dataclasses

from torch import Tensor

from .base import Rows
from .key_limit import KeyLimit


@dataclasses.dataclass(frozen=True)
class LFU(KeyLimit):
    """As `LRU`, but keep the keys with the most shows. It turns on that counter."""

    max_keys: int

    _COUNTERS = 1

    def _scores(self, rows: Rows) -> Tensor:
        return rows.counts[:, 0]
