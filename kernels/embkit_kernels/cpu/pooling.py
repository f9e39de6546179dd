"""Lookup fused with pooling, over all slots.

A task owns a range of bags. It resolves a chunk of ids to row addresses, then sums each bag in
registers while prefetching. Bytes moved: one row an id and one output row a bag.
"""

import numpy as np
from numba import int32, int64
from torch import Tensor

from ..layout import COLUMN, POOLING, SPACE, Blocks, Frozen, Ids, Index
from .frozen import NOT_FROZEN, RawFrozen, frozen_chunk, raw_frozen
from .hashmap import CHUNK, NO_INDEX, RawIndex, find_chunk, raw_index
from .ids import RawIds, bag_scale, bag_share, bag_start, is_masked, planned, raw_ids, weight
from .memory import Pointer, cell, pointer, prefetch_span
from .runtime import AHEAD, Kernel, address, helper, tasks_for
from .simd import Kind, float_bytes, kind_of, load_row, row_bytes, store, zeros


@helper
def _locate(kind: Kind, vectors: int, rows: Pointer, count: int, places: Pointer) -> None:
    """Turn rows into addresses, 0 for row -1, and prefetch the first few."""
    for i in range(count):
        places[i] = cell(vectors, rows[i], row_bytes(kind)) if rows[i] >= 0 else 0
    for i in range(min(count, AHEAD)):
        prefetch_span(places[i], row_bytes(kind))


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
    index, frozen, ids = RawIndex(*raw), RawFrozen(*fixed), RawIds(*lookup)
    hashes, found = np.empty(CHUNK, np.uint64), np.empty(CHUNK, np.int32)
    places = np.zeros(CHUNK + AHEAD, np.int64)
    first, last = bag_share(ids, task, tasks)
    stride = columns * float_bytes(kind)
    for slot in range(first // ids.batch_size, -(-last // ids.batch_size)):
        plan, base = planned(ids, slot), slot * ids.batch_size
        if plan[SPACE] < 0:
            continue
        low, high, pooling = max(first, base), min(last, base + ids.batch_size), plan[POOLING]
        target = out + (low - base) * stride + plan[COLUMN] * float_bytes(kind)
        i, limit = bag_start(ids, low), bag_start(ids, high)
        chunk_start = chunk_end = i
        for bag in range(low, high):
            end = min(bag_start(ids, bag + 1), limit)
            scale, pooled = bag_scale(pooling, end - i), zeros(kind)
            prefetch_span(target + AHEAD * stride, float_bytes(kind))
            while i < end:
                if i == chunk_end:
                    count = min(CHUNK, limit - i)
                    chunk_start, chunk_end = i, i + count
                    keys = pointer(ids.keys + 8 * i, int64)
                    if frozen.keys:
                        frozen_chunk(frozen, keys, count, plan[SPACE], hashes, row_bytes(kind))
                        for j in range(count):
                            row = int64(hashes[j])
                            places[j] = (frozen.vectors + row * row_bytes(kind)) & ~(row >> 63)
                    elif known:
                        _locate(kind, vectors, pointer(known + 4 * i, int32), count, places)
                    else:
                        find_chunk(index, keys, count, plan[SPACE], hashes, found)
                        _locate(kind, vectors, found, count, places)
                    for j in range(count if ids.mask else 0):
                        places[j] = 0 if is_masked(ids, i + j) else places[j]
                prefetch_span(places[np.uint64(i - chunk_start + AHEAD)], row_bytes(kind))
                place = places[np.uint64(i - chunk_start)]
                if place:
                    pooled = pooled + load_row(kind, place) * weight(ids, i)
                i += 1
            store(kind, target, pooled * scale)
            target += stride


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
