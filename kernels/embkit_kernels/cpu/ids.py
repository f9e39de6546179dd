"""Reading a lookup's ids inside a kernel. Offsets are clamped, so bad ones stay in bounds."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64, uint8, uint64

from ..layout import LEARNS, MEAN, PLAN_WIDTH, SUM, TABLE_ID, Ids
from .compiling import helper
from .memory import Pointer, keep_branch, larger, pointer, smaller


class RawIds(NamedTuple):
    """`Ids` as addresses, which are 0 for what is absent."""

    keys: int
    plan: int
    offsets: int
    weights: int
    mask: int
    places: int
    length: int
    slots: int
    batch_size: int
    num_tables: int


def raw_ids(ids: Ids) -> tuple[int, ...]:
    """The fields of `RawIds` as a plain tuple, which Numba takes from Python fastest."""
    keys, plan, num_tables, offsets, weights, mask, places, _ = ids
    length = keys.shape[0]
    slots = plan.shape[0]
    return (
        keys.data_ptr(),
        plan.data_ptr(),
        0 if offsets is None else offsets.data_ptr(),
        0 if weights is None else weights.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        0 if places is None else places.data_ptr(),
        length,
        slots,
        (length if offsets is None else offsets.numel() - 1) // slots,
        num_tables,
    )


@helper
def planned(ids: RawIds, slot: int) -> Pointer:
    """A slot's row of the plan."""
    return pointer(ids.plan + slot * PLAN_WIDTH * 4, int32)


@helper
def bag_start(ids: RawIds, bag: int) -> int:
    if ids.offsets == 0:
        return bag
    return smaller(larger(pointer(ids.offsets, int64)[bag], 0), ids.length)


@helper
def unclamped_start(ids: RawIds, bag: int) -> int:
    """`bag_start`, for a loop that has tighter bounds of its own."""
    return pointer(ids.offsets, int64)[bag] if ids.offsets else bag


@helper
def slot_end(ids: RawIds, slot: int) -> int:
    return ids.length if slot == ids.slots - 1 else bag_start(ids, (slot + 1) * ids.batch_size)


@helper
def bag_of(ids: RawIds, position: int, low: int, high: int) -> int:
    """The first bag from `low` on that ends after a position. It is `high` if none before does."""
    while low < high:
        middle = (low + high) // 2
        if bag_start(ids, middle + 1) <= position:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def one_id_each(ids: RawIds, first_bag: int, num_bags: int, start: int, stop: int) -> bool:
    """Whether these bags hold the ids from `start` to `stop`, one each, as a one-hot slot's do."""
    if stop - start != num_bags:
        return False
    differences = 0
    for j in range(num_bags + 1 if ids.offsets else 0):
        differences |= pointer(ids.offsets, int64)[first_bag + j] ^ (start + j)
    return differences == 0


@helper
def at_most_one_each(ids: RawIds, first_bag: int, num_bags: int, start: int, stop: int) -> bool:
    """Whether these bags hold just the ids from `start` to `stop`, and none has more than one.

    A one-hot slot with missing values does. Such offsets need no clamping.
    """
    if not ids.offsets:
        return True
    offsets = pointer(ids.offsets + 8 * first_bag, int64)
    if stop - start > num_bags or offsets[0] != start or offsets[num_bags] != stop:
        return False
    all_lengths = uint64(0)  # Unsigned, since bad offsets may overflow.
    for j in range(num_bags):
        all_lengths |= uint64(offsets[j + 1]) - uint64(offsets[j])
    return all_lengths <= uint64(1)  # The OR is 0 or 1 only if every length is.


@helper
def is_masked(ids: RawIds, position: int) -> bool:
    return ids.mask != 0 and pointer(ids.mask, uint8)[position] == 0


@helper
def weight(ids: RawIds, position: int) -> float:
    return pointer(ids.weights, float32)[position] if ids.weights else float32(1)


@helper
def bag_scale(pooling: int, length: int) -> float:
    if pooling == SUM or length <= 1:
        return float32(1)
    keep_branch()  # Or SUM pooling would wait for a root and a division too.
    return float32(1) / (float32(length) if pooling == MEAN else math.sqrt(float32(length)))


@helper
def _bag_at_cost(ids: RawIds, cost: int) -> int:
    low = 0
    high = ids.slots * ids.batch_size
    while low < high:
        middle = (low + high) // 2
        if bag_start(ids, middle) + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def bag_range_of_task(ids: RawIds, task: int, tasks: int) -> tuple[int, int]:
    """A task's range of bags, where a bag and an id cost the same."""
    cost = ids.length + ids.slots * ids.batch_size
    return _bag_at_cost(ids, cost * task // tasks), _bag_at_cost(ids, cost * (task + 1) // tasks)


@helper
def group_by_table(ids: RawIds) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Slot bounds; running id counts by table; and each table's slots as a linked list."""
    bounds = np.zeros(ids.slots + 1, np.int64)
    starts = np.zeros(ids.num_tables + 1, np.int64)
    first = np.empty(ids.num_tables, np.int64)
    following = np.empty(ids.slots, np.int64)
    for table_id in range(ids.num_tables):
        first[table_id] = -1
    for slot in range(ids.slots):
        bounds[slot + 1] = larger(bounds[slot], slot_end(ids, slot))
    for slot in range(ids.slots - 1, -1, -1):
        table_id = planned(ids, slot)[TABLE_ID]
        if table_id >= 0 and planned(ids, slot)[LEARNS]:
            following[slot] = first[table_id]
            first[table_id] = slot
            starts[table_id + 1] += bounds[slot + 1] - bounds[slot]
    for table_id in range(ids.num_tables):
        starts[table_id + 1] += starts[table_id]
    return bounds, starts, first, following


@helper
def task_of(starts: Pointer, table_id: int, tasks: int) -> int:
    """The task whose share of the ids holds the middle of a table."""
    return (starts[table_id] + starts[table_id + 1]) * tasks // (2 * starts[-1] + 1)
