"""Pooling with show and click counters, from a matrix of rows or straight from a table.

Bag lengths and filters are unpredictable, and a mispredicted branch costs more than a row. So a
task takes its bags in chunks, through four flat loops: judge each row, give it an output block,
keep a running float64 sum that restarts at each block, and finish the blocks. Options pick among
whole loops, so only the width and dtype are compiled in.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, int64, uint64
from torch import Tensor

from .. import layout
from ..layout import COLUMN, FLOOR, SPACE, TRUNCATE, Cvm, Frozen, Ids, TableRows
from .frozen import NOT_FROZEN, RawFrozen, frozen_chunk, raw_frozen
from .ids import RawIds, bag_share, bag_start, planned, raw_ids
from .memory import Pointer, cell, copy_bytes, from_bits, pointer, prefetch, prefetch_span, to_bits
from .runtime import AHEAD, Kernel, address, helper, tasks_for
from .simd import (
    Kind,
    doubled,
    float_bytes,
    floor,
    kind_of,
    load,
    load_double,
    load_row,
    masked,
    row_bytes,
    scratch,
    store,
    store_double,
    trunc,
    zeros,
)

_BLOCKS = 128  # output blocks in a chunk
_TALLY = kind_of(4)  # show, click, conversion, and 1 for the row itself


class _Source(NamedTuple):
    """Where rows come from: a matrix, a training table's columns, or else a frozen table."""

    stride: int  # between the counters of neighbouring rows
    matrix: int
    counts: int
    vectors: int
    rows: int


@helper
def _tally(tallies: int, i: int, own: Pointer, how: Cvm, known: bool) -> None:
    tally = pointer(tallies + 16 * i, float32)
    if known:
        tally[0], tally[1], tally[2], tally[3] = own[0], own[1], own[how.counters - 1], 1
    else:
        tally[0], tally[1], tally[2], tally[3] = 0, 0, 0, 1


@helper
def _read(kind: Kind, source: _Source, start: int, count: int, how: Cvm, work: tuple) -> None:
    """Copy each row's counters to its tally, and note where its values are."""
    (places, tallies, blank), rows = work, pointer(source.rows + 4 * start, int32)
    for i in range(count if source.matrix else 0):
        own = source.matrix + (start + i) * source.stride
        _tally(tallies, i, pointer(own, float32), how, True)
        places[i] = own + 4 * how.counters
    for i in range(0 if source.matrix else count):
        prefetch(cell(source.counts, max(rows[min(i + AHEAD, count - 1)], 0), source.stride))
        kept = cell(source.counts, max(rows[i], 0), source.stride)
        _tally(tallies, i, pointer(kept, float64), how, rows[i] >= 0)
        places[i] = cell(source.vectors, rows[i], row_bytes(kind)) if rows[i] >= 0 else blank
        prefetch_span(places[i], row_bytes(kind))


@helper
def _read_frozen(
    kind: Kind, frozen: RawFrozen, stride: int, count: int, how: Cvm, work: tuple
) -> None:
    """The same, where the places hold rows to begin with."""
    places, tallies, blank = work
    for i in range(count):
        prefetch(frozen.counts + places[min(i + AHEAD, count - 1)] * stride)
        row = places[i]
        _tally(tallies, i, pointer(frozen.counts + row * stride, float32), how, row >= 0)
        places[i] = frozen.vectors + row * row_bytes(kind) if row >= 0 else blank


@helper
def _judge(kind: Kind, count: int, how: Cvm, threshold: float, work: tuple, keep: Pointer) -> None:
    """Set `keep` to -1 for the rows that pass the filters, and to 0 for the rest."""
    places, tally, staged = work[0], pointer(work[1], float32), scratch(kind)
    show_coeff, clk_coeff, values = (
        float32(how.show_coeff),
        float32(how.clk_coeff),
        pointer(staged, float32),
    )
    for i in range(count):
        show, click = tally[4 * i], tally[4 * i + 1]
        keep[i] = (how.filtered & (show_coeff * (show - click) + clk_coeff * click < threshold)) - 1
    for i in range(count if how.magnitude else 0):
        store(kind, staged, load_row(kind, places[i]))
        squares = float32(0)
        for j in range(1, how.magnitude):
            squares += values[j] * values[j]
        keep[i] &= (abs(values[0]) + math.sqrt(squares) < float32(how.min_magnitude)) - 1


@helper
def _place(ids: RawIds, bags: range, count: int, how: Cvm, keep: Pointer, steps: Pointer) -> None:
    """Say by how many output blocks each row lies after the one before."""
    start, block = bag_start(ids, bags.start), 0
    for i in range(count + 1):
        steps[i] = 0
    if how.positions == 1:
        for bag in range(bags.start + 1, bags.stop):
            steps[min(max(bag_start(ids, bag) - start, 0), count)] += 1
        return
    i = 0
    for bag in bags:
        taken, end = 0, min(bag_start(ids, bag + 1) - start, count)
        while i < end:
            position = min(taken, how.positions - 1)
            if (how.close_up and not keep[i]) or (taken > position and not how.spill):
                position, keep[i] = -1, 0
            else:
                steps[i] = (bag - bags.start) * how.positions + position - block
                block, taken = block + steps[i], taken + 1
            if ids.places:
                pointer(ids.places, int32)[start + i] = position
            i += 1


@helper
def _sum(kind: Kind, count: int, how: Cvm, work: tuple, flags: tuple, sums: int) -> None:
    """Leave each block's tally and values in `sums`, as float64."""
    (places, tallies, _), (keep, steps, onward) = work, flags
    pooled, tally = doubled(zeros(kind)), doubled(zeros(_TALLY))
    for i in range(count):
        vector = load_row(kind, places[i])
        prefetch_span(places[i] + onward, row_bytes(kind) if onward else 0)
        if how.rounding == TRUNCATE:
            vector = trunc(vector * how.ratio + 0.5)
        elif how.rounding == FLOOR:
            vector = floor(vector * how.ratio + 0.5)
        going_on = (steps[i] - 1) >> 31
        pooled = masked(pooled, going_on) + doubled(masked(vector, keep[i]))
        tally = masked(tally, going_on) + doubled(masked(load(_TALLY, tallies + 16 * i), keep[i]))
        sums += steps[i] * (32 + 2 * float_bytes(kind))
        store_double(_TALLY, sums, tally)
        store_double(kind, sums + 32, pooled)


@helper
def _log(x: float) -> float:
    """A float32 logarithm that vectorises, as libm's does not. x is 1 + a count."""
    exponent = int32(to_bits(x) - 0x3F3504F3) >> 23  # leaves a mantissa around 1
    mantissa = from_bits(to_bits(x) - (exponent << 23))
    z = (mantissa - float32(1)) / (mantissa + float32(1))
    series = float32(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2.0):  # of 2 atanh(z)
        series = series * z * z + float32(coefficient)
    result = float32(int32(exponent)) * float32(math.log(2)) + series * z
    unusual = float32(-np.inf) if x == 0 else float32(np.nan) if x < 0 else x
    return result if (x > 0) & (x < np.inf) else unusual


@helper
def _finish(kind: Kind, count: int, how: Cvm, sums: int, targets: Pointer, logs: Pointer) -> None:
    """Write blocks to their targets, and zero their sums for the next chunk."""
    head_bytes, staged, unit = 4 * layout.HEAD_WIDTHS[how.head], scratch(kind), 1 / how.ratio
    for j in range(count):
        tally = pointer(sums, float64)
        pad = how.pad * (1 - min(tally[3], 1.0))
        logs[j], logs[count + j] = 1 + pad + tally[0], 1 + pad + tally[1]
        logs[2 * count + j] = 1 + pad + tally[2]
        values = targets[j] + head_bytes
        store(kind, staged if how.skip else values, load_double(kind, sums + 32) * unit + pad)
        if how.skip:
            copy_bytes(values, staged + 4 * how.skip, float_bytes(kind) - 4 * how.skip)
        store_double(_TALLY, sums, zeros(_TALLY))
        store_double(kind, sums + 32, zeros(kind))
        sums += 32 + 2 * float_bytes(kind)
    for j in range(how.counters * count if head_bytes else 0):
        logs[j] = _log(logs[j])
    for j in range(count if head_bytes else 0):
        out, shows, clicks = pointer(targets[j], float32), logs[j], logs[count + j]
        if how.head == layout.SHOW:
            out[0] = shows
        elif how.head == layout.SHOW_RATE:
            out[0], out[1] = shows, clicks - shows
        elif how.head == layout.SHOW_CLICK:
            out[0], out[1] = shows, clicks
        elif how.head == layout.CLICK_CONVERSION:
            out[0], out[1] = clicks, logs[2 * count + j] - clicks
        else:
            out[0], out[1], out[2] = shows, clicks, logs[2 * count + j] - clicks


@Kernel
def _cvm_pool(
    task: int,
    tasks: int,
    kind: Kind,
    where: tuple,
    fixed: tuple,
    lookup: tuple,
    options: tuple,
    thresholds: int,
    out: int,
    columns: int,
) -> None:
    source, frozen, ids, how = _Source(*where), RawFrozen(*fixed), RawIds(*lookup), Cvm(*options)
    block_bytes = 4 * (layout.HEAD_WIDTHS[how.head] - how.skip) + float_bytes(kind)
    stride, at_once = columns * how.positions * block_bytes, max(1, _BLOCKS // how.positions)
    most, blank = at_once * how.positions, scratch(kind)
    store_double(kind, blank, zeros(kind))
    # Scratch for each block (sum, target, logarithms) and each row (place, tally, keep, step).
    sum_bytes = 32 + 2 * float_bytes(kind)
    by_block, by_row = np.zeros(most * (sum_bytes + 20), np.uint8), np.empty(0, np.uint8)
    first, last = bag_share(ids, task, tasks)
    while first < last:  # being carried round this loop keeps both arrays alive
        slot, sample = divmod(first, ids.batch_size)
        bags = range(first, min(last, first + min(at_once, ids.batch_size - sample)))
        plan, start, first = planned(ids, slot), bag_start(ids, first), bags.stop
        if plan[SPACE] < 0:
            continue
        count = max(bag_start(ids, bags.stop) - start, 0)
        if len(by_row) < 32 * count + 4:
            by_row = np.empty(48 * count + 4, np.uint8)
        sums, rows = int64(by_block.ctypes.data), int64(by_row.ctypes.data)
        targets, logs = (
            pointer(sums + most * sum_bytes, int64),
            pointer(sums + most * (sum_bytes + 8), float32),
        )
        work = (pointer(rows + 16 * count, int64), rows, blank)
        keep, steps = pointer(rows + 24 * count, int32), pointer(rows + 28 * count, int32)

        origin = out + sample * stride + plan[COLUMN] * how.positions * block_bytes
        for position in range(how.positions):
            for j in range(len(bags)):
                targets[j * how.positions + position] = origin + j * stride + position * block_bytes
                prefetch(origin + j * stride + (position + 1) * block_bytes - 1)
        if frozen.keys:
            keys, found = pointer(ids.keys + 8 * start, int64), pointer(rows + 16 * count, uint64)
            frozen_chunk(frozen, keys, count, plan[SPACE], found, row_bytes(kind))
            _read_frozen(kind, frozen, source.stride, count, how, work)
        else:
            _read(kind, source, start, count, how, work)
        _judge(kind, count, how, pointer(thresholds, float32)[plan[COLUMN]], work, keep)
        _place(ids, bags, count, how, keep, steps)
        onward = count * source.stride if source.matrix else 0  # to a matrix's next chunk
        _sum(kind, count, how, work, (keep, steps, onward), sums)
        _finish(kind, len(bags) * how.positions, how, sums, targets, logs)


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
    source: Tensor | TableRows | Frozen, ids: Ids, how: Cvm, thresholds: Tensor, out: Tensor
) -> None:
    fixed = NOT_FROZEN
    if isinstance(source, Tensor):
        width, dtype = source.shape[1] - how.counters, source.dtype
        where = (4 * source.shape[1], source.data_ptr(), 0, 0, 0)
    elif isinstance(source, Frozen):
        assert source.counts is not None
        width, dtype, fixed = source.width, source.vectors.dtype, raw_frozen(source)
        where = (4 * source.counts.shape[1], 0, 0, 0, 0)
    else:
        (vectors, width, dtype), counts, rows = source
        where = (
            8 * counts.width,
            0,
            counts.addresses.data_ptr(),
            vectors.data_ptr(),
            rows.data_ptr(),
        )
    if out.numel():
        tasks = tasks_for(ids.keys.shape[0] + out.shape[0] * out.shape[1], width)
        arguments = (thresholds.data_ptr(), out.data_ptr(), out.shape[1])
        _cvm_pool(tasks, kind_of(width, dtype), where, fixed, raw_ids(ids), tuple(how), *arguments)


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
