"""The backward pass of pooling, with no atomics: a hot row costs no more than a cold one.

Ids are sorted by row and cut into segments of RUN. One launch walks each segment and writes a sum
whenever the row changes. A row that began in an earlier segment leaves its sum as that segment's
*carry*, and a second launch adds the carries in. Bytes moved: one upstream row an id and one
output row a distinct key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Blocks, Ids, blocks_of, dtype_name
from ..workspace import Workspace
from .ids import COLUMN, LEARNS, POOLING, TABLE_ID, bag_range, bag_scale, lanes, planned, search
from .memory import load_rows, row_cells
from .rows import write_rows
from .runtime import kernel, launch, programs, tile

_RUN = 32
RUN = tl.constexpr(_RUN)


@triton.jit
def _origin(
    plan: tl.tensor,
    offsets: tl.tensor,
    position: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    columns: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each id's slot, the output row that it was pooled into, and the pooling's factor."""
    bag = search(offsets, position, slots.to(tl.int64) * batch_size, 1)
    slot = bag // batch_size
    start, end = bag_range(offsets, bag, length)
    source = (bag - slot * batch_size) * columns + planned(plan, slot, COLUMN)
    return slot, source, bag_scale(planned(plan, slot, POOLING), end - start)


@kernel("length", "slots", "batch_size", "columns")
def _origins_kernel(
    rows: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    learning_rows: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    position = lanes(COUNT)
    inside = position < length
    slot, source, scale = _origin(plan, offsets, position, length, slots, batch_size, columns)
    if weights is not None:
        scale *= tl.load(weights + position, mask=inside, other=0.0)
    if places is not None:
        source += tl.load(places + position, mask=inside, other=0)
    learns = inside & (planned(plan, slot, LEARNS) != 0)
    tl.store(learning_rows + position, tl.load(rows + position, mask=learns, other=-1), mask=inside)
    tl.store(sources + position, source, mask=inside)
    tl.store(scales + position, scale, mask=inside)


@triton.jit
def _fetch(inputs: tl.tuple, at: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The row, its number and the gradient of one sorted id in each segment."""
    rows, order, numbers, length, sources, scales, upstream = inputs
    row = tl.load(rows + at, mask=at < length, other=-1)
    number = tl.load(numbers + at, mask=at < length, other=-1)
    is_last = tl.load(numbers + at + 1, mask=at + 1 < length, other=-1) != number
    source = tl.load(order + at, mask=at < length, other=0)
    scale = tl.full(at.shape, 1.0, tl.float32)
    if sources is not None:
        scale = tl.load(scales + source, mask=row >= 0, other=0.0)
        source = tl.load(sources + source, mask=row >= 0, other=0)
    live = (row >= 0) & (column < WIDTH)
    gradient = tl.load(upstream + source * WIDTH + column, mask=live, other=0.0) * scale
    return row, number, is_last, gradient


@triton.jit
def _add(
    outputs: tl.tuple,
    fetched: tl.tuple,
    total: tl.tensor,
    closing: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Add an id to its row's sum, and write the sum if the row or the segment ends here."""
    out_rows, out, carry, inherited = outputs
    row, number, is_last, gradient = fetched
    total += gradient
    ends = (is_last | closing) & (number >= 0)
    own = ends & (number != inherited)
    tl.store(out + number.to(tl.int64) * WIDTH + column, total, mask=own & (column < WIDTH))
    tl.store(carry + column, total, mask=ends & (number == inherited) & (column < WIDTH))
    tl.store(out_rows + number + 0 * column, row, mask=own & (column == 0))
    return tl.where(ends, 0.0, total)


@kernel("length", "out_rows")
def _sum_segments_kernel(
    rows: tl.tensor,
    order: tl.tensor,
    numbers: tl.tensor,
    length: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    upstream: tl.tensor,
    out_rows: tl.tensor,
    out: tl.tensor,
    carries: tl.tensor,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment = lanes(SEGMENTS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = segment * RUN
    inherited = tl.load(numbers + start - 1, mask=(start > 0) & (start < length), other=-1)
    inputs = (rows, order, numbers, length, sources, scales, upstream)
    outputs = (out_rows, out, carries + segment * WIDTH, inherited)
    total = tl.zeros([SEGMENTS, COLUMNS], out.dtype.element_ty)
    for step in range(0, RUN, 4):  # four rows in flight for each thread before any store
        first = _fetch(inputs, start + step, column, WIDTH)
        second = _fetch(inputs, start + step + 1, column, WIDTH)
        third = _fetch(inputs, start + step + 2, column, WIDTH)
        fourth = _fetch(inputs, start + step + 3, column, WIDTH)
        total = _add(outputs, first, total, False, column, WIDTH)
        total = _add(outputs, second, total, False, column, WIDTH)
        total = _add(outputs, third, total, False, column, WIDTH)
        total = _add(outputs, fourth, total, step + 4 == RUN, column, WIDTH)


@kernel("length", "out_rows")
def _add_carries_kernel(
    numbers: tl.tensor,
    length: tl.tensor,
    carries: tl.tensor,
    out_rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment = tl.program_id(0).to(tl.int64)
    start = segment * RUN
    lane = tl.arange(0, RUN)
    number = tl.load(numbers + start)
    continues = tl.load(numbers + start - 1, mask=segment > 0, other=-1) == number
    earlier = tl.load(numbers + start - RUN - 1, mask=segment > 1, other=-1) == number
    # The first segment with a carry for this row adds them all. Padding has nothing to add.
    if continues & (earlier == 0) & (tl.load(out_rows + number) >= 0):
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            total = tl.zeros([RUN, COLUMNS], out.dtype.element_ty)
            at = segment
            while tl.load(numbers + at * RUN, mask=at * RUN < length, other=-1) == number:
                later = (at + lane)[:, None]
                same = tl.load(numbers + later * RUN, mask=later * RUN < length, other=-1) == number
                wanted = same & (column < WIDTH)[None, :]
                total += tl.load(carries + later * WIDTH + column[None, :], mask=wanted, other=0.0)
                at += RUN
            target = out + number.to(tl.int64) * WIDTH + column
            before = tl.load(target, mask=column < WIDTH, other=0.0)
            tl.debug_barrier()  # several warps hold `before`, and one stores
            tl.store(target, before + tl.sum(total, 0), mask=column < WIDTH)

    # The entries after the last sum become padding. Most already are, from the step before.
    last = tl.load(numbers + length - 1)
    if start + RUN > last:
        entry = start + lane
        spare = (entry > last) & (entry < length)
        dirty = tl.load(out_rows + entry, mask=spare, other=-1) >= 0
        for first in range(0, WIDTH, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            stale = dirty[:, None] & (columns < WIDTH)
            tl.store(out + entry[:, None] * WIDTH + columns, 0.0, mask=stale)
        tl.debug_barrier()
        tl.store(out_rows + entry, -1, mask=dirty)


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
    slot, source, scale = _origin(plan, offsets, position, length, slots, batch_size, columns)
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


def _origin_arguments(ids: Ids, rows: Tensor, upstream: Tensor) -> tuple:
    sizes = (rows.shape[0], ids.plan.shape[0], ids.batch_size, upstream.shape[1])
    return (rows, ids.plan, ids.offsets, *sizes)


def _number_runs(rows: Tensor, scratch: Workspace) -> Tensor:
    numbers = scratch.take("numbers", torch.int32, rows.shape[0])
    numbers[:1].zero_()
    torch.ne(rows[1:], rows[:-1], out=numbers[1:])
    return numbers.cumsum_(0)


def reduce_gradients(
    ids: Ids, rows: Tensor, upstream: Tensor, out_rows: Tensor, out: Tensor, scratch: Workspace
) -> int:
    length = rows.shape[0]
    width = out.shape[1]
    if not length:
        return 0
    sources = scales = None
    if ids.offsets is not None:
        arguments = _origin_arguments(ids, rows, upstream)
        rows = scratch.take("learning rows", torch.int32, length)
        sources = scratch.take("sources", torch.int64, length)
        scales = scratch.take("scales", torch.float32, length)
        grid = (programs(length, 256),)
        launch(
            _origins_kernel,
            grid,
            *arguments,
            ids.weights,
            ids.places,
            rows,
            sources,
            scales,
            COUNT=256,
        )

    # Row -1 sorts first, and if present becomes one entry of padding.
    ordered = (scratch.take("sorted", dtype, length) for dtype in (torch.int32, torch.int64))
    rows, order = torch.sort(rows, stable=True, out=tuple(ordered))
    numbers = _number_runs(rows, scratch)
    if torch.are_deterministic_algorithms_enabled():
        # Where segments cut a row's ids must not depend on row numbers, which inserts race for.
        again = order[torch.searchsorted(numbers, numbers)].argsort(stable=True)
        rows = rows[again]
        order = order[again]
        numbers = _number_runs(rows, scratch)

    segments = programs(length, _RUN)
    carries = scratch.take("carries", out.dtype, segments, width)
    each, columns = tile(width, 512, 128)
    launch(
        _sum_segments_kernel,
        (programs(segments, each), programs(width, columns)),
        *(rows, order, numbers, length, sources, scales, upstream, out_rows, out, carries),
        WIDTH=width,
        SEGMENTS=each,
        COLUMNS=columns,
        num_warps=4,
    )
    arguments = (numbers, length, carries, out_rows, out)
    launch(_add_carries_kernel, (segments,), *arguments, WIDTH=width, COLUMNS=columns, num_warps=4)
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
        *_origin_arguments(ids, rows, upstream),
        *(vectors.addresses, upstream, out),
        WIDTH=vectors.width,
        DTYPE=dtype_name(vectors.dtype),
        ROWS=each,
        COLUMNS=columns,
        num_warps=4,
    )
