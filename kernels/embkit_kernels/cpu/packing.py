"""Gathering rows of a ragged matrix into column-major order. Samples live on the host, so this
has no Triton twin. It uses one thread, to run in the background beside training."""

from numba import int32, int64
from torch import Tensor

from .memory import copy_bytes, pointer, prefetch_span, smaller
from .runtime import Kernel, address

_TILE = 16  # rows at a time, so that each column's output is written in whole cache lines


@Kernel
def _pack(task: int, tasks: int, source: tuple, picked: int, shape: tuple, out: tuple) -> None:
    (count, columns) = shape
    chosen = pointer(picked, int64)
    starts = pointer(source[0], int64)
    lengths = pointer(source[1], int32)
    offsets = pointer(out[0], int64)
    cursors = pointer(out[3], int64)
    # These stay addresses, for `copy_bytes`. With no weights, theirs are 0.
    keys = source[2]
    weights = source[3]
    out_keys = out[1]
    out_weights = out[2]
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
            prefetch_span(keys + 8 * cursors[j], 8 * (starts[chosen[j] + 1] - cursors[j]))
        for column in range(columns):
            for j in range(first, smaller(first + _TILE, count)):
                at = cursors[j]
                to = offsets[column * count + j]
                length = offsets[column * count + j + 1] - to
                cursors[j] = at + length
                if length == 1:  # A one-hot column is the usual case, so spare it a call.
                    pointer(out_keys, int64)[to] = pointer(keys, int64)[at]
                else:
                    copy_bytes(out_keys + 8 * to, keys + 8 * at, 8 * length)
                if weights:
                    copy_bytes(out_weights + 4 * to, weights + 4 * at, 4 * length)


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
