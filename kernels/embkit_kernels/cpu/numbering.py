"""Numbering a table's distinct keys or rows by first occurrence, in a cache-sized scratch map."""

import numpy as np
from numba import int32, int64, uint16, uint64

from ..layout import GOLDEN
from .ids import RawIds, is_masked
from .memory import Pointer, larger, pointer, smaller
from .runtime import helper


@helper
def map_bits(count: int, cell_bytes: int) -> int:
    """The log size of a map for so many values: up to an eighth full while that fits in cache."""
    bits = 4
    while 1 << bits < larger(2 * count, smaller(8 * count, (1 << 17) // cell_bytes)):
        bits += 1
    return bits


@helper
def table_for(starts: Pointer) -> Pointer:
    """Memory for the scratch map of any one table."""
    largest = 0
    for table_id in range(len(starts) - 1):
        largest = larger(largest, starts[table_id + 1] - starts[table_id])
    return np.empty(1 << map_bits(largest, 2), np.int32)


@helper
def _number(
    ids: RawIds, groups: tuple, table_id: int, work: tuple, are_rows: bool, table: Pointer
) -> int:
    (bounds, starts, first, following) = groups
    (values, numbers, distinct) = work
    bits = map_bits(starts[table_id + 1] - starts[table_id], 2)
    for at in range(1 << bits):
        table[at] = 0  # or else a number + 1
    count = 0
    slot = first[table_id]
    while slot >= 0:
        for i in range(bounds[slot], bounds[slot + 1]):
            value = values[i]
            if value < 0 if are_rows else is_masked(ids, i):
                numbers[i] = -1
                continue
            # Whether a value is new is unpredictable. So it is listed anyway, where an empty entry
            # leads, and only a collision takes a branch.
            distinct[count] = value
            folded = uint64(value) if are_rows else uint64(value) ^ uint64(value) >> uint64(32)
            place = folded * uint64(GOLDEN) >> uint64(64 - bits)
            while True:
                entry = int64(table[place])
                number = entry - 1 if entry else count
                if distinct[number] == value:
                    break
                place = (place + uint64(1)) & uint64((1 << bits) - 1)
            count += entry == 0
            table[place] = number + 1
            numbers[i] = number
        slot = following[slot]
    return count


@helper
def number_distinct(
    ids: RawIds, groups: tuple, table_id: int, work: tuple, are_rows: bool, memory: Pointer
) -> int:
    """Count a table's distinct values. Masked keys and absent rows get the number -1.

    `groups` is from `group_by_table`. `work` holds each id's value, each id's number, and the
    table's list of distinct values, which needs a cell for each of its ids.
    """
    table = int64(memory.ctypes.data)
    if (
        groups[1][table_id + 1] - groups[1][table_id] < 1 << 16
    ):  # half the cache, and a fifth quicker
        count = _number(ids, groups, table_id, work, are_rows, pointer(table, uint16))
    else:
        count = _number(ids, groups, table_id, work, are_rows, pointer(table, int32))
    memory[0] = 0  # a use, which keeps the array alive behind `table`
    return count
