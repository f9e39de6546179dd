"""The index: find, insert, erase and rebuild. `buckets.py` has the hash map itself.

Inserting finds on all threads, and lists the misses. One thread then gives the distinct ones rows
in the order that they arrived, so frequent keys end up close together and the result does not
depend on the thread count. Last, all threads add them to the map.
"""

import array
from collections.abc import Callable

import torch
from numba import int16, int32, int64, uint64
from torch import Tensor

from ..layout import LEARNS, TABLE_ID, FirstValues, Ids, Index
from ..workspace import Workspace
from .buckets import CHUNK, Entries, find_chunk, hash_of
from .compiling import helper
from .ids import RawIds, is_masked, planned, raw_ids, slot_end
from .memory import Pointer, cell, pointer, smaller, stack
from .rows import init_rows, read_rows
from .runtime import Kernel, hot_kernel, task_range, tasks_for

_REBUILD_ROWS = 1 << 20


def entries_of(index: Index) -> Entries:
    return index.entries  # type: ignore[return-value]


@helper
def _find_unmasked(
    directory: int, ids: RawIds, start: int, count: int, table_id: int, rows: Pointer
) -> None:
    """`find_chunk` that passes over masked ids, so that they cost no cache miss."""
    keys = stack(int64, CHUNK)
    wanted = 0
    for i in range(start, start + count):
        keys[wanted] = pointer(ids.keys, int64)[i]
        wanted += not is_masked(ids, i)
    find_chunk(directory, keys, wanted, table_id, rows)
    # Spread the results back to their positions, last first, so that none is overwritten unread.
    for i in range(count - 1, -1, -1):
        wanted -= not is_masked(ids, start + i)
        rows[i] = -1 if is_masked(ids, start + i) else rows[wanted]


@hot_kernel
def _find(task: int, tasks: int, directory: int, lookup: tuple, out: int, misses: tuple) -> None:
    """If asked, a task lists its misses as `tag << 32 | position`, from its first id's place."""
    ids = RawIds(*lookup)
    start, stop = task_range(task, tasks, ids.length)
    listed = pointer(misses[0] + 8 * start, int64)
    num_misses = 0
    for slot in range(ids.slots):
        plan = planned(ids, slot)
        end = smaller(slot_end(ids, slot), stop)
        while start < end:
            count = smaller(CHUNK, end - start)
            rows = pointer(out + 4 * start, int32)
            keys = pointer(ids.keys + 8 * start, int64)
            if plan[TABLE_ID] < 0:
                for i in range(count):
                    rows[i] = -1
                start += count
                continue

            if ids.mask:
                _find_unmasked(directory, ids, start, count, plan[TABLE_ID], rows)
            else:
                find_chunk(directory, keys, count, plan[TABLE_ID], rows)

            all_bits = 0  # The OR of the rows is negative exactly when some key is absent.
            for i in range(count):
                all_bits |= rows[i]
            if all_bits < 0 and misses[0] and plan[LEARNS]:
                for i in range(count):
                    listed[num_misses] = (plan[TABLE_ID] + 1) << 32 | (start + i)
                    num_misses += (rows[i] < 0) & (not is_masked(ids, start + i))
            start += count
    if misses[0]:
        pointer(misses[1], int64)[task] = num_misses


@Kernel
def _number_misses(
    task: int, tasks: int, lookup: tuple, misses: tuple, finders: int, work: tuple, outs: tuple
) -> int:
    """List the distinct missing keys, and leave each miss's place in that list as its row.

    The finders' lists of misses are joined into one on the way.
    """
    ids = RawIds(*lookup)
    listed = pointer(misses[0], int64)
    seen = pointer(work[0], int32)  # A scratch hash map of places in the list, plus one.
    last_cell = work[1] - 1
    keys = pointer(outs[0], int64)
    tags = pointer(outs[1], int16)
    rows = pointer(outs[2], int32)
    num_joined = 0
    count = 0
    for finder in range(finders):
        first, _ = task_range(finder, finders, ids.length)
        for j in range(first, first + pointer(misses[1], int64)[finder]):
            position = listed[j] & 0xFFFFFFFF
            key = pointer(ids.keys, int64)[position]
            tag = listed[j] >> 32
            at = int64(hash_of(key, tag) >> uint64(16)) & last_cell
            while seen[at] and (keys[seen[at] - 1] != key or tags[seen[at] - 1] != tag):
                at = (at + 1) & last_cell
            if not seen[at]:
                keys[count] = key
                tags[count] = tag
                count += 1
                seen[at] = count
            rows[position] = seen[at] - 1
            listed[num_joined] = position
            num_joined += 1
    return count


@Kernel
def _give_rows(
    task: int, tasks: int, index: tuple, new_keys: tuple, count: int, misses: tuple, out: int
) -> None:
    stored_keys, stored_tags, size, free, top = index
    new = pointer(new_keys[2], int32)
    for number in range(count):
        ticket = pointer(size, int32)[0] + number
        row = pointer(free, int32)[top - 1 - ticket] if ticket < top else ticket
        pointer(cell(stored_keys, row, 8), int64)[0] = pointer(new_keys[0], int64)[number]
        pointer(cell(stored_tags, row, 2), int16)[0] = pointer(new_keys[1], int16)[number]
        new[number] = row
    pointer(size, int32)[0] += count
    rows = pointer(out, int32)
    for j in range(misses[1]):
        position = pointer(misses[0], int64)[j]
        rows[position] = new[rows[position]]


def find(index: Index, ids: Ids, rows: Tensor) -> None:
    directory = entries_of(index).directory
    _find(tasks_for(rows.shape[0]), directory, raw_ids(ids), rows.data_ptr(), (0, 0))


def insert(
    index: Index,
    ids: Ids,
    rows: Tensor,
    reserve: Callable[[int], Index],
    first_values: Callable[[], FirstValues] | None,
    scratch: Workspace,
) -> Tensor | None:
    entries = entries_of(index)
    length = rows.numel()
    tasks = tasks_for(length)
    lookup = raw_ids(ids)
    listed, _ = scratch.at_least("for each id", 8 * length + 8)
    counts = array.array("q", bytes(8 * tasks))
    misses = (listed, counts.buffer_info()[0])
    _find(tasks, entries.directory, lookup, rows.data_ptr(), misses)
    num_misses = sum(counts)
    if not num_misses:
        return None

    seen = rows.new_zeros(2 << num_misses.bit_length())
    keys = ids.keys.new_empty(num_misses)
    tags = rows.new_empty(num_misses, dtype=torch.int16)
    outs = (keys.data_ptr(), tags.data_ptr(), rows.data_ptr())
    count = _number_misses(1, lookup, misses, tasks, (seen.data_ptr(), len(seen)), outs)
    keys = keys[:count]
    new = rows.new_empty(count)
    sizes = entries.make_room(keys, tags)
    index = reserve(count)
    first = first_values() if first_values else None

    # Nothing from here on can fail.
    columns = (index.keys.addresses.data_ptr(), index.table_ids.addresses.data_ptr())
    raw = (*columns, index.size.data_ptr(), index.free.data_ptr(), index.top)
    new_keys = (keys.data_ptr(), tags.data_ptr(), new.data_ptr())
    _give_rows(1, raw, new_keys, count, (listed, num_misses), rows.data_ptr())
    entries.add(keys, tags, new, sizes)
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
        entries.add(keys, tags, rows, entries.make_room(keys, tags))
