"""The frozen layout's perfect hash: finding keys, and building it.

A lookup reads a pilot, of which there is under a byte a key, so they stay in cache. It then knows
its row, and fetches the key and the vector at the same time. Building is sequential by nature, so
it runs here for every device.
"""

from typing import NamedTuple

import numpy as np
from numba import int8, int16, int32, int64, uint64
from torch import Tensor

from .. import layout
from ..layout import DIRECTORY_WIDTH, GOLDEN, MIX_1, TABLE_ID, Frozen, Ids
from .buckets import CHUNK, PADDED_CHUNK, mix
from .compiling import helper
from .ids import RawIds, planned, raw_ids
from .memory import (
    NEAR,
    Pointer,
    address_of,
    larger,
    pointer,
    prefetch,
    prefetch_near,
    prefetch_span,
    smaller,
    stack,
)
from .runtime import Kernel, address, task_range, tasks_for
from .spans import MOST_BOUNDS, SPANS_ROOM, Spans, num_ids, one_span


class RawFrozen(NamedTuple):
    """`Frozen` as addresses. With no patch, `patch_keys` is 0."""

    keys: int
    pilots: int
    directory: int
    vectors: int
    counts: int
    first_patch_row: int
    patch_keys: int
    patch_pilots: int
    patch_directory: int
    patch_vectors: int
    patch_counts: int
    patch_states: int
    filter: int
    filter_shift: int


NOT_FROZEN: tuple[int, ...] = (0,) * len(RawFrozen._fields)
_NO_PATCH = (layout.MAX_ROWS, *NOT_FROZEN[6:])
_NOT_IN_PATCH = -2


def raw_frozen(table: Frozen) -> tuple[int, ...]:
    keys, pilots, directory, vectors, _, counts, patch = table
    own = (
        keys.data_ptr(),
        pilots.data_ptr(),
        directory.data_ptr(),
        vectors.data_ptr(),
        address(counts),
    )
    if patch is None:
        return own + _NO_PATCH
    filter_shift = 62 - patch.filter.shape[0].bit_length()  # It has 8 bits to a byte.
    return (*own, keys.shape[0], *map(Tensor.data_ptr, patch), filter_shift)


@helper
def _below(hashed: int, limit: int) -> int:
    return int64((hashed >> uint64(32)) * uint64(limit) >> uint64(32))


@helper
def _place(hashed: int, pilot: int, capacity: int) -> int:
    return _below((hashed ^ uint64(pilot) * uint64(GOLDEN)) * uint64(MIX_1), capacity)


@helper
def _line_of(directory: int, table_id: int) -> Pointer:
    return pointer(directory + 8 * DIRECTORY_WIDTH * table_id, int64)


@helper
def _find_in(part: tuple, keys: Pointer, spans: Spans, rows: Pointer, fetch: tuple) -> None:
    """`frozen_spans` in one perfect hash: the table's own, or its patch's.

    Each stage prefetches for the next, so that memory is busy while the core computes.
    """
    stored_keys, all_pilots, directory, vectors = part
    num_spans, table_ids, bounds = spans
    count = num_ids(spans)

    # 1. Hash the keys. `rows` holds the hashes for now.
    for span in range(num_spans):
        own = _line_of(directory, table_ids[span])
        pilots = all_pilots + 2 * own[layout.FIRST_PILOT]
        buckets = own[layout.BUCKETS]
        salt = own[layout.SALT]
        for i in range(bounds[span], bounds[span + 1]):  # Alone, this becomes SIMD instructions.
            rows[i] = int64(mix(keys[i] + salt))
        for i in range(bounds[span], bounds[span + 1]):
            prefetch(pilots + 2 * _below(uint64(rows[i]), buckets))

    # 2. Read each key's pilot, which gives the only row that it can have.
    for span in range(num_spans):
        own = _line_of(directory, table_ids[span])
        pilots = all_pilots + 2 * own[layout.FIRST_PILOT]
        buckets = own[layout.BUCKETS]
        first = own[layout.FIRST]
        capacity = own[layout.CAPACITY]
        for i in range(bounds[span], bounds[span + 1]):
            hashed = uint64(rows[i])
            pilot = pointer(pilots, int16)[_below(hashed, buckets)]
            rows[i] = first + _place(hashed, pilot, capacity)
            prefetch(stored_keys + 8 * rows[i])
            prefetch(address_of(keys) + 8 * (count + i))  # The next chunk most likely follows.
    num_rows, row_bytes = fetch
    for i in range(smaller(num_rows, count)):
        prefetch_span(vectors + rows[i] * row_bytes, row_bytes)

    # 3. See whether that row holds the key.
    for i in range(count):
        prefetch_near(stored_keys + 8 * rows[i + NEAR])
        rows[i] |= -int64(pointer(stored_keys, int64)[rows[i]] != keys[i])
    # An empty table fills its unused rows with key 0, which a lookup of 0 has just matched.
    for span in range(num_spans):
        if _line_of(directory, table_ids[span])[layout.STORED] == 0:
            for i in range(bounds[span], bounds[span + 1]):
                rows[i] = -1


@helper
def _find_patched(
    table: RawFrozen, keys: Pointer, spans: Spans, rows: Pointer, fetch: tuple
) -> None:
    """Try the patch first: it has the keys that were trained last, which are asked for most."""
    num_spans, table_ids, bounds = spans
    # Each list is made with no branch for the processor to guess wrong.
    listed = stack(int64, CHUNK)
    listed_spans = Spans(num_spans, table_ids, stack(int64, MOST_BOUNDS))
    places = stack(int64, CHUNK)
    found = stack(int64, PADDED_CHUNK)
    listed_spans.bounds[0] = 0
    num_listed = 0
    for span in range(num_spans):
        table_id = table_ids[span]
        for i in range(bounds[span], bounds[span + 1]):
            bit = int64(uint64(keys[i] + table_id) * uint64(GOLDEN) >> uint64(table.filter_shift))
            rows[i] = _NOT_IN_PATCH
            listed[num_listed] = keys[i]
            places[num_listed] = i
            num_listed += pointer(table.filter, int8)[bit >> 3] >> (bit & 7) & 1
        listed_spans.bounds[span + 1] = num_listed
    patch = (table.patch_keys, table.patch_pilots, table.patch_directory, table.patch_vectors)
    _find_in(patch, listed, listed_spans, found, fetch)
    for j in range(num_listed):
        is_live = pointer(table.patch_states, int8)[larger(found[j], 0)] == layout.LIVE
        row = table.first_patch_row + found[j] if is_live else -1
        rows[places[j]] = row if found[j] >= 0 else _NOT_IN_PATCH

    num_listed = 0
    for span in range(num_spans):
        for i in range(bounds[span], bounds[span + 1]):
            listed[num_listed] = keys[i]
            places[num_listed] = i
            num_listed += int64(rows[i] == _NOT_IN_PATCH)
        listed_spans.bounds[span + 1] = num_listed
    own = (table.keys, table.pilots, table.directory, table.vectors)
    _find_in(own, listed, listed_spans, found, fetch)
    for j in range(num_listed):
        rows[places[j]] = found[j]


@helper
def frozen_spans(
    table: RawFrozen, keys: Pointer, spans: Spans, rows: Pointer, fetch: tuple
) -> None:
    """Fill int64 `rows` for up to CHUNK keys, or with -1. It reads NEAR values past them.

    `fetch` says how many of the first rows to prefetch, and how many bytes a row has.
    """
    if table.patch_keys:
        _find_patched(table, keys, spans, rows, fetch)
    else:
        own = (table.keys, table.pilots, table.directory, table.vectors)
        _find_in(own, keys, spans, rows, fetch)


@helper
def frozen_chunk(
    table: RawFrozen, keys: Pointer, count: int, table_id: int, rows: Pointer, fetch: tuple
) -> None:
    """`frozen_spans` for the keys of one table."""
    spans = one_span(table_id, count, stack(int64, SPANS_ROOM))
    frozen_spans(table, keys, spans, rows, fetch)


@helper
def frozen_cell(table: RawFrozen, own: int, patch: int, row: int, row_bytes: int) -> int:
    """The address of a row, in the table's `own` array or in the `patch`'s."""
    start = own if row < table.first_patch_row else patch - table.first_patch_row * row_bytes
    return start + row * row_bytes


@Kernel
def _frozen_find(task: int, tasks: int, fixed: tuple, lookup: tuple, out: int) -> None:
    table = RawFrozen(*fixed)
    ids = RawIds(*lookup)
    found = stack(int64, PADDED_CHUNK)
    first, last = task_range(task, tasks, ids.length)
    for start in range(first, last, CHUNK):
        keys = pointer(ids.keys + 8 * start, int64)
        count = smaller(CHUNK, last - start)
        frozen_chunk(table, keys, count, planned(ids, 0)[TABLE_ID], found, (0, 0))
        for i in range(count):
            pointer(out, int32)[start + i] = int64(found[i])


@Kernel
def _build(task: int, tasks: int, given: int, sizes: tuple, chosen: int, out: int) -> bool:
    (count, capacity, buckets, salt) = sizes
    keys = pointer(given, int64)
    starts = np.zeros(buckets + 1, np.int64)
    hashes = np.empty(count, np.uint64)
    for i in range(count):
        starts[_below(mix(keys[i] + salt), buckets)] += 1
    largest = 0
    for bucket in range(buckets):
        largest = larger(largest, starts[bucket])
    if largest > 64:  # keys chosen against this salt
        return False
    for bucket in range(buckets):
        starts[bucket + 1] += starts[bucket]
    for i in range(count):
        hashed = mix(keys[i] + salt)
        starts[_below(hashed, buckets)] -= 1
        hashes[starts[_below(hashed, buckets)]] = hashed

    # Large buckets go first, while there is room. Each takes the first pilot that fits.
    taken = np.zeros(capacity // 64 + 1, np.int64)
    pilots = pointer(chosen, int16)
    for size in range(largest, 0, -1):
        for bucket in range(buckets):
            if starts[bucket + 1] - starts[bucket] != size:
                continue
            pilot = placed = 0
            while placed < size:
                row = _place(hashes[starts[bucket] + placed], pilot, capacity)
                if not taken[row >> 6] >> (row & 63) & 1:
                    taken[row >> 6] |= 1 << (row & 63)
                    placed += 1
                    continue
                for j in range(placed):
                    row = _place(hashes[starts[bucket] + j], pilot, capacity)
                    taken[row >> 6] ^= 1 << (row & 63)
                pilot = pilot + 1
                placed = 0
                if pilot == 1 << 15:
                    return False
            pilots[bucket] = pilot
    for i in range(count):
        hashed = mix(keys[i] + salt)
        pointer(out, int64)[i] = _place(hashed, pilots[_below(hashed, buckets)], capacity)
    return True


def frozen_find(table: Frozen, ids: Ids, rows: Tensor) -> None:
    _frozen_find(tasks_for(rows.shape[0]), raw_frozen(table), raw_ids(ids), rows.data_ptr())


def build(keys: Tensor, capacity: int, salt: int, pilots: Tensor, rows: Tensor) -> bool:
    """Choose pilots for distinct keys, and fill in their int64 rows. False: try another salt."""
    sizes = (keys.shape[0], capacity, pilots.shape[0], salt)
    return bool(_build(1, keys.data_ptr(), sizes, pilots.data_ptr(), rows.data_ptr()))
