"""Initialising and copying rows. A program owns a tile of rows by columns."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Blocks, FirstValues, Index, dtype_name
from .hashing import GOLDEN, mix
from .ids import lanes
from .memory import cells, row_cells, store_rows
from .runtime import kernel, launch, programs, tile

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def init_tile(
    table: tl.tuple,
    row: tl.tensor,
    START: tl.constexpr,
    STOP: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write these rows' first values, from column START up to STOP."""
    stored_keys, stored_table_ids, seeds, vectors, unit = table
    if tl.max(row, 0) >= 0:
        live = row >= 0
        key = tl.load(cells(stored_keys, row, live, 1, tl.int64), mask=live, other=0)
        table_id = tl.load(cells(stored_table_ids, row, live, 1, tl.int16), mask=live, other=1) - 1
        stream = mix(key ^ tl.load(seeds + table_id))
        start = row_cells(vectors, row, live, WIDTH, DTYPE)
        for first in range(START, STOP, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            bits = (mix(stream[:, None] + (column + 1).to(tl.uint64) * GOLDEN) >> 40).to(tl.int32)
            values = (2 * bits + 1 - (1 << 24)).to(tl.float32) * unit
            store_rows(start[:, None] + column, values, live[:, None] & (column < STOP), DTYPE)


@kernel("count")
def _init_rows_kernel(
    rows: tl.tensor,
    count: tl.tensor,
    stored_keys: tl.tensor,
    stored_table_ids: tl.tensor,
    seeds: tl.tensor,
    vectors: tl.tensor,
    unit: tl.tensor,
    START: tl.constexpr,
    STOP: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = lanes(ROWS)
    row = tl.load(rows + position, mask=position < count, other=-1)
    table = (stored_keys, stored_table_ids, seeds, vectors, unit)
    init_tile(table, row, START, STOP, WIDTH, DTYPE, COLUMNS)


@kernel("count")
def _copy_rows_kernel(
    rows: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    dense: tl.tensor,
    WRITE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = lanes(ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.load(rows + position, mask=position < count, other=-1)
    stored = cells(blocks, row, row >= 0, WIDTH, dense.dtype.element_ty)[:, None] + column
    outside = dense + position[:, None] * WIDTH + column
    live = (row >= 0)[:, None] & (column < WIDTH)
    if WRITE:
        tl.store(stored, tl.load(outside, mask=live, other=0), mask=live)
    else:
        inside = (position < count)[:, None] & (column < WIDTH)
        tl.store(outside, tl.load(stored, mask=live, other=0), mask=inside)


def init_arguments(index: Index, first: FirstValues) -> tuple:
    """The last arguments of a kernel that calls `init_tile`."""
    columns = (index.keys.addresses, index.table_ids.addresses)
    return (*columns, first.seeds, first.vectors.addresses, first.scale / (1 << 24))


def init_options(first: FirstValues) -> dict[str, Any]:
    """Its constants."""
    each, columns = tile(first.vectors.width, 1024, 128)
    return {
        "START": first.part.start,
        "STOP": first.part.stop,
        "WIDTH": first.vectors.width,
        "DTYPE": dtype_name(first.vectors.dtype),
        "ROWS": each,
        "COLUMNS": columns,
    }


def init_rows(index: Index, rows: Tensor, first: FirstValues) -> None:
    options = init_options(first)
    grid = (programs(rows.shape[0], options["ROWS"]),)
    launch(_init_rows_kernel, grid, rows, rows.shape[0], *init_arguments(index, first), **options)


def _copy(column: Blocks, rows: Tensor, dense: Tensor, write: bool) -> None:
    each, columns = tile(column.width, 2048, 256)
    launch(
        _copy_rows_kernel,
        (programs(rows.shape[0], each), programs(column.width, columns)),
        *(rows, rows.shape[0], column.addresses, dense.view(_BITS[column.dtype.itemsize])),
        WRITE=write,
        WIDTH=column.width,
        ROWS=each,
        COLUMNS=columns,
        num_warps=4,
    )


def read_rows(column: Blocks, rows: Tensor, out: Tensor) -> None:
    _copy(column, rows, out, write=False)


def write_rows(column: Blocks, rows: Tensor, values: Tensor) -> None:
    _copy(column, rows, values, write=True)
