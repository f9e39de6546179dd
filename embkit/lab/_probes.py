"""Linear probing, as a GPU's index does it, at loads that a table never lets it reach."""

import numpy as np
import torch

from embkit_kernels.layout import MIX_1, MIX_2

from .._base import checks as check


def _homes(keys: np.ndarray, capacity: int) -> np.ndarray:
    """The entry at which each key's search starts, by the formula in `layout.py`."""
    bits = keys.view(np.uint64)
    for shift, factor in ((30, MIX_1), (27, MIX_2), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return ((bits >> np.uint64(32)) * np.uint64(capacity) >> np.uint64(32)).astype(np.int64)


def probe_lengths(keys: torch.Tensor, load: float) -> tuple[float, float]:
    """Place these keys at a load, and give the mean entries read by a hit and by a miss."""
    keys = check.int64s("keys", keys).cpu().unique()
    count = check.integer("the number of keys", len(keys), 1)
    capacity = int(count / check.number("load", load, 0.01, below=1)) + 1

    # The means do not depend on the order of insertion, so go by home. A key then lands on its
    # home or just after the key before it. Going round twice lets the last keys push the first.
    homes = np.sort(_homes(keys.numpy(), capacity))
    homes = np.concatenate([homes - capacity, homes])
    turns = np.arange(2 * count)
    places = np.maximum.accumulate(homes - turns) + turns
    hit = (places - homes)[count:].mean() + 1

    # From a gap of g places between two empty entries, misses read g, g - 1, ... 1 entries.
    empty = np.setdiff1d(np.arange(capacity), places[count:] % capacity)
    gaps = np.diff(empty, append=empty[0] + capacity)
    miss = (gaps * (gaps + 1) / 2).sum() / capacity
    return float(hit), float(miss)
