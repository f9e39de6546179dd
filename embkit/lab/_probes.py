"""Measuring the real index at loads that a table never lets it reach."""

import numpy as np
import torch

from embkit_kernels.layout import FIRST_ROW, MIX_1, MIX_2

from .._base import checks as check
from .._storage.index import KeyIndex


def probe_lengths(keys: torch.Tensor, load: float) -> tuple[float, float]:
    """Index these keys at a load, and give the mean entries read by a hit and by a miss."""
    keys = check.int64s("keys", keys).cpu().unique()
    check.integer("the number of keys", len(keys), 1)
    capacity = int(len(keys) / check.number("load", load, 0.01, below=1)) + 1
    index = KeyIndex(1, len(keys), keys.device)
    rows, _ = index.insert(index.ids(keys, 0))
    raw = index.raw._replace(entries=keys.new_zeros(capacity))
    index.kernels.rebuild(raw, len(keys))

    entries = raw.entries.numpy()
    used = np.flatnonzero(entries)
    empty = np.flatnonzero(entries == 0)
    bits = keys[rows.argsort()].numpy().view(np.uint64)[(entries[used] & 0xFFFFFFFF) - FIRST_ROW]
    for shift, factor in ((30, MIX_1), (27, MIX_2), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    homes = ((bits >> np.uint64(32)) * np.uint64(capacity) >> np.uint64(32)).astype(np.int64)
    # From a gap of g places between two empty entries, misses read g, g - 1, ... 1 entries.
    gaps = np.diff(empty, append=empty[0] + capacity)
    return float(((used - homes) % capacity).mean() + 1), float(
        (gaps * (gaps + 1) / 2).sum() / capacity
    )
