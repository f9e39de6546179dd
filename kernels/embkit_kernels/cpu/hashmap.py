"""The index: find, insert, erase and rebuild. `buckets.py` has the hash map itself.

Inserting finds on all threads, and lists the misses (`runs.py`). One thread then joins those lists,
in the order that the keys arrived. Rows are given in that order, so frequent keys end up close
together and the result does not depend on the thread count. The rest is on all threads again.
"""

from collections.abc import Callable

import numpy as np
import torch
from numba import int16, int32, int64, uint64
from torch import Tensor

from ..layout import TABLE_ID, FirstValues, Ids, Index
from ..workspace import Workspace
from .buckets import CHUNK, Entries, NewKeys, find_chunk, hash_of
from .compiling import helper
from .ids import RawIds, is_masked, planned, raw_ids, slot_end
from .memory import Pointer, cell, pointer, smaller, stack
from .numbering import empty_map
from .rows import init_rows, read_rows
from .runs import (
    NUM_MISSES,
    START,
    STOP,
    TABLE,
    Runs,
    hand_out_rows,
    number_keys,
    record_of,
    run_at,
)
from .runtime import Kernel, task_range, tasks_for

_REBUILD_ROWS = 1 << 20


def entries_of(index: Index) -> Entries:
    return index.entries  # type: ignore[return-value]


@helper
def _list_unmasked(ids: RawIds, start: int, count: int, keys: Pointer) -> int:
    """Copy the keys that are not masked, so that the others cost no cache miss. Counts them."""
    wanted = 0
    for i in range(start, start + count):
        keys[wanted] = pointer(ids.keys, int64)[i]
        wanted += not is_masked(ids, i)
    return wanted


@helper
def _spread_unmasked(ids: RawIds, start: int, count: int, wanted: int, rows: Pointer) -> None:
    """Move those keys' rows to their ids' positions, and give the masked ids -1."""
    for i in range(count - 1, -1, -1):  # Last first, so that none is overwritten unread.
        wanted -= not is_masked(ids, start + i)
        rows[i] = -1 if is_masked(ids, start + i) else rows[wanted]


@Kernel
def _find(task: int, tasks: int, directory: int, lookup: tuple, out: int) -> None:
    ids = RawIds(*lookup)
    unmasked = stack(int64, CHUNK)
    start, stop = task_range(task, tasks, ids.length)
    for slot in range(ids.slots):
        table_id = planned(ids, slot)[TABLE_ID]
        end = smaller(slot_end(ids, slot), stop)
        while start < end:
            count = smaller(CHUNK, end - start)
            rows = pointer(out + 4 * start, int32)
            if table_id < 0:
                for i in range(count):
                    rows[i] = -1
            else:
                keys = unmasked if ids.mask else pointer(ids.keys + 8 * start, int64)
                wanted = _list_unmasked(ids, start, count, unmasked) if ids.mask else count
                find_chunk(directory, keys, wanted, table_id, rows)
                if ids.mask:
                    _spread_unmasked(ids, start, count, wanted, rows)
            start += count


@Kernel
def _join_misses(
    task: int, tasks: int, where: tuple, num_tables: int, work: tuple, outs: tuple
) -> int:
    """List the distinct missing keys, and replace each run's misses by their places there."""
    runs = Runs(*where)
    memory, bits = work
    keys = pointer(outs[0], int64)
    tags = pointer(outs[1], int16)
    # A key can be listed twice only if several runs of its table have misses.
    runs_missing = pointer(empty_map(memory, 4 * num_tables), int32)
    may_repeat = False
    for run in range(runs.num_runs):
        record = record_of(runs, run)
        if record[NUM_MISSES]:
            runs_missing[record[TABLE]] += 1
            may_repeat |= runs_missing[record[TABLE]] > 1
    # A scratch hash map of places in the list, plus one.
    seen = pointer(empty_map(memory + 4 * num_tables, 4 << bits if may_repeat else 0), int32)

    count = 0
    for run in range(runs.num_runs):
        record = record_of(runs, run)
        tag = record[TABLE] + 1
        misses = pointer(runs.misses + 8 * record[START], int64)
        for j in range(record[NUM_MISSES]):
            key = keys[count] = misses[j]
            tags[count] = tag
            place = count
            if runs_missing[tag - 1] > 1:
                at = int64(hash_of(key, tag) >> uint64(64 - bits))
                while seen[at] and (keys[seen[at] - 1] != key or tags[seen[at] - 1] != tag):
                    at = (at + 1) & ((1 << bits) - 1)
                place = seen[at] - 1 if seen[at] else count
                seen[at] = place + 1
            misses[j] = place
            count += place == count
    return count


@helper
def _row_for(ticket: int, free: int, top: int) -> int:
    return pointer(free, int32)[top - 1 - ticket] if ticket < top else ticket


@Kernel
def _give_rows(task: int, tasks: int, index: tuple, given: tuple, where: tuple, out: int) -> None:
    """Give rows to the new keys, and to the ids that have them."""
    stored_keys, stored_tags, size, free, top = index
    new = NewKeys(*given)
    for place in range(*task_range(task, tasks, new.length)):
        row = _row_for(size + place, free, top)
        pointer(cell(stored_keys, row, 8), int64)[0] = pointer(new.keys, int64)[place]
        pointer(cell(stored_tags, row, 2), int16)[0] = pointer(new.tags, int16)[place]
        pointer(new.rows, int32)[place] = row

    runs = Runs(*where)
    start, stop = task_range(task, tasks, record_of(runs, runs.num_runs - 1)[STOP])
    for run in range(run_at(runs, start), run_at(runs, stop)):
        record = record_of(runs, run)
        rows = pointer(runs.rows + 4 * record[START], int32)
        places = pointer(runs.misses + 8 * record[START], int64)
        number = 0
        for j in range(record[NUM_MISSES]):  # Miss j belongs to the j-th number with no row.
            while rows[number] >= 0:
                number += 1
            rows[number] = _row_for(size + places[j], free, top)
            number += 1
        if record[NUM_MISSES]:
            hand_out_rows(runs, record, out)


def find(index: Index, ids: Ids, rows: Tensor) -> None:
    _find(tasks_for(rows.shape[0]), entries_of(index).directory, raw_ids(ids), rows.data_ptr())


def insert(
    index: Index,
    ids: Ids,
    rows: Tensor,
    reserve: Callable[[int], Index],
    first_values: Callable[[], FirstValues] | None,
    scratch: Workspace,
) -> Tensor | None:
    entries = entries_of(index)
    runs, num_misses, _, _ = number_keys(entries.directory, ids, rows, scratch)
    if not num_misses:
        return None

    # The new keys, the scratch map that finds repeats among them, and their tags.
    bits = num_misses.bit_length() + 1
    work_bytes = 4 * ids.num_tables + (4 << bits)
    memory = np.empty(10 * num_misses + work_bytes, np.uint8)
    keys = memory.ctypes.data
    work = keys + 8 * num_misses
    tags = work + work_bytes
    count = _join_misses(1, runs, ids.num_tables, (work, bits), (keys, tags))
    new = rows.new_empty(count)
    new_keys = NewKeys(count, keys, tags, new.data_ptr())
    sizes = entries.make_room(new_keys)
    index = reserve(count)
    first = first_values() if first_values else None

    # Nothing from here on can fail.
    columns = (index.keys.addresses.data_ptr(), index.table_ids.addresses.data_ptr())
    size = index.size.numpy()
    raw = (*columns, int(size[0]), index.free.data_ptr(), index.top)
    _give_rows(tasks_for(rows.shape[0]), raw, tuple(new_keys), runs, rows.data_ptr())
    size += count
    entries.add(new_keys, sizes)
    if first:
        init_rows(index, new, first)
    return new


def erase(index: Index, ids: Ids, rows: Tensor) -> None:
    entries_of(index).remove(ids.keys, int(ids.plan[0, TABLE_ID]), rows)


def rebuild(index: Index, num_rows: int) -> None:
    entries = entries_of(index)
    for start in range(0, num_rows, _REBUILD_ROWS):
        stop = min(start + _REBUILD_ROWS, num_rows)
        rows = torch.arange(start, stop, dtype=torch.int32, device="cpu")
        tags = torch.empty_like(rows, dtype=torch.int16)
        read_rows(index.table_ids, rows, tags)
        rows = rows[tags > 0]
        tags = tags[tags > 0]
        keys = torch.empty_like(rows, dtype=torch.int64)
        read_rows(index.keys, rows, keys)
        new_keys = NewKeys(len(rows), keys.data_ptr(), tags.data_ptr(), rows.data_ptr())
        entries.add(new_keys, entries.make_room(new_keys))
