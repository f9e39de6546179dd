"""Numbering a training lookup's distinct keys, so that each is found once and has one sum.

A *run* is a slot's ids, or a part of them if they are too many for one thread or for the cache.
A task numbers a run's distinct keys, finds those in the index, and hands their rows to the ids:

    keys      7  9  7  4  9        the run's rows, by number    30  12  -1
    numbers   0  1  0  2  1        its misses                    4

All this stays in scratch memory, where the backward pass uses it again. Where slots are cut depends
on the batch alone, so results do not depend on the thread count.
"""

import array
import weakref
from typing import NamedTuple

from numba import int32, int64, uint16
from torch import Tensor

from ..layout import LEARNS, TABLE_ID, Ids
from ..workspace import Workspace
from .buckets import CHUNK, find_chunk
from .compiling import helper
from .ids import RawIds, is_masked, one_id_each, planned, raw_ids, slot_end
from .memory import (
    CACHE_LINE,
    Pointer,
    address_of,
    fetch_and_add,
    larger,
    pointer,
    prefetch,
    smaller,
    stack,
    whole_lines,
)
from .numbering import FEW_IDS, empty_map, first_cell, map_bits, map_bytes, number_from, number_of
from .runtime import Kernel, address, claim, item_at, task_range, tasks_for

# The fields of a run's record, which has a cache line to itself. START and STOP are ids' positions.
SLOT, TABLE, START, STOP, NUM_ROWS, NUM_MISSES = range(6)
FIRST_SUM, NUM_SUMS, NEXT_RUN = range(6, 9)  # A fused step fills these in. See `merging.py`.
# What the tasks share: three counts, and then the flags with which they claim runs.
_NUM_RUNS, _NUM_MISSES, _NUM_RAGGED, _FLAGS = range(4)
_MASKED = FEW_IDS - 1  # No key has this number.
_AT_ONCE = 256
READ_PAST = 32  # A kernel may read so many numbers past the last.


class Runs(NamedTuple):
    """Where a lookup's runs are. In the last three arrays, a run's values begin at its START."""

    num_runs: int
    records: int
    numbers: int  # uint16: each id's number, by first occurrence in its run
    rows: int  # int32: each number's row
    # int64: the absent keys that are to get a row, in the order of their numbers.
    # `hashmap.py` then replaces each by its place among all the new keys.
    misses: int


NO_RUNS = (0,) * len(Runs._fields)


class Numbered(NamedTuple):
    """A lookup's runs, as Python holds them."""

    runs: tuple[int, ...]  # The fields of `Runs`.
    num_misses: int
    is_one_hot: bool  # Whether every bag has one id.
    source: tuple[weakref.ref, int, int]  # Its rows, its offsets' address, and its number of slots.


@helper
def record_of(runs: Runs, run: int) -> Pointer:
    return pointer(runs.records + CACHE_LINE * run, int32)


@helper
def run_at(runs: Runs, position: int) -> int:
    """The first run that starts at a position or after it, or else `num_runs`."""
    low = 0
    high = runs.num_runs
    while low < high:
        middle = (low + high) // 2
        if record_of(runs, middle)[START] < position:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def hand_out_rows(runs: Runs, record: Pointer, out: int) -> None:
    """Give each id of a run the row of its number."""
    rows = pointer(runs.rows + 4 * record[START], int32)
    for i in range(int64(record[START]), int64(record[STOP])):
        pointer(out, int32)[i] = rows[pointer(runs.numbers, uint16)[i]]


@helper
def _number_keys(ids: RawIds, span: tuple, runs: Runs, memory: int, has_mask: bool) -> int:
    """List a run's distinct keys at the start of `memory`, and count them."""
    start, stop = span
    distinct = pointer(memory, int64)
    bits = map_bits(stop - start, 2)
    cells = pointer(empty_map(memory + 8 * (stop - start), 2 << bits), uint16)
    first_cells = stack(int32, _AT_ONCE)
    count = 0
    for first in range(start, stop, _AT_ONCE):
        some = smaller(_AT_ONCE, stop - first)
        # These two and `first_cells` share one index, so the loop needs fewer registers.
        keys = pointer(ids.keys + 8 * first, int64)
        numbers = pointer(runs.numbers + 2 * first, uint16)
        for j in range(some):  # Alone, this loop becomes SIMD instructions.
            first_cells[j] = first_cell(keys[j], bits)
        for j in range(some):
            prefetch(address_of(keys) + 8 * (j + 2 * _AT_ONCE))
            number = _MASKED
            if not (has_mask and is_masked(ids, first + j)):
                number = number_from(first_cells[j], keys[j], cells, bits, distinct, count)
            numbers[j] = number
            count += number == count
    return count


# Each of these two fills in a run. `memory` is the task's own, and `ids_rows` has each id's row.
@helper
def _by_key(ids: RawIds, runs: Runs, record: Pointer, given: tuple, memory: int) -> None:
    directory, ids_rows = given
    start = record[START]
    if record[TABLE] < 0:
        for i in range(start, record[STOP]):
            pointer(ids_rows, int32)[i] = -1
        return
    numbers = pointer(runs.numbers, uint16)
    span = (int64(start), int64(record[STOP]))
    if ids.mask:  # Two calls make two copies of the loop, and the usual one tests no mask.
        count = _number_keys(ids, span, runs, memory, True)
    else:
        count = _number_keys(ids, span, runs, memory, False)
    for done in range(0, count, CHUNK):
        keys = pointer(memory + 8 * done, int64)
        found = pointer(runs.rows + 4 * (start + done), int32)
        find_chunk(directory, keys, smaller(CHUNK, count - done), record[TABLE], found)

    rows = pointer(runs.rows + 4 * start, int32)
    all_bits = 0  # The OR of the rows is negative exactly when some key is absent.
    for number in range(count):
        all_bits |= rows[number]
    if all_bits < 0 and planned(ids, record[SLOT])[LEARNS]:
        num_misses = 0
        for number in range(count):
            pointer(runs.misses, int64)[start + num_misses] = pointer(memory, int64)[number]
            num_misses += rows[number] < 0
        record[NUM_MISSES] = num_misses

    record[NUM_ROWS] = count
    if ids.mask:  # Masked ids share one last number, which has no row.
        for i in range(start, record[STOP]):
            if numbers[i] == _MASKED:
                numbers[i] = count
                rows[count] = -1
                record[NUM_ROWS] = count + 1
    hand_out_rows(runs, record, ids_rows)


@helper
def _by_row(ids: RawIds, runs: Runs, record: Pointer, given: tuple, memory: int) -> None:
    _, ids_rows = given
    rows = pointer(ids_rows, int32)
    distinct = pointer(runs.rows + 4 * record[START], int32)
    bits = map_bits(record[STOP] - record[START], 2)
    cells = pointer(empty_map(memory, 2 << bits), uint16)
    count = 0
    for i in range(record[START], record[STOP]):
        number = number_of(rows[i], cells, bits, distinct, count)
        pointer(runs.numbers, uint16)[i] = number
        count += number == count
    record[NUM_ROWS] = count


@helper
def _cut(ids: RawIds, sizes: tuple, slots: Pointer, bounds: Pointer) -> int:
    """List each run's slot and where it starts, then where the last one stops. Counts the runs."""
    longest, part_size = sizes
    num_runs = bounds[0] = 0
    for slot in range(ids.slots):
        start = bounds[num_runs]
        size = larger(slot_end(ids, slot) - start, 0)
        parts = -(-size // part_size) if size > longest else smaller(size, 1)
        for part in range(parts):
            slots[num_runs] = slot
            num_runs += 1
            bounds[num_runs] = start + task_range(part, parts, size)[1]
    return num_runs


def _make_runs(
    task: int, tasks: int, lookup: tuple, sizes: tuple, where: tuple, given: tuple, work: tuple
) -> None:
    """Cut the slots into runs. `fill` is `_by_key` or `_by_row`, which takes what is `given`."""
    ids = RawIds(*lookup)
    runs = Runs(*where)
    shared, memory, bytes_a_task, most_runs = work
    own = memory + task * bytes_a_task
    # Every task makes the same cuts, which is quicker than waiting for one to make them.
    slots = pointer(own, int64)
    bounds = pointer(own + 8 * most_runs, int64)
    num_runs = _cut(ids, sizes, slots, bounds)
    own += 8 * (2 * most_runs + 1)

    is_one_hot = ids.length == ids.slots * ids.batch_size
    num_misses = 0
    for turn in range(num_runs):
        run = item_at(turn, task, tasks, num_runs)
        if not claim(shared + 8 * _FLAGS, run):
            continue
        record = record_of(runs, run)
        record[SLOT] = slots[run]
        record[TABLE] = planned(ids, slots[run])[TABLE_ID]
        record[START] = start = bounds[run]
        record[STOP] = stop = bounds[run + 1]
        record[NUM_ROWS] = record[NUM_MISSES] = 0
        fill(ids, runs, record, given, own)  # type: ignore[name-defined]  # noqa: F821
        is_one_hot = is_one_hot and one_id_each(ids, start, stop - start, start, stop)
        num_misses += record[NUM_MISSES]
    fetch_and_add(shared + 8 * _NUM_RAGGED, not is_one_hot)
    fetch_and_add(shared + 8 * _NUM_MISSES, num_misses)
    pointer(shared, int64)[_NUM_RUNS] = num_runs


_runs_by_key = Kernel(_make_runs, fill=_by_key)
_runs_by_row = Kernel(_make_runs, fill=_by_row)


def _longest_run(length: int, width: int) -> int:
    """A slot with more ids than this is cut, so that threads can share it.

    Its sums must then be merged, which pays only for much work. Numbers have 16 bits.
    """
    worth_sharing = 6144 // (1 + width // 32)
    return min(max(length // 6, worth_sharing), 49_152, length)


def _launch(
    kernel: Kernel, given: tuple, ids: Ids, rows: Tensor, width: int, scratch: Workspace
) -> Numbered:
    length = rows.numel()
    slots = ids.plan.shape[0]
    tasks = tasks_for(length)
    longest = _longest_run(length, width)
    part_size = max(1, min(max(length // 16, 4096), 2 * longest // 3))
    most_runs = slots + length // part_size  # Each slot's count of parts is rounded up.

    # A task's own memory holds the cuts, a run's distinct keys, and a map.
    bytes_a_task = whole_lines(8 * (2 * most_runs + 1) + 8 * longest + map_bytes(longest, 2))
    at_records = tasks * bytes_a_task
    at_misses = at_records + CACHE_LINE * most_runs
    at_rows = at_misses + 8 * length
    at_numbers = at_rows + 4 * length
    scratch.note = None
    memory = scratch.address("runs", at_numbers + 2 * (length + READ_PAST))
    where = (memory + at_records, memory + at_numbers, memory + at_rows, memory + at_misses)

    shared = array.array("q", bytes(8 * (_FLAGS + most_runs)))
    work = (shared.buffer_info()[0], memory, bytes_a_task, most_runs)
    kernel(tasks, raw_ids(ids), (longest, part_size), (0, *where), given, work)
    num_runs, num_misses, num_ragged = shared[:_FLAGS]
    source = (weakref.ref(rows), address(ids.offsets), slots)
    is_one_hot = num_runs > 0 and num_ragged == 0
    scratch.note = Numbered((num_runs, *where), num_misses, is_one_hot, source)
    return scratch.note


def number_keys(directory: int, ids: Ids, rows: Tensor, scratch: Workspace) -> Numbered:
    """Fill `rows` too, with -1 for an absent key. An index knows no width, so it assumes 1."""
    return _launch(_runs_by_key, (directory, rows.data_ptr()), ids, rows, 1, scratch)


def numbered_by_lookup(ids: Ids, rows: Tensor, scratch: Workspace) -> Numbered | None:
    """The runs of the lookup that gave these very rows, unless a later one has taken their memory.

    So nobody may change a lookup's rows in place, and then send them a gradient.
    """
    latest = scratch.note
    if latest is None:
        return None
    rows_then, offsets, slots = latest.source
    is_same = rows_then() is rows and offsets == address(ids.offsets) and slots == ids.plan.shape[0]
    return latest if is_same else None


def runs_for_step(ids: Ids, rows: Tensor, width: int, scratch: Workspace) -> tuple[int, ...]:
    """The lookup's runs, which `detach_ids` left in `ids.grouped`; or else new ones."""
    length = rows.numel()
    is_intact = ids.grouped is not None and ids.grouped is scratch.note
    if is_intact and _longest_run(length, width) == _longest_run(length, 1):
        return ids.grouped.runs
    return _launch(_runs_by_row, (0, rows.data_ptr()), ids, rows, width, scratch).runs
