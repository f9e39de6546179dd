"""The backward pass of pooling.

Tables share no rows, so a task takes whole tables and needs no atomics. One launch numbers each
table's distinct rows in a cache-sized scratch map; the next adds every id's gradient to its
number. Each sum is taken in input order, so the result does not depend on the thread count.
"""

import array

from numba import float32, int32, int64, uint64
from torch import Tensor

from ..layout import COLUMN, GOLDEN, POOLING, TABLE_ID, Blocks, Ids
from ..workspace import Workspace
from .compiling import helper
from .ids import (
    RawIds,
    bag_range_of_task,
    bag_scale,
    bag_start,
    group_by_table,
    planned,
    raw_ids,
    task_of,
    weight,
)
from .memory import cell, keep_branch, larger, pointer, prefetch_span, smaller
from .numbering import number_distinct, table_for
from .runtime import AHEAD, Kernel, hot_kernel, tasks_for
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

_BAGS_AHEAD = 64


@Kernel
def _number_rows(
    task: int, tasks: int, lookup: tuple, found: int, numbered: int, listed: int, counted: int
) -> None:
    ids = RawIds(*lookup)
    rows = pointer(found, int32)
    numbers = pointer(numbered, int32)
    groups = group_by_table(ids)
    starts = groups[1]
    table = table_for(groups[1])
    for table_id in range(ids.num_tables):
        if task_of(starts, table_id, tasks) == task:
            work = (rows, numbers, pointer(listed + 4 * starts[table_id], int32))
            pointer(counted, int64)[table_id] = number_distinct(
                ids, groups, table_id, work, True, table
            )


@helper
def _part(number: int, parts: int) -> int:
    """Deal runs of 8 sums among the tasks that share a table."""
    return int64((uint64(number >> 3) * uint64(GOLDEN) >> uint64(32)) * uint64(parts) >> uint64(32))


@hot_kernel
def _sum_gradients(
    task: int,
    tasks: int,
    kind: Kind,
    lookup: tuple,
    numbering: tuple,
    upstream: int,
    columns: int,
    scale: float,
    out_rows: int,
    out: int,
) -> None:
    ids = RawIds(*lookup)
    size = row_bytes(kind)
    numbers = pointer(numbering[0], int32)
    counts = pointer(numbering[2], int64)
    bounds, starts, first, following = group_by_table(ids)
    done = 0
    for table_id in range(ids.num_tables):
        sums = out + done * size
        listed = pointer(out_rows + 4 * done, int32)
        count = counts[table_id] if out_rows else 0  # without a list, numbers are rows of `out`
        done += count
        # All tasks share a table that is too large for one.
        shared = 2 * (starts[table_id + 1] - starts[table_id]) * tasks > 3 * starts[-1]
        if not shared and task_of(starts, table_id, tasks) != task:
            continue
        distinct = pointer(numbering[1] + 4 * starts[table_id], int32)
        for number in range(count):
            if not shared or _part(number, tasks) == task:
                prefetch_span(sums + (number + AHEAD) * size, size)
                listed[number] = distinct[number]
                store_row(kind, sums + number * size, zeros(kind))
        slot = first[table_id]
        plain = not (shared or ids.places or ids.weights)
        while slot >= 0:
            plan = planned(ids, slot)
            i = bounds[slot]
            limit = bounds[slot + 1]
            source = upstream + plan[COLUMN] * size
            pooling = plan[POOLING]
            for bag in range(slot * ids.batch_size, (slot + 1) * ids.batch_size):
                end = smaller(bag_start(ids, bag + 1), limit)
                prefetch_span(source + _BAGS_AHEAD * columns * size, size)
                gradient = load_exact(kind, source) * (bag_scale(pooling, end - i) * scale)
                while plain and i < end:
                    if numbers[i] >= 0:
                        target = sums + numbers[i] * size
                        prefetch_span(target + AHEAD * size, size)  # sums are first met in order
                        store_row(kind, target, load_exact(kind, target) + gradient)
                    i += 1
                    keep_branch()
                while i < end:
                    number = numbers[i]
                    if number >= 0 and (not shared or _part(number, tasks) == task):
                        if ids.places:
                            place = source + pointer(ids.places, int32)[i] * size
                            prefetch_span(place + AHEAD * size, size)
                            gradient = load_exact(kind, place) * scale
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
    ids = RawIds(*lookup)
    rows = pointer(found, int32)
    size = row_bytes(kind)
    for bag in range(*bag_range_of_task(ids, task, tasks)):
        slot, sample = divmod(bag, ids.batch_size)
        plan = planned(ids, slot)
        start = bag_start(ids, bag)
        end = bag_start(ids, bag + 1)
        if plan[TABLE_ID] < 0:
            continue
        source = upstream + (sample * columns + plan[COLUMN]) * float_bytes(kind)
        gradient = load(kind, source) * bag_scale(plan[POOLING], end - start)
        for i in range(start, end):
            prefetch_span(
                cell(vectors, larger(rows[smaller(i + AHEAD, ids.length - 1)], 0), size), size
            )
            if rows[i] >= 0:
                vector = load_row(kind, cell(vectors, rows[i], size))
                pointer(out, float32)[i] = total(vector * gradient)


def reduce_gradients(
    ids: Ids, rows: Tensor, upstream: Tensor, out_rows: Tensor, out: Tensor, scratch: Workspace
) -> int:
    length = rows.shape[0]
    width = out.shape[1]
    lookup = raw_ids(ids)
    if not length:
        return 0
    # Each id's number, then each table's distinct rows.
    work, _ = scratch.at_least("for each id", 8 * length)
    counts = array.array("q", bytes(8 * ids.num_tables))
    numbering = (work, work + 4 * length, counts.buffer_info()[0])
    _number_rows(min(tasks_for(length), ids.num_tables), lookup, rows.data_ptr(), *numbering)
    _sum_gradients(
        tasks_for(length, width),
        kind_of(width, out.dtype),
        lookup,
        numbering,
        upstream.data_ptr(),
        upstream.shape[1],
        1.0,
        out_rows.data_ptr(),
        out.data_ptr(),
    )
    return sum(counts)


def scatter_gradients(
    ids: Ids, rows: Tensor, upstream: Tensor, scale: float, out: Tensor, scratch: Workspace
) -> None:
    if out.zero_().numel():
        tasks = tasks_for(rows.shape[0], out.shape[1])
        kind = kind_of(out.shape[1], out.dtype)
        source = (upstream.data_ptr(), upstream.shape[1], float(scale))
        _sum_gradients(
            tasks, kind, raw_ids(ids), (rows.data_ptr(), 0, 0), *source, 0, out.data_ptr()
        )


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
