"""Predicting a table's memory before it is made."""

from collections.abc import Sequence

import torch

from .. import optim
from .._base import checks as check
from .._storage.ctr_rows import counter_names
from .._storage.eviction import columns_for
from .._storage.index import HIGH_LOAD, LOW_LOAD
from .._storage.policies import Evict, counters_for
from .._storage.report import MemoryReport
from .._storage.store import DTYPES


def plan_memory(
    num_keys: int,
    dim: int,
    *,
    dtype: torch.dtype = torch.float32,
    optimizer: type[torch.optim.Optimizer] | str | None = optim.Adagrad,
    counters: Sequence[str] = (),
    evict: Evict | None = None,
    ids_per_step: int = 0,
) -> MemoryReport:
    """What `memory_report()` will show for a training table grown to that many keys.

    The index lies within a fifth of its figure, depending on when it last grew. The rest is within
    a few percent from a million keys up.

    Args:
        num_keys: on one rank.
        dim, dtype, counters, evict: as for `HashEmbedding`.
        optimizer: a class of `embkit.optim`, or its name, or None.
        ids_per_step: the ids in a step's lookups, which size the workspaces.
    """
    keys = check.integer("num_keys", num_keys)
    dim = check.integer("dim", dim, 1, check.MAX_DIM)
    check.choice("dtype", dtype, DTYPES)
    name = getattr(optimizer, "__name__", optimizer)
    check.choice("optimizer", name, [None, *optim.__all__])
    widths = getattr(optim, str(name))._STATE.values() if name else ()
    counts = len(counter_names(counters, counters_for(None, evict)))
    policy = sum(kind.itemsize for kind in columns_for(evict).values())
    each = [10, dim * dtype.itemsize, 4 * sum(w or dim for w in widths), 8 * counts + policy]
    each_id = 4 * dim + 12 + (8 * counts + 4) * bool(counts)
    sizes = [
        keys * 8 / ((LOW_LOAD + HIGH_LOAD) / 2),
        *(keys * size * 1.03 for size in each),  # columns grow by a sixteenth at a time
        check.integer("ids_per_step", ids_per_step) * each_id * 9 / 8,
    ]
    return MemoryReport._of(sizes, keys)
