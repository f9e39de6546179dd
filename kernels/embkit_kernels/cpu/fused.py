"""The backward pass of pooling and the optimiser's update, with no gradient written out.

A thread takes one run of ids at a time (`runs.py`), and adds each id's gradient to the sum that has
its number (`summing.py`). Usually the run is a whole table's, so the sums stay in cache and the
thread goes on to update their rows. The other runs' sums are left for `merging.py`.
"""

import array

from numba import int32, int64, uint16
from torch import Tensor

from ..layout import Ids, RowUpdate
from ..workspace import Workspace
from .ids import RawIds, raw_ids
from .memory import CACHE_LINE, pointer, whole_lines
from .merging import ALONE, SKIPPED, TABLE_BYTES, bytes_to_merge, merge_and_update, plan_merges
from .optim import raw_update, report_rows, update_rows
from .runs import FIRST_SUM, NUM_SUMS, START, Runs, numbered_by_lookup, record_of, runs_for_step
from .runtime import Kernel, address, claim, item_at, task_range, tasks_for
from .simd import Kind, float_bytes, kind_of
from .summing import sum_pair, sum_run

_MOST_MERGERS = 8  # Each reads all of a table's rows, and has room for them all. More gain little.


@Kernel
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
    merged_sums, memory, bytes_a_run, may_pair, flags = work
    own = memory + task * bytes_a_run * (2 if may_pair else 1)
    own_sums = (own, own + bytes_a_run)
    numbers = pointer(runs.numbers, uint16)
    own_start, own_stop = task_range(task, tasks, runs.num_runs)
    for turn in range(runs.num_runs):
        first = item_at(turn, task, tasks, runs.num_runs)
        if not claim(flags, first):
            continue
        # A task takes its own runs in pairs. It takes others' singly, so all finish close together.
        count = 1
        if may_pair and own_start <= first < own_stop - 1:
            count += claim(flags, first + 1)
        left = record_of(runs, first)
        right = record_of(runs, first + 1)
        # A run that is ALONE is a whole slot, as `sum_pair` needs.
        summed_as_pair = count == 2 and left[FIRST_SUM] == ALONE and right[FIRST_SUM] == ALONE
        if summed_as_pair:
            num_sums = sum_pair(kind, ids, (left, right), numbers, upstream, own_sums)
            left[NUM_SUMS], right[NUM_SUMS] = num_sums

        for j in range(count):
            record = record_of(runs, first + j)
            if record[FIRST_SUM] == SKIPPED:
                continue
            is_alone = record[FIRST_SUM] == ALONE
            sums = own_sums[j] if is_alone else merged_sums + record[FIRST_SUM] * float_bytes(kind)
            if not summed_as_pair:
                record[NUM_SUMS] = sum_run(kind, ids, record, numbers, upstream, sums)
            if is_alone:
                rows = runs.rows + 4 * record[START]
                span = (0, int64(record[NUM_SUMS]))
                update_rows(kind, update, pointer(rows, int32), span, (sums, 0), True)
                report_rows(rows, record[NUM_SUMS], outs)


def detach_ids(ids: Ids, rows: Tensor, upstream: Tensor, scratch: Workspace) -> Ids:
    numbered = numbered_by_lookup(ids, rows, scratch)
    offsets = None  # If every bag has one id, they say nothing.
    if ids.offsets is not None and not (numbered and numbered.is_one_hot):
        offsets = ids.offsets.clone()
    weights = None if ids.weights is None else ids.weights.detach().clone()
    return Ids(rows, ids.plan, ids.num_tables, offsets, weights, None, ids.places, numbered)


def _may_pair(ids: Ids, width: int) -> bool:
    """Whether to try `sum_pair` on neighbouring runs."""
    is_one_hot = ids.offsets is None  # `detach_ids` has dropped them if so.
    is_plain = ids.weights is None and ids.places is None
    is_narrow = 4 * width <= CACHE_LINE
    return is_one_hot and is_plain and is_narrow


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
    may_pair = num_runs > tasks and _may_pair(ids, width)
    mergers = min(threads, _MOST_MERGERS)
    merged_bytes = whole_lines(4 * width * all_merged)
    bytes_a_run = whole_lines(4 * width * most_alone)
    bytes_a_merger = whole_lines(bytes_to_merge(most_merged)) if all_merged else 0
    own_bytes = max(tasks * bytes_a_run * (2 if may_pair else 1), mergers * bytes_a_merger)
    sums = scratch.address("sums", merged_bytes + own_bytes)
    own = sums + merged_bytes

    # The rows updated, the pieces claimed, and a flag for each run.
    counters = array.array("q", bytes(8 * (2 + num_runs)))
    counter = counters.buffer_info()[0]
    outs = (address(out_rows), counter)
    kind = kind_of(width, update.vectors.dtype)
    how = raw_update(update)
    gradients = (upstream.data_ptr(), upstream.shape[1])
    work = (sums, own, bytes_a_run, may_pair, counter + 16)
    _reduce_and_update(tasks, kind, lookup, runs, gradients, how, work, outs)
    if all_merged:
        plan = (tables, ids.num_tables, all_merged, most_merged)
        merging = (sums, own, bytes_a_merger, counter + 8)
        merge_and_update(mergers, kind, runs, plan, how, merging, outs)
    return counters[0]
