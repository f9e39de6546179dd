"""The backward pass of pooling and the optimiser's update, with no gradient written out.

A thread takes one run of ids at a time (`runs.py`), and adds each id's gradient to the sum that has
its number. Usually the run is a whole table's, so the sums stay in cache and the thread goes on to
update their rows. The other runs' sums are left for `merging.py`.
"""

import array
from typing import Any

from numba import int32, int64, uint16
from torch import Tensor

from ..layout import COLUMN, POOLING, Ids, RowUpdate
from ..workspace import Workspace
from .compiling import helper
from .ids import RawIds, bag_of, bag_scale, bag_start, planned, raw_ids, weight
from .memory import (
    CACHE_LINE,
    Pointer,
    fetch_and_add,
    keep_branch,
    larger,
    pointer,
    prefetch_near,
    prefetch_span,
    smaller,
    whole_lines,
)
from .merging import (
    ALONE,
    SKIPPED,
    TABLE_BYTES,
    bytes_to_merge,
    merge_and_update,
    plan_merges,
)
from .optim import raw_update, report_rows, update_rows
from .runs import (
    FIRST_SUM,
    NUM_SUMS,
    SLOT,
    START,
    STOP,
    Runs,
    numbered_by_lookup,
    record_of,
    runs_for_step,
)
from .runtime import address, hot_kernel, tasks_for
from .simd import Kind, float_bytes, kind_of, load, masked, store

_GRADIENTS_AHEAD = 48
_SUMS_AHEAD = 24  # At most `runs.READ_PAST`.
_MOST_MERGERS = 8  # Each reads all of a table's rows, and has room for them all. More gain little.


@helper
def _add(kind: Kind, sums: int, number: int, num_met: int, gradient: Any) -> int:
    """Add to a sum. Numbers are first met in order, and this gives how many now have been."""
    is_new = int64(number == num_met)
    target = sums + number * float_bytes(kind)
    so_far = masked(load(kind, target), int32(is_new - 1))  # A new sum starts at zero.
    store(kind, target, so_far + gradient)
    return num_met + is_new


@helper
def _sum_run(
    kind: Kind, ids: RawIds, record: Pointer, numbers: Pointer, upstream: tuple, sums: int
) -> int:
    """Fill a run's sums, and count them. Bad offsets may leave its last ids in no bag."""
    size = float_bytes(kind)
    plan = planned(ids, record[SLOT])
    i = int64(record[START])
    stop = record[STOP]
    first_bag = record[SLOT] * ids.batch_size
    last_bag = first_bag + ids.batch_size
    bag = bag_of(ids, i, first_bag, last_bag)
    stride = upstream[1] * size
    source = upstream[0] + (bag - first_bag) * stride + plan[COLUMN] * size
    is_plain = not (ids.weights or ids.places)
    num_met = 0
    if is_plain and not ids.offsets:  # Every bag has one id.
        for position in range(i, smaller(stop, i + last_bag - bag)):
            prefetch_span(source + _GRADIENTS_AHEAD * stride, size)
            num_met = _add(kind, sums, numbers[position], num_met, load(kind, source))
            source += stride
        return num_met

    pooling = plan[POOLING]
    bag_end = bag_start(ids, bag)
    while i < stop and bag < last_bag:
        bag_begin = bag_end
        bag_end = bag_start(ids, bag + 1)
        end = smaller(bag_end, stop)
        prefetch_span(source + _GRADIENTS_AHEAD * stride, size)
        scale = bag_scale(pooling, bag_end - bag_begin)
        gradient = load(kind, source) * scale
        while is_plain and i < end:
            # Past the run's end this reads other numbers, which do for a prefetch.
            prefetch_near(sums + int64(numbers[i + _SUMS_AHEAD]) * size)
            num_met = _add(kind, sums, numbers[i], num_met, gradient)
            i += 1
            keep_branch()
        while i < end:
            prefetch_near(sums + int64(numbers[i + _SUMS_AHEAD]) * size)
            place = larger(pointer(ids.places, int32)[i], 0) if ids.places else 0
            own = load(kind, source + place * size) * (scale * weight(ids, i))
            num_met = _add(kind, sums, numbers[i], num_met, own)
            i += 1
        bag += 1
        source += stride
    return num_met


@helper
def _sum_pair(
    kind: Kind, ids: RawIds, records: tuple, numbers: Pointer, upstream: tuple, sums: tuple
) -> tuple[int, int]:
    """`_sum_run` for two whole slots, if the batch has no weights and one id a bag.

    Their gradients usually lie side by side, and memory gives two such lines nearly as fast as one.
    """
    left, right = records
    size = float_bytes(kind)
    stride = upstream[1] * size
    left_source = upstream[0] + planned(ids, left[SLOT])[COLUMN] * size
    right_source = upstream[0] + planned(ids, right[SLOT])[COLUMN] * size
    left_start = left[START]
    right_start = right[START]
    left_met = right_met = 0
    for sample in range(ids.batch_size):
        prefetch_span(left_source + (sample + _GRADIENTS_AHEAD) * stride, size)
        prefetch_span(right_source + (sample + _GRADIENTS_AHEAD) * stride, size)
        gradient = load(kind, left_source + sample * stride)
        left_met = _add(kind, sums[0], numbers[left_start + sample], left_met, gradient)
        gradient = load(kind, right_source + sample * stride)
        right_met = _add(kind, sums[1], numbers[right_start + sample], right_met, gradient)
    return left_met, right_met


@hot_kernel
def _reduce_and_update(
    task: int,
    tasks: int,
    kind: Kind,
    lookup: tuple,
    where: tuple,
    upstream: tuple,
    update: tuple,
    work: tuple,
    outs: tuple,
) -> None:
    ids = RawIds(*lookup)
    runs = Runs(*where)
    merged_sums, memory, bytes_a_run, num_pairs, counter = work
    own = memory + task * bytes_a_run * (2 if num_pairs else 1)
    own_sums = (own, own + bytes_a_run)
    numbers = pointer(runs.numbers, uint16)
    while True:
        # The first claims are each for a pair of runs, and the rest for one.
        claimed = fetch_and_add(counter, 1)
        first = claimed + smaller(claimed, num_pairs)
        if first >= runs.num_runs:
            break
        count = 2 if claimed < num_pairs else 1
        left = record_of(runs, first)
        right = record_of(runs, first + 1)
        is_summed = count == 2 and left[FIRST_SUM] == ALONE and right[FIRST_SUM] == ALONE
        if is_summed:
            num_sums = _sum_pair(kind, ids, (left, right), numbers, upstream, own_sums)
            left[NUM_SUMS], right[NUM_SUMS] = num_sums

        for j in range(count):
            record = record_of(runs, first + j)
            if record[FIRST_SUM] == SKIPPED:
                continue
            is_alone = record[FIRST_SUM] == ALONE
            sums = own_sums[j] if is_alone else merged_sums + record[FIRST_SUM] * float_bytes(kind)
            if not is_summed:
                record[NUM_SUMS] = _sum_run(kind, ids, record, numbers, upstream, sums)
            if is_alone:
                rows = runs.rows + 4 * record[START]
                update_rows(kind, update, pointer(rows, int32), 0, record[NUM_SUMS], sums, 0)
                report_rows(rows, record[NUM_SUMS], outs)


def detach_ids(ids: Ids, rows: Tensor, upstream: Tensor, scratch: Workspace) -> Ids:
    numbered = numbered_by_lookup(ids, rows, scratch)
    offsets = None  # If every bag has one id, they say nothing.
    if ids.offsets is not None and not (numbered and numbered.is_one_hot):
        offsets = ids.offsets.clone()
    weights = None if ids.weights is None else ids.weights.detach().clone()
    return Ids(rows, ids.plan, ids.num_tables, offsets, weights, None, ids.places, numbered)


def _num_pairs(ids: Ids, num_runs: int, tasks: int, width: int) -> int:
    """How many pairs of runs to try `_sum_pair` on. The last runs go singly, to balance threads."""
    is_plain = ids.offsets is None and ids.weights is None and ids.places is None
    return max(num_runs - tasks, 0) // 2 if is_plain and 4 * width <= CACHE_LINE else 0


def reduce_and_update(
    ids: Ids,
    rows: Tensor,
    upstream: Tensor,
    update: RowUpdate,
    out_rows: Tensor | None,
    scratch: Workspace,
) -> int:
    width = update.vectors.width
    runs = runs_for_step(ids, rows, width, scratch)
    lookup = raw_ids(ids)
    tables = scratch.address("tables", TABLE_BYTES * ids.num_tables)
    most_alone, all_merged, most_merged = plan_merges(1, lookup, runs, tables)

    # All memory is set aside before any row changes: the sums to merge, and then each task's own.
    threads = tasks_for(rows.numel(), width)
    num_runs = runs[0]
    tasks = max(1, min(threads, num_runs))
    num_pairs = _num_pairs(ids, num_runs, tasks, width)
    mergers = min(threads, _MOST_MERGERS)
    merged_bytes = whole_lines(4 * width * all_merged)
    bytes_a_run = whole_lines(4 * width * most_alone)
    bytes_a_merger = whole_lines(bytes_to_merge(most_merged)) if all_merged else 0
    own_bytes = max(tasks * bytes_a_run * (2 if num_pairs else 1), mergers * bytes_a_merger)
    sums = scratch.address("sums", merged_bytes + own_bytes)
    own = sums + merged_bytes

    counters = array.array("q", (0, 0, 0))  # The runs claimed, pieces claimed, and rows updated.
    counter = counters.buffer_info()[0]
    outs = (address(out_rows), counter + 16)
    kind = kind_of(width, update.vectors.dtype)
    how = raw_update(update)
    gradients = (upstream.data_ptr(), upstream.shape[1])
    work = (sums, own, bytes_a_run, num_pairs, counter)
    _reduce_and_update(tasks, kind, lookup, runs, gradients, how, work, outs)
    if all_merged:
        plan = (tables, ids.num_tables, all_merged, most_merged)
        merging = (sums, own, bytes_a_merger, counter + 8)
        merge_and_update(mergers, kind, runs, plan, how, merging, outs)
    return counters[2]
