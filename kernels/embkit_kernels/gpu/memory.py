"""Addresses in columns, and rows of any storage dtype as float32."""

import triton
import triton.language as tl

from .. import layout

BLOCK_SHIFT = tl.constexpr(layout.BLOCK_SHIFT)
BLOCK_ROWS = tl.constexpr(layout.BLOCK_ROWS)


@triton.jit
def cells(
    blocks: tl.tensor, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Pointers to the start of each live row."""
    block = tl.load(blocks + (row >> BLOCK_SHIFT), mask=live, other=0).to(tl.pointer_type(TYPE))
    # Without the hint, rows behind a loaded address would move 4 bytes at a time.
    return tl.multiple_of(block, 16) + (row & (BLOCK_ROWS - 1)).to(tl.int64) * WIDTH


@triton.jit
def row_cells(
    blocks: tl.tensor, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`cells` for vectors. bfloat16 is handled as bits, which the interpreter gets right too."""
    if DTYPE == "float32":
        start = cells(blocks, row, live, WIDTH, tl.float32)
    elif DTYPE == "float16":
        start = cells(blocks, row, live, WIDTH, tl.float16)
    elif DTYPE == "bfloat16":
        start = cells(blocks, row, live, WIDTH, tl.uint16)
    else:
        start = cells(blocks, row, live, WIDTH, tl.float64)
    return start


@triton.jit
def frozen_cells(
    vectors: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`row_cells` in one contiguous array. An int8 row's scale lies just before its values."""
    if DTYPE == "int8":
        start = vectors + row.to(tl.int64) * (4 + (WIDTH + 3) // 4 * 4) + 4
    elif DTYPE == "bfloat16":
        start = vectors.to(tl.pointer_type(tl.uint16)) + row.to(tl.int64) * WIDTH
    else:
        start = vectors + row.to(tl.int64) * WIDTH
    return start


@triton.jit
def load_tile(
    start: tl.tensor, column: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Columns below WIDTH of the live rows, dequantised."""
    values = load_rows(start[:, None] + column, live[:, None] & (column < WIDTH), DTYPE)
    if DTYPE == "int8":
        scales = (start[:, None] - 4).to(tl.pointer_type(tl.float32))
        values *= tl.load(scales + 0 * column, mask=live[:, None] & (column < WIDTH), other=0.0)
    return values


@triton.jit
def load_rows(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers, mask=mask, other=0)
    if DTYPE == "bfloat16":
        stored = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def store_rows(
    pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr
) -> None:
    if DTYPE == "bfloat16":
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(pointers, tl.where(values == values, rounded, 0x7FC0).to(tl.uint16), mask=mask)
    else:
        tl.store(pointers, values, mask=mask)
