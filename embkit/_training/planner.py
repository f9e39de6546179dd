"""Predicting a table's memory before it is made."""

from collections.abc import Sequence
from typing import Any

import torch

from embkit_kernels.layout import MAX_ROWS

from .. import optim
from .._base import checks as check
from .._storage.eviction.base import EvictionPolicy
from .._storage.features.ages import AGE_DTYPE
from .._storage.features.counters import COUNT_DTYPE
from .._storage.options import DTYPES, Options
from .._storage.report import MemoryReport
from .._storage.size import RUN_AHEAD
from ..optim._base import SparseOptimizer

# A key's part of the hash map. A GPU's falls to 13 as it fills, and is this after each growth.
_INDEX_BYTES = {"cpu": 24, "cuda": 20}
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


def _workspace_bytes(options: Options, kind: str, fused: bool) -> float:
    """For each id of a step."""
    gradient_bytes = 4 * options.dim
    if kind == "cuda":  # To list ids by row, and for the partial sums of hot rows.
        total = 36 + gradient_bytes / 33
        total += 0 if fused else gradient_bytes + 4
    else:  # A lookup numbers its ids and lists its misses. An unfused step also lists gradients.
        total = 14 if fused else gradient_bytes + 26
    if options.counters:
        total += COUNT_DTYPE.itemsize * len(options.counters) + 4
    return total * 9 / 8


def plan_memory(
    num_keys: int,
    dim: int,
    *,
    dtype: torch.dtype = torch.float32,
    optimizer: type[torch.optim.Optimizer] | str | None = optim.Adagrad,
    counters: Sequence[str] = (),
    evict: EvictionPolicy | None = None,
    ids_per_step: int = 0,
    device: torch.device | str = "cpu",
    fused: bool = False,
) -> MemoryReport:
    """What `memory_report()` will show for a training table grown to that many keys.

    On a CPU it is within a few percent from a million keys up. A GPU's table also keeps room for
    five steps' ids, since the host runs ahead without knowing how many of them were new.

    Args:
        num_keys: on one rank.
        dim, dtype, counters, evict: as for `HashEmbedding`.
        optimizer: a class of `embkit.optim` or its name, your own `RowOptimizer` class, or None.
        ids_per_step: the ids in a step's lookups, which size the workspaces and that room.
        device: "cpu" or "cuda". It need not be present.
        fused: as for the optimiser. On a CPU this leaves out the sums, which depend on how often
            ids repeat. They take at most about what an unfused step's do.
    """
    keys = check.integer("num_keys", num_keys)
    ids = check.integer("ids_per_step", ids_per_step)
    kind = torch.device(device).type
    check.choice("device", kind, _INDEX_BYTES)
    check.choice("fused", fused, (False, True))
    in_flight = (RUN_AHEAD + 1) * ids if kind == "cuda" else 0
    if max(keys + in_flight, ids) > MAX_ROWS:
        raise ValueError(
            f"a module holds at most {MAX_ROWS:,} keys, but num_keys and ids_per_step need room "
            f"for {max(keys + in_flight, ids):,}. Shard it over more ranks, or split its slots"
        )
    options = Options(("",), dim, counters=counters, evict=evict)
    check.choice("dtype", dtype, DTYPES)
    count_bytes = COUNT_DTYPE.itemsize * len(options.counters)
    policy_bytes = 0
    if evict is not None:
        policy_bytes = sum(kind.itemsize for kind in evict._COLUMNS.values())
        policy_bytes += AGE_DTYPE.itemsize if evict._AGES else 0
    rows = (keys + in_flight) * _SLACK
    return MemoryReport._of(
        keys,
        index=(keys + in_flight) * _INDEX_BYTES[kind],
        keys=rows * 10,  # The key, and its table id.
        vectors=rows * dim * dtype.itemsize,
        optimizer=rows * 4 * _state_floats(optimizer, options),
        counters=rows * (count_bytes + policy_bytes),
        workspaces=ids * _workspace_bytes(options, kind, fused),
    )
