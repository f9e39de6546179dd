"""Lookup fused with pooling, over all slots in one launch.

A program is one warp. It owns BAGS bags and fetches IDS ids of each at a time, with IDS chosen
from the mean bag length: short bags and long ones both keep a full tile of 16-byte loads in
flight. A bag far longer than the mean is left until last, when all lanes take it together.

In a large ragged lookup, an earlier launch shares the longest bags among many programs. It cuts the
ids into *spans* of equal length, and sums each span that lies wholly within one bag.

Bytes moved: one row an id and one output row a bag.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..layout import Blocks, Frozen, Ids, Index, dtype_name
from .frozen import frozen_rows, patch_arguments, patched_cells
from .hashmap import array_of, probe
from .ids import (
    COLUMN,
    POOLING,
    TABLE_ID,
    any_lane,
    bag_range,
    bag_scale,
    planned,
    search,
    unmasked,
)
from .memory import load_tile, row_cells
from .runtime import WARP, kernel, launch, programs, tile

SPAN = 512
SPANS_FROM = 1 << 14  # With fewer ids than this, one warp is soon done even if it gets them all.


@triton.jit
def _sum_ids(
    table: tl.tuple,
    inputs: tl.tuple,
    position: tl.tensor,
    left: tl.tensor,
    gap: tl.tuple,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Each lane's sum over every STRIDE-th of the `left` ids from its position on.

    `gap` is None, or the start and end of the ids to step over, as their spans are summed already.
    """
    stored_keys, entries, capacity, pilots, directory, patch, vectors, table_id = table
    patch_keys, patch_pilots, patch_directory, states, patch_vectors = patch
    keys, mask, weights, rows, column = inputs
    pooled = tl.zeros([position.shape[0], COLUMNS], tl.float32)
    longest = tl.max(left, 0)
    done = 0
    while done < longest:
        at = position + done
        if gap is not None:
            gap_start, gap_end = gap
            at = tl.where(at < gap_start, at, at + (gap_end - gap_start))
        live = done < left
        if rows is None:
            key = tl.load(keys + at, mask=live, other=0)
            wanted = unmasked(mask, at, live)
            if pilots is None:
                row, _ = probe(entries, capacity, stored_keys, key, table_id, wanted)
            else:
                index = (stored_keys, pilots, directory)
                patch_index = (patch_keys, patch_pilots, patch_directory, states)
                row, is_patched = frozen_rows(index, patch_index, key, table_id, wanted)
        else:
            row = tl.load(rows + at, mask=live, other=-1)
        if pilots is None:
            source = row_cells(vectors, row, row >= 0, WIDTH, DTYPE)
        else:
            source = patched_cells(vectors, patch_vectors, row, is_patched, WIDTH, DTYPE)
        values = load_tile(source, column, row >= 0, WIDTH, DTYPE)
        if weights is not None:
            values *= tl.load(weights + at, mask=row >= 0, other=0.0)[:, None]
        pooled += values
        done += STRIDE
    return pooled


@triton.jit
def _sum_long_bag(
    table: tl.tuple,
    inputs: tl.tuple,
    span_sums: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """One bag's sum, as a row. Whole spans of it are taken from `span_sums`, if there are any."""
    lane = tl.arange(0, LANES)
    left = (end - start).to(tl.int32) - lane
    if span_sums is None:
        sums = _sum_ids(table, inputs, start + lane, left, None, LANES, WIDTH, DTYPE, COLUMNS)
    else:
        first = tl.cdiv(start, SPAN)
        stop = tl.maximum(end // SPAN, first)
        left -= ((stop - first) * SPAN).to(tl.int32)
        gap = (first * SPAN, stop * SPAN)
        sums = _sum_ids(table, inputs, start + lane, left, gap, LANES, WIDTH, DTYPE, COLUMNS)
        _keys, _mask, _weights, _rows, column = inputs
        while first < stop:
            span = (first + lane)[:, None]
            wanted = (span < stop) & (column < WIDTH)
            sums += tl.load(span_sums + span * WIDTH + column, mask=wanted, other=0.0)
            first += LANES
    return tl.sum(sums, 0)[None, :]


@kernel("capacity", "length", "batch_size", "bags")
def _sum_spans_kernel(
    stored_keys: tl.tensor,
    entries: tl.tensor,
    capacity: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    patch_keys: tl.tensor,
    patch_pilots: tl.tensor,
    patch_directory: tl.tensor,
    states: tl.tensor,
    patch_vectors: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    batch_size: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    span_sums: tl.tensor,
    bags: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    span = tl.program_id(0).to(tl.int64)
    first = span * SPAN
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bag = search(offsets, first, bags, 1)
    _, end = bag_range(offsets, bag, length)
    table_id = planned(plan, bag // batch_size, TABLE_ID)
    total = tl.zeros([1, COLUMNS], tl.float32)
    if (end >= first + SPAN) & (table_id >= 0):
        patch = (patch_keys, patch_pilots, patch_directory, states, patch_vectors)
        table = (stored_keys, entries, capacity, pilots, directory, patch, vectors, table_id)
        inputs = (keys, mask, weights, rows, column)
        total = _sum_long_bag(
            table, inputs, None, first, first + SPAN, WIDTH, DTYPE, LANES, COLUMNS, SPAN
        )
    tl.store(span_sums + span * WIDTH + column, total, mask=column < WIDTH)


@kernel("capacity", "length", "batch_size", "out_columns")
def _pool_kernel(
    stored_keys: tl.tensor,
    entries: tl.tensor,
    capacity: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    patch_keys: tl.tensor,
    patch_pilots: tl.tensor,
    patch_directory: tl.tensor,
    states: tl.tensor,
    patch_vectors: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    batch_size: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    span_sums: tl.tensor,
    out: tl.tensor,
    out_columns: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    # Neighbouring programs take neighbouring samples of one slot, and share its hot rows in cache.
    tiles = tl.cdiv(batch_size, BAGS)
    slot = tl.program_id(0) // tiles
    first = (tl.program_id(0) % tiles).to(tl.int64) * BAGS
    table_id = planned(plan, slot, TABLE_ID)
    if table_id >= 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        lane = tl.arange(0, BAGS * IDS)
        sample = first + lane // IDS
        bag = slot.to(tl.int64) * batch_size + tl.minimum(sample, batch_size - 1)
        start, end = bag_range(offsets, bag, length)
        count = tl.where(sample < batch_size, end - start, 0).to(tl.int32)
        patch = (patch_keys, patch_pilots, patch_directory, states, patch_vectors)
        table = (stored_keys, entries, capacity, pilots, directory, patch, vectors, table_id)
        inputs = (keys, mask, weights, rows, column)
        LONG_BAGS_LAST: tl.constexpr = offsets is not None and (BAGS > 1 or span_sums is not None)
        long = (count > 16 * IDS) & LONG_BAGS_LAST
        left = tl.where(long, 0, count) - lane % IDS
        position = start + lane % IDS
        pooled = _sum_ids(table, inputs, position, left, None, IDS, WIDTH, DTYPE, COLUMNS)
        pooled *= bag_scale(planned(plan, slot, POOLING), count)[:, None]
        if IDS > 1:
            pooled = tl.sum(tl.reshape(pooled, [BAGS, IDS, COLUMNS]), 1)
        samples = (first + tl.arange(0, BAGS))[:, None]
        target = out + (samples * out_columns + planned(plan, slot, COLUMN)) * WIDTH + column
        tl.store(target, pooled, mask=(samples < batch_size) & (column < WIDTH))

        if LONG_BAGS_LAST:
            while any_lane(long):
                leader = tl.min(tl.where(long, lane, BAGS * IDS), 0)
                own = first + leader // IDS
                low, high = bag_range(offsets, slot.to(tl.int64) * batch_size + own, length)
                total = _sum_long_bag(
                    table, inputs, span_sums, low, high, WIDTH, DTYPE, BAGS * IDS, COLUMNS, SPAN
                )
                total *= bag_scale(planned(plan, slot, POOLING), high - low)
                place = out + (own * out_columns + planned(plan, slot, COLUMN)) * WIDTH + column
                tl.debug_barrier()  # other lanes stored zeros there
                tl.store(place, total, mask=column < WIDTH)
                long = long & (lane >= leader + IDS)


def _launch(finder: tuple, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    width = vectors.width
    lanes, columns = tile(width, 4096 // max(vectors.dtype.itemsize, 4), WARP)
    length = ids.keys.shape[0]
    slots = ids.plan.shape[0]
    batch_size = ids.batch_size
    bags = slots * batch_size
    lookup = (ids.keys, ids.plan, ids.offsets, ids.mask, length, batch_size, ids.weights)
    arguments: tuple = (*finder, *lookup, rows, vectors.addresses)
    dtype = dtype_name(vectors.dtype)
    options: dict = {"WIDTH": width, "DTYPE": dtype, "COLUMNS": columns, "SPAN": SPAN}

    # The host cannot see the bags' lengths. As many ids as bags all but always means one in each.
    span_sums = None
    if length >= SPANS_FROM and length != bags:
        span_sums = out.new_empty(length // SPAN, width)
        grid = (length // SPAN, programs(width, columns))
        launch(
            _sum_spans_kernel,
            grid,
            *arguments,
            span_sums,
            bags,
            LANES=lanes,
            num_warps=1,
            **options,
        )

    mean = length / max(bags, 1)
    at_once = min(lanes, 1 if mean <= 1 else 4 if mean < 24 else WARP)
    launch(
        _pool_kernel,
        (slots * programs(batch_size, lanes // at_once), programs(width, columns)),
        *arguments,
        *(span_sums, out, out.shape[1]),
        BAGS=lanes // at_once,
        IDS=at_once,
        num_warps=1,
        **options,
    )


def pool(index: Index, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    finder = (index.keys.addresses, array_of(index), array_of(index).shape[0], None, None)
    _launch((*finder, *patch_arguments(None)[:5]), vectors, ids, rows, out)


def frozen_pool(table: Frozen, ids: Ids, out: Tensor) -> None:
    finder = (table.keys, None, 0, table.pilots, table.directory, *patch_arguments(table.patch)[:5])
    _launch(finder, Blocks(table.vectors, table.width, table.vectors.dtype), ids, None, out)
