"""Counts of what a step would ask of a GPU, from a miniature run in Triton's interpreter."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from .._storage import placement
from ._contenders import Contender, Embkit, EmbkitFrozen
from ._counter import Work, counted
from ._cvm import Fused
from ._interpreter import interpreting, start_interpreter
from ._miniature import count_distinct, distinct_share, expected_distinct, miniature, two_samples
from ._records import Record, versions
from ._run import one_step, starting_point
from ._workloads import Sample, Workload

COUNTED = ("small", "large", "ragged", "cvm", "sequence", "find")
FILE_NAME = "counts.csv"
METHOD = "counted in Triton's interpreter; not measured on a GPU"
NOTES = """\
These are counts from Triton's interpreter. Nothing was timed, and nothing ran on a GPU.
Bytes and atomics are those of a miniature, multiplied by its scale.
A launch moves each 32-byte sector that it loads, once, and each that it stores, once.
A torch operator moves its inputs and outputs. It is one operation, but a scan is 2,
and a sort is 6, and 2 more for each byte of a key."""
_CPU = torch.device("cpu")


class Count(NamedTuple):
    record: Record
    work: list[Work]  # As the miniature did it, not scaled.


def least_bytes(spec: Workload, mode: str) -> float:
    """What any implementation must move at full size. Finding a row counts for nothing."""
    passes = 2 if mode == "step" else 1
    row_bytes = 4 * spec.dim
    bags = spec.slots * spec.batch_size
    total: float = passes * bags * row_bytes  # the output, and its gradient
    if spec.min_ids != spec.max_ids:  # Bags of one length need no offsets.
        total += 8 * bags
    if spec.cvm:  # There is no table. Each id's row is an input, and gets a gradient.
        return total + passes * spec._mean_ids * row_bytes
    distinct_bytes = row_bytes
    if mode == "step":  # The update reads and writes the row and its state.
        state_bytes = 0 if spec.optimizer == "sgd" else 4
        distinct_bytes += 2 * (row_bytes + state_bytes)
    return total + 8 * spec._mean_ids + expected_distinct(spec) * distinct_bytes


def _cases(spec: Workload) -> list[tuple[str, type[Contender]]]:
    if spec.cvm:
        return [("step", Fused), ("forward", Fused)]
    if spec.name == "find":  # It is about serving.
        return [("forward", EmbkitFrozen)]
    return [("step", Embkit), ("forward", EmbkitFrozen)]


def _built(spec: Workload, kind: type[Contender], vectors: Sequence[Tensor]) -> Contender:
    """Inserting every key in the interpreter would take minutes, so the CPU's kernels do it."""
    with mock.patch.dict(os.environ, EMBKIT_BACKEND="numba"):
        contender = kind(spec, vectors)
    # A frozen table is laid out alike everywhere. Any other gets the GPU's hash map when it
    # moves to another device, for which a second name of the CPU stands in.
    if isinstance(contender, Embkit):
        with interpreting():
            placement.move(contender.bag._store, torch.device("cpu", 0), torch.float32)
    return contender


def _steady_work(
    spec: Workload, mode: str, kind: type[Contender], warm_up: Sample, sample: Sample
) -> list[Work]:
    """The work of a second step or forward pass, on a table that holds every key."""
    vectors, upstream = starting_point(spec, _CPU)
    contender = _built(spec, kind, vectors)
    action: Callable[[Any], Any] = contender
    if mode == "step":
        action = partial(one_step, contender, upstream)
    with interpreting(), torch.set_grad_enabled(mode == "step"):
        action(contender.prepare(warm_up))
        prepared = contender.prepare(sample)
        with counted() as work:
            action(prepared)
    return work


def _launching_as_at_full_size(scale: float) -> Any:
    """Pooling makes one more launch for a large ragged batch, so its miniature must too."""
    from embkit_kernels.gpu import pooling

    return mock.patch.object(pooling, "SPANS_FROM", pooling.SPANS_FROM / scale)


def totals(work: Sequence[Work], scale: float) -> Record:
    """A larger batch makes the same operations, but each moves more."""
    by_torch = [each for each in work if each.kind == "torch"]
    return {
        "device_operations": sum(each.operations for each in work),
        "triton_launches": len(work) - len(by_torch),
        "torch_operations": sum(each.operations for each in by_torch),
        "torch_calls": len(by_torch),
        "stalls": sum(each.stalls for each in work),
        "scaled_bytes": round(scale * sum(each.loaded + each.stored for each in work)),
        "scaled_atomics": round(scale * sum(each.atomics for each in work)),
    }


def count(spec: Workload, size: int) -> Iterator[Count]:
    """Count a fused step and a frozen forward pass, on a miniature of at most that size."""
    start_interpreter()
    small = miniature(spec, size)
    scale = spec.batch_size / small.batch_size
    warm_up, sample = two_samples(small)
    shape = dataclasses.asdict(spec) | {"distinct_share": round(distinct_share(spec), 4)}
    label = shape.pop("name")
    reduction = {
        "scale": round(scale, 2),
        "miniature_ids": len(sample.rows),
        "miniature_ids_per_slot": small.ids_per_slot,
        "miniature_skew": round(small.skew, 4),
        "miniature_distinct_share": round(count_distinct(sample) / len(sample.rows), 4),
    }
    for mode, kind in _cases(spec):
        with _launching_as_at_full_size(scale):
            work = _steady_work(small, mode, kind, warm_up, sample)
        labels = {"workload": label, "mode": mode, "contender": kind.name, "method": METHOD}
        figures = totals(work, scale) | {"least_bytes": round(least_bytes(spec, mode))}
        yield Count(labels | figures | reduction | shape | versions(), work)


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"


def summary_lines(record: Record) -> list[str]:
    excess = record["scaled_bytes"] / record["least_bytes"]
    return [
        f"{record['workload']} {record['mode']} ({record['contender']})",
        f"  device operations {record['device_operations']}: "
        f"Triton launches {record['triton_launches']}, "
        f"torch's own {record['torch_operations']} (calls {record['torch_calls']}); "
        f"stalls {record['stalls']}",
        f"  moved {_megabytes(record['scaled_bytes'])}, "
        f"{excess:.2f}x the least ({_megabytes(record['least_bytes'])}); "
        f"atomics {record['scaled_atomics']:,}",
        f"  scaled by {record['scale']:g} from {record['miniature_ids']:,} ids, "
        f"{record['miniature_distinct_share']:.1%} distinct "
        f"({record['distinct_share']:.1%} at full size)",
    ]


def breakdown_lines(work: Sequence[Work], scale: float) -> list[str]:
    """One line for each launch or call, in order, at full size."""
    layout = "    {:<7}{:<28}{:>10}{:>12}{:>12}{:>11}{}"
    result = [layout.format("", "", "operations", "loaded", "stored", "atomics", "")]
    for each in work:
        loaded = _megabytes(scale * each.loaded)
        stored = _megabytes(scale * each.stored)
        atomics = f"{scale * each.atomics:,.0f}"
        stall = "  stalls" if each.stalls else ""
        result.append(
            layout.format(each.kind, each.name, each.operations, loaded, stored, atomics, stall)
        )
    return result
