"""The backward pass of pooling.

Tables share no rows, so a task takes whole tables and needs no atomics. One launch numbers each
table's distinct rows, unless its lookup has; the next adds every id's gradient to its number.
Each sum is taken in input order, so the result does not depend on the thread count.
"""

import array

from numba import float32, int32, int64, uint16, uint64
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
from .memory import Pointer, cell, copy_bytes, keep_branch, larger, pointer, prefetch_span, smaller
from .numbering import number_distinct, table_for
from .runs import NO_RUNS, NUM_ROWS, START, STOP, Runs, numbered_by_lookup, record_of, run_at
from .runtime import AHEAD, Kernel, tasks_for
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
# Tasks that share a table each read all its ids, and branch on whose they are. Two were measured to
# take up to several times as long as one task alone. That eight are quicker is an estimate.
_FEWEST_TO_SHARE = 8


@helper
def _copy_numbering(runs: Runs, span: tuple, numbers: Pointer, distinct: Pointer) -> int:
    """Take over the numbers of the run of just these ids, and count them.

    Gives -1 if there is no such run, or if some of its ids have no row.
    """
    run = run_at(runs, span[0])
    record = record_of(runs, run)
    if run == runs.num_runs or (record[START], record[STOP]) != span or not record[NUM_ROWS]:
        return -1
    all_bits = 0
    for number in range(record[NUM_ROWS]):
        distinct[number] = pointer(runs.rows, int32)[record[START] + number]
        all_bits |= distinct[number]
    for i in range(record[START], record[STOP]):
        numbers[i] = pointer(runs.numbers, uint16)[i]
    return record[NUM_ROWS] if all_bits >= 0 else -1


@Kernel
def _number_rows(
    task: int, tasks: int, lookup: tuple, found: int, where: tuple, numbering: tuple
) -> None:
    ids = RawIds(*lookup)
    runs = Runs(*where)
    numbers = pointer(numbering[0], int32)
    groups = group_by_table(ids)
    bounds, starts, first, following = groups
    table = table_for(starts)
    for table_id in range(ids.num_tables):
        slot = first[table_id]
        if slot < 0 or task_of(starts, table_id, tasks) != task:
            continue
        distinct = pointer(numbering[1] + 4 * starts[table_id], int32)
        span = (bounds[slot], bounds[slot + 1])
        count = _copy_numbering(runs, span, numbers, distinct) if following[slot] < 0 else -1
        if count < 0:
            work = (pointer(found, int32), numbers, distinct)
            count = number_distinct(ids, groups, table_id, work, True, table)
        pointer(numbering[2], int64)[table_id] = count


@helper
def _part(number: int, parts: int) -> int:
    """Deal runs of 8 sums among the tasks that share a table."""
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
        listed = out_rows + 4 * done
        count = counts[table_id] if out_rows else 0  # without a list, numbers are rows of `out`
        done += count
        # A table is too large for one task if it has 1.5 times a task's share of the ids.
        is_too_large = 2 * (starts[table_id + 1] - starts[table_id]) * tasks > 3 * starts[-1]
        shared = is_too_large and tasks >= _FEWEST_TO_SHARE
        if task_of(starts, table_id, tasks) == task:
            # One task lists the rows, if there is a list, even when all share the sums.
            copy_bytes(listed, numbering[1] + 4 * starts[table_id], 4 * count)
        elif not shared:
            continue
        for number in range(count):
            if not shared or _part(number, tasks) == task:
                prefetch_span(sums + (number + AHEAD) * size, size)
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
    work = scratch.address("for each id", 8 * length)
    counts = array.array("q", bytes(8 * ids.num_tables))
    numbering = (work, work + 4 * length, counts.buffer_info()[0])
    known = numbered_by_lookup(ids, rows, scratch)
    runs = known.runs if known else NO_RUNS
    _number_rows(min(tasks_for(length), ids.num_tables), lookup, rows.data_ptr(), runs, numbering)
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
