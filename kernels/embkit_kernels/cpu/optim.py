"""Optimiser updates. A task owns a range of distinct rows, and reads and writes each once."""

import math
from typing import Any

import torch
from numba import float32, int32, int64, uint32, uint64
from torch import Tensor

from ..layout import (
    ADAGRAD,
    ADAM,
    GOLDEN,
    NOISE_1,
    NOISE_2,
    ROWWISE_ADAGRAD,
    SGD,
    Blocks,
    CtrUpdate,
    RowUpdate,
    StochasticRounding,
)
from .buckets import mix
from .compiling import helper
from .memory import (
    Pointer,
    address_of,
    cell,
    copy_bytes,
    fetch_and_add,
    from_bits,
    keep_branch,
    larger,
    pointer,
    prefetch,
    prefetch_span,
    prefetch_span_to_write,
    shifted,
    smaller,
    to_bits,
)
from .runtime import AHEAD, Kernel, task_range, tasks_for
from .simd import (
    Kind,
    clipped,
    float_bytes,
    kind_of,
    load,
    load_row,
    row_bytes,
    scratch,
    sqrt,
    store,
    store_row,
    total,
    with_span,
    zeros,
)


@helper
def _prefetch_vector(kind: Kind, vectors: int, row: int, rounding: tuple, is_own: bool) -> None:
    """Unless the row is this core's own, another may hold it, and it is prefetched for writing."""
    if is_own:
        prefetch_span(cell(vectors, row, row_bytes(kind)), row_bytes(kind))
    else:
        prefetch_span_to_write(cell(vectors, row, row_bytes(kind)), row_bytes(kind))
    if row_bytes(kind) < float_bytes(kind):
        prefetch(cell(rounding[0], row, 8))


@helper
def _store_vector(kind: Kind, place: int, vector: Any, row: int, rounding: tuple) -> None:
    """Store a row, rounding at random if it has 16 bits."""
    if row_bytes(kind) < float_bytes(kind):
        (keys, step, half) = rounding
        staged = scratch(kind)
        seed = uint32(
            mix(uint64(pointer(cell(keys, row, 8), int64)[0]) + uint64(step) * uint64(GOLDEN))
        )
        values = pointer(staged, float32)
        dropped = int32(0x1FFF if half else 0xFFFF)
        smallest = float32(2**-14 if half else 0)  # below this, float16's spacing stays the same
        store(kind, staged, vector)
        for j in range(float_bytes(kind) // 4):
            noise = uint32((seed + uint32(j)) * uint32(NOISE_1))
            noise = uint32((noise ^ (noise >> uint32(15))) * uint32(NOISE_2)) >> uint32(16)
            size = abs(values[j])
            lift = smallest if size < smallest else float32(0)
            rounded = from_bits((to_bits(size + lift) + (int32(noise) & dropped)) & ~dropped) - lift
            values[j] = math.copysign(rounded if size < math.inf else size, values[j])
        store_row(kind, place, load(kind, staged))
    else:
        store_row(kind, place, vector)


@helper
def _place(places: int, i: int) -> int:
    return pointer(places, int32)[i] if places else i


@helper
def update_rows(
    kind: Kind, update: tuple, rows: Pointer, span: tuple, sums: tuple, is_own: bool
) -> None:
    """Update a span of `rows`. `update` is from `raw_update`.

    `sums` is two addresses: the gradients, and each row's int32 place among them, or 0 if they
    are in the rows' order.

    `is_own` says that this thread has just summed the whole table. Then the gradients and `rows`
    are in its cache. It most likely pooled the table too, so no other core holds the vectors.
    """
    start, stop = span
    gradients, places = sums
    (vectors, first, second), rule, settings, rounding = update
    lr, weight_decay, eps, initial, rate1, rate2 = settings
    size = float_bytes(kind)
    decays = weight_decay != 0
    # The main loop prefetches for later rows, which leaves the first few to this one.
    for i in range(start, smaller(start + AHEAD, stop)):
        row = larger(rows[i], 0)
        _prefetch_vector(kind, vectors, row, rounding, is_own)
        if rule == ROWWISE_ADAGRAD:
            prefetch(cell(first, row, 4))
        elif rule != SGD:
            prefetch_span(cell(first, row, size), size)
        if rule == ADAM:
            prefetch_span(cell(second, row, size), size)
        if not is_own:
            prefetch_span(gradients + _place(places, i) * size, size)

    for i in range(start, stop):
        later = smaller(i + AHEAD, stop - 1)
        ahead = larger(rows[later], 0)
        _prefetch_vector(kind, vectors, ahead, rounding, is_own)
        if not is_own:
            prefetch_span(gradients + _place(places, later) * size, size)
            prefetch(address_of(rows) + 4 * (later + AHEAD))
        row = rows[i]
        if row < 0:
            continue
        place = cell(vectors, row, row_bytes(kind))
        vector = load_row(kind, place)
        step = load(kind, gradients + _place(places, i) * size)
        if decays:
            keep_branch()
            step = step + vector * weight_decay
        # Each rule prefetches its own state, so that a row tests the rule only once.
        scale = float32(1)
        if rule == ROWWISE_ADAGRAD:
            prefetch(cell(first, ahead, 4))
            row_sum = pointer(cell(first, row, 4), float32)
            row_sum[0] += total(step * step) * float32(4 / size)
            scale /= math.sqrt(row_sum[0] + float32(initial)) + float32(eps)
        elif rule == ADAGRAD:
            prefetch_span(cell(first, ahead, size), size)
            squares = load(kind, cell(first, row, size)) + step * step
            store(kind, cell(first, row, size), squares)
            step = step / (sqrt(squares + initial) + eps)
        elif rule == ADAM:
            prefetch_span(cell(first, ahead, size), size)
            prefetch_span(cell(second, ahead, size), size)
            mean = load(kind, cell(first, row, size))
            square = load(kind, cell(second, row, size))
            mean = mean + (step - mean) * rate1
            square = square + (step * step - square) * rate2
            store(kind, cell(first, row, size), mean)
            store(kind, cell(second, row, size), square)
            step = mean / (sqrt(square) + eps)
        # `scale` takes longest to work out, so it comes last.
        _store_vector(kind, place, vector - step * lr * scale, row, rounding)


@helper
def report_rows(rows: int, count: int, outs: tuple) -> None:
    """Add updated rows to a list, if there is one. `outs` has its address and its length's."""
    if outs[0]:
        copy_bytes(outs[0] + 4 * fetch_and_add(outs[1], count), rows, 4 * count)


@Kernel
def _update(
    task: int, tasks: int, kind: Kind, update: tuple, rows: int, count: int, gradients: int
) -> None:
    span = task_range(task, tasks, count)
    update_rows(kind, update, pointer(rows, int32), span, (gradients, 0), False)


@helper
def _ctr_rate(part_sum: Pointer, mean_square: float, settings: tuple) -> float:
    """The rate for one part of a row. It comes from the part's sum, which is then added to."""
    lr, g2sum, _ = settings
    rate = float32(lr) * math.sqrt(float32(g2sum) / (float32(g2sum) + part_sum[0]))
    part_sum[0] += mean_square
    return rate


@Kernel
def _ctr_update(
    task: int,
    tasks: int,
    kind: Kind,
    columns: tuple,
    inputs: tuple,
    count: int,
    how: tuple,
    rounding: tuple,
) -> None:
    (vectors, sums) = columns
    (chosen, gradients, shown) = inputs
    (blocks, batch_size) = how[:2]
    rows = pointer(chosen, int32)
    shows = pointer(shown, float32)
    size = float_bytes(kind)
    each = size // 4 // blocks - 1  # A row is `blocks` weights, then a vector this wide for each.
    for_weights = how[2:5]  # Each is the learning rate, the initial sum and the bound.
    for_vectors = how[5:]
    bounds = with_span(zeros(kind) + for_vectors[2], zeros(kind) + for_weights[2], 0, blocks)
    is_own = False  # Tasks divide the rows with no regard to which of them pooled each.
    for i in range(*task_range(task, tasks, count)):
        ahead = larger(rows[smaller(i + AHEAD, count - 1)], 0)
        _prefetch_vector(kind, vectors, ahead, rounding, is_own)
        prefetch(cell(sums, ahead, 8 * blocks))
        if rows[i] < 0 or not shows[i] > 0:
            continue
        place = cell(vectors, rows[i], row_bytes(kind))
        row_sums = pointer(cell(sums, rows[i], 8 * blocks), float32)
        factor = float32(-batch_size / shows[i])
        step = load(kind, gradients + i * size) * factor
        squares = step * step
        rates = zeros(kind)
        for j in range(blocks):
            weight_step = pointer(gradients + i * size, float32)[j] * factor
            rate = _ctr_rate(shifted(row_sums, j), weight_step * weight_step, for_weights)
            rates = with_span(rates, zeros(kind) + rate, j, j + 1)

            start = blocks + j * each
            own_squares = total(with_span(zeros(kind), squares, start, start + each))
            mean_square = own_squares / float32(larger(each, 1))
            rate = _ctr_rate(shifted(row_sums, blocks + j), mean_square, for_vectors)
            rates = with_span(rates, zeros(kind) + rate, start, start + each)
        vector = clipped(load_row(kind, place) + step * rates, bounds)
        _store_vector(kind, place, vector, rows[i], rounding)


def _raw(rounding: StochasticRounding, vectors: Blocks) -> tuple[int, int, bool]:
    return rounding.keys.addresses.data_ptr(), int(rounding.step), vectors.dtype == torch.float16


def ctr_update(
    vectors: Blocks,
    sums: Blocks,
    rows: Tensor,
    gradients: Tensor,
    shows: Tensor,
    how: CtrUpdate,
    rounding: StochasticRounding,
) -> None:
    _ctr_update(
        tasks_for(rows.shape[0], vectors.width),
        kind_of(vectors.width, vectors.dtype),
        (vectors.addresses.data_ptr(), sums.addresses.data_ptr()),
        (rows.data_ptr(), gradients.data_ptr(), shows.data_ptr()),
        rows.shape[0],
        (how.share, *map(float, how[1:])),
        _raw(rounding, vectors),
    )


def raw_update(update: RowUpdate) -> tuple:
    vectors, state, how, rounding = update
    columns = [column.addresses.data_ptr() for column in (vectors, *state)]
    settings = tuple(map(float, how[1:]))
    return (*columns, 0, 0)[:3], how.rule, settings, _raw(rounding, vectors)


def update(update: RowUpdate, rows: Tensor, gradients: Tensor) -> None:
    vectors = update.vectors
    _update(
        tasks_for(rows.shape[0], vectors.width),
        kind_of(vectors.width, vectors.dtype),
        raw_update(update),
        rows.data_ptr(),
        rows.shape[0],
        gradients.data_ptr(),
    )
