"""Predicting a table's memory before it is made."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import optim
from .._base import checks as check
from .._storage.eviction.base import EvictionPolicy
from .._storage.features.ages import AGE_DTYPE
from .._storage.features.counters import COUNT_DTYPE
from .._storage.options import DTYPES, Options
from .._storage.report import MemoryReport
from ..optim._base import SparseOptimizer

_INDEX_BYTES = 24  # A key's part of the CPU's hash map. A GPU's takes 13 to 20.
_SLACK = 1.03  # Columns grow by a sixteenth at a time, so on average half of that is unused.


def _state_floats(optimizer: Any, options: Options) -> int:
    if optimizer is None:
        return 0
    if not (isinstance(optimizer, type) and issubclass(optimizer, SparseOptimizer)):
        name = getattr(optimizer, "__name__", optimizer)
        check.choice("optimizer", name, [None, *optim.__all__])
        optimizer = getattr(optim, name)
    blank = optimizer.__new__(optimizer)  # Widths need no module.
    return sum(blank._state_widths(options).values())


def plan_memory(
    num_keys: int,
    dim: int,
    *,
    dtype: torch.dtype = torch.float32,
    optimizer: type[torch.optim.Optimizer] | str | None = optim.Adagrad,
    counters: Sequence[str] = (),
    evict: EvictionPolicy | None = None,
    ids_per_step: int = 0,
) -> MemoryReport:
    """What `memory_report()` will show for a training table grown to that many keys.

    On a CPU it is within a few percent from a million keys up. A GPU's index is smaller.

    Args:
        num_keys: on one rank.
        dim, dtype, counters, evict: as for `HashEmbedding`.
        optimizer: a class of `embkit.optim` or its name, your own `RowOptimizer` class, or None.
        ids_per_step: the ids in a step's lookups, which size the workspaces of an unfused step.
    """
    keys = check.integer("num_keys", num_keys)
    options = Options(("",), dim, counters=counters, evict=evict)
    check.choice("dtype", dtype, DTYPES)
    count_bytes = COUNT_DTYPE.itemsize * len(options.counters)
    policy_bytes = 0
    if evict is not None:
        policy_bytes = sum(kind.itemsize for kind in evict._COLUMNS.values())
        policy_bytes += AGE_DTYPE.itemsize if evict._AGES else 0
    # An id has a gradient, its row number, and two numbers for finding repeats.
    id_bytes = 4 * dim + 12
    if options.counters:
        id_bytes += count_bytes + 4
    rows = keys * _SLACK
    return MemoryReport._of(
        keys,
        index=keys * _INDEX_BYTES,
        keys=rows * 10,  # The key, and its table id.
        vectors=rows * dim * dtype.itemsize,
        optimizer=rows * 4 * _state_floats(optimizer, options),
        counters=rows * (count_bytes + policy_bytes),
        workspaces=check.integer("ids_per_step", ids_per_step) * id_bytes * 9 / 8,
    )
