"""Policies that keep a table under a number of keys, by evicting those with the lowest scores."""

import abc

import torch
from torch import Tensor

from ..._base import checks as check
from ..._base.ranks import Ranks
from ..features.base import StepEnd
from .base import Eviction, EvictionPolicy, Rows

_CHUNK_VALUES = 1 << 22
_SAMPLE_SIZE = 4096
_MARGIN = 128  # Four standard deviations of a place in the sample, or more.


def _total(count: int, ranks: Ranks) -> int:
    if ranks.size == 1:
        return count
    return int(ranks.all_reduce(torch.tensor(count, device=ranks.device)))


def _kth_over_ranks(count: int, values: Tensor, ranks: Ranks) -> float:
    """The value in that place among all ranks' values, by a quickselect that moves none of them."""
    while True:
        own = (len(values), values.median().item() if len(values) else 0)
        _, pivot = max(ranks.all_gather_object(own))  # It halves the fullest rank, at least.
        lower = values[values < pivot]
        num_lower = _total(len(lower), ranks)
        num_up_to = _total(int((values <= pivot).sum()), ranks)
        if count <= num_lower:
            values = lower
        elif count <= num_up_to:
            return pivot
        else:
            values = values[values > pivot]
            count -= num_up_to


def _kth(count: int, values: Tensor) -> Tensor:
    """The highest of that many lowest values. `kthvalue` is slow, so a sample narrows it first."""
    if len(values) >= 8 * _SAMPLE_SIZE:
        sample = values[:: len(values) // _SAMPLE_SIZE].sort().values
        place = count * len(sample) // len(values)
        low = sample[max(place - _MARGIN, 0)]
        high = sample[min(place + _MARGIN, len(sample) - 1)]
        num_lower = int((values < low).count_nonzero())
        is_near = (values >= low) & (values <= high)
        if num_lower < count <= num_lower + int(is_near.count_nonzero()):
            return low if low == high else values[is_near].kthvalue(count - num_lower).values
    return values.kthvalue(count).values


def _lowest(count: int, values: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """Which values are surely among that many lowest, and which tie for the last places."""
    edge: Tensor | float
    if ranks.size > 1:
        edge = _kth_over_ranks(count, values, ranks)
    elif values.is_cuda:  # There, kthvalue would run on one thread block.
        edge = values.topk(count, largest=False, sorted=False).values.max()
    else:
        edge = _kth(count, values)
    return values < edge, values == edge


class KeyLimit(EvictionPolicy, abc.ABC):
    max_keys: int

    def __post_init__(self) -> None:
        check.integer("max_keys", self.max_keys, 1)

    @abc.abstractmethod
    def _scores(self, rows: Rows) -> Tensor:
        """One number for each row. The lowest go first."""

    def _scores_of(self, eviction: Eviction, rows: Tensor) -> Tensor:
        if not len(rows):  # Only other ranks have rows to judge.
            return rows.new_empty(0, dtype=torch.float64)
        chunks = rows.split(_CHUNK_VALUES // eviction.vectors.width)
        return torch.cat([self._scores(Rows(eviction, chunk)) for chunk in chunks])

    def _is_due(self, eviction: Eviction, end: StepEnd) -> bool:
        index = eviction.index
        is_all_here = end.ranks.size == 1 and index.active_pass is None
        # The bound comes first because it does not stall.
        if is_all_here and index.size_bound() <= self.max_keys:
            return False
        return _total(index.num_keys(), end.ranks) > self.max_keys

    def _victims(self, eviction: Eviction, end: StepEnd) -> Tensor:
        """Ranks decide together, since keys never fall to them in exactly equal shares."""
        index = eviction.index
        ranks = end.ranks
        size = _total(len(index), ranks)
        # Evict a tenth more than is needed, so that the next steps need not.
        count = size - (self.max_keys - self.max_keys // 10)
        rows = eviction.evictable(end.trainable)
        if count >= _total(len(rows), ranks):
            return rows

        with ranks.raise_together():  # A user's score may fail on one rank alone.
            scores = self._scores_of(eviction, rows)
        below, tied = _lowest(count, scores, ranks)
        victims = [rows[below]]
        count -= _total(len(victims[-1]), ranks)

        # Break ties by key and then by table, so that row numbers never decide anything.
        rows = rows[tied]
        keys, table_ids = index.keys_of(rows)
        below, tied = _lowest(count, keys, ranks)
        victims.append(rows[below])
        count -= _total(len(victims[-1]), ranks)
        below, last = _lowest(count, table_ids[tied], ranks)
        victims.append(rows[tied][below | last])
        return torch.cat(victims)
