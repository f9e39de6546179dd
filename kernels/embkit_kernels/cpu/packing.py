"""Gathering rows of a ragged matrix into column-major order. Samples live on the host, so this
has no Triton twin. It uses one thread, to run in the background beside training."""

from numba import int32, int64
from torch import Tensor

from .memory import pointer, prefetch_span, smaller
from .runtime import Kernel, address

_TILE = 16  # rows at a time, so that each column's output is written in whole cache lines


@Kernel
def _pack(task: int, tasks: int, source: tuple, picked: int, shape: tuple, out: tuple) -> None:
    (count, columns) = shape
    chosen = pointer(picked, int64)
    starts = pointer(source[0], int64)
    lengths = pointer(source[1], int32)
    keys = pointer(source[2], int64)
    weights = pointer(source[3], int32)
    offsets = pointer(out[0], int64)
    out_keys = pointer(out[1], int64)
    out_weights = pointer(out[2], int32)
    cursors = pointer(out[3], int64)
    for first in range(0, count, _TILE):
        for j in range(first + _TILE, smaller(first + 2 * _TILE, count)):
            prefetch_span(source[1] + 4 * columns * chosen[j], 4 * columns)
        for column in range(columns):
            for j in range(first, smaller(first + _TILE, count)):
                offsets[column * count + j + 1] = lengths[chosen[j] * columns + column]
    total = offsets[0] = 0
    for bag in range(1, columns * count + 1):
        total += offsets[bag]
        offsets[bag] = total
    for j in range(count):
        cursors[j] = starts[chosen[j]]
    for first in range(0, count, _TILE):
        for j in range(first + _TILE, smaller(first + 2 * _TILE, count)):
            prefetch_span(source[2] + 8 * cursors[j], 8 * (starts[chosen[j] + 1] - cursors[j]))
        for column in range(columns):
            for j in range(first, smaller(first + _TILE, count)):
                at = cursors[j]
                to = offsets[column * count + j]
                end = offsets[column * count + j + 1]
                cursors[j] = at + end - to
                if end - to == 1:
                    out_keys[to] = keys[at]
                else:
                    for k in range(end - to):
                        out_keys[to + k] = keys[at + k]
                for k in range(end - to if source[3] else 0):
                    out_weights[to + k] = weights[at + k]


def pack(
    source: tuple[Tensor, Tensor, Tensor, Tensor | None],
    chosen: Tensor,
    out: tuple[Tensor, Tensor, Tensor | None],
) -> None:
    """From row starts, int32 lengths `[rows, columns]`, keys and weights, fill offsets, keys and
    weights for the chosen rows."""
    cursors = chosen.new_empty(len(chosen))
    shape = (len(chosen), source[1].shape[1])
    _pack(
        1,
        tuple(map(address, source)),
        chosen.data_ptr(),
        shape,
        tuple(map(address, (*out, cursors))),
    )
