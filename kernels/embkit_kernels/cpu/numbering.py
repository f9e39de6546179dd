"""Numbering a table's distinct keys or rows by first occurrence, in a cache-sized scratch map."""

import numpy as np
from numba import int32, int64, uint16, uint64

from ..layout import GOLDEN
from .compiling import helper
from .ids import RawIds, is_masked
from .memory import Pointer, clear_bytes, larger, pointer, smaller

FEW_IDS = 1 << 16  # Below this, 16-bit cells do. They take half the cache, and are a fifth quicker.
_CACHED_BYTES = 1 << 17


@helper
def map_bits(count: int, cell_bytes: int) -> int:
    """The log size of a map for so many values: up to an eighth full while that fits in cache."""
    bits = 4
    while 1 << bits < larger(2 * count, smaller(8 * count, _CACHED_BYTES // cell_bytes)):
        bits += 1
    return bits


def map_bytes(count: int, cell_bytes: int) -> int:
    """The size that `map_bits` will ask for."""
    cells = max(16, 2 * count, min(8 * count, _CACHED_BYTES // cell_bytes))
    return cell_bytes << (cells - 1).bit_length()


@helper
def table_for(starts: Pointer) -> Pointer:
    """Memory for the scratch map of any one table."""
    largest = 0
    for table_id in range(len(starts) - 1):
        largest = larger(largest, starts[table_id + 1] - starts[table_id])
    return np.empty(1 << map_bits(largest, 2), np.int32)


@helper
def empty_map(memory: int, nbytes: int) -> int:
    """Clear a scratch map, and give its address."""
    clear_bytes(memory, nbytes)
    return memory


@helper
def first_cell(value: int, bits: int) -> int:
    folded = uint64(value) ^ uint64(value) >> uint64(32)
    return int64(folded * uint64(GOLDEN) >> uint64(64 - bits))


@helper
def number_of(value: int, cells: Pointer, bits: int, distinct: Pointer, count: int) -> int:
    """A value's place among the `count` distinct ones so far. A new one is added, at `count`.

    A cell holds a number + 1, or 0.
    """
    return number_from(first_cell(value, bits), value, cells, bits, distinct, count)


@helper
def number_from(
    at: int, value: int, cells: Pointer, bits: int, distinct: Pointer, count: int
) -> int:
    """`number_of` for a value whose `first_cell` is known."""
    # Whether a value is new is unpredictable. So it is listed anyway, where an empty cell leads,
    # and only a collision takes a branch.
    distinct[count] = value
    while True:
        entry = int64(cells[at])
        number = entry - 1 if entry else count
        if distinct[number] == value:
            break
        at = (at + 1) & ((1 << bits) - 1)
    cells[at] = number + 1
    return number


@helper
def _number(
    ids: RawIds, groups: tuple, table_id: int, work: tuple, are_rows: bool, cells: Pointer
) -> int:
    bounds, starts, first, following = groups
    values, numbers, distinct = work
    bits = map_bits(starts[table_id + 1] - starts[table_id], 2)
    for at in range(1 << bits):
        cells[at] = 0
    count = 0
    slot = first[table_id]
    while slot >= 0:
        for i in range(bounds[slot], bounds[slot + 1]):
            value = values[i]
            if value < 0 if are_rows else is_masked(ids, i):
                numbers[i] = -1
                continue
            number = number_of(value, cells, bits, distinct, count)
            numbers[i] = number
            count += number == count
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
    if groups[1][table_id + 1] - groups[1][table_id] < FEW_IDS:
        count = _number(ids, groups, table_id, work, are_rows, pointer(table, uint16))
    else:
        count = _number(ids, groups, table_id, work, are_rows, pointer(table, int32))
    memory[0] = 0  # a use, which keeps the array alive behind `table`
    return count
