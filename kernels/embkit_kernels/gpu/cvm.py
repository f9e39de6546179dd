"""Pooling with show and click counters, from a matrix of rows or straight from a table.

A program is one warp. It owns BAGS bags of one slot, takes a row from each at a time, and sums in
float64. Every option is a compile-time constant. Bytes moved: one row an id, one block a position.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import HEAD_WIDTHS, Cvm, Frozen, Ids, TableRows, dtype_name
from .frozen import frozen_rows, patch_arguments, patched_cells
from .ids import COLUMN, TABLE_ID, any_lane, bag_range, lanes, planned, search
from .memory import cells, load_tile, row_cells
from .runtime import WARP, kernel, launch, programs, tile

NO_HEAD = tl.constexpr(layout.NO_HEAD)
SHOW = tl.constexpr(layout.SHOW)
SHOW_RATE = tl.constexpr(layout.SHOW_RATE)
CLICK_CONVERSION = tl.constexpr(layout.CLICK_CONVERSION)
TRUNCATE = tl.constexpr(layout.TRUNCATE)
FLOOR = tl.constexpr(layout.FLOOR)


@triton.jit
def _log(count: tl.tensor) -> tl.tensor:
    return tl.log((1 + count).to(tl.float32))


@triton.jit
def _write_head(target: tl.tensor, counts: tl.tuple, live: tl.tensor, HEAD: tl.constexpr) -> None:
    shows = _log(counts[0])
    clicks = _log(counts[1])
    if HEAD != CLICK_CONVERSION:
        tl.store(target, shows, mask=live)
        target += 1
    if HEAD != SHOW:
        tl.store(target, clicks - shows if HEAD == SHOW_RATE else clicks, mask=live)
    if HEAD >= CLICK_CONVERSION:
        tl.store(target + 1, _log(counts[2]) - clicks, mask=live)


@triton.jit
def _magnitude(
    start: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    squares = tl.zeros(live.shape, tl.float32)
    lead = tl.zeros(live.shape, tl.float32)
    for first in range(0, SIZE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        values = load_tile(start, column, live, SIZE, DTYPE)
        squares += tl.sum(tl.where(column > 0, values * values, 0.0), 1)
        lead += tl.sum(tl.where(column == 0, tl.abs(values), 0.0), 1)
    return lead + tl.sqrt_rn(squares)


@kernel("length", "batch_size", "out_columns")
def _cvm_pool_kernel(
    out: tl.tensor,
    out_columns: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    length: tl.tensor,
    batch_size: tl.tensor,
    matrix: tl.tensor,
    vectors: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    stored_keys: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    patch_keys: tl.tensor,
    patch_pilots: tl.tensor,
    patch_directory: tl.tensor,
    states: tl.tensor,
    patch_vectors: tl.tensor,
    patch_counts: tl.tensor,
    thresholds: tl.tensor,
    show_coeff: tl.tensor,
    clk_coeff: tl.tensor,
    min_magnitude: tl.tensor,
    ratio: tl.tensor,
    pad: tl.tensor,
    COUNTERS: tl.constexpr,
    HEAD: tl.constexpr,
    SKIP: tl.constexpr,
    FILTERED: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    ROUNDING: tl.constexpr,
    POSITIONS: tl.constexpr,
    CLOSE_UP: tl.constexpr,
    SPILL: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    STORED_COUNTERS: tl.constexpr,
    VALUES: tl.constexpr,
    DTYPE: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = HEAD_WIDTH + VALUES - SKIP
    tiles = tl.cdiv(batch_size, BAGS)
    slot = tl.program_id(0) // tiles
    if planned(plan, slot, TABLE_ID) >= 0:
        sample = (tl.program_id(0) % tiles).to(tl.int64) * BAGS + tl.arange(0, BAGS)
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = sample < batch_size
        leads = tl.program_id(1) == 0
        bag = slot.to(tl.int64) * batch_size + tl.minimum(sample, batch_size - 1)
        at, end = bag_range(offsets, bag, length)
        threshold = tl.load(thresholds + planned(plan, slot, COLUMN))
        blocks = out + (sample * out_columns + planned(plan, slot, COLUMN)) * (POSITIONS * BLOCK)
        for position in range(POSITIONS):
            pooled = tl.zeros([BAGS, COLUMNS], tl.float64)
            shows = tl.zeros([BAGS], tl.float64)
            clicks = tl.zeros([BAGS], tl.float64)
            conversions = tl.zeros([BAGS], tl.float64)
            survived = tl.zeros([BAGS], tl.int1)
            live = inside & (at < end)
            while any_lane(live):
                if pilots is not None:
                    key = tl.load(keys + at, mask=live, other=0)
                    table_id = planned(plan, slot, TABLE_ID)
                    index = (stored_keys, pilots, directory)
                    patch = (patch_keys, patch_pilots, patch_directory, states)
                    row, is_patched = frozen_rows(index, patch, key, table_id, live)
                    stored = row >= 0
                    own = patched_cells(
                        counts, patch_counts, row, is_patched, STORED_COUNTERS, "float32"
                    )
                    start = patched_cells(vectors, patch_vectors, row, is_patched, VALUES, DTYPE)
                elif matrix is None:
                    row = tl.load(rows + at, mask=live, other=-1)
                    stored = row >= 0
                    own = cells(counts, row, stored, STORED_COUNTERS, tl.float64)
                    start = row_cells(vectors, row, stored, VALUES, DTYPE)
                else:
                    stored = live
                    own = matrix + at * (COUNTERS + VALUES)
                    start = own + COUNTERS
                show = tl.load(own, mask=stored, other=0.0).to(tl.float32)
                click = tl.load(own + 1, mask=stored, other=0.0).to(tl.float32)
                # Fetched alongside the counters: waiting for the filter would double the latency.
                values = load_tile(start, column, stored, VALUES, DTYPE)
                keep = live
                if FILTERED:
                    keep &= (show_coeff * (show - click) + clk_coeff * click < threshold) == 0
                if MAGNITUDE > 0:
                    keep &= (
                        _magnitude(start, stored, MAGNITUDE, DTYPE, COLUMNS) < min_magnitude
                    ) == 0
                if ROUNDING == TRUNCATE:
                    values = values * ratio + 0.5
                    values = tl.where(values < 0, tl.ceil(values), tl.floor(values))
                elif ROUNDING == FLOOR:
                    values = tl.floor(values * ratio + 0.5)
                pooled += tl.where(keep[:, None], values, 0.0)
                shows = shows + tl.where(keep, show, 0.0)
                clicks = clicks + tl.where(keep, click, 0.0)
                if COUNTERS == 3:
                    conversions += tl.load(own + 2, mask=stored & keep, other=0.0).to(tl.float32)
                survived |= keep
                placed = keep if CLOSE_UP else live
                if places is not None:
                    tl.store(places + at, tl.where(placed, position, -1), mask=live & leads)
                at += live.to(tl.int64)
                live &= (at < end) & ((placed == 0) | ((position == POSITIONS - 1) & SPILL))

            padding = tl.where(survived, 0.0, pad)
            target = blocks + position * BLOCK
            if HEAD != NO_HEAD:
                totals = (shows + padding, clicks + padding, conversions + padding)
                _write_head(target, totals, inside & leads, HEAD)
            result = (pooled * (1.0 / tl.cast(ratio, tl.float64))).to(tl.float32) + padding[:, None]
            wanted = inside[:, None] & (column < VALUES)
            if SKIP > 0:
                wanted &= column >= SKIP
            tl.store(target[:, None] + (HEAD_WIDTH - SKIP) + column, result, mask=wanted)
        if places is not None:
            while any_lane(inside & (at < end)):
                tl.store(places + at, -1, mask=inside & (at < end) & leads)
                at += 1


@kernel("length", "slots", "batch_size", "columns")
def _cvm_spread_kernel(
    out: tl.tensor,
    upstream: tl.tensor,
    counts: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    columns: tl.tensor,
    COUNTERS: tl.constexpr,
    LEAD: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = lanes(ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bag = search(offsets, position, slots.to(tl.int64) * batch_size, 1)
    slot = bag // batch_size
    sample = bag - slot * batch_size
    place = tl.zeros([ROWS], tl.int32)
    if places is not None:
        place = tl.load(places + position, mask=position < length, other=-1)
    block = (sample * columns + planned(plan, slot, COLUMN)) * POSITIONS + place
    source = upstream + block[:, None] * (HEAD_WIDTH + ROW - LEAD) + (HEAD_WIDTH - LEAD) + column
    live = (position < length)[:, None] & (column < ROW)
    values = tl.load(source, mask=live & (place >= 0)[:, None] & (column >= LEAD), other=0.0)
    if counts is not None:
        own = counts + sample[:, None] * COUNTERS + column
        values += tl.load(own, mask=live & (column < COUNTERS), other=0.0)
    tl.store(out + position[:, None] * ROW + column, values, mask=live)


def cvm_pool(
    source: Tensor | TableRows | Frozen, ids: Ids, how: Cvm, thresholds: Tensor, out: Tensor
) -> bool:
    where: tuple[Tensor | None, ...]
    finder: tuple[Tensor | None, ...] = (None,) * 10
    if isinstance(source, Tensor):
        where = (source, None, None, None)
        stored = how.counters
        values = source.shape[1] - how.counters
        dtype = source.dtype
    elif isinstance(source, Frozen):
        assert source.counts is not None
        where = (None, source.vectors, source.counts, None)
        finder = (ids.keys, *source[:3], *patch_arguments(source.patch))
        values = source.width
        dtype = source.vectors.dtype
        stored = source.counts.shape[1]
    else:
        where = (None, source.vectors.addresses, source.counts.addresses, source.rows)
        values = source.vectors.width
        dtype = source.vectors.dtype
        stored = source.counts.width
    options: dict[str, Any] = {name.upper(): how[i] for i, name in enumerate(how._fields[:9])}
    bags, columns = tile(values, 256, WARP)
    launch(
        _cvm_pool_kernel,
        (ids.plan.shape[0] * programs(ids.batch_size, bags), programs(values, columns)),
        *(out, out.shape[1], ids.plan, ids.offsets, ids.places, ids.keys.shape[0], ids.batch_size),
        *(*where, *finder, thresholds, *how[9:]),
        **options,
        HEAD_WIDTH=HEAD_WIDTHS[how.head],
        STORED_COUNTERS=stored,
        VALUES=values,
        DTYPE=dtype_name(dtype),
        BAGS=bags,
        COLUMNS=columns,
        num_warps=1,
        enable_fp_fusion=False,  # scores and quantising must round as on the CPU
    )
    return False  # Learning anything of the offsets would stall.


def cvm_spread(ids: Ids, how: Cvm, upstream: Tensor, counts: Tensor | None, out: Tensor) -> None:
    each, columns = tile(out.shape[1], 2048, 128)
    launch(
        _cvm_spread_kernel,
        (programs(out.shape[0], each), programs(out.shape[1], columns)),
        *(out, upstream, counts, ids.plan, ids.offsets, ids.places),
        *(out.shape[0], ids.plan.shape[0], ids.batch_size, upstream.shape[1]),
        COUNTERS=how.counters,
        LEAD=how.counters + how.skip,
        HEAD_WIDTH=HEAD_WIDTHS[how.head],
        POSITIONS=how.positions,
        ROW=out.shape[1],
        ROWS=each,
        COLUMNS=columns,
        num_warps=4,
    )
