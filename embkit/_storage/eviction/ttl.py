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

    def _tables_due(self, eviction: Eviction, end: StepEnd) -> list[int]:
        assert eviction.ages is not None
        steps = eviction.ages.steps
        period = max(1, self.steps // 10)
        return [each for each in end.stepped & end.trainable if steps[each] % period == 0]

    def _is_due(self, eviction: Eviction, end: StepEnd) -> bool:
        return bool(self._tables_due(eviction, end))

    def _victims(self, eviction: Eviction, end: StepEnd) -> Tensor:
        assert eviction.ages is not None
        rows = eviction.evictable(self._tables_due(eviction, end))
        return rows[eviction.ages.of(rows) >= self.steps]
