"""Initialising and copying rows."""

from numba import float32, int16, int32, int64, uint8, uint64
from torch import Tensor

from ..layout import GOLDEN, Blocks, FirstValues, Index
from .buckets import mix
from .compiling import helper
from .memory import (
    CACHE_LINE,
    address_of,
    cell,
    clear_bytes,
    copy_bytes,
    larger,
    pointer,
    prefetch,
    prefetch_span,
    smaller,
    stack,
)
from .runtime import AHEAD, Kernel, task_range, tasks_for
from .simd import Kind, float_bytes, kind_of, load, load_row, row_bytes, scratch, store, store_row


@Kernel
def _init_rows(
    task: int,
    tasks: int,
    kind: Kind,
    names: tuple,
    vectors: int,
    new: int,
    count: int,
    seeds: int,
    scale: float,
    part: tuple,
) -> None:
    stored_keys, stored_tags = names
    staged = scratch(kind)
    values = pointer(staged, float32)
    for i in range(*task_range(task, tasks, count)):
        row = pointer(new, int32)[i]
        if row < 0:
            continue
        seed = pointer(seeds, int64)[pointer(cell(stored_tags, row, 2), int16)[0] - 1]
        stream = mix(pointer(cell(stored_keys, row, 8), int64)[0] ^ seed)
        place = cell(vectors, row, row_bytes(kind))
        # A first read of a fresh page would cost a page fault of its own.
        if part[1] - part[0] < float_bytes(kind) // 4:
            store(kind, staged, load_row(kind, place))
        for column in range(part[0], part[1]):
            bits = int32(mix(stream + uint64(column + 1) * uint64(GOLDEN)) >> uint64(40))
            values[column] = float32(2 * bits + 1 - (1 << 24)) * float32(scale / (1 << 24))
        store_row(kind, place, load(kind, staged))


@helper
def _copy_narrow(size: int, column: tuple, span: tuple, dense: int, write: bool) -> None:
    """Copy rows of at most a cache line. Row -1 gets a spare one, as a branch would mispredict."""
    blocks, rows = column
    start, stop = span
    spare = address_of(stack(uint8, CACHE_LINE))
    clear_bytes(spare, CACHE_LINE)
    for i in range(start, stop):
        prefetch(cell(blocks, larger(rows[smaller(i + AHEAD, stop - 1)], 0), size))
        # This is the row's address if it has one, and otherwise `spare`.
        stored = spare + (cell(blocks, larger(rows[i], 0), size) - spare) * (rows[i] >= 0)
        given = dense + i * size
        copy_bytes(stored if write else given, given if write else stored, size)


@helper
def _copy_any(size: int, column: tuple, span: tuple, dense: int, write: bool) -> None:
    blocks, rows = column
    start, stop = span
    for i in range(start, stop):
        prefetch_span(cell(blocks, larger(rows[smaller(i + AHEAD, stop - 1)], 0), size), size)
        prefetch_span(dense + (i + AHEAD) * size, size)
        given = dense + i * size
        if rows[i] >= 0:
            stored = cell(blocks, rows[i], size)
            copy_bytes(stored if write else given, given if write else stored, size)
        elif not write:
            clear_bytes(given, size)


@Kernel
def _copy_rows(
    task: int, tasks: int, blocks: int, size: int, chosen: int, count: int, dense: int, write: bool
) -> None:
    given = ((blocks, pointer(chosen, int32)), task_range(task, tasks, count), dense, write)
    # Given a constant size, a copy is one or two instructions. Any other is a call.
    if size == 2:
        _copy_narrow(2, *given)
    elif size == 4:
        _copy_narrow(4, *given)
    elif size == 8:
        _copy_narrow(8, *given)
    elif size == 16:
        _copy_narrow(16, *given)
    elif size == 32:
        _copy_narrow(32, *given)
    elif size == 64:
        _copy_narrow(64, *given)
    else:
        _copy_any(size, *given)


def init_rows(index: Index, rows: Tensor, first: FirstValues) -> None:
    vectors, seeds, scale, part = first
    _init_rows(
        tasks_for(rows.shape[0], vectors.width),
        kind_of(vectors.width, vectors.dtype),
        (index.keys.addresses.data_ptr(), index.table_ids.addresses.data_ptr()),
        vectors.addresses.data_ptr(),
        rows.data_ptr(),
        rows.shape[0],
        seeds.data_ptr(),
        float(scale),
        (part.start, part.stop),
    )


def _copy(column: Blocks, rows: Tensor, dense: Tensor, write: bool) -> None:
    size = column.width * column.dtype.itemsize
    count = rows.shape[0]
    tasks = tasks_for(count, column.width)
    blocks = column.addresses.data_ptr()
    _copy_rows(tasks, blocks, size, rows.data_ptr(), count, dense.data_ptr(), write)


def read_rows(column: Blocks, rows: Tensor, out: Tensor) -> None:
    _copy(column, rows, out, write=False)


def write_rows(column: Blocks, rows: Tensor, values: Tensor) -> None:
    _copy(column, rows, values, write=True)
