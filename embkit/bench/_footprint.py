"""The most device memory that timing a workload can take, worked out before anything is made.

These are upper bounds on live tensors. They leave out the CUDA context and the allocator's cache.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from embkit_kernels.layout import BLOCK_ROWS

from .._frozen.index import LOAD
from .._storage.size import RUN_AHEAD
from ._contenders import Contender, Embkit, EmbkitFrozen, Fbgemm, TorchRecMch
from ._workloads import Workload

_ENTRY_BYTES = 20  # A key's part of a GPU's hash map, just after that has grown.
_SORTING_BYTES = 64  # An id's part of a sort or a `unique`, with the index arrays around it.


class Footprint(NamedTuple):
    """One contender's bytes."""

    held: float  # For as long as it lives.
    building: float  # More, while it is being made.
    stepping: float  # More, during a step.
    prepared: float = 0  # More, for each batch that is ready to be timed.


def _keys(spec: Workload) -> int:
    return spec.slots * spec.ids_per_slot


def _table_bytes(spec: Workload) -> int:
    return _keys(spec) * 4 * spec.dim


def _output_bytes(spec: Workload) -> int:
    return spec.slots * spec.batch_size * 4 * spec.dim


def _id_row_bytes(spec: Workload) -> float:
    """A float32 row for each id of a batch."""
    return spec._mean_ids * 4 * spec.dim


def table_rows(spec: Workload, lookups: int) -> float:
    """How many rows a GPU table allocates over that many lookups.

    The host does not know how many keys the lookups in flight have added. So it makes room as if
    all their ids were new, and those of the lookup that it is about to launch.
    """
    unknown = lookups if spec.new_ids else min(lookups, RUN_AHEAD + 1)
    needed = _keys(spec) + unknown * spec._mean_ids
    # A column doubles while it is small, and then grows by a sixteenth.
    small_step = min(needed, (2 << 20) / (4 * spec.dim))
    return needed + max(needed / 16, small_step) + BLOCK_ROWS


def _embkit(spec: Workload, lookups: int) -> Footprint:
    rows = table_rows(spec, lookups)
    state_bytes = 0 if spec.optimizer == "sgd" else 4
    row_bytes = 4 * spec.dim + state_bytes + 10 + _ENTRY_BYTES  # 10 for the key and its table id
    workspaces = (_id_row_bytes(spec) / 16 + spec._mean_ids * _SORTING_BYTES) * 9 / 8
    old_map = rows * _ENTRY_BYTES  # It lives on while a larger one is made.
    return Footprint(
        held=rows * row_bytes + workspaces,
        building=spec.ids_per_slot * _SORTING_BYTES + old_map,
        stepping=old_map,
    )


def _frozen(spec: Workload, lookups: int) -> Footprint:
    source = _embkit(spec, 0)
    held = _keys(spec) / LOAD * (4 * spec.dim + 9)  # 9 for the key and its share of a pilot
    return Footprint(held, building=source.held + source.building, stepping=0)


def _fbgemm(spec: Workload, lookups: int) -> Footprint:
    held = _table_bytes(spec) + 4 * _keys(spec)
    return Footprint(held, building=0, stepping=spec._mean_ids * _SORTING_BYTES)


def _torchrec(spec: Workload, lookups: int) -> Footprint:
    """A row also has its raw id, its place and its count. Eviction sorts one slot at a time."""
    tables = _fbgemm(spec, lookups)
    evicting = spec.ids_per_slot * 2 * _SORTING_BYTES
    return Footprint(tables.held + 32 * _keys(spec), 0, tables.stepping + evicting)


def _plain(spec: Workload, lookups: int) -> Footprint:
    """A dense table with sparse gradients. Adagrad has a sum for each element."""
    copies = 1 if spec.optimizer == "sgd" else 2
    gradients = (2 if spec.optimizer == "sgd" else 5) * _id_row_bytes(spec)
    stepping = gradients + spec._mean_ids * _SORTING_BYTES
    return Footprint(copies * _table_bytes(spec), 0, stepping, prepared=8 * spec._mean_ids)


def _on_rows(spec: Workload, lookups: int) -> Footprint:
    """The contenders of `cvm` have no table, and are handed a row for each id."""
    rows = _id_row_bytes(spec)
    return Footprint(0, 0, stepping=4 * rows, prepared=rows + 8 * spec.slots * spec.batch_size)


# A subclass has the footprint of its nearest base. Any other contender is taken to be plain.
_FOOTPRINTS: dict[type, Callable[[Workload, int], Footprint]] = {
    Embkit: _embkit,
    EmbkitFrozen: _frozen,
    Fbgemm: _fbgemm,
    TorchRecMch: _torchrec,
    Contender: _plain,
}


def footprint(spec: Workload, kind: type[Contender], lookups: int) -> Footprint:
    if spec.cvm:
        return _on_rows(spec, lookups)
    base = next(base for base in kind.__mro__ if base in _FOOTPRINTS)
    return _FOOTPRINTS[base](spec, lookups)


def _checking_bytes(spec: Workload) -> float:
    """The answer, the float64 reference in parts and whole, that as float32, and temporaries."""
    answers = (1 + 2 + 2 + 1) * _output_bytes(spec)
    float64_rows = 2 * _id_row_bytes(spec)
    if spec.cvm:
        return answers + 3 * float64_rows
    # The reference takes one slot at a time.
    return answers + (5 * float64_rows + spec._mean_ids * _SORTING_BYTES) / spec.slots


def peak_bytes(
    spec: Workload, kinds: Sequence[type[Contender]], batches: int, lookups: int
) -> float:
    """With all these contenders alive, that many batches at hand, and that many training steps."""
    footprints = [footprint(spec, kind, lookups) for kind in kinds]
    sample_bytes = 16 * spec._mean_ids + 8 * spec.slots * spec.batch_size  # ids, rows and offsets
    if spec.new_ids:
        sample_bytes += 8 * spec._mean_ids
    throughout = batches * sample_bytes
    throughout += _output_bytes(spec)  # The output's gradient.
    throughout += sum(each.held for each in footprints)

    checking = _checking_bytes(spec)
    setting_up = max(max(each.building, each.stepping, checking) for each in footprints)
    timing = max(each.stepping + batches * each.prepared for each in footprints)
    outputs = 2 * _output_bytes(spec)  # A peer may copy the output or its gradient.
    # Only `cvm` keeps the starting rows once the answers have been checked.
    starting_rows = _table_bytes(spec)
    kept_rows = starting_rows if spec.cvm else 0
    return throughout + max(starting_rows + setting_up, kept_rows + timing + outputs)
