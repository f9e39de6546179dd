"""Counting the occurrences of keys that wait for a row."""

from numba import int32, int64, uint64
from torch import Tensor

from ..layout import GOLDEN, TABLE_ID, Blocks, Ids
from .buckets import CHUNK, mix
from .ids import RawIds, is_masked, planned, raw_ids, slot_end
from .memory import cell, larger, pointer, prefetch, smaller, stack
from .runtime import Kernel, address, task_range, tasks_for


@Kernel
def _tally(task: int, tasks: int, blocks: int, chosen: int, count: int, amounts: int) -> None:
    rows = pointer(chosen, int32)
    waiting = stack(int64, CHUNK)
    for start in range(0, count, CHUNK):
        # Most ids were admitted already, and are -1 here. Listing the rest spares a branch each.
        num_waiting = 0
        for i in range(start, smaller(start + CHUNK, count)):
            waiting[num_waiting] = i
            num_waiting += rows[i] >= 0
        for j in range(num_waiting):
            prefetch(cell(blocks, rows[waiting[j]], 4))
        for j in range(num_waiting):
            i = waiting[j]
            amount = pointer(amounts, int32)[i] if amounts else 1
            pointer(cell(blocks, rows[i], 4), int32)[0] += amount


@Kernel
def _sketch_rows(
    task: int, tasks: int, lookup: tuple, salts: int, size: int, depth: int, out: int
) -> None:
    ids = RawIds(*lookup)
    rows = pointer(out, int32)
    start, stop = task_range(task, tasks, ids.length)
    for level in range(depth):
        for i in range(start, stop):
            rows[level * ids.length + i] = -1
    for slot in range(ids.slots):
        table_id = planned(ids, slot)[TABLE_ID]
        end = smaller(slot_end(ids, slot), stop)
        for i in range(start, end):
            if table_id < 0 or is_masked(ids, i):
                continue
            stream = mix(pointer(ids.keys, int64)[i] ^ pointer(salts, int64)[table_id])
            for level in range(depth):
                hashed = mix(stream + uint64(level) * uint64(GOLDEN)) >> uint64(32)
                row = level * size + int64(hashed * uint64(size) >> uint64(32))
                rows[level * ids.length + i] = row
        start = larger(start, end)


def tally(column: Blocks, rows: Tensor, amounts: Tensor | None) -> None:
    _tally(1, column.addresses.data_ptr(), rows.data_ptr(), rows.shape[0], address(amounts))


def sketch_rows(ids: Ids, salts: Tensor, size: int, out: Tensor) -> None:
    depth, length = out.shape
    _sketch_rows(tasks_for(length), raw_ids(ids), salts.data_ptr(), size, depth, out.data_ptr())
