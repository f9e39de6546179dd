"""The backward pass of pooling and the optimiser's update, with no gradient written out.

A thread takes one table at a time. It adds each id's gradient to its row's sum, in scratch memory
that stays in cache, and then updates those rows. Each sum is taken in input order, so the result
does not depend on the thread count.

A table with more than its share of the ids is cut into *pieces* by a hash of the row, so that
threads can share it and still never meet on a row.
"""

import array
from typing import Any, NamedTuple

from numba import float32, int32, int64, uint32, uint64
from torch import Tensor

from ..layout import COLUMN, GOLDEN, LEARNS, NOISE_1, POOLING, TABLE_ID, Ids, RowUpdate
from ..workspace import Workspace
from .ids import RawIds, bag_scale, bag_start, one_id_each, planned, raw_ids, slot_end, weight
from .memory import (
    CACHE_LINE,
    copy_bytes,
    fetch_and_add,
    larger,
    pointer,
    prefetch,
    prefetch_span,
    smaller,
    stack,
)
from .optim import raw_update, update_rows
from .runtime import Kernel, address, helper, tasks_for
from .simd import Kind, float_bytes, kind_of, load, masked, store

_GRADIENTS_AHEAD = 48
_STAGED = 512
_FITS_IN_CACHE = 1 << 16  # The ids of a table whose scratch memory is about the size of L2.
# The counters that the tasks share, each in a cache line of its own.
_NEXT_PIECE, _NUM_UPDATED, _BYTES_NEEDED = 0, 8, 16


class _Piece(NamedTuple):
    """Which rows one task is summing, and its scratch memory for them."""

    number: int
    out_of: int
    cells: int  # int32: a hash map from a row to its place in `rows`, plus one.
    bits: int  # The log of that map's size.
    rows: int
    sums: int


@helper
def _map_bits(count: int) -> int:
    """The map is at most a quarter full while that fits in cache, and half full after that."""
    bits = 4
    while 1 << bits < larger(2 * count, smaller(4 * count, 1 << 15)):
        bits += 1
    return bits


@helper
def _is_in(piece: _Piece, row: int) -> bool:
    # Runs of 16 rows stay together, since they may share a cache line of optimiser state.
    hashed = uint64(uint32((row >> 4) * NOISE_1))
    return (row >= 0) & (int64(hashed * uint64(piece.out_of) >> uint64(32)) == piece.number)


@helper
def _first_cell(piece: _Piece, row: int) -> int:
    return int64(uint64(row) * uint64(GOLDEN) >> uint64(64 - piece.bits))


@helper
def _add_to_row(kind: Kind, piece: _Piece, num_rows: int, row: int, gradient: Any) -> int:
    """Gives the new number of distinct rows."""
    cells = pointer(piece.cells, int32)
    rows = pointer(piece.rows, int32)
    # Whether a row is new is unpredictable. So it is listed anyway, where an empty cell leads,
    # and only a collision takes a branch.
    rows[num_rows] = row
    at = _first_cell(piece, row)
    while True:
        entry = cells[at]
        place = entry - 1 if entry else num_rows
        if rows[place] == row:
            break
        at = (at + 1) & ((1 << piece.bits) - 1)
    cells[at] = place + 1
    target = piece.sums + place * float_bytes(kind)
    so_far = masked(load(kind, target), int32(-int64(entry != 0)))  # A new sum starts at zero.
    store(kind, target, so_far + gradient)
    return num_rows + (entry == 0)


@helper
def _add_slot(
    kind: Kind, ids: RawIds, slot: int, span: tuple, given: tuple, piece: _Piece, num_rows: int
) -> int:
    """Add the gradients of a slot's ids, which lie in `span`, to their rows' sums."""
    i, stop = span
    rows, source, stride = given
    first_bag = slot * ids.batch_size
    if one_id_each(ids, first_bag, ids.batch_size, i, stop):
        for j in range(i, stop):
            prefetch_span(source + _GRADIENTS_AHEAD * stride, float_bytes(kind))
            if rows[j] >= 0:
                num_rows = _add_to_row(kind, piece, num_rows, rows[j], load(kind, source))
            source += stride
        return num_rows
    for bag in range(first_bag, first_bag + ids.batch_size):
        end = smaller(bag_start(ids, bag + 1), stop)
        prefetch_span(source + _GRADIENTS_AHEAD * stride, float_bytes(kind))
        gradient = load(kind, source) * bag_scale(planned(ids, slot)[POOLING], end - i)
        while i < end:
            if rows[i] >= 0:
                num_rows = _add_to_row(kind, piece, num_rows, rows[i], gradient)
            i += 1
        source += stride
    return num_rows


@helper
def _add_slot_in_stages(
    kind: Kind, ids: RawIds, slot: int, span: tuple, given: tuple, piece: _Piece, num_rows: int
) -> int:
    """`_add_slot` for weighted or placed ids, and for pieces that are too large for the cache.

    It lists a chunk of the piece's ids with no branch, and prefetches for them before adding.
    """
    i, stop = span
    rows, source, stride = given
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
                end = stop if bag == last_bag else bag_start(ids, bag + 1)
                scale = bag_scale(planned(ids, slot)[POOLING], end - i)
            place = pointer(ids.places, int32)[i] if ids.places else 0
            listed_rows[count] = rows[i]
            gradients[count] = source + place * float_bytes(kind)
            factors[count] = scale * weight(ids, i)
            count += _is_in(piece, rows[i])
            i += 1
        for j in range(count):
            prefetch(piece.cells + 4 * _first_cell(piece, listed_rows[j]))
            prefetch_span(gradients[j], float_bytes(kind))
        for j in range(count):
            entry = pointer(piece.cells, int32)[_first_cell(piece, listed_rows[j])]
            place = entry - 1 if entry else num_rows + j
            prefetch(piece.rows + 4 * place)
            prefetch_span(piece.sums + place * float_bytes(kind), float_bytes(kind))
        for j in range(count):
            gradient = load(kind, gradients[j]) * factors[j]
            num_rows = _add_to_row(kind, piece, num_rows, listed_rows[j], gradient)
    return num_rows


@Kernel
def _reduce_and_update(
    task: int,
    tasks: int,
    kind: Kind,
    lookup: tuple,
    found: int,
    upstream: int,
    columns: int,
    update: tuple,
    scratch: tuple,
    shared: int,
    out_rows: int,
) -> None:
    ids = RawIds(*lookup)
    size = float_bytes(kind)
    memory = scratch[0] + task * scratch[1]

    # Each task works out for itself each slot's ids, and each table's slots and number of ids.
    bounds = pointer(memory, int64)
    next_slot = pointer(memory + 8 * (ids.slots + 1), int64)
    first_slot = pointer(memory + 8 * (2 * ids.slots + 1), int64)
    counts = pointer(memory + 8 * (2 * ids.slots + 1 + ids.num_tables), int64)
    bounds[0] = 0
    for slot in range(ids.slots):
        bounds[slot + 1] = larger(bounds[slot], slot_end(ids, slot))
    for table_id in range(ids.num_tables):
        first_slot[table_id] = -1
        counts[table_id] = 0
    total = 0
    most = 0
    for slot in range(ids.slots - 1, -1, -1):
        table_id = planned(ids, slot)[TABLE_ID]
        if table_id >= 0 and planned(ids, slot)[LEARNS]:
            next_slot[slot] = first_slot[table_id]
            first_slot[table_id] = slot
            counts[table_id] += bounds[slot + 1] - bounds[slot]
            total += bounds[slot + 1] - bounds[slot]
            most = larger(most, counts[table_id])

    cells = memory + 16 * (ids.slots + ids.num_tables + 1)
    distinct = cells + (4 << _map_bits(most))
    sums = (distinct + 4 * most + CACHE_LINE) & -CACHE_LINE
    if sums + most * size > memory + scratch[1]:
        pointer(shared, int64)[_BYTES_NEEDED] = sums + most * size - memory + CACHE_LINE
        return

    # All tasks go through the same pieces, and each stops at those whose turn it has drawn.
    # Busy tables come in a first round, so that none is left for one thread at the end.
    turn = -1
    my_turn = fetch_and_add(shared + 8 * _NEXT_PIECE, 1)
    for number in range(2 * ids.num_tables):
        table_id = number % ids.num_tables
        count = counts[table_id]
        is_busy = 4 * count * tasks > total
        if not count or is_busy != (number < ids.num_tables):
            continue
        pieces = larger(1, (4 * count * tasks + 3 * total - 1) // (4 * total))
        for piece_number in range(pieces):
            turn += 1
            if turn != my_turn:
                continue
            bits = _map_bits(count)
            piece = _Piece(piece_number, pieces, cells, bits, distinct, sums)
            in_stages = pieces > 1 or count > _FITS_IN_CACHE or ids.weights != 0 or ids.places != 0
            for at in range(1 << bits):
                pointer(cells, int32)[at] = 0
            num_rows = 0
            slot = first_slot[table_id]
            while slot >= 0:
                span = (bounds[slot], bounds[slot + 1])
                source = upstream + planned(ids, slot)[COLUMN] * size
                given = (pointer(found, int32), source, columns * size)
                if in_stages:
                    num_rows = _add_slot_in_stages(kind, ids, slot, span, given, piece, num_rows)
                else:
                    num_rows = _add_slot(kind, ids, slot, span, given, piece, num_rows)
                slot = next_slot[slot]
            update_rows(kind, update, pointer(distinct, int32), 0, num_rows, sums)
            if out_rows:
                place = fetch_and_add(shared + 8 * _NUM_UPDATED, num_rows)
                copy_bytes(out_rows + 4 * place, distinct, 4 * num_rows)
            my_turn = fetch_and_add(shared + 8 * _NEXT_PIECE, 1)


def reduce_and_update(
    ids: Ids,
    rows: Tensor,
    upstream: Tensor,
    update: RowUpdate,
    out_rows: Tensor | None,
    scratch: Workspace,
) -> int:
    vectors = update.vectors
    tasks = tasks_for(rows.shape[0], vectors.width)
    # Only the kernel knows the busiest table's size. If it is short of memory it says how much it
    # needs, before it changes anything. That happens in the first steps alone.
    needed = 16 * (ids.plan.shape[0] + ids.num_tables + 1)
    while needed:
        memory, size = scratch.at_least("sums", tasks * (needed + CACHE_LINE))
        shared = array.array("q", bytes(8 * (_BYTES_NEEDED + 1)))
        _reduce_and_update(
            tasks,
            kind_of(vectors.width, vectors.dtype),
            raw_ids(ids),
            rows.data_ptr(),
            upstream.data_ptr(),
            upstream.shape[1],
            raw_update(update),
            (memory, size // tasks & -CACHE_LINE),
            shared.buffer_info()[0],
            address(out_rows),
        )
        needed = shared[_BYTES_NEEDED]
    return shared[_NUM_UPDATED]
