"""The index: find, insert, erase and rebuild.

A lookup touches two cache lines, an entry and the row's key. Ids go through in chunks, one stage
at a time, so that both are prefetched. Inserting is a parallel find and a serial pass over the
misses, which gives rows in arrival order: frequent keys end up close together.
"""

import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import int16, int32, int64, uint64
from numba.extending import intrinsic
from torch import Tensor

from ..layout import EMPTY, ERASED, FIRST_ROW, GOLDEN, LEARNS, MIX_1, MIX_2, TABLE_ID, Ids, Index
from .ids import RawIds, is_masked, planned, raw_ids, slot_end
from .memory import Pointer, cell, claim, pointer, prefetch
from .runtime import AHEAD, Kernel, helper, task_range, tasks_for
from .simd import splat

CHUNK = 512
WINDOW = 4  # entries compared at once, as a mispredicted probe costs more than the rest of a lookup
_LOW = 0xFFFFFFFF


class RawIndex(NamedTuple):
    """`Index` as addresses."""

    entries: int
    capacity: int
    keys: int
    table_ids: int
    size: int
    free: int
    top: int


NO_INDEX = (0,) * len(RawIndex._fields)


def raw_index(index: Index) -> tuple[int, ...]:
    return (
        index.entries.data_ptr(),
        index.entries.shape[0],
        index.keys.addresses.data_ptr(),
        index.table_ids.addresses.data_ptr(),
        index.size.data_ptr(),
        index.free.data_ptr(),
        index.top,
    )


@helper
def mix(value: int) -> int:
    bits = uint64(value)
    bits = (bits ^ (bits >> uint64(30))) * uint64(MIX_1)
    bits = (bits ^ (bits >> uint64(27))) * uint64(MIX_2)
    return bits ^ (bits >> uint64(31))


@helper
def _hash(key: int, table_id: int) -> int:
    return mix(key) + uint64(table_id) * uint64(GOLDEN)


@helper
def _home(index: RawIndex, hashed: int) -> int:
    return int64((hashed >> uint64(32)) * uint64(index.capacity) >> uint64(32))


@helper
def _next(index: RawIndex, at: int) -> int:
    return at + 1 if at + 1 < index.capacity else 0


@helper
def _entry(hashed: int, row: int) -> int:
    return int64(hashed << uint64(32)) | (row + FIRST_ROW)


@helper
def stored_key(index: RawIndex, row: int) -> Pointer:
    return pointer(cell(index.keys, row, 8), int64)


@helper
def stored_table_id(index: RawIndex, row: int) -> Pointer:
    return pointer(cell(index.table_ids, row, 2), int16)


@helper
def _scan(index: RawIndex, hashed: int, at: int) -> tuple[int, int]:
    """Walk to the next entry that is empty or has this tag. Gives its place and row."""
    while True:
        entry = pointer(index.entries, int64)[at]
        if (uint64(entry) >> uint64(32) == hashed & uint64(_LOW)) | (entry == EMPTY):
            return at, (entry & _LOW) - FIRST_ROW
        at = _next(index, at)


@intrinsic
def _scan_window(typing: Any, address: Any, hashed: Any) -> Any:
    """`_scan` over WINDOW entries with no branch: how many to pass over, or WINDOW for all."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        half = ir.IntType(32)
        entries = ir.VectorType(word, WINDOW)
        shift = splat(builder, word(32), WINDOW)
        window = builder.load(builder.inttoptr(args[0], entries.as_pointer()), align=8)
        wanted = splat(builder, builder.and_(args[1], word(_LOW)), WINDOW)
        tagged = builder.icmp_unsigned("==", builder.lshr(window, shift), wanted)
        stops = builder.or_(tagged, builder.icmp_unsigned("==", window, entries(None)))
        bits = builder.zext(builder.bitcast(stops, ir.IntType(WINDOW)), half)
        return builder.zext(
            builder.cttz(builder.or_(bits, half(1 << WINDOW)), ir.IntType(1)(1)), word
        )

    return int64(int64, uint64), generate


@helper
def _prefetch_window(index: RawIndex, hashed: int) -> None:
    start = index.entries + 8 * _home(index, hashed)
    prefetch(start)
    prefetch(start + 8 * (WINDOW - 1))


@helper
def _probe(index: RawIndex, key: int, hashed: int) -> tuple[int, int]:
    """The key's place and row; or the empty place that ends its run, and -1."""
    at = _home(index, hashed)
    while True:
        at, row = _scan(index, hashed, at)
        if row == EMPTY - FIRST_ROW:
            return at, -1
        if row >= 0 and stored_key(index, row)[0] == key:
            return at, row
        at = _next(index, at)


@helper
def find_chunk(
    index: RawIndex, keys: Pointer, count: int, table_id: int, hashes: Pointer, rows: Pointer
) -> None:
    """Find up to CHUNK keys of one table. `hashes` is scratch."""
    for i in range(count):
        hashes[i] = _hash(keys[i], table_id)
    for i in range(min(count, 2 * AHEAD)):
        _prefetch_window(index, hashes[i])
    for i in range(count):
        if i + 2 * AHEAD < count:
            _prefetch_window(index, hashes[i + 2 * AHEAD])
        at = _home(index, hashes[i])
        passed = WINDOW
        if at + WINDOW <= index.capacity:
            passed = _scan_window(index.entries + 8 * at, hashes[i])
        if passed < WINDOW:
            row = (pointer(index.entries, int64)[at + passed] & _LOW) - FIRST_ROW
        else:
            row = _scan(index, hashes[i], at)[1]
        prefetch(cell(index.keys, max(row, 0), 8))
        rows[i] = row
    for i in range(count):
        row = rows[i]
        if row == EMPTY - FIRST_ROW:
            rows[i] = -1
        elif row < 0 or stored_key(index, row)[0] != keys[i]:  # another key had the same tag
            rows[i] = _probe(index, keys[i], hashes[i])[1]


@Kernel
def _find(task: int, tasks: int, raw: tuple, lookup: tuple, out: int, missing: int) -> None:
    index = RawIndex(*raw)
    ids = RawIds(*lookup)
    hashes = np.empty(CHUNK, np.uint64)
    chosen = np.empty(CHUNK, np.int64)
    places = np.empty(CHUNK, np.int32)
    found = np.empty(CHUNK, np.int32)
    start, stop = task_range(task, tasks, ids.length)
    absent = 0
    for slot in range(ids.slots):
        plan = planned(ids, slot)
        end = min(slot_end(ids, slot), stop)
        while start < end:
            count = min(CHUNK, end - start)
            rows = pointer(out + 4 * start, int32)
            keys = pointer(ids.keys + 8 * start, int64)
            if plan[TABLE_ID] >= 0 and not ids.mask:
                find_chunk(index, keys, count, plan[TABLE_ID], hashes, rows)
                for i in range(count * plan[LEARNS]):
                    absent += rows[i] < 0
            else:
                wanted = 0
                for i in range(count):
                    rows[i] = -1
                    chosen[wanted] = keys[i]
                    places[wanted] = i
                    wanted += (plan[TABLE_ID] >= 0) & (not is_masked(ids, start + i))
                find_chunk(index, chosen, wanted, plan[TABLE_ID], hashes, found)
                for j in range(wanted):
                    rows[places[j]] = found[j]
                    absent += plan[LEARNS] * (found[j] < 0)
            start += count
    if missing:
        pointer(missing, int64)[task] = absent


@helper
def _add(index: RawIndex, at: int, key: int, table_id: int, hashed: int) -> int:
    size = pointer(index.size, int32)
    ticket = size[0]
    size[0] = ticket + 1
    row = pointer(index.free, int32)[index.top - 1 - ticket] if ticket < index.top else ticket
    stored_key(index, row)[0] = key
    stored_table_id(index, row)[0] = table_id + 1
    pointer(index.entries, int64)[at] = _entry(hashed, row)
    return row


@Kernel
def _insert_missing(task: int, tasks: int, raw: tuple, lookup: tuple, out: int, new: int) -> int:
    index = RawIndex(*raw)
    ids = RawIds(*lookup)
    keys = pointer(ids.keys, int64)
    rows = pointer(out, int32)
    misses = np.empty(CHUNK, np.int64)
    start = added = 0
    for slot in range(ids.slots):
        plan = planned(ids, slot)
        end = slot_end(ids, slot)
        table_id = plan[TABLE_ID]
        while start < end and table_id >= 0 and plan[LEARNS]:
            count = 0
            while start < end and count < CHUNK:
                misses[count] = start
                count += (rows[start] < 0) & (not is_masked(ids, start))
                start += 1
            for j in range(-AHEAD, count):
                if j + AHEAD < count:
                    prefetch(
                        index.entries + 8 * _home(index, _hash(keys[misses[j + AHEAD]], table_id))
                    )
                if j >= 0:
                    i = misses[j]
                    hashed = _hash(keys[i], table_id)
                    at, row = _probe(index, keys[i], hashed)
                    if row < 0:
                        row = _add(index, at, keys[i], table_id, hashed)
                        pointer(new, int32)[added] = row
                        added += 1
                    rows[i] = row
        start = max(start, end)
    return added


@Kernel
def _erase(task: int, tasks: int, raw: tuple, lookup: tuple, out: int) -> None:
    index = RawIndex(*raw)
    ids = RawIds(*lookup)
    keys = pointer(ids.keys, int64)
    table_id = planned(ids, 0)[TABLE_ID]
    for i in range(ids.length):
        ahead = keys[min(i + AHEAD, ids.length - 1)]
        prefetch(index.entries + 8 * _home(index, _hash(ahead, table_id)))
        at, row = _probe(index, keys[i], _hash(keys[i], table_id))
        if row >= 0:
            pointer(index.entries, int64)[at] = ERASED
        pointer(out, int32)[i] = row


@helper
def _row_hash(index: RawIndex, row: int) -> int:
    return _hash(stored_key(index, row)[0], stored_table_id(index, row)[0] - 1)


@Kernel
def _rebuild(task: int, tasks: int, raw: tuple, num_rows: int) -> None:
    index = RawIndex(*raw)
    # Tasks take chunks in turn, so the oldest rows, often the hottest, land nearest their homes.
    for start in range(task * CHUNK, num_rows, tasks * CHUNK):
        for row in range(start, min(start + CHUNK, num_rows)):
            prefetch(index.entries + 8 * _home(index, _row_hash(index, row)))
        for row in range(start, min(start + CHUNK, num_rows)):
            if stored_table_id(index, row)[0]:
                hashed = _row_hash(index, row)
                at = _home(index, hashed)
                entry = _entry(hashed, row)
                while pointer(index.entries, int64)[at] or not claim(index.entries + 8 * at, entry):
                    at = _next(index, at)


def find(index: Index, ids: Ids, rows: Tensor) -> None:
    _find(tasks_for(rows.shape[0]), raw_index(index), raw_ids(ids), rows.data_ptr(), 0)


def insert(index: Index, ids: Ids, rows: Tensor, reserve: Callable[[int], Index]) -> Tensor:
    tasks = tasks_for(rows.shape[0])
    lookup = raw_ids(ids)
    missing = array.array("q", bytes(8 * tasks))
    _find(tasks, raw_index(index), lookup, rows.data_ptr(), missing.buffer_info()[0])
    new = rows.new_empty(sum(missing))
    if not new.shape[0]:
        return new
    index = reserve(new.shape[0])
    return new[: _insert_missing(1, raw_index(index), lookup, rows.data_ptr(), new.data_ptr())]


def erase(index: Index, ids: Ids, rows: Tensor) -> None:
    _erase(1, raw_index(index), raw_ids(ids), rows.data_ptr())


def rebuild(index: Index, num_rows: int) -> None:
    _rebuild(tasks_for(num_rows), raw_index(index), num_rows)
