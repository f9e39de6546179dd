"""The backward pass of pooling.

Spaces share no rows, so a task takes whole spaces and needs no atomics. One launch numbers each
space's distinct rows in a cache-sized scratch table; the next adds every id's gradient to its
number. Each sum is taken in input order, so the result does not depend on the thread count.
"""

import numpy as np
import torch
from numba import float32, int32, int64, uint64
from torch import Tensor

from ..layout import COLUMN, GOLDEN, LEARNS, POOLING, SPACE, Blocks, Ids
from .ids import RawIds, bag_scale, bag_share, bag_start, planned, raw_ids, slot_end, weight
from .memory import Pointer, cell, pointer, prefetch_span
from .runtime import AHEAD, Kernel, helper, tasks_for
from .simd import (
    Kind,
    float_bytes,
    kind_of,
    load,
    load_exact,
    load_row,
    row_bytes,
    store_row,
    total,
    zeros,
)


@helper
def _group_by_space(ids: RawIds) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Slot bounds; running id counts by space; and each space's slots as a linked list."""
    bounds, starts = np.zeros(ids.slots + 1, np.int64), np.zeros(ids.num_spaces + 1, np.int64)
    first, following = np.empty(ids.num_spaces, np.int64), np.empty(ids.slots, np.int64)
    for space in range(ids.num_spaces):
        first[space] = -1
    for slot in range(ids.slots):
        bounds[slot + 1] = max(bounds[slot], slot_end(ids, slot))
    for slot in range(ids.slots - 1, -1, -1):
        space = planned(ids, slot)[SPACE]
        if space >= 0 and planned(ids, slot)[LEARNS]:
            following[slot], first[space] = first[space], slot
            starts[space + 1] += bounds[slot + 1] - bounds[slot]
    for space in range(ids.num_spaces):
        starts[space + 1] += starts[space]
    return bounds, starts, first, following


@helper
def _owner(start: int, end: int, everything: int, tasks: int) -> int:
    """The task whose share of the ids holds the middle of a space."""
    return (start + end) * tasks // (2 * everything + 1)


@Kernel
def _number_rows(
    task: int, tasks: int, lookup: tuple, found: int, numbered: int, listed: int, counted: int
) -> None:
    ids, rows, numbers = RawIds(*lookup), pointer(found, int32), pointer(numbered, int32)
    bounds, starts, first, following = _group_by_space(ids)
    table = np.empty(0, np.int32)
    for space in range(ids.num_spaces):
        if _owner(starts[space], starts[space + 1], starts[-1], tasks) != task:
            continue
        bits = 1
        while 1 << bits < 2 * (starts[space + 1] - starts[space]):
            bits += 1
        if len(table) < 1 << bits:
            table = np.empty(1 << bits, np.int32)
        for at in range(1 << bits):
            table[at] = 0
        # The table holds number + 1. Before the list lies one cell that an empty entry reads.
        distinct = pointer(listed + 4 * (starts[space] + space), int32)
        count, slot = 0, first[space]
        while slot >= 0:
            for i in range(bounds[slot], bounds[slot + 1]):
                row = rows[i]
                if row < 0:
                    numbers[i] = -1
                    continue
                # Whether a row is new is unpredictable, so only a collision takes a branch.
                distinct[0] = row
                place = uint64(row) * uint64(GOLDEN) >> uint64(64 - bits)
                while distinct[table[place]] != row:
                    place = (place + uint64(1)) & uint64((1 << bits) - 1)
                is_new = int64(table[place] == 0)
                count += is_new
                number = table[place] + count * is_new
                table[place], distinct[number], numbers[i] = number, row, number - 1
            slot = following[slot]
        pointer(counted, int64)[space] = count


@helper
def _part(number: int, parts: int) -> int:
    """Deal runs of 8 sums among the tasks that share a space."""
    return int64((uint64(number >> 3) * uint64(GOLDEN) >> uint64(32)) * uint64(parts) >> uint64(32))


@Kernel
def _sum_gradients(
    task: int,
    tasks: int,
    kind: Kind,
    lookup: tuple,
    numbering: tuple,
    upstream: int,
    columns: int,
    out_rows: int,
    out: int,
) -> None:
    ids, size = RawIds(*lookup), row_bytes(kind)
    numbers, counts = pointer(numbering[0], int32), pointer(numbering[2], int64)
    bounds, starts, first, following = _group_by_space(ids)
    done = 0
    for space in range(ids.num_spaces):
        sums, listed = out + done * size, pointer(out_rows + 4 * done, int32)
        done += counts[space]
        # All tasks share a space that is too large for one.
        shared = 2 * (starts[space + 1] - starts[space]) * tasks > 3 * starts[-1]
        if not shared and _owner(starts[space], starts[space + 1], starts[-1], tasks) != task:
            continue
        distinct = pointer(numbering[1] + 4 * (starts[space] + space + 1), int32)
        for number in range(counts[space]):
            if not shared or _part(number, tasks) == task:
                listed[number] = distinct[number]
                store_row(kind, sums + number * size, zeros(kind))
        slot = first[space]
        while slot >= 0:
            plan, i, limit = planned(ids, slot), bounds[slot], bounds[slot + 1]
            source, pooling = upstream + plan[COLUMN] * size, plan[POOLING]
            for bag in range(slot * ids.batch_size, (slot + 1) * ids.batch_size):
                end = min(bag_start(ids, bag + 1), limit)
                prefetch_span(source + AHEAD * columns * size, size)
                gradient = load_exact(kind, source) * bag_scale(pooling, end - i)
                while i < end:
                    number = numbers[i]
                    if number >= 0 and (not shared or _part(number, tasks) == task):
                        if ids.places:
                            gradient = load_exact(
                                kind, source + pointer(ids.places, int32)[i] * size
                            )
                        target = sums + number * size
                        store_row(
                            kind, target, load_exact(kind, target) + gradient * weight(ids, i)
                        )
                    i += 1
                source += columns * size
            slot = following[slot]


@Kernel
def _weight_gradients(
    task: int,
    tasks: int,
    kind: Kind,
    vectors: int,
    lookup: tuple,
    found: int,
    upstream: int,
    columns: int,
    out: int,
) -> None:
    ids, rows, size = RawIds(*lookup), pointer(found, int32), row_bytes(kind)
    for bag in range(*bag_share(ids, task, tasks)):
        slot, sample = divmod(bag, ids.batch_size)
        plan, start, end = planned(ids, slot), bag_start(ids, bag), bag_start(ids, bag + 1)
        if plan[SPACE] < 0:
            continue
        source = upstream + (sample * columns + plan[COLUMN]) * float_bytes(kind)
        gradient = load(kind, source) * bag_scale(plan[POOLING], end - start)
        for i in range(start, end):
            prefetch_span(cell(vectors, max(rows[min(i + AHEAD, ids.length - 1)], 0), size), size)
            if rows[i] >= 0:
                vector = load_row(kind, cell(vectors, rows[i], size))
                pointer(out, float32)[i] = total(vector * gradient)


def reduce_gradients(
    ids: Ids, rows: Tensor, upstream: Tensor, out_rows: Tensor, out: Tensor
) -> int:
    length, width, lookup = rows.shape[0], out.shape[1], raw_ids(ids)
    numbers, distinct = rows.new_empty(length), rows.new_empty(length + ids.num_spaces)
    counts = rows.new_empty(ids.num_spaces, dtype=torch.int64)
    numbering = (numbers.data_ptr(), distinct.data_ptr(), counts.data_ptr())
    _number_rows(min(tasks_for(length), ids.num_spaces), lookup, rows.data_ptr(), *numbering)
    _sum_gradients(
        tasks_for(length, width),
        kind_of(width, out.dtype),
        lookup,
        numbering,
        upstream.data_ptr(),
        upstream.shape[1],
        out_rows.data_ptr(),
        out.data_ptr(),
    )
    return int(counts.numpy().sum())


def weight_gradients(
    vectors: Blocks, ids: Ids, rows: Tensor, upstream: Tensor, out: Tensor
) -> None:
    _weight_gradients(
        tasks_for(rows.shape[0], vectors.width),
        kind_of(vectors.width, vectors.dtype),
        vectors.addresses.data_ptr(),
        raw_ids(ids),
        rows.data_ptr(),
        upstream.data_ptr(),
        upstream.shape[1],
        out.data_ptr(),
    )
