"""Optimiser updates. A program owns a few distinct rows, and reads and writes each once."""

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import Blocks, Update, dtype_name
from .ids import lanes
from .memory import cells, load_rows, row_cells, store_rows
from .runtime import kernel, launch, programs, tile

ADAGRAD = tl.constexpr(layout.ADAGRAD)
ROWWISE_ADAGRAD = tl.constexpr(layout.ROWWISE_ADAGRAD)
ADAM = tl.constexpr(layout.ADAM)


@triton.jit
def _load(
    vector_at: tl.tensor,
    gradient_at: tl.tensor,
    mask: tl.tensor,
    weight_decay: tl.tensor,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    vector = load_rows(vector_at, mask, DTYPE)
    gradient = tl.load(gradient_at, mask=mask, other=0.0)
    return vector, tl.where(weight_decay != 0, gradient + vector * weight_decay, gradient)


@kernel("count")
def _update_kernel(
    rows: tl.tensor,
    count: tl.tensor,
    gradients: tl.tensor,
    vectors: tl.tensor,
    first_state: tl.tensor,
    second_state: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    initial: tl.tensor,
    rate1: tl.tensor,
    rate2: tl.tensor,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = lanes(ROWS)
    row = tl.load(rows + position, mask=position < count, other=-1)
    live = row >= 0
    vector_at = row_cells(vectors, row, live, WIDTH, DTYPE)[:, None]
    gradient_at = gradients + position[:, None] * WIDTH

    if RULE == ROWWISE_ADAGRAD:  # the second pass over the row is served from cache
        squares = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            mask = live[:, None] & (column < WIDTH)
            _, step = _load(vector_at + column, gradient_at + column, mask, weight_decay, DTYPE)
            squares += step * step
        sum_at = cells(first_state, row, live, 1, tl.float32)
        row_sum = tl.load(sum_at, mask=live, other=1.0) + tl.sum(squares, 1) / WIDTH
        factor = (1.0 / (tl.sqrt(row_sum + initial) + eps))[:, None]

    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = live[:, None] & (column < WIDTH)
        vector, step = _load(vector_at + column, gradient_at + column, mask, weight_decay, DTYPE)
        if RULE == ROWWISE_ADAGRAD:
            step *= factor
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
            mean, square = mean + (step - mean) * rate1, square + (step * step - square) * rate2
            tl.store(mean_at, mean, mask=mask)
            tl.store(square_at, square, mask=mask)
            step = mean / (tl.sqrt(square) + eps)
        store_rows(vector_at + column, vector - step * lr, mask, DTYPE)

    if RULE == ROWWISE_ADAGRAD:
        tl.debug_barrier()  # many threads have read each sum, and one stores it
        tl.store(sum_at, row_sum, mask=live)


def update(
    vectors: Blocks, state: list[Blocks], rows: Tensor, gradients: Tensor, how: Update
) -> None:
    # The tile has at least an element for each thread, so no two threads hold the same one.
    each, columns = tile(vectors.width, 1024, 256)
    first, second = (*(column.addresses for column in state), None, None)[:2]
    launch(
        _update_kernel,
        (programs(rows.shape[0], each),),
        *(rows, rows.shape[0], gradients, vectors.addresses, first, second, *how[1:]),
        RULE=how.rule,
        WIDTH=vectors.width,
        DTYPE=dtype_name(vectors.dtype),
        ROWS=each,
        COLUMNS=columns,
        num_warps=4,
    )
