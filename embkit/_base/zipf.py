"""Skewed ids, for generated data and benchmarks."""

import functools

import numpy as np

from embkit_kernels.layout import GOLDEN, MIX_1


@functools.lru_cache(maxsize=1)
def _cumulative(ids: int, skew: float) -> np.ndarray:
    totals = np.cumsum(np.arange(1, ids + 1, dtype=np.float64) ** -skew)
    return totals / totals[-1]


def zipf(random: np.random.Generator, ids: int, skew: float, size: int) -> np.ndarray:
    """Ranks below `ids`, where rank r has probability in proportion to (r + 1) ** -skew."""
    if skew == 0:
        return random.integers(ids, size=size)
    return np.searchsorted(_cumulative(ids, skew), random.random(size))


def raw_ids(ranks: np.ndarray, slot: int) -> np.ndarray:
    """Scatter ranks, one to one, over all of int64."""
    bits = ranks.astype(np.uint64) + np.uint64((slot + 1) << 40)  # slots share no ids
    # Odd multipliers and the shifted xor can all be undone, so no two ranks collide.
    bits = bits * np.uint64(GOLDEN)
    bits = bits ^ (bits >> np.uint64(29))
    return (bits * np.uint64(MIX_1)).view(np.int64)
