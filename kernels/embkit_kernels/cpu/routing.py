"""Sending keys to their owners.

A task takes whole tables. One launch numbers each table's distinct keys in a cache-sized scratch
map, and counts them by owner. The next lays them out by owner, then table, then first occurrence.
"""

import numpy as np
import torch
from numba import int32, int64, uint64
from torch import Tensor

from ..layout import BY_HASH, BY_REMAINDER, OWNER_SALT, TABLE_ID, Ids, Partition
from ..workspace import Workspace
from .buckets import mix
from .compiling import helper
from .ids import RawIds, group_by_table, planned, raw_ids, task_of
from .memory import pointer
from .numbering import number_distinct, table_for
from .runtime import Kernel, address, task_range, tasks_for


@helper
def _owner(key: int, split: tuple) -> int:
    rule, ranks, bounds = split
    if rule == BY_HASH:
        return int64((mix(key ^ OWNER_SALT) >> uint64(32)) * uint64(ranks) >> uint64(32))
    if rule == BY_REMAINDER:
        return key % ranks
    owner = 0
    for rank in range(1, ranks):
        owner += pointer(bounds, int64)[rank] <= key
    return owner


@Kernel
def _owners(task: int, tasks: int, keys: int, count: int, split: tuple, out: int) -> None:
    for i in range(*task_range(task, tasks, count)):
        pointer(out, int32)[i] = _owner(pointer(keys, int64)[i], split)


@Kernel
def _number_keys(
    task: int, tasks: int, lookup: tuple, split: tuple, last: int, work: tuple
) -> None:
    ids = RawIds(*lookup)
    (numbered, listed, owned, counted) = work
    keys = pointer(ids.keys, int64)
    numbers = pointer(numbered, int32)
    groups = group_by_table(ids)
    bounds, starts = groups[:2]
    table = table_for(starts)
    sizes = np.empty(split[1], np.int64)
    for slot in range(*task_range(task, tasks, ids.slots)):
        for i in range(bounds[slot], bounds[slot + 1] if planned(ids, slot)[TABLE_ID] < 0 else 0):
            numbers[i] = -1
    for table_id in range(ids.num_tables):
        if task_of(starts, table_id, tasks) != task:
            continue
        distinct = pointer(listed + 8 * starts[table_id], int64)
        count = number_distinct(ids, groups, table_id, (keys, numbers, distinct), False, table)
        owners = pointer(owned + 4 * starts[table_id], int32)
        for rank in range(split[1]):
            sizes[rank] = 0
        for number in range(count):
            owner = _owner(distinct[number], split)
            owners[number] = owner - (owner > last) + (owner == last) * (split[1] - 1 - last)
        for number in range(count):
            sizes[owners[number]] += 1
        for rank in range(split[1]):
            pointer(counted, int64)[rank * ids.num_tables + table_id] = sizes[rank]


@Kernel
def _lay_out(task: int, tasks: int, lookup: tuple, ranks: int, work: tuple, out: int) -> None:
    ids = RawIds(*lookup)
    (numbered, listed, owned, counted) = work
    numbers = pointer(numbered, int32)
    counts = pointer(counted, int64)
    bounds, starts, first, following = group_by_table(ids)
    free = np.zeros(ranks * ids.num_tables + 1, np.int64)
    for bucket in range(ranks * ids.num_tables):
        free[bucket + 1] = free[bucket] + counts[bucket]
    for table_id in range(ids.num_tables):
        if task_of(starts, table_id, tasks) != task:
            continue
        distinct = pointer(listed + 8 * starts[table_id], int64)
        places = pointer(owned + 4 * starts[table_id], int32)
        count = 0  # owners, until replaced
        for rank in range(ranks):
            count += counts[rank * ids.num_tables + table_id]
        for number in range(count):
            bucket = places[number] * ids.num_tables + table_id
            places[number] = free[bucket]
            pointer(out, int64)[free[bucket]] = distinct[number]
            free[bucket] += 1
        slot = first[table_id]
        while slot >= 0:
            for i in range(bounds[slot], bounds[slot + 1]):
                if numbers[i] >= 0:
                    numbers[i] = places[numbers[i]]
            slot = following[slot]


def _raw(partition: Partition) -> tuple[int, int, int]:
    return partition.rule, partition.ranks, address(partition.bounds)


def owners(keys: Tensor, partition: Partition, out: Tensor) -> None:
    count = keys.shape[0]
    _owners(tasks_for(count), keys.data_ptr(), count, _raw(partition), out.data_ptr())


def route(
    ids: Ids,
    partition: Partition,
    last: int,
    places: Tensor,
    out: Tensor,
    counts: Tensor,
    scratch: Workspace,
) -> None:
    length = ids.keys.shape[0]
    lookup = raw_ids(ids)
    distinct = scratch.take("distinct keys", torch.int64, length)
    owned = scratch.take("owners", torch.int32, length)
    work = (places.data_ptr(), distinct.data_ptr(), owned.data_ptr(), counts.data_ptr())
    tasks = min(tasks_for(length), ids.num_tables)
    _number_keys(tasks, lookup, _raw(partition), last, work)
    _lay_out(tasks, lookup, partition.ranks, work, out.data_ptr())
