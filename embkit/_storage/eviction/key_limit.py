"""Policies that keep a table under a number of keys, by evicting those with the lowest scores."""

import abc

import torch
from torch import Tensor

from ..._base import checks as check
from ..features.base import StepEnd
from .base import Eviction, EvictionPolicy, Rows

_CHUNK_VALUES = 1 << 22


def _lowest(count: int, values: Tensor) -> tuple[Tensor, Tensor]:
    """Which values are surely among that many lowest, and which tie for the last places."""
    if values.is_cuda:  # There, kthvalue would run on one thread block.
        edge = values.topk(count, largest=False, sorted=False).values.max()
    else:
        edge = values.kthvalue(count).values
    return values < edge, values == edge


class KeyLimit(EvictionPolicy, abc.ABC):
    max_keys: int

    def __post_init__(self) -> None:
        check.integer("max_keys", self.max_keys, 1)

    @abc.abstractmethod
    def _scores(self, rows: Rows) -> Tensor:
        """One number for each row. The lowest go first."""

    def _victims(self, eviction: Eviction, end: StepEnd) -> Tensor | None:
        index = eviction.index
        # The ranks' limits add up to exactly `max_keys`.
        limit = len(range(end.ranks.rank, self.max_keys, end.ranks.size))
        # The bound comes first because it does not stall.
        if index.size_bound() <= limit or len(index) <= limit:
            return None
        # Evict a tenth more than is needed, so that the next steps need not.
        count = len(index) - (limit - limit // 10)
        rows = eviction.evictable(end.trainable)
        if count >= len(rows):
            return rows

        chunks = rows.split(_CHUNK_VALUES // eviction.vectors.width)
        scores = torch.cat([self._scores(Rows(eviction, chunk)) for chunk in chunks])
        below, tied = _lowest(count, scores)
        victims = [rows[below]]
        count -= len(victims[-1])

        # Break ties by key and then by table, so that row numbers never decide anything.
        rows = rows[tied]
        keys, table_ids = index.keys_of(rows)
        below, tied = _lowest(count, keys)
        victims.append(rows[below])
        count -= len(victims[-1])
        victims.append(rows[tied][table_ids[tied].argsort()][:count])
        return torch.cat(victims)
