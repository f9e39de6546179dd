"""Lookup fused with pooling, over all slots in one launch.

A program is one warp. It owns BAGS bags and fetches IDS ids of each at a time, with IDS chosen
from the mean bag length: short bags and long ones both keep a full tile of 16-byte loads in
flight. A bag far longer than the mean is left until last, when all lanes take it together.
Bytes moved: one row an id and one output row a bag.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..layout import Blocks, Frozen, Ids, Index, dtype_name
from .frozen import frozen_rows
from .hashmap import array_of, probe
from .ids import COLUMN, POOLING, TABLE_ID, any_lane, bag_range, bag_scale, planned, unmasked
from .memory import frozen_cells, load_tile, row_cells
from .runtime import WARP, kernel, launch, programs, tile


@triton.jit
def _sum_ids(
    table: tl.tuple,
    inputs: tl.tuple,
    position: tl.tensor,
    left: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Each lane's sum over every STRIDE-th of the `left` ids from its position on."""
    stored_keys, entries, capacity, pilots, directory, vectors, table_id = table
    keys, mask, weights, rows, column = inputs
    pooled = tl.zeros([position.shape[0], COLUMNS], tl.float32)
    longest = tl.max(left, 0)
    done = 0
    while done < longest:
        at = position + done
        live = done < left
        if rows is None:
            key = tl.load(keys + at, mask=live, other=0)
            wanted = unmasked(mask, at, live)
            if pilots is None:
                row, _ = probe(entries, capacity, stored_keys, key, table_id, wanted)
            else:
                row = frozen_rows(stored_keys, pilots, directory, key, table_id, wanted)
        else:
            row = tl.load(rows + at, mask=live, other=-1)
        if pilots is None:
            source = row_cells(vectors, row, row >= 0, WIDTH, DTYPE)
        else:
            source = frozen_cells(vectors, row, WIDTH, DTYPE)
        values = load_tile(source, column, row >= 0, WIDTH, DTYPE)
        if weights is not None:
            values *= tl.load(weights + at, mask=row >= 0, other=0.0)[:, None]
        pooled += values
        done += STRIDE
    return pooled


@kernel("capacity", "length", "batch_size", "out_columns")
def _pool_kernel(
    stored_keys: tl.tensor,
    entries: tl.tensor,
    capacity: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    batch_size: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    out_columns: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    COLUMNS: tl.constexpr,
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
        table = (stored_keys, entries, capacity, pilots, directory, vectors, table_id)
        inputs = (keys, mask, weights, rows, column)
        long = (count > 16 * IDS) & (BAGS > 1)
        left = tl.where(long, 0, count) - lane % IDS
        pooled = _sum_ids(table, inputs, start + lane % IDS, left, IDS, WIDTH, DTYPE, COLUMNS)
        pooled *= bag_scale(planned(plan, slot, POOLING), count)[:, None]
        if IDS > 1:
            pooled = tl.sum(tl.reshape(pooled, [BAGS, IDS, COLUMNS]), 1)
        samples = (first + tl.arange(0, BAGS))[:, None]
        target = out + (samples * out_columns + planned(plan, slot, COLUMN)) * WIDTH + column
        tl.store(target, pooled, mask=(samples < batch_size) & (column < WIDTH))

        if BAGS > 1 and offsets is not None:
            while any_lane(long):
                leader = tl.min(tl.where(long, lane, BAGS * IDS), 0)
                own = first + leader // IDS
                low, high = bag_range(offsets, slot.to(tl.int64) * batch_size + own, length)
                rest = (high - low).to(tl.int32) - lane
                sums = _sum_ids(table, inputs, low + lane, rest, BAGS * IDS, WIDTH, DTYPE, COLUMNS)
                total = tl.sum(sums, 0)[None, :] * bag_scale(
                    planned(plan, slot, POOLING), high - low
                )
                place = out + (own * out_columns + planned(plan, slot, COLUMN)) * WIDTH + column
                tl.debug_barrier()  # other lanes stored zeros there
                tl.store(place, total, mask=column < WIDTH)
                long = long & (lane >= leader + IDS)


def _launch(finder: tuple, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    lanes, columns = tile(vectors.width, 4096 // max(vectors.dtype.itemsize, 4), WARP)
    slots = ids.plan.shape[0]
    batch_size = ids.batch_size
    mean = ids.keys.shape[0] / max(slots * batch_size, 1)
    at_once = min(lanes, 1 if mean <= 1 else 4 if mean < 24 else WARP)
    launch(
        _pool_kernel,
        (slots * programs(batch_size, lanes // at_once), programs(vectors.width, columns)),
        *finder,
        *(ids.keys, ids.plan, ids.offsets, ids.mask, ids.keys.shape[0], batch_size),
        *(ids.weights, rows, vectors.addresses, out, out.shape[1]),
        WIDTH=vectors.width,
        DTYPE=dtype_name(vectors.dtype),
        BAGS=lanes // at_once,
        IDS=at_once,
        COLUMNS=columns,
        num_warps=1,
    )


def pool(index: Index, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    finder = (index.keys.addresses, array_of(index), array_of(index).shape[0], None, None)
    _launch(finder, vectors, ids, rows, out)


def frozen_pool(table: Frozen, ids: Ids, out: Tensor) -> None:
    finder = (table.keys, None, 0, table.pilots, table.directory)
    _launch(finder, Blocks(table.vectors, table.width, table.vectors.dtype), ids, None, out)
