"""Optimiser updates. A program owns a few distinct rows, and reads and writes each once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import Blocks, CtrUpdate, RowUpdate, StochasticRounding, dtype_name
from .hashing import GOLDEN, mix
from .ids import lanes
from .memory import cells, load_rows, row_cells, store_rows
from .runtime import WARP, kernel, launch, power_of_two, programs, tile

ADAGRAD = tl.constexpr(layout.ADAGRAD)
ROWWISE_ADAGRAD = tl.constexpr(layout.ROWWISE_ADAGRAD)
ADAM = tl.constexpr(layout.ADAM)
NOISE_1 = tl.constexpr(layout.NOISE_1)
NOISE_2 = tl.constexpr(layout.NOISE_2)


@triton.jit
def _seeds(
    stored_keys: tl.tensor, steps: tl.tensor, row: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Each row's seed for `_rounded`, as a column."""
    seed = tl.zeros(row.shape, tl.uint32)
    if DTYPE == "float16" or DTYPE == "bfloat16":
        key = tl.load(cells(stored_keys, row, live, 1, tl.int64), mask=live, other=0)
        seed = mix(key.to(tl.uint64) + steps.to(tl.uint64) * GOLDEN).to(tl.uint32)
    return seed[:, None]


@triton.jit
def _rounded(
    values: tl.tensor, seed: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Values rounded at random to what a 16-bit row can hold."""
    if DTYPE == "float16" or DTYPE == "bfloat16":
        DROPPED: tl.constexpr = 13 if DTYPE == "float16" else 16
        noise = (seed + column.to(tl.uint32)) * NOISE_1
        noise = (((noise ^ (noise >> 15)) * NOISE_2) >> 16) & ((1 << DROPPED) - 1)
        size = tl.abs(values)
        lift = tl.zeros(values.shape, tl.float32)
        if DTYPE == "float16":  # below 2^-14, its spacing stays the same
            lift = tl.where(size < 2.0**-14, 2.0**-14, lift)
        bits = ((size + lift).to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED
        rounded = tl.where(size < float("inf"), bits.to(tl.float32, bitcast=True) - lift, size)
        values = tl.where(values < 0, -rounded, rounded)
    return values


@triton.jit
def _number(value: tl.tensor, TYPE: tl.constexpr, ON_DEVICE: tl.constexpr) -> tl.tensor:
    """A learning rate or a step count. A graph's replays must read theirs from memory."""
    if ON_DEVICE:
        number = tl.load(value).to(TYPE)
    else:
        number = value
    return number


@triton.jit
def load_vectors(
    vectors: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile of whole rows lies, and its values."""
    vector_at = row_cells(vectors, row, row >= 0, WIDTH, DTYPE)[:, None] + column
    return vector_at, load_rows(vector_at, (row >= 0)[:, None] & (column < WIDTH), DTYPE)


@triton.jit
def apply_rule(
    state: tl.tuple,
    settings: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    loaded: tl.tuple,
    gradient: tl.tensor,
    ON_DEVICE: tl.constexpr,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Update a tile of distinct rows, as `load_vectors` gave them, and their state."""
    first_state, second_state, stored_keys = state
    lr, weight_decay, eps, initial, rate1, rate2, steps = settings
    vector_at, vector = loaded
    live = row >= 0
    mask = live[:, None] & (column < WIDTH)
    step = tl.where(weight_decay != 0, gradient + vector * weight_decay, gradient)
    if RULE == ROWWISE_ADAGRAD:
        sum_at = cells(first_state, row, live, 1, tl.float32)
        row_sum = tl.load(sum_at, mask=live, other=1.0) + tl.sum(step * step, 1) / WIDTH
        step *= (1.0 / (tl.sqrt(row_sum + initial) + eps))[:, None]
    elif RULE == ADAGRAD:
        sums_at = cells(first_state, row, live, WIDTH, tl.float32)[:, None] + column
        sums = tl.load(sums_at, mask=mask, other=1.0) + step * step
        tl.store(sums_at, sums, mask=mask)
        step /= tl.sqrt(sums + initial) + eps
    elif RULE == ADAM:
        mean_at = cells(first_state, row, live, WIDTH, tl.float32)[:, None] + column
        square_at = cells(second_state, row, live, WIDTH, tl.float32)[:, None] + column
        mean = tl.load(mean_at, mask=mask, other=0.0)
        square = tl.load(square_at, mask=mask, other=1.0)
        mean = mean + (step - mean) * rate1
        square = square + (step * step - square) * rate2
        tl.store(mean_at, mean, mask=mask)
        tl.store(square_at, square, mask=mask)
        step = mean / (tl.sqrt(square) + eps)

    seed = _seeds(stored_keys, _number(steps, tl.int64, ON_DEVICE), row, live, DTYPE)
    vector -= step * _number(lr, tl.float32, ON_DEVICE)
    store_rows(vector_at, _rounded(vector, seed, column, DTYPE), mask, DTYPE)
    if RULE == ROWWISE_ADAGRAD:
        tl.debug_barrier()  # Many threads have read each sum, and one stores it.
        tl.store(sum_at, row_sum, mask=live)


@kernel("count", "steps")
def _update_kernel(
    rows: tl.tensor,
    count: tl.tensor,
    gradients: tl.tensor,
    vectors: tl.tensor,
    first_state: tl.tensor,
    second_state: tl.tensor,
    stored_keys: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    initial: tl.tensor,
    rate1: tl.tensor,
    rate2: tl.tensor,
    steps: tl.tensor,
    ON_DEVICE: tl.constexpr,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    state = (first_state, second_state, stored_keys)
    settings = (lr, weight_decay, eps, initial, rate1, rate2, steps)
    position = lanes(ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    row = tl.load(rows + position, mask=position < count, other=-1)
    mask = (row >= 0)[:, None] & (column < WIDTH)
    gradient = tl.load(gradients + position[:, None] * WIDTH + column, mask=mask, other=0.0)
    loaded = load_vectors(vectors, row, column, WIDTH, DTYPE)
    apply_rule(state, settings, row, column, loaded, gradient, ON_DEVICE, RULE, WIDTH, DTYPE)


@triton.jit
def _ctr_block(
    rows: tl.tuple,
    settings: tl.tuple,
    block: tl.tensor,
    start: tl.tensor,
    SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Update SIZE values of each row from `start`, and their sum."""
    vector_at, gradient_at, sums_at, factor, live, seed = rows
    lr, g2sum, bound = settings
    old = tl.load(sums_at + block, mask=live, other=0.0)
    rate = lr * tl.sqrt(g2sum / (g2sum + old))
    squares = tl.zeros(old.shape, tl.float32)
    for first in range(0, SIZE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = live & (column < SIZE)
        step = tl.load(gradient_at + start + column, mask=mask, other=0.0) * factor
        value = load_rows(vector_at + start + column, mask, DTYPE) + rate * step
        value = tl.where(value > bound, bound, tl.where(value < -bound, -bound, value))
        value = _rounded(value, seed, start + column, DTYPE)
        squares += tl.sum(step * step, 1, keep_dims=True)
        tl.debug_barrier()  # a tile this narrow may be held by several threads
        store_rows(vector_at + start + column, value, mask, DTYPE)
    tl.store(sums_at + block, old + squares / SIZE, mask=live)


@kernel("count", "steps")
def _ctr_update_kernel(
    rows: tl.tensor,
    count: tl.tensor,
    gradients: tl.tensor,
    shows: tl.tensor,
    vectors: tl.tensor,
    sums: tl.tensor,
    batch_size: tl.tensor,
    lr: tl.tensor,
    g2sum: tl.tensor,
    bound: tl.tensor,
    vector_lr: tl.tensor,
    vector_g2sum: tl.tensor,
    vector_bound: tl.tensor,
    stored_keys: tl.tensor,
    steps: tl.tensor,
    ON_DEVICE: tl.constexpr,
    SHARE: tl.constexpr,
    EACH: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SHARE * (1 + EACH)
    position = lanes(ROWS)
    row = tl.load(rows + position, mask=position < count, other=-1)
    shown = tl.load(shows + position, mask=row >= 0, other=0.0)
    live = shown > 0
    tiles = (
        row_cells(vectors, row, live, WIDTH, DTYPE)[:, None],
        gradients + position[:, None] * WIDTH,
        cells(sums, row, live, 2 * SHARE, tl.float32)[:, None],
        (-batch_size / tl.where(live, shown, 1.0))[:, None],
        live[:, None],
        _seeds(stored_keys, _number(steps, tl.int64, ON_DEVICE), row, live, DTYPE),
    )
    for_weights = (_number(lr, tl.float32, ON_DEVICE), g2sum, bound)
    for_vectors = (_number(vector_lr, tl.float32, ON_DEVICE), vector_g2sum, vector_bound)
    for block in range(SHARE):
        _ctr_block(tiles, for_weights, block, block, 1, DTYPE, 1)
        if EACH > 0:
            start = SHARE + block * EACH
            _ctr_block(tiles, for_vectors, SHARE + block, start, EACH, DTYPE, COLUMNS)


def ctr_update(
    vectors: Blocks,
    sums: Blocks,
    rows: Tensor,
    gradients: Tensor,
    shows: Tensor,
    how: CtrUpdate,
    rounding: StochasticRounding,
) -> None:
    values = vectors.width // how.share - 1
    each, columns = tile(max(values, 1), 256, WARP)
    launch(
        _ctr_update_kernel,
        (programs(rows.shape[0], each),),
        *(rows, rows.shape[0], gradients, shows, vectors.addresses, sums.addresses, *how[1:]),
        *(rounding.keys.addresses, rounding.step),
        ON_DEVICE=isinstance(how.lr, Tensor),
        SHARE=how.share,
        EACH=values,
        DTYPE=dtype_name(vectors.dtype),
        ROWS=each,
        COLUMNS=columns,
        num_warps=1,
    )


def update_arguments(update: RowUpdate) -> tuple:
    """The last arguments of a kernel that calls `apply_rule`."""
    vectors, state, how, rounding = update
    first, second = (*(column.addresses for column in state), None, None)[:2]
    return (vectors.addresses, first, second, rounding.keys.addresses, *how[1:], rounding.step)


def update_options(update: RowUpdate) -> dict[str, Any]:
    """Its constants. A tile holds whole rows, since row-wise Adagrad needs all of one at once."""
    width = update.vectors.width
    # The tile has at least an element for each thread, so no two threads hold the same one.
    each, columns = tile(width, 1024, 256, max_columns=power_of_two(width))
    return {
        "ON_DEVICE": isinstance(update.how.lr, Tensor),
        "RULE": update.how.rule,
        "WIDTH": width,
        "DTYPE": dtype_name(update.vectors.dtype),
        "ROWS": each,
        "COLUMNS": columns,
        "num_warps": 4 if columns <= 512 else 8,
    }


def update(update: RowUpdate, rows: Tensor, gradients: Tensor) -> None:
    options = update_options(update)
    grid = (programs(rows.shape[0], options["ROWS"]),)
    launch(
        _update_kernel, grid, rows, rows.shape[0], gradients, *update_arguments(update), **options
    )
