"""The backward pass of pooling, over ids that `grouping.py` has listed by row.

One launch sums the pieces of the rows that have many ids, a block to a piece. In the next, a
program takes a tile of distinct rows, and adds up each one's terms or pieces. There are no atomics.
Bytes moved: one upstream row an id and one output row a distinct key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Blocks, Ids, blocks_of, dtype_name
from ..workspace import Workspace
from .grouping import NUM_GROUPS, NUM_PIECES, Groups, group_by_row
from .ids import TABLE_ID, lanes, origin, planned
from .memory import load_rows, row_cells
from .rows import write_rows
from .runtime import kernel, launch, programs, striding, tile

IN_FLIGHT = tl.constexpr(4)  # The rows that a thread asks for before it waits for one.


@triton.jit
def _term(
    terms: tl.tensor, factors: tl.tensor, at: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A term's row of `upstream`, and its factor."""
    term = tl.load(terms + at, mask=live, other=0)
    factor = tl.load(factors + at, mask=term < 0, other=1.0)
    return tl.where(term < 0, -1 - term, term).to(tl.int64), factor


@kernel()
def _sum_pieces_kernel(
    totals: tl.tensor,
    pieces: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    upstream: tl.tensor,
    piece_sums: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    num_pieces = tl.load(totals + NUM_PIECES)
    piece = tl.program_id(0).to(tl.int64)
    while piece < num_pieces:
        first = tl.load(pieces + 2 * piece).to(tl.int64)
        count = tl.load(pieces + 2 * piece + 1)
        total = tl.zeros([ROWS, COLUMNS], upstream.dtype.element_ty)
        done = 0
        while done < count:
            for ahead in tl.static_range(IN_FLIGHT):
                number = done + ahead * ROWS + tl.arange(0, ROWS)[:, None]
                source, factor = _term(terms, factors, first + number, number < count)
                live = (number < count) & (column < WIDTH)
                total += tl.load(upstream + source * WIDTH + column, mask=live, other=0.0) * factor
            done += IN_FLIGHT * ROWS
        total = tl.sum(total, 0, keep_dims=True)
        tl.store(piece_sums + piece * WIDTH + column, total, mask=column < WIDTH)
        piece += tl.num_programs(0)


@triton.jit
def sum_groups(
    inputs: tl.tuple, group: tl.tensor, live: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The summed gradients of a tile of groups. `inputs` are from `summing_arguments`."""
    firsts, counts, terms, factors, upstream, piece_sums = inputs
    first = tl.load(firsts + group[:, None], mask=live[:, None], other=0).to(tl.int64)
    count = tl.load(counts + group[:, None], mask=live[:, None], other=0)
    cut = first < 0
    total = tl.zeros([group.shape[0], column.shape[1]], upstream.dtype.element_ty)
    longest = tl.max(count)
    done = 0
    while done < longest:
        for ahead in tl.static_range(IN_FLIGHT):
            number = done + ahead
            source, factor = _term(terms, factors, first + number, (number < count) & (first >= 0))
            piece = number - 1 - first
            start = tl.where(cut, piece_sums + piece * WIDTH, upstream + source * WIDTH)
            values = tl.load(start + column, mask=(number < count) & (column < WIDTH), other=0.0)
            total += values * factor
        done += IN_FLIGHT
    return total


@kernel("length", "out_rows")
def _sum_rows_kernel(
    totals: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    upstream: tl.tensor,
    piece_sums: tl.tensor,
    length: tl.tensor,
    out_rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    inputs = (firsts, counts, terms, factors, upstream, piece_sums)
    num_groups = tl.load(totals + NUM_GROUPS)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < length:
        group = first + tl.arange(0, ROWS)
        live = group < num_groups
        # The entries after the last sum become padding: row -1, and zeros. Whatever has row -1
        # holds zeros already, and most do, from the step before.
        spare = (group >= num_groups) & (group < length)
        written = live | (tl.load(out_rows + group, mask=spare, other=-1) >= 0)
        for left in range(0, WIDTH, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            total = sum_groups(inputs, group, live, column, WIDTH)
            target = out + group[:, None] * WIDTH + column
            tl.store(target, total, mask=written[:, None] & (column < WIDTH))
        tl.debug_barrier()  # Many threads have read each entry's row, and one stores it.
        tl.store(out_rows + group, tl.load(rows + group, mask=live, other=-1), mask=written)
        first += tl.num_programs(0) * ROWS


@kernel("length", "slots", "batch_size", "columns")
def _weight_gradients_kernel(
    rows: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    columns: tl.tensor,
    vectors: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = lanes(ROWS)
    slot, source, scale = origin(plan, offsets, position, length, slots, batch_size, columns)
    used = (position < length) & (planned(plan, slot, TABLE_ID) >= 0)
    row = tl.load(rows + position, mask=used, other=-1)
    start = row_cells(vectors, row, row >= 0, WIDTH, DTYPE)[:, None]
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        live = (row >= 0)[:, None] & (column < WIDTH)
        gradient = tl.load(upstream + source[:, None] * WIDTH + column, mask=live, other=0.0)
        products += load_rows(start + column, live, DTYPE) * gradient
    tl.store(out + position, tl.sum(products, 1) * scale, mask=row >= 0)


def summing_arguments(groups: Groups, upstream: Tensor, scratch: Workspace) -> tuple:
    """Sum the pieces. Gives the leading arguments of a kernel that calls `sum_groups`."""
    width = upstream.shape[2]
    most_pieces = groups.pieces.shape[0] // 2
    piece_sums = scratch.at_least("piece sums", upstream.dtype, most_pieces * width)
    each, columns = tile(width, 1024, 64)
    launch(
        _sum_pieces_kernel,
        (striding(most_pieces, 1), programs(width, columns)),
        *(groups.totals, groups.pieces, groups.terms, groups.factors, upstream, piece_sums),
        WIDTH=width,
        ROWS=each,
        COLUMNS=columns,
    )
    lists = (groups.totals, groups.rows, groups.firsts, groups.counts, groups.terms, groups.factors)
    return (*lists, upstream, piece_sums)


def reduce_gradients(
    ids: Ids, rows: Tensor, upstream: Tensor, out_rows: Tensor, out: Tensor, scratch: Workspace
) -> int:
    length = rows.shape[0]
    if not length:
        return 0
    width = out.shape[1]
    groups = group_by_row(ids, rows, upstream, scratch)
    each, columns = tile(width, 1024, 128)
    launch(
        _sum_rows_kernel,
        (striding(length, each),),
        *summing_arguments(groups, upstream, scratch),
        *(length, out_rows, out),
        WIDTH=width,
        ROWS=each,
        COLUMNS=columns,
    )
    return length


def scatter_gradients(
    ids: Ids, rows: Tensor, upstream: Tensor, scale: float, out: Tensor, scratch: Workspace
) -> None:
    if out.zero_().numel():
        listed = scratch.take("listed", torch.int32, rows.shape[0]).fill_(-1)
        sums = scratch.take("sums", out.dtype, rows.shape[0], out.shape[1])
        reduce_gradients(ids, rows, upstream, listed, sums, scratch)  # padding is never read
        write_rows(blocks_of(out), listed, sums)
        if scale != 1:
            out.mul_(scale)


def weight_gradients(
    vectors: Blocks, ids: Ids, rows: Tensor, upstream: Tensor, out: Tensor
) -> None:
    each, columns = tile(vectors.width, 2048, 128)
    launch(
        _weight_gradients_kernel,
        (programs(rows.shape[0], each),),
        *(rows, ids.plan, ids.offsets),
        *(rows.shape[0], ids.plan.shape[0], ids.batch_size, upstream.shape[1]),
        *(vectors.addresses, upstream, out),
        WIDTH=vectors.width,
        DTYPE=dtype_name(vectors.dtype),
        ROWS=each,
        COLUMNS=columns,
        num_warps=4,
    )
