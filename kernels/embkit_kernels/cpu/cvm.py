"""Pooling with show and click counters, from a matrix of rows or straight from a table.

A task owns a range of bags, and sums each in float64 registers. Options are run-time branches,
which never change within a launch and so cost next to nothing; compiling takes seconds.
"""

import math

from numba import float32, float64, int32, int64
from torch import Tensor

from .. import layout
from ..layout import COLUMN, FLOOR, SPACE, TRUNCATE, Cvm, Ids, TableRows
from .ids import RawIds, bag_share, bag_start, planned, raw_ids
from .memory import Pointer, cell, copy_bytes, pointer, prefetch, prefetch_span
from .runtime import AHEAD, Kernel, address, helper, tasks_for
from .simd import (
    Kind,
    doubled,
    float_bytes,
    floor,
    kind_of,
    load,
    load_row,
    row_bytes,
    scratch,
    store,
    trunc,
    zeros,
)


@helper
def _read(kind: Kind, source: tuple, i: int, how: Cvm, length: int, blank: int) -> tuple:
    """An id's three counters, and the address of its values."""
    matrix, vectors, counts, stride, rows = source
    if matrix:
        start = matrix + i * stride
        own = pointer(start, float32)
        return own[0], own[1], own[how.counters - 1], start + 4 * how.counters
    ahead = max(pointer(rows, int32)[min(i + AHEAD, length - 1)], 0)
    prefetch_span(cell(vectors, ahead, row_bytes(kind)), row_bytes(kind))
    prefetch(cell(counts, ahead, stride))
    row = pointer(rows, int32)[i]
    if row < 0:
        return float32(0), float32(0), float32(0), blank
    kept, values = pointer(cell(counts, row, stride), float64), cell(vectors, row, row_bytes(kind))
    return float32(kept[0]), float32(kept[1]), float32(kept[how.counters - 1]), values


@helper
def _magnitude(kind: Kind, values: int, size: int, staged: int) -> float:
    store(kind, staged, load_row(kind, values))
    own, squares = pointer(staged, float32), float32(0)
    for j in range(1, size):
        squares += own[j] * own[j]
    return abs(own[0]) + math.sqrt(squares)


@helper
def _write_head(out: Pointer, head: int, show: float, click: float, conversion: float) -> None:
    shows, clicks = math.log(float32(1 + show)), math.log(float32(1 + click))
    if head == layout.SHOW:
        out[0] = shows
    elif head == layout.SHOW_RATE:
        out[0], out[1] = shows, clicks - shows
    elif head == layout.SHOW_CLICK:
        out[0], out[1] = shows, clicks
    elif head == layout.CLICK_CONVERSION:
        out[0], out[1] = clicks, math.log(float32(1 + conversion)) - clicks
    else:
        out[0], out[1], out[2] = shows, clicks, math.log(float32(1 + conversion)) - clicks


@Kernel
def _cvm_pool(
    task: int,
    tasks: int,
    kind: Kind,
    source: tuple,
    lookup: tuple,
    options: tuple,
    thresholds: int,
    out: int,
    columns: int,
) -> None:
    ids, how = RawIds(*lookup), Cvm(*options)
    head_bytes, value_bytes = 4 * layout.HEAD_WIDTHS[how.head], float_bytes(kind) - 4 * how.skip
    block_bytes = head_bytes + value_bytes
    stride, staged = columns * how.positions * block_bytes, scratch(kind)
    blank = scratch(kind)  # zeros in any storage dtype
    store(kind, blank, zeros(kind))
    store(kind, blank + float_bytes(kind), zeros(kind))
    show_coeff, clk_coeff, unit = float32(how.show_coeff), float32(how.clk_coeff), 1 / how.ratio
    first, last = bag_share(ids, task, tasks)
    for slot in range(first // ids.batch_size, -(-last // ids.batch_size)):
        plan, base = planned(ids, slot), slot * ids.batch_size
        if plan[SPACE] < 0:
            continue
        threshold = pointer(thresholds, float32)[plan[COLUMN]]
        for bag in range(max(first, base), min(last, base + ids.batch_size)):
            target = out + (bag - base) * stride + plan[COLUMN] * how.positions * block_bytes
            prefetch_span(target + AHEAD * stride, block_bytes)
            i, end = bag_start(ids, bag), bag_start(ids, bag + 1)
            for position in range(how.positions):
                takes_all = how.spill and position == how.positions - 1
                pooled, shows, clicks, conversions, survivors = (
                    doubled(zeros(kind)),
                    0.0,
                    0.0,
                    0.0,
                    0,
                )
                while i < end:
                    show, click, conversion, values = _read(kind, source, i, how, ids.length, blank)
                    score = show_coeff * (show - click) + clk_coeff * click
                    keep = not (how.filtered & (score < threshold))
                    if how.magnitude:
                        size = _magnitude(kind, values, how.magnitude, staged)
                        keep &= not size < float32(how.min_magnitude)
                    # Whether a row passes is unpredictable, so one that fails adds zeros.
                    vector = load_row(kind, blank + (values - blank) * int64(keep))
                    if how.rounding == TRUNCATE:
                        vector = trunc(vector * how.ratio + 0.5)
                    elif how.rounding == FLOOR:
                        vector = floor(vector * how.ratio + 0.5)
                    pooled, survivors = pooled + doubled(vector), survivors + keep
                    shows, clicks = shows + show * float32(keep), clicks + click * float32(keep)
                    conversions += conversion * float32(keep)
                    placed = keep | (not how.close_up)
                    if ids.places:
                        pointer(ids.places, int32)[i] = position if placed else -1
                    i += 1
                    if not takes_all and placed:
                        break
                pad = how.pad * (survivors == 0)
                if how.head != layout.NO_HEAD:
                    head = pointer(target, float32)
                    _write_head(head, how.head, shows + pad, clicks + pad, conversions + pad)
                store(kind, staged if how.skip else target + head_bytes, pooled * unit + pad)
                if how.skip:
                    copy_bytes(target + head_bytes, staged + 4 * how.skip, value_bytes)
                target += block_bytes
            for dropped in range(i, end if ids.places else i):
                pointer(ids.places, int32)[dropped] = -1


@Kernel
def _cvm_spread(
    task: int,
    tasks: int,
    kind: Kind,
    lookup: tuple,
    options: tuple,
    upstream: int,
    columns: int,
    counts: int,
    out: int,
) -> None:
    ids, how, size = RawIds(*lookup), Cvm(*options), float_bytes(kind)
    head_bytes, lead = 4 * layout.HEAD_WIDTHS[how.head], how.counters + how.skip
    block_bytes = head_bytes + size
    stride = columns * how.positions * block_bytes
    first, last = bag_share(ids, task, tasks)
    for slot in range(first // ids.batch_size, -(-last // ids.batch_size)):
        base, column = slot * ids.batch_size, planned(ids, slot)[COLUMN]
        for bag in range(max(first, base), min(last, base + ids.batch_size)):
            source = upstream + (bag - base) * stride + column * how.positions * block_bytes
            prefetch_span(source + AHEAD * stride, block_bytes)
            own = pointer(counts + 4 * (bag - base) * how.counters, float32)
            show = own[0] if counts else float32(0)
            click = own[1] if counts else float32(0)
            for i in range(bag_start(ids, bag), bag_start(ids, bag + 1)):
                target = out + i * (4 * lead + size)
                front = pointer(target, float32)
                front[0], front[1] = show, click
                for j in range(2, lead):
                    front[j] = own[j] if counts and j < how.counters else 0
                place = pointer(ids.places, int32)[i] if ids.places else 0
                gradient = zeros(kind)
                if place >= 0:
                    gradient = load(kind, source + place * block_bytes + head_bytes)
                store(kind, target + 4 * lead, gradient)


def cvm_pool(
    source: Tensor | TableRows, ids: Ids, how: Cvm, thresholds: Tensor, out: Tensor
) -> None:
    if isinstance(source, Tensor):
        width = source.shape[1] - how.counters
        kind, where = kind_of(width), (source.data_ptr(), 0, 0, 4 * source.shape[1], 0)
    else:
        vectors, counts, rows = source
        width, blocks = vectors.width, (vectors.addresses.data_ptr(), counts.addresses.data_ptr())
        kind, where = kind_of(width, vectors.dtype), (0, *blocks, 8 * counts.width, rows.data_ptr())
    if out.numel():
        tasks = tasks_for(ids.keys.shape[0] + out.shape[0] * out.shape[1], width)
        arguments = (thresholds.data_ptr(), out.data_ptr(), out.shape[1])
        _cvm_pool(tasks, kind, where, raw_ids(ids), tuple(how), *arguments)


def cvm_spread(ids: Ids, how: Cvm, upstream: Tensor, counts: Tensor | None, out: Tensor) -> None:
    if out.numel() and upstream.numel():
        _cvm_spread(
            tasks_for(*out.shape),
            kind_of(out.shape[1] - how.counters - how.skip),
            raw_ids(ids),
            tuple(how),
            upstream.data_ptr(),
            upstream.shape[1],
            address(counts),
            out.data_ptr(),
        )
