"""Lookup fused with pooling, over all slots.

A task owns a range of bags. It resolves a chunk of ids to row addresses (`spans.py` says where a
chunk ends), then sums each bag in registers while it prefetches later rows.
Bytes moved: one row an id and one output row a bag.
"""

from typing import Any, NamedTuple

from numba import float32, int32, int64
from torch import Tensor

from ..layout import COLUMN, POOLING, SUM, TABLE_ID, Blocks, Frozen, Ids, Index
from ..workspace import prepare_output
from .buckets import CHUNK, find_chunk
from .compiling import helper
from .frozen import RawFrozen, frozen_cell, frozen_spans, raw_frozen
from .hashmap import entries_of
from .ids import (
    RawIds,
    at_most_one_each,
    bag_range_of_task,
    bag_scale,
    bag_start,
    is_masked,
    planned,
    raw_ids,
    unclamped_start,
)
from .memory import (
    CACHE_LINE,
    NEAR,
    Pointer,
    cell,
    fence,
    keep_branch,
    larger,
    pointer,
    prefetch_near,
    prefetch_span,
    prefetch_span_to_write,
    shifted,
    smaller,
    stack,
)
from .runtime import Kernel, address, tasks_for
from .simd import (
    Kind,
    float_bytes,
    kind_of,
    load_row,
    row_bytes,
    scratch,
    store,
    store_double,
    stream,
    zeros,
)
from .spans import SPANS_ROOM, num_ids, spans_from

_OUTPUTS_AHEAD = 24
_ROWS_AHEAD = 160
# `_prefetch_after` reads past a chunk's end, and an empty bag may lie just after its last id.
# Prefetching a meaningless address does no harm.
_PADDED_CHUNK = CHUNK + 1 + max(_ROWS_AHEAD, NEAR)
_TOO_LARGE_TO_CACHE = 2 << 20  # An output of so many bytes does not fit in L2.


class _SingleBags(NamedTuple):
    """A chunk of bags that have one id at most."""

    addresses: Pointer
    start: int  # The position of the first id.
    offsets: int  # The address of the first bag's offset, or 0 if no bag is empty.
    blank: int


# Each of these two fills `addresses` with those of the rows of the ids from `start` on.
# An absent key gets `blank`. They prefetch the first rows, and `_prefetch_after` does the rest.
@helper
def _locate_training(
    kind: Kind, source: tuple, ids: RawIds, chunk: tuple, addresses: Pointer
) -> None:
    vectors, directory, known_rows = source
    start, spans, blank = chunk
    count = num_ids(spans)
    rows = pointer(known_rows + 4 * start, int32)
    if not known_rows:
        rows = stack(int32, CHUNK)
        for span in range(spans.length):
            first = spans.bounds[span]
            keys = pointer(ids.keys + 8 * (start + first), int64)
            size = spans.bounds[span + 1] - first
            find_chunk(directory, keys, size, spans.table_ids[span], shifted(rows, first))
    for i in range(count):
        addresses[i] = cell(vectors, rows[i], row_bytes(kind)) if rows[i] >= 0 else blank
    for i in range(smaller(_ROWS_AHEAD, count)):
        prefetch_span(addresses[i], row_bytes(kind))


@helper
def _locate_frozen(
    kind: Kind, source: tuple, ids: RawIds, chunk: tuple, addresses: Pointer
) -> None:
    table = RawFrozen(*source)
    start, spans, blank = chunk
    keys = pointer(ids.keys + 8 * start, int64)
    frozen_spans(table, keys, spans, addresses, (_ROWS_AHEAD, row_bytes(kind)))
    for i in range(num_ids(spans)):
        row = addresses[i]  # `frozen_spans` has left row numbers there.
        place = frozen_cell(table, table.vectors, table.patch_vectors, row, row_bytes(kind))
        addresses[i] = place if row >= 0 else blank


# From here on, `addresses[i]` is for the id at position i of the whole lookup.
@helper
def _prefetch_after(kind: Kind, addresses: Pointer, i: int) -> None:
    """Call this with each row that is read, so that memory works while the core does."""
    prefetch_span(addresses[i + _ROWS_AHEAD], row_bytes(kind))
    prefetch_near(addresses[i + NEAR])


@helper
def _sum(kind: Kind, pooled: Any, addresses: Pointer, part: tuple, weights: int, blank: int) -> Any:
    """The unweighted loop has no branch, and is worth keeping to a handful of instructions."""
    i, stop = part
    while weights and i < stop:
        _prefetch_after(kind, addresses, i)
        if addresses[i] != blank:  # An absent key adds nothing, even with an infinite weight.
            pooled = pooled + load_row(kind, addresses[i]) * pointer(weights, float32)[i]
        i += 1
    while i < stop:
        _prefetch_after(kind, addresses, i)
        pooled = pooled + load_row(kind, addresses[i])
        i += 1
        keep_branch()
    return pooled


@helper
def _only_row(kind: Kind, bags: _SingleBags, j: int) -> Any:
    """Bag j's row. It is added to zero, as any sum is."""
    addresses, start, offsets, blank = bags
    if offsets:
        i = pointer(offsets, int64)[j]
        length = pointer(offsets, int64)[j + 1] - i
        # A branch would be unpredictable. So an empty bag reads any address, and cancels it.
        address = blank + (addresses[i] - blank) * length
    else:
        i = start + j
        address = addresses[i]
    _prefetch_after(kind, addresses, i)
    return zeros(kind) + load_row(kind, address)


@helper
def _copy_out(kind: Kind, bags: _SingleBags, num_bags: int, output: tuple, is_large: bool) -> None:
    target, stride = output
    size = float_bytes(kind)
    # An ordinary store first fetches the line that it overwrites, which here takes as long as
    # fetching the rows. A store past the caches does not.
    if is_large and size % CACHE_LINE == 0 and target % CACHE_LINE == 0:
        for j in range(num_bags):
            stream(kind, target + j * stride, _only_row(kind, bags, j))
        return
    for j in range(num_bags):
        prefetch_span_to_write(target + (j + _OUTPUTS_AHEAD) * stride, size)
        store(kind, target + j * stride, _only_row(kind, bags, j))


def _pool(
    task: int, tasks: int, kind: Kind, source: tuple, lookup: tuple, out: int, columns: int
) -> None:
    ids = RawIds(*lookup)
    room = stack(int64, SPANS_ROOM)
    # The addresses of the rows of the ids from `located_start` up to `located_stop`.
    located = stack(int64, _PADDED_CHUNK)
    located_start = located_stop = 0
    blank = scratch(kind)  # An absent or masked id reads this row of zeros.
    store_double(kind, blank, zeros(kind))  # As float64, it is long enough for any dtype.
    first, last = bag_range_of_task(ids, task, tasks)
    size = float_bytes(kind)
    stride = columns * size
    is_large = ids.batch_size * stride >= _TOO_LARGE_TO_CACHE
    for slot in range(first // ids.batch_size, -(-last // ids.batch_size)):
        plan = planned(ids, slot)
        if plan[TABLE_ID] < 0:
            continue
        pooling = plan[POOLING]
        bag = larger(first, slot * ids.batch_size)
        last_bag = smaller(last, (slot + 1) * ids.batch_size)
        target = out + (bag - slot * ids.batch_size) * stride + plan[COLUMN] * size
        i = bag_begin = bag_start(ids, bag)
        stop = larger(bag_start(ids, last_bag), i)
        is_copying = not ids.weights and at_most_one_each(ids, bag, last_bag - bag, i, stop)
        pooled = zeros(kind)
        while bag < last_bag:
            # A chunk is so many bags when copying, and so many ids when summing.
            num_bags = smaller(CHUNK, last_bag - bag)
            chunk_stop = bag_start(ids, bag + num_bags) if is_copying else smaller(i + CHUNK, stop)
            if i < located_start or chunk_stop > located_stop:  # Bad offsets may go backwards.
                spans = spans_from(ids, slot, i, chunk_stop, bag_start(ids, last), room)
                locate(kind, source, ids, (i, spans, blank), located)  # type: ignore[name-defined]  # noqa: F821
                for j in range(num_ids(spans) if ids.mask else 0):
                    located[j] = blank if is_masked(ids, i + j) else located[j]
                located_start = i
                located_stop = i + num_ids(spans)
            addresses = shifted(located, -located_start)

            if is_copying:
                offsets = ids.offsets + 8 * bag if chunk_stop - i < num_bags else 0
                bags = _SingleBags(addresses, i, offsets, blank)
                _copy_out(kind, bags, num_bags, (target, stride), is_large)
                target += num_bags * stride
                i = chunk_stop
                bag += num_bags
                continue

            while bag < last_bag:
                end = smaller(unclamped_start(ids, bag + 1), stop)
                end_in_chunk = smaller(end, chunk_stop)
                pooled = _sum(kind, pooled, addresses, (i, end_in_chunk), ids.weights, blank)
                i = larger(i, end_in_chunk)
                if i < end:  # The bag goes on in the next chunk.
                    break
                prefetch_span_to_write(target + _OUTPUTS_AHEAD * stride, size)
                if pooling != SUM:
                    pooled = pooled * bag_scale(pooling, i - bag_begin)
                store(kind, target, pooled)
                pooled = zeros(kind)
                bag_begin = i
                bag += 1
                target += stride
    fence()  # For the rows that were streamed.


# A kernel for each source of rows, so that a program compiles only those that it uses.
_pool_training = Kernel(_pool, locate=_locate_training)
_pool_frozen = Kernel(_pool, locate=_locate_frozen)


def _launch(kernel: Kernel, kind: Kind, source: tuple, ids: Ids, out: Tensor) -> None:
    batch_size, columns, width = out.shape
    if batch_size:
        prepare_output(out)
        tasks = tasks_for(max(ids.keys.numel(), batch_size * columns), width)
        kernel(tasks, kind, source, raw_ids(ids), out.data_ptr(), columns)


def pool(index: Index, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    source = (vectors.addresses.data_ptr(), entries_of(index).directory, address(rows))
    _launch(_pool_training, kind_of(vectors.width, vectors.dtype), source, ids, out)


def frozen_pool(table: Frozen, ids: Ids, out: Tensor) -> None:
    _launch(_pool_frozen, kind_of(table.width, table.vectors.dtype), raw_frozen(table), ids, out)
