"""Pooling with show and click counters, from a matrix of rows or straight from a table.

Bag lengths and filters are unpredictable, and a mispredicted branch costs more than a row. So a
task takes its bags in chunks, through four flat loops: judge each row, give it an output block,
keep a running float64 sum that restarts at each block, and finish the blocks. Options pick among
whole loops, so only the width and dtype are compiled in.

The loops read a float32 matrix of counters and values, into which a table's rows are first copied.
A row is summed as one `wide` vector, which may reach into the next row; those lanes are never used.
"""

import array
import math
from typing import NamedTuple

import numpy as np
from numba import float32, float64, int32, int64
from torch import Tensor

from .. import layout
from ..layout import COLUMN, EXACT, FLOOR, TABLE_ID, TRUNCATE, Cvm, Frozen, Ids, TableRows
from ..workspace import prepare_output
from .buckets import CHUNK
from .compiling import helper
from .frozen import NOT_FROZEN, RawFrozen, frozen_cell, frozen_chunk, raw_frozen
from .ids import RawIds, bag_range_of_task, bag_start, planned, raw_ids
from .memory import (
    NEAR,
    Pointer,
    cell,
    copy_bytes,
    from_bits,
    larger,
    pointer,
    prefetch,
    prefetch_span,
    smaller,
    to_bits,
)
from .runtime import AHEAD, Kernel, address, tasks_for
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
    with_span,
    zeros,
)

_BLOCKS = 64  # Output blocks in a chunk. So few keep its rows and sums in the L1 cache.


class _Source(NamedTuple):
    """Where rows come from: a matrix, a training table's columns, or else a frozen table."""

    stride: int  # between the counters of neighbouring rows
    matrix: int
    counts: int
    vectors: int
    rows: int


@helper
def _stage(kind: Kind, row: int, how: Cvm, counts: Pointer, vector: int) -> None:
    """Copy a key's counters and vector to a row of the matrix; or zeros, if there is no vector."""
    for j in range(how.counters):
        pointer(row, float32)[j] = counts[j] if vector else 0
    store(kind, row + 4 * how.counters, load_row(kind, vector) if vector else zeros(kind))


@helper
def _read(kind: Kind, source: _Source, span: tuple, how: Cvm, matrix: int) -> None:
    """Copy a chunk's rows from a table to the matrix, and prefetch those of the next chunks."""
    start, count, length = span  # The last is that of the whole lookup.
    rows = pointer(source.rows, int32)
    for i in range(start, start + count):
        ahead = larger(rows[smaller(i + AHEAD, length - 1)], 0)
        prefetch(cell(source.counts, ahead, source.stride))
        prefetch_span(cell(source.vectors, ahead, row_bytes(kind)), row_bytes(kind))
        counts = pointer(cell(source.counts, larger(rows[i], 0), source.stride), float64)
        vector = cell(source.vectors, rows[i], row_bytes(kind)) if rows[i] >= 0 else 0
        _stage(kind, matrix, how, counts, vector)
        matrix += 4 * how.counters + float_bytes(kind)


@helper
def _read_frozen(
    kind: Kind, frozen: RawFrozen, stride: int, rows: Pointer, count: int, how: Cvm, matrix: int
) -> None:
    for i in range(count):
        prefetch(frozen_cell(frozen, frozen.counts, frozen.patch_counts, rows[i], stride))
    for i in range(count):
        counts = frozen_cell(frozen, frozen.counts, frozen.patch_counts, rows[i], stride)
        vector = frozen_cell(frozen, frozen.vectors, frozen.patch_vectors, rows[i], row_bytes(kind))
        target = matrix + i * (4 * how.counters + float_bytes(kind))
        _stage(kind, target, how, pointer(counts, float32), vector if rows[i] >= 0 else 0)


@helper
def _judge(rows: tuple, how: Cvm, threshold: float, keep: Pointer, spare: int) -> None:
    """Set `keep` to -1 for the rows that pass the filters, and to 0 for the rest."""
    matrix, size, count = rows
    show_coeff = float32(how.show_coeff)
    clk_coeff = float32(how.clk_coeff)
    for i in range(count):  # With the counters side by side, the next loop becomes SIMD.
        copy_bytes(spare + 8 * i, matrix + i * size, 8)
    for i in range(count):
        show = pointer(spare, float32)[2 * i]
        click = pointer(spare, float32)[2 * i + 1]
        keep[i] = (how.filtered & (show_coeff * (show - click) + clk_coeff * click < threshold)) - 1
    for i in range(count if how.magnitude else 0):
        values = pointer(matrix + i * size + 4 * how.counters, float32)
        squares = float32(0)
        for j in range(1, how.magnitude):
            squares += values[j] * values[j]
        keep[i] &= (abs(values[0]) + math.sqrt(squares) < float32(how.min_magnitude)) - 1


@helper
def _place(ids: RawIds, bags: range, count: int, how: Cvm, keep: Pointer, steps: Pointer) -> None:
    """Say by how many output blocks each row lies after the one before."""
    start = bag_start(ids, bags.start)
    block = 0
    for i in range(count + 1):
        steps[i] = 0
    if how.positions == 1:
        for bag in range(bags.start + 1, bags.stop):
            steps[smaller(larger(bag_start(ids, bag) - start, 0), count)] += 1
        return
    i = 0
    for bag in bags:
        taken = 0
        end = smaller(bag_start(ids, bag + 1) - start, count)
        while i < end:
            position = smaller(taken, how.positions - 1)
            if (how.close_up and not keep[i]) or (taken > position and not how.spill):
                position = -1
                keep[i] = 0
            else:
                steps[i] = (bag - bags.start) * how.positions + position - block
                block = block + steps[i]
                taken = taken + 1
            if ids.places:
                pointer(ids.places, int32)[start + i] = position
            i += 1


@helper
def _sum_rounded(wide: Kind, rows: tuple, how: Cvm, marks: tuple, sums: int, rounding: int) -> None:
    """`_sum`, with `rounding` in place of `how.rounding`."""
    at, size, count, onward = rows
    keep, steps = marks
    pooled = doubled(zeros(wide))
    for i in range(count):
        vector = load(wide, at)
        for line in range(0, smaller(float_bytes(wide), 512), 64):
            prefetch(at + onward + line)
        if rounding == TRUNCATE:
            vector = with_span(trunc(vector * how.ratio + 0.5), vector, 0, how.counters)
        elif rounding == FLOOR:
            vector = with_span(floor(vector * how.ratio + 0.5), vector, 0, how.counters)
        pooled = masked(pooled, (steps[i] - 1) >> 31) + doubled(masked(vector, keep[i]))
        at += size
        sums += steps[i] * 2 * float_bytes(wide)
        store_double(wide, sums, pooled)


@helper
def _sum(wide: Kind, rows: tuple, how: Cvm, marks: tuple, sums: int) -> None:
    """Leave each block's counters and values in `sums`, as float64. `marks` is `keep, steps`."""
    # Given constants, the compiler makes three loops that test no option and are a tenth quicker.
    if how.rounding == TRUNCATE:
        _sum_rounded(wide, rows, how, marks, sums, TRUNCATE)
    elif how.rounding == FLOOR:
        _sum_rounded(wide, rows, how, marks, sums, FLOOR)
    else:
        _sum_rounded(wide, rows, how, marks, sums, EXACT)


@helper
def _pad(wide: Kind, blocks: int, count: int, how: Cvm, marks: tuple, sums: int) -> None:
    """Fill the blocks in which no row survives, with sums that `_finish` turns into the pad."""
    keep, steps = marks
    padding = doubled(zeros(wide) + how.pad)  # Rounded to float32, as a sum would be.
    # `_finish` divides the values by the ratio, but not the counters.
    padding = with_span(padding * how.ratio, padding, 0, how.counters)
    block = 0
    first_empty = 0  # The block after the last one that had a survivor.
    for i in range(count + 1):  # The extra turn pads the blocks after the last row.
        block = block + steps[i] if i < count else blocks
        if i == count or keep[i]:
            for empty in range(first_empty, block):
                store_double(wide, sums + empty * 2 * float_bytes(wide), padding)
            first_empty = block + 1


@helper
def _log(x: float) -> float:
    """A float32 logarithm that vectorises, as libm's does not. x is 1 + a count."""
    exponent = int32(to_bits(x) - 0x3F3504F3) >> 23  # leaves a mantissa around 1
    mantissa = from_bits(to_bits(x) - (exponent << 23))
    z = (mantissa - float32(1)) / (mantissa + float32(1))
    series = float32(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2.0):  # of 2 atanh(z)
        series = series * (z * z) + float32(coefficient)
    result = float32(int32(exponent)) * float32(math.log(2)) + series * z
    unusual = float32(-np.inf) if x == 0 else float32(np.nan) if x < 0 else x
    return result if (x > 0) & (x < np.inf) else unusual


@helper
def _finish(kind: Kind, wide: Kind, count: int, how: Cvm, sums: int, blocks: tuple) -> None:
    """Write blocks to their targets, and zero their sums for the next chunk."""
    targets, onward, logs = blocks  # That chunk's targets lie `onward` bytes after these.
    head_bytes = 4 * layout.HEAD_WIDTHS[how.head]
    staged = scratch(kind)
    unit = 1 / how.ratio
    for j in range(count):
        counts = pointer(sums, float64)
        logs[j] = 1 + counts[0]
        logs[count + j] = 1 + counts[1]
        logs[2 * count + j] = 1 + counts[2]  # With two counters, this goes unused.
        values = targets[j] + head_bytes
        prefetch(values + onward + float_bytes(kind) - 1)
        pooled = load_double(kind, sums + 8 * how.counters)
        store(kind, staged if how.skip else values, pooled * unit)
        if how.skip:
            copy_bytes(values, staged + 4 * how.skip, float_bytes(kind) - 4 * how.skip)
        store_double(wide, sums, zeros(wide))
        sums += 2 * float_bytes(wide)
    for j in range(how.counters * count if head_bytes else 0):
        logs[j] = _log(logs[j])
    for j in range(count if head_bytes else 0):
        out = pointer(targets[j], float32)
        shows = logs[j]
        clicks = logs[count + j]
        if how.head == layout.SHOW:
            out[0] = shows
        elif how.head == layout.SHOW_RATE:
            out[0] = shows
            out[1] = clicks - shows
        elif how.head == layout.SHOW_CLICK:
            out[0] = shows
            out[1] = clicks
        elif how.head == layout.CLICK_CONVERSION:
            out[0] = clicks
            out[1] = logs[2 * count + j] - clicks
        else:
            out[0] = shows
            out[1] = clicks
            out[2] = logs[2 * count + j] - clicks


@helper
def _has_bad_offsets(ids: RawIds, bags: range) -> bool:
    """Whether these bags' offsets fall, or all the offsets do not span the ids."""
    offsets = pointer(ids.offsets, int64)
    is_bad = offsets[0] != 0 or offsets[ids.slots * ids.batch_size] != ids.length
    for bag in range(bags.start, bags.stop):
        is_bad |= offsets[bag + 1] < offsets[bag]
    return is_bad


@Kernel
def _cvm_pool(
    task: int,
    tasks: int,
    kind: Kind,
    wide: Kind,
    where: tuple,
    fixed: tuple,
    lookup: tuple,
    options: tuple,
    thresholds: int,
    outs: tuple,
    columns: int,
) -> None:
    out, bad_offsets = outs
    source = _Source(*where)
    frozen = RawFrozen(*fixed)
    ids = RawIds(*lookup)
    how = Cvm(*options)
    block_bytes = 4 * (layout.HEAD_WIDTHS[how.head] - how.skip) + float_bytes(kind)
    stride = columns * how.positions * block_bytes
    at_once = larger(1, _BLOCKS // how.positions)
    most = at_once * how.positions
    size = 4 * how.counters + float_bytes(kind)
    # Scratch for each block (sum, target, logarithms) and each row (found, keep, step, copy).
    sum_bytes = 2 * float_bytes(wide)
    by_block = np.zeros(most * (sum_bytes + 20) + 64, np.uint8)
    by_row = np.empty(0, np.uint8)
    first, last = bag_range_of_task(ids, task, tasks)
    while first < last:  # being carried round this loop keeps both arrays alive
        slot, sample = divmod(first, ids.batch_size)
        bags = range(first, smaller(last, first + smaller(at_once, ids.batch_size - sample)))
        plan = planned(ids, slot)
        start = bag_start(ids, first)
        first = bags.stop
        if source.matrix and _has_bad_offsets(ids, bags):
            pointer(bad_offsets, int64)[0] = 1
        if plan[TABLE_ID] < 0:
            continue
        count = larger(bag_start(ids, bags.stop) - start, 0)
        prefetch_span(ids.offsets + 8 * (bags.stop + at_once), 8 * at_once)
        in_place = source.matrix != 0 and (ids.length - start - count) * size >= float_bytes(wide)
        needed = count * (16 if in_place else 16 + size) + float_bytes(wide) + 4
        needed += 8 * NEAR  # `frozen_chunk` reads this far past its rows.
        if len(by_row) < needed:
            by_row = np.zeros(needed + needed // 2, np.uint8)
        sums = (int64(by_block.ctypes.data) + 63) & -64
        rows = int64(by_row.ctypes.data)
        targets = pointer(sums + most * sum_bytes, int64)
        logs = pointer(sums + most * (sum_bytes + 8), float32)
        keep = pointer(rows + 8 * count, int32)
        steps = pointer(rows + 12 * count, int32)

        origin = out + sample * stride + plan[COLUMN] * how.positions * block_bytes
        for position in range(how.positions):
            for j in range(len(bags)):
                targets[j * how.positions + position] = origin + j * stride + position * block_bytes
        matrix = source.matrix + start * size if in_place else rows + 16 * count + 4
        if frozen.keys:
            for done in range(0, count, CHUNK):
                keys = pointer(ids.keys + 8 * (start + done), int64)
                found = pointer(rows + 8 * done, int64)
                some = smaller(CHUNK, count - done)
                frozen_chunk(frozen, keys, some, plan[TABLE_ID], found, (some, row_bytes(kind)))
            _read_frozen(kind, frozen, source.stride, pointer(rows, int64), count, how, matrix)
        elif source.rows:
            _read(kind, source, (start, count, ids.length), how, matrix)
        elif not in_place:  # the last rows, past which nothing may be read
            copy_bytes(matrix, source.matrix + start * size, count * size)
        threshold = pointer(thresholds, float32)[plan[COLUMN]]
        _judge((matrix, size, count), how, threshold, keep, rows)
        _place(ids, bags, count, how, keep, steps)
        blocks = len(bags) * how.positions
        onward = count * size * in_place  # to the next chunk
        _sum(wide, (matrix, size, count, onward), how, (keep, steps), sums)
        if how.pad:
            _pad(wide, blocks, count, how, (keep, steps), sums)
        _finish(kind, wide, blocks, how, sums, (targets, at_once * stride, logs))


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
    ids = RawIds(*lookup)
    how = Cvm(*options)
    size = float_bytes(kind)
    head_bytes = 4 * layout.HEAD_WIDTHS[how.head]
    lead = how.counters + how.skip
    block_bytes = head_bytes + size
    stride = columns * how.positions * block_bytes
    first, last = bag_range_of_task(ids, task, tasks)
    for slot in range(first // ids.batch_size, -(-last // ids.batch_size)):
        base = slot * ids.batch_size
        column = planned(ids, slot)[COLUMN]
        for bag in range(larger(first, base), smaller(last, base + ids.batch_size)):
            source = upstream + (bag - base) * stride + column * how.positions * block_bytes
            prefetch_span(source + AHEAD * stride, block_bytes)
            own = pointer(counts + 4 * (bag - base) * how.counters, float32)
            show = own[0] if counts else float32(0)
            click = own[1] if counts else float32(0)
            for i in range(bag_start(ids, bag), bag_start(ids, bag + 1)):
                target = out + i * (4 * lead + size)
                front = pointer(target, float32)
                front[0] = show
                front[1] = click
                for j in range(2, lead):
                    front[j] = own[j] if counts and j < how.counters else 0
                place = pointer(ids.places, int32)[i] if ids.places else 0
                gradient = zeros(kind)
                if place >= 0:
                    gradient = load(kind, source + place * block_bytes + head_bytes)
                store(kind, target + 4 * lead, gradient)


def cvm_pool(
    source: Tensor | TableRows | Frozen, ids: Ids, how: Cvm, thresholds: Tensor, out: Tensor
) -> bool:
    fixed = NOT_FROZEN
    if isinstance(source, Tensor):
        width = source.shape[1] - how.counters
        dtype = source.dtype
        where = (4 * source.shape[1], source.data_ptr(), 0, 0, 0)
    elif isinstance(source, Frozen):
        assert source.counts is not None
        width = source.width
        dtype = source.vectors.dtype
        fixed = raw_frozen(source)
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
    if not out.numel():
        return False
    prepare_output(out)
    tasks = tasks_for(ids.keys.shape[0] + out.shape[0] * out.shape[1], width)
    bad_offsets = array.array("q", (0,))
    outs = (out.data_ptr(), bad_offsets.buffer_info()[0])
    wide = -(-(width + 3) // 4) * 4  # Up to three counters and the values, in whole SIMD fours.
    kinds = kind_of(width, dtype), kind_of(wide)
    arguments = (raw_ids(ids), tuple(how), thresholds.data_ptr(), outs, out.shape[1])
    _cvm_pool(tasks, *kinds, where, fixed, *arguments)
    return _Source(*where).matrix != 0 and not bad_offsets[0]  # Only then did the kernel look.


def cvm_spread(ids: Ids, how: Cvm, upstream: Tensor, counts: Tensor | None, out: Tensor) -> None:
    if out.numel() and upstream.numel():
        prepare_output(out)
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
