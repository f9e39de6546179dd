"""Evict the keys that have outlived their time to live."""

import dataclasses

from torch import Tensor

from ..._base import checks as check
from ..features.base import StepEnd
from .base import Eviction, EvictionPolicy


@dataclasses.dataclass(frozen=True)
class TTL(EvictionPolicy):
    """Evict keys that have not been trained in the last `steps` steps.

    The table is swept every `steps // 10` steps, so a key may stay a tenth longer.
    """

    steps: int

    _AGES = True

    def __post_init__(self) -> None:
        check.integer("steps", self.steps, 1, (1 << 31) - 1)

    def _victims(self, eviction: Eviction, end: StepEnd) -> Tensor | None:
        ages = eviction.ages
        assert ages is not None
        period = max(1, self.steps // 10)
        due = [each for each in end.stepped & end.trainable if ages.steps[each] % period == 0]
        if not due:
            return None
        rows = eviction.evictable(due)
        return rows[ages.of(rows) >= self.steps]
