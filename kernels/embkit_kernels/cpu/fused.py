"""The backward pass of pooling and the optimiser's update, with no gradient written out.

A thread takes one table at a time. It adds each id's gradient to its row's sum, in scratch memory
that stays in cache, and then updates those rows. Each sum is taken in input order, so the result
does not depend on the thread count.

A table with more than its share of the ids is cut into *pieces* by a hash of the row, so that
threads can share it and still never meet on a row.
"""

import array
from typing import Any, NamedTuple

from numba import float32, int32, int64, uint8, uint16, uint32, uint64
from torch import Tensor

from ..layout import COLUMN, NOISE_1, POOLING, Ids, RowUpdate
from ..workspace import Workspace
from .compiling import helper
from .ids import (
    RawIds,
    bag_scale,
    bag_start,
    group_by_table,
    one_id_each,
    planned,
    raw_ids,
    weight,
)
from .memory import (
    CACHE_LINE,
    Pointer,
    copy_bytes,
    fetch_and_add,
    keep_branch,
    larger,
    pointer,
    prefetch,
    prefetch_near,
    prefetch_span,
    smaller,
    stack,
)
from .numbering import FEW_IDS, first_cell, map_bits, number_of
from .optim import raw_update, update_rows
from .runtime import address, hot_kernel, tasks_for
from .simd import Kind, float_bytes, kind_of, load, masked, store, zeros

_GRADIENTS_AHEAD = 48
_SUMS_AHEAD = 24
_STAGED = 512
_MOST_COPIES = 4  # Scratch memory is at most so many times what all the gradients would take.
# The counters that the tasks share, each in a cache line of its own.
_NEXT_PIECE, _NUM_UPDATED, _BYTES_NEEDED = 0, 8, 16


class _Piece(NamedTuple):
    """Which rows one task is summing, and its scratch memory for them."""

    number: int
    out_of: int
    cells: int  # A hash map from a row to its place in `rows`, as `numbering.py` has it.
    bits: int  # The log of that map's size.
    in_stages: bool  # Then the cells have 32 bits. Otherwise they have 16.
    rows: int
    numbers: int  # For each id of one ragged slot, its place in `rows`, or -1 if it has no row.
    sums: int


@helper
def _is_in(piece: _Piece, row: int) -> bool:
    # Runs of 16 rows stay together, since they may share a cache line of optimiser state.
    hashed = uint64(uint32((row >> 4) * NOISE_1))
    return (row >= 0) & (int64(hashed * uint64(piece.out_of) >> uint64(32)) == piece.number)


@helper
def _add_to_row(
    kind: Kind, piece: _Piece, cells: Pointer, num_rows: int, row: int, gradient: Any
) -> int:
    """Gives the new number of distinct rows."""
    number = number_of(row, cells, piece.bits, pointer(piece.rows, int32), num_rows)
    is_new = int64(number == num_rows)
    target = piece.sums + number * float_bytes(kind)
    so_far = masked(load(kind, target), int32(is_new - 1))  # A new sum starts at zero.
    store(kind, target, so_far + gradient)
    return num_rows + is_new


@helper
def _add_slot(
    kind: Kind, ids: RawIds, slot: int, span: tuple, given: tuple, piece: _Piece, num_rows: int
) -> int:
    """Add the gradients of a slot's ids, which lie in `span`, to their rows' sums."""
    start, stop = span
    rows, source, stride = given
    size = float_bytes(kind)
    cells = pointer(piece.cells, uint16)
    first_bag = slot * ids.batch_size
    if one_id_each(ids, first_bag, ids.batch_size, start, stop):
        for i in range(start, stop):
            prefetch_span(source + _GRADIENTS_AHEAD * stride, size)
            if rows[i] >= 0:
                num_rows = _add_to_row(kind, piece, cells, num_rows, rows[i], load(kind, source))
            source += stride
        return num_rows

    # Longer bags use their sums far more often. Numbering the rows first tells which to prefetch.
    numbers = pointer(piece.numbers, int32)
    num_before = num_rows
    stop = smaller(stop, bag_start(ids, first_bag + ids.batch_size))  # Bad offsets may end early.
    for j in range(stop - start):
        row = rows[start + j]
        number = -1
        if row >= 0:
            number = number_of(row, cells, piece.bits, pointer(piece.rows, int32), num_rows)
        numbers[j] = number
        num_rows += number == num_rows
    for number in range(num_before, num_rows):
        store(kind, piece.sums + number * size, zeros(kind))
    j = 0
    for bag in range(first_bag, first_bag + ids.batch_size):
        end = smaller(bag_start(ids, bag + 1), stop) - start
        prefetch_span(source + _GRADIENTS_AHEAD * stride, size)
        gradient = load(kind, source) * bag_scale(planned(ids, slot)[POOLING], end - j)
        while j < end:
            # Past the slot's end this reads leftovers, which do for a prefetch.
            prefetch_near(piece.sums + numbers[j + _SUMS_AHEAD] * size)
            if numbers[j] >= 0:
                target = piece.sums + numbers[j] * size
                store(kind, target, load(kind, target) + gradient)
            j += 1
            keep_branch()
        source += stride
    return num_rows


@helper
def _add_slot_in_stages(
    kind: Kind, ids: RawIds, slot: int, span: tuple, given: tuple, piece: _Piece, num_rows: int
) -> int:
    """`_add_slot` for weighted or placed ids, for large tables, and for those that threads share.

    It lists a chunk of the piece's ids with no branch, and prefetches for them before adding.
    """
    i, stop = span
    rows, source, stride = given
    cells = pointer(piece.cells, int32)
    listed_rows = stack(int64, _STAGED)
    gradients = stack(int64, _STAGED)
    factors = stack(float32, _STAGED)
    bag = slot * ids.batch_size - 1
    last_bag = bag + ids.batch_size
    source -= stride
    end = i
    scale = float32(1)
    while i < stop:
        count = 0
        while i < stop and count < _STAGED:
            while i >= end and bag < last_bag:
                bag += 1
                source += stride
                end = smaller(bag_start(ids, bag + 1), stop)
                scale = bag_scale(planned(ids, slot)[POOLING], end - i)
            if i >= end:  # Bad offsets have left ids after the last bag.
                i = stop
                break
            place = pointer(ids.places, int32)[i] if ids.places else 0
            listed_rows[count] = rows[i]
            gradients[count] = source + place * float_bytes(kind)
            factors[count] = scale * weight(ids, i)
            count += _is_in(piece, rows[i])
            i += 1
        for j in range(count):
            prefetch(piece.cells + 4 * first_cell(listed_rows[j], piece.bits))
            prefetch_span(gradients[j], float_bytes(kind))
        for j in range(count):
            entry = cells[first_cell(listed_rows[j], piece.bits)]
            place = entry - 1 if entry else num_rows + j
            prefetch(piece.rows + 4 * place)
            prefetch_span(piece.sums + place * float_bytes(kind), float_bytes(kind))
        for j in range(count):
            gradient = load(kind, gradients[j]) * factors[j]
            num_rows = _add_to_row(kind, piece, cells, num_rows, listed_rows[j], gradient)
    return num_rows


@helper
def _sum_piece(
    kind: Kind, ids: RawIds, groups: tuple, table_id: int, inputs: tuple, piece: _Piece
) -> int:
    """Fill a piece's rows and sums. Gives how many there are."""
    bounds, _, first_slot, next_slot = groups
    rows, upstream, columns = inputs
    for at in range((4 if piece.in_stages else 2) << piece.bits):
        pointer(piece.cells, uint8)[at] = 0
    num_rows = 0
    slot = first_slot[table_id]
    while slot >= 0:
        span = (bounds[slot], bounds[slot + 1])
        first_gradient = upstream + planned(ids, slot)[COLUMN] * float_bytes(kind)
        given = (pointer(rows, int32), first_gradient, columns * float_bytes(kind))
        if piece.in_stages:
            num_rows = _add_slot_in_stages(kind, ids, slot, span, given, piece, num_rows)
        else:
            num_rows = _add_slot(kind, ids, slot, span, given, piece, num_rows)
        slot = next_slot[slot]
    return num_rows


@hot_kernel
def _reduce_and_update(
    task: int,
    tasks: int,
    kind: Kind,
    lookup: tuple,
    inputs: tuple,
    update: tuple,
    scratch: tuple,
    shared: int,
    out_rows: int,
) -> None:
    ids = RawIds(*lookup)
    groups = group_by_table(ids)
    starts = groups[1]
    total = starts[ids.num_tables]
    most = 0
    for table_id in range(ids.num_tables):
        most = larger(most, starts[table_id + 1] - starts[table_id])

    # Lay out this task's scratch memory for the busiest table. All tasks agree on whether it fits.
    memory, bytes_a_task = scratch
    cells = memory + task * bytes_a_task
    rows = cells + (4 << map_bits(most, 4))
    numbers = rows + 4 * most
    sums = (numbers + 4 * (smaller(most, FEW_IDS) + _SUMS_AHEAD) + CACHE_LINE) & -CACHE_LINE
    needed = sums + most * float_bytes(kind) - cells
    if needed > bytes_a_task:
        pointer(shared, int64)[_BYTES_NEEDED] = needed
        return

    # Every task counts through the pieces in the same order. It claims a place in that order from
    # a shared counter, walks on to that piece, does it, and claims another. Busy tables come in a
    # first round, so that none is left for one thread at the end.
    reached = -1
    claimed = fetch_and_add(shared + 8 * _NEXT_PIECE, 1)
    for visit in range(2 * ids.num_tables):
        table_id = visit % ids.num_tables
        count = starts[table_id + 1] - starts[table_id]
        threads_worth = count * tasks / larger(total, 1)
        in_first_round = visit < ids.num_tables
        if not count or (threads_worth > 0.25) != in_first_round:
            continue
        # A piece for each thread's worth of ids, and one more if a quarter of that is left over.
        pieces = larger(1, int64(threads_worth + 0.75))
        for number in range(pieces):
            reached += 1
            if reached != claimed:
                continue
            in_stages = pieces > 1 or count >= FEW_IDS or ids.weights != 0 or ids.places != 0
            bits = map_bits(count, 4 if in_stages else 2)
            piece = _Piece(number, pieces, cells, bits, in_stages, rows, numbers, sums)
            num_rows = _sum_piece(kind, ids, groups, table_id, inputs, piece)
            update_rows(kind, update, pointer(rows, int32), 0, num_rows, sums)
            if out_rows:
                place = fetch_and_add(shared + 8 * _NUM_UPDATED, num_rows)
                copy_bytes(out_rows + 4 * place, rows, 4 * num_rows)
            claimed = fetch_and_add(shared + 8 * _NEXT_PIECE, 1)


@hot_kernel
def _has_one_id_each(task: int, tasks: int, lookup: tuple) -> bool:
    ids = RawIds(*lookup)
    return one_id_each(ids, 0, ids.slots * ids.batch_size, 0, ids.length)


def detach_ids(ids: Ids, rows: Tensor, upstream: Tensor, scratch: Workspace) -> Ids:
    offsets = None  # If every bag has one id, they say nothing. Finding that out beats a copy.
    if ids.offsets is not None and not _has_one_id_each(1, raw_ids(ids)):
        offsets = ids.offsets.clone()
    weights = None if ids.weights is None else ids.weights.detach().clone()
    return Ids(rows, ids.plan, ids.num_tables, offsets, weights, None, ids.places)


def reduce_and_update(
    ids: Ids,
    rows: Tensor,
    upstream: Tensor,
    update: RowUpdate,
    out_rows: Tensor | None,
    scratch: Workspace,
) -> int:
    vectors = update.vectors
    length = rows.numel()
    tasks = tasks_for(length, vectors.width)
    # Only the kernel knows the busiest table's size. If it is short of memory it says how much it
    # needs, before it changes anything. That happens in the first steps alone.
    needed = 1
    while True:
        memory, size = scratch.at_least("sums", tasks * (needed + CACHE_LINE))
        shared = array.array("q", bytes(8 * (_BYTES_NEEDED + 1)))
        _reduce_and_update(
            tasks,
            kind_of(vectors.width, vectors.dtype),
            raw_ids(ids),
            (rows.data_ptr(), upstream.data_ptr(), upstream.shape[1]),
            raw_update(update),
            (memory, size // tasks & -CACHE_LINE),
            shared.buffer_info()[0],
            address(out_rows),
        )
        needed = shared[_BYTES_NEEDED]
        if not needed:
            return shared[_NUM_UPDATED]
        # Each task needs room for the whole busiest table. If that has most of the ids, many
        # threads would take much memory, and gain little since each reads all those ids.
        bytes_an_id = 4 * vectors.width + 28  # Its sum; and its cells, row and number.
        affordable = _MOST_COPIES * length * bytes_an_id + (1 << 24)
        tasks = max(1, min(tasks, affordable // needed))
