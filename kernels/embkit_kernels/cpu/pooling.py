"""Lookup fused with pooling, over all slots.

A task owns a range of bags. It resolves a chunk of ids to row addresses and prefetches them, then
sums each bag in registers. Bytes moved: one row an id and one output row a bag.
"""

from typing import Any

import numpy as np
from numba import float32, int32, int64
from torch import Tensor

from ..layout import COLUMN, POOLING, TABLE_ID, Blocks, Frozen, Ids, Index
from .frozen import NOT_FROZEN, RawFrozen, frozen_chunk, raw_frozen
from .hashmap import CHUNK, NO_INDEX, RawIndex, find_chunk, raw_index
from .ids import RawIds, bag_range_of_task, bag_scale, bag_start, is_masked, planned, raw_ids
from .memory import Pointer, cell, no_unrolling, pointer, prefetch_span
from .runtime import Kernel, address, helper, tasks_for
from .simd import (
    Kind,
    float_bytes,
    kind_of,
    load_row,
    row_bytes,
    scratch,
    store,
    store_double,
    zeros,
)

_OUTPUTS_AHEAD = 24


@helper
def _locate(
    kind: Kind, vectors: int, rows: Pointer, count: int, places: Pointer, blank: int
) -> None:
    """Turn rows into addresses, and prefetch them."""
    for i in range(count):
        places[i] = cell(vectors, rows[i], row_bytes(kind)) if rows[i] >= 0 else blank
        prefetch_span(places[i], row_bytes(kind))


@helper
def _sum(kind: Kind, pooled: Any, places: Pointer, span: range, weights: int, blank: int) -> Any:
    """The unweighted loop has no branch, and is worth keeping to a handful of instructions."""
    if weights:
        for j in span:
            if places[j] != blank:
                pooled = pooled + load_row(kind, places[j]) * pointer(weights, float32)[j]
        return pooled
    j = span.start
    while j < span.stop:
        pooled = pooled + load_row(kind, places[j])
        j = j + 1
        no_unrolling()
    return pooled


@Kernel
def _pool(
    task: int,
    tasks: int,
    kind: Kind,
    raw: tuple,
    vectors: int,
    fixed: tuple,
    lookup: tuple,
    known: int,
    out: int,
    columns: int,
) -> None:
    index = RawIndex(*raw)
    frozen = RawFrozen(*fixed)
    ids = RawIds(*lookup)
    hashes = np.empty(CHUNK, np.uint64)
    found = np.empty(CHUNK, np.int32)
    addresses = np.empty(CHUNK, np.int64)
    blank = scratch(kind)  # an absent row reads blank
    store_double(kind, blank, zeros(kind))
    first, last = bag_range_of_task(ids, task, tasks)
    stride = columns * float_bytes(kind)
    for slot in range(first // ids.batch_size, -(-last // ids.batch_size)):
        plan = planned(ids, slot)
        base = slot * ids.batch_size
        if plan[TABLE_ID] < 0:
            continue
        bag = max(first, base)
        high = min(last, base + ids.batch_size)
        pooling = plan[POOLING]
        target = out + (bag - base) * stride + plan[COLUMN] * float_bytes(kind)
        begun = i = bag_start(ids, bag)
        limit = max(bag_start(ids, high), i)
        pooled = zeros(kind)
        while bag < high:
            start = i
            count = min(CHUNK, limit - i)
            places = pointer(int64(addresses.ctypes.data), int64)
            keys = pointer(ids.keys + 8 * start, int64)
            if frozen.keys:
                frozen_chunk(frozen, keys, count, plan[TABLE_ID], hashes, row_bytes(kind))
                for j in range(count):
                    row = int64(hashes[j])
                    places[j] = frozen.vectors + row * row_bytes(kind) if row >= 0 else blank
            elif known:
                _locate(kind, vectors, pointer(known + 4 * start, int32), count, places, blank)
            else:
                find_chunk(index, keys, count, plan[TABLE_ID], hashes, found)
                _locate(kind, vectors, found, count, places, blank)
            for j in range(count if ids.mask else 0):
                places[j] = blank if is_masked(ids, start + j) else places[j]

            weights = ids.weights + 4 * start if ids.weights else 0
            while bag < high:
                end = max(min(bag_start(ids, bag + 1), limit), i)
                span = range(i - start, min(end - start, count))
                pooled = _sum(kind, pooled, places, span, weights, blank)
                i = start + span.stop
                if i < end:  # the bag goes on in the next chunk
                    break
                prefetch_span(target + _OUTPUTS_AHEAD * stride, float_bytes(kind))
                store(kind, target, pooled * bag_scale(pooling, end - begun))
                pooled = zeros(kind)
                begun = end
                bag = bag + 1
                target = target + stride
            addresses[0] = 0  # a use, which keeps the array alive behind `places`


def _launch(kind: Kind, source: tuple, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    if out.numel():
        tasks = tasks_for(max(ids.keys.shape[0], out.shape[0] * out.shape[1]), out.shape[2])
        _pool(tasks, kind, *source, raw_ids(ids), address(rows), out.data_ptr(), out.shape[1])


def pool(index: Index, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    source = (raw_index(index), vectors.addresses.data_ptr(), NOT_FROZEN)
    _launch(kind_of(vectors.width, vectors.dtype), source, ids, rows, out)


def frozen_pool(table: Frozen, ids: Ids, out: Tensor) -> None:
    _launch(
        kind_of(table.width, table.vectors.dtype), (NO_INDEX, 0, raw_frozen(table)), ids, None, out
    )
