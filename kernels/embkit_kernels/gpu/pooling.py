"""Lookup fused with pooling, over all slots in one launch.

A program is one warp. It owns BAGS bags and fetches IDS ids of each at a time, with IDS chosen
from the mean bag length: short bags and long ones both keep a full tile of 16-byte loads in
flight. Bytes moved: one row an id and one output row a bag.
"""

import triton.language as tl
from torch import Tensor

from ..layout import Blocks, Frozen, Ids, Index, dtype_name
from .frozen import frozen_rows
from .hashmap import probe
from .ids import COLUMN, POOLING, SPACE, bag_range, bag_scale, planned, unmasked
from .memory import frozen_cells, load_tile, row_cells
from .runtime import WARP, kernel, launch, programs, tile


@kernel("capacity", "length", "batch_size", "out_columns")
def _pool_kernel(
    stored_keys: tl.tensor,
    entries: tl.tensor,
    capacity: tl.tensor,
    pilots: tl.tensor,
    spaces: tl.tensor,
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
    slot, first = tl.program_id(0) // tiles, (tl.program_id(0) % tiles).to(tl.int64) * BAGS
    space = planned(plan, slot, SPACE)
    if space >= 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        lane = tl.arange(0, BAGS * IDS)
        sample = first + lane // IDS
        bag = slot.to(tl.int64) * batch_size + tl.minimum(sample, batch_size - 1)
        start, end = bag_range(offsets, bag, length)
        count = tl.where(sample < batch_size, end - start, 0).to(tl.int32)
        longest = tl.max(count, 0)
        pooled = tl.zeros([BAGS * IDS, COLUMNS], tl.float32)
        done = 0
        while done < longest:
            position = start + done + lane % IDS
            live = done + lane % IDS < count
            if rows is None:
                key = tl.load(keys + position, mask=live, other=0)
                wanted = unmasked(mask, position, live)
                if pilots is None:
                    row, _ = probe(entries, capacity, stored_keys, key, space, wanted)
                else:
                    row = frozen_rows(stored_keys, pilots, spaces, key, space, wanted)
            else:
                row = tl.load(rows + position, mask=live, other=-1)
            if pilots is None:
                source = row_cells(vectors, row, row >= 0, WIDTH, DTYPE)
            else:
                source = frozen_cells(vectors, row, WIDTH, DTYPE)
            values = load_tile(source, column, row >= 0, WIDTH, DTYPE)
            if weights is not None:
                values *= tl.load(weights + position, mask=row >= 0, other=0.0)[:, None]
            pooled += values
            done += IDS
        pooled *= bag_scale(planned(plan, slot, POOLING), count)[:, None]
        if IDS > 1:
            pooled = tl.sum(tl.reshape(pooled, [BAGS, IDS, COLUMNS]), 1)
        samples = (first + tl.arange(0, BAGS))[:, None]
        target = out + (samples * out_columns + planned(plan, slot, COLUMN)) * WIDTH + column
        tl.store(target, pooled, mask=(samples < batch_size) & (column < WIDTH))


def _launch(finder: tuple, vectors: Blocks, ids: Ids, rows: Tensor | None, out: Tensor) -> None:
    lanes, columns = tile(vectors.width, 4096 // max(vectors.dtype.itemsize, 4), WARP)
    slots, batch_size = ids.plan.shape[0], ids.batch_size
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
    finder = (index.keys.addresses, index.entries, index.entries.shape[0], None, None)
    _launch(finder, vectors, ids, rows, out)


def frozen_pool(table: Frozen, ids: Ids, out: Tensor) -> None:
    finder = (table.keys, None, 0, table.pilots, table.spaces)
    _launch(finder, Blocks(table.vectors, table.width, table.vectors.dtype), ids, None, out)
