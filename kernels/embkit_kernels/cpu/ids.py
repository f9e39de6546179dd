"""Reading a lookup's ids inside a kernel. Offsets are clamped, so bad ones stay in bounds."""

import math
from typing import NamedTuple

from numba import float32, int32, int64, uint8

from ..layout import MEAN, PLAN_WIDTH, SUM, Ids
from .memory import Pointer, pointer
from .runtime import address, helper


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
    num_spaces: int


def raw_ids(ids: Ids) -> tuple[int, ...]:
    """The fields of `RawIds` as a plain tuple, which Numba takes from Python fastest."""
    return (
        ids.keys.data_ptr(),
        ids.plan.data_ptr(),
        address(ids.offsets),
        address(ids.weights),
        address(ids.mask),
        address(ids.places),
        ids.keys.shape[0],
        ids.plan.shape[0],
        ids.batch_size,
        ids.num_spaces,
    )


@helper
def planned(ids: RawIds, slot: int) -> Pointer:
    """A slot's row of the plan."""
    return pointer(ids.plan + slot * PLAN_WIDTH * 4, int32)


@helper
def bag_start(ids: RawIds, bag: int) -> int:
    if ids.offsets == 0:
        return bag
    return min(max(pointer(ids.offsets, int64)[bag], 0), ids.length)


@helper
def slot_end(ids: RawIds, slot: int) -> int:
    return ids.length if slot == ids.slots - 1 else bag_start(ids, (slot + 1) * ids.batch_size)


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
    return float32(1) / (float32(length) if pooling == MEAN else math.sqrt(float32(length)))


@helper
def _bag_at_cost(ids: RawIds, cost: int) -> int:
    low, high = 0, ids.slots * ids.batch_size
    while low < high:
        middle = (low + high) // 2
        if bag_start(ids, middle) + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def bag_share(ids: RawIds, task: int, tasks: int) -> tuple[int, int]:
    """A task's range of bags, where a bag and an id cost the same."""
    cost = ids.length + ids.slots * ids.batch_size
    return _bag_at_cost(ids, cost * task // tasks), _bag_at_cost(ids, cost * (task + 1) // tasks)
