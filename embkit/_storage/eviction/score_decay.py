"""Evict keys whose decaying score has faded, and choose those that are worth exporting."""

import dataclasses
import math
from typing import ClassVar

import torch
from torch import Tensor

from ..._base import checks as check
from ..features.counters import ctr_score
from .base import Eviction, EvictionPolicy


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreDecay(EvictionPolicy):
    """PaddleBox's life of a key. It acts only in a table's `shrink()`, and in `export_by_score`.

    It turns on the show and click counters, so lookups must be given `clicks`.

    Args:
        decay: `shrink()` multiplies the counters by this, and makes each key a day older.
        delete_threshold, delete_after_days: it then deletes keys with a lower score, or that have
            not been trained for more days.
        base_threshold, keep_days: an export holds keys with at least this score, and at most
            this many days unseen.
        delta_threshold: for a delta, a key must also have gained this much since its last export.
        show_coeff, clk_coeff: the score is `show_coeff * (show - click) + clk_coeff * click`.
    """

    decay: float = 0.98
    delete_threshold: float = 0.8
    delete_after_days: int = 30
    base_threshold: float = 1.5
    keep_days: int = 16
    delta_threshold: float = 0.25
    show_coeff: float = 0.1
    clk_coeff: float = 1.0

    _COUNTERS = 2
    # `delta_score` is what a key has gained since it was last exported.
    # `exported` tells a row that an export has written from a later row of the same key.
    _COLUMNS: ClassVar = {
        "unseen_days": torch.int32,
        "delta_score": torch.float64,
        "exported": torch.int16,
    }
    _SCALARS = ("export",)  # It names the export that those gains count from.

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name.endswith("days"):
                check.integer(name, value, 0, (1 << 31) - 1)
            else:
                check.number(name, value, -math.inf)
        if not 0 <= self.decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, got {self.decay}")

    def _score(self, counts: Tensor) -> Tensor:
        return ctr_score(counts, self.show_coeff, self.clk_coeff)

    def _trained(self, eviction: Eviction, rows: Tensor) -> None:
        eviction.columns["unseen_days"].fill(rows, 0)

    def _counted(self, eviction: Eviction, rows: Tensor, counts: Tensor) -> None:
        gains = eviction.columns["delta_score"]
        gains.write(rows, gains.read(rows).view(-1) + self._score(counts))

    def _pass_a_day(self, eviction: Eviction, table_ids: frozenset[int]) -> Tensor:
        """Decay these tables' counters. Gives the rows to delete."""
        assert eviction.counts is not None
        unseen = eviction.columns["unseen_days"]
        evictable = eviction.evictable(table_ids)
        faded = [evictable[:0]]
        for table_id in table_ids:
            for rows in eviction.index.chunks(table_id):
                counts = eviction.counts.read(rows).mul_(self.decay)
                days = unseen.read(rows).view(-1) + 1
                eviction.counts.write(rows, counts)
                unseen.write(rows, days)
                too_old = days > self.delete_after_days
                faded.append(rows[too_old | (self._score(counts) < self.delete_threshold)])
        rows = torch.cat(faded)
        return rows[torch.isin(rows, evictable)]

    def _worth_exporting(self, eviction: Eviction, rows: Tensor, delta: bool) -> Tensor:
        assert eviction.counts is not None
        wanted = self._score(eviction.counts.read(rows)) >= self.base_threshold
        wanted &= eviction.columns["unseen_days"].read(rows).view(-1) <= self.keep_days
        if delta:
            wanted &= eviction.columns["delta_score"].read(rows).view(-1) >= self.delta_threshold
        return rows[wanted]
