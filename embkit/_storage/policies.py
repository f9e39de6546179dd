"""The options for a table's `admit=` and `evict=`."""

import dataclasses
import math
from typing import Any

from .._base import checks as check

_MOST = (1 << 31) - 1


@dataclasses.dataclass(frozen=True)
class MinCount:
    """Give a key a row once training lookups have met it `n` times, the current one included.

    Until then it reads zeros and learns nothing. `set` does not wait. Every training lookup counts,
    so keep the table outside `torch.utils.checkpoint`, which repeats them.

    Args:
        n: the occurrences needed.
        sketch_bytes: count in a sketch of this fixed size on each rank, not exactly at about 30
            bytes a waiting key. A sketch never makes a key wait longer, but as it fills it admits
            some early, and it does not forget a key that was evicted.
    """

    n: int
    sketch_bytes: int | None = None

    def __post_init__(self) -> None:
        check.integer("n", self.n, 1, 1 << 30)
        if self.sketch_bytes is not None:
            check.integer("sketch_bytes", self.sketch_bytes, 16, 1 << 32)


@dataclasses.dataclass(frozen=True)
class _Bounded:
    max_keys: int

    def __post_init__(self) -> None:
        check.integer("max_keys", self.max_keys, 1)


class LRU(_Bounded):
    """When a step leaves more than `max_keys`, keep the nine tenths of that last trained.

    The limit is for the whole module, over all ranks. Among equals, lower keys go first. Keys
    of a table with `requires_grad_` off count towards it, but are never evicted.
    """


class LFU(_Bounded):
    """As `LRU`, but keep the keys with the most shows. It turns on that counter."""


@dataclasses.dataclass(frozen=True)
class TTL:
    """Evict keys that have not been trained in the last `steps` steps.

    The table is swept every `steps // 10` steps, so a key may stay a tenth longer.
    """

    steps: int

    def __post_init__(self) -> None:
        check.integer("steps", self.steps, 1, _MOST)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreDecay:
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

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if name.endswith("days"):
                check.integer(name, value, 0, _MOST)
            else:
                check.number(name, value, -math.inf)
        if not 0 <= self.decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, got {self.decay}")


Evict = LRU | LFU | TTL | ScoreDecay


def counters_for(admit: Any, evict: Any) -> int:
    """Check a table's policies, and say how many counters they need."""
    if not isinstance(admit, MinCount | None):
        raise TypeError(f"admit must be a MinCount, got {check.describe(admit)}")
    if not isinstance(evict, Evict | None):
        raise TypeError(
            f"evict must be an LRU, LFU, TTL or ScoreDecay, got {check.describe(evict)}"
        )
    return 2 if isinstance(evict, ScoreDecay) else int(isinstance(evict, LFU))


def flattened(policy: Any) -> tuple[str, dict[str, Any]] | None:
    """A policy as plain values, for pickles."""
    return policy and (type(policy).__name__, dataclasses.asdict(policy))


def rebuilt(flat: tuple[str, dict[str, Any]] | None) -> Any:
    kinds = {kind.__name__: kind for kind in (MinCount, LRU, LFU, TTL, ScoreDecay)}
    return flat and kinds[flat[0]](**flat[1])
