"""Listing a lookup's ids by row, so that one program can sum a row's gradients with no atomics.

This is a counting sort in three launches, which never looks at more bits than it needs:

1. Count. Each row takes a cell in a scratch hash map, and each of its ids draws a *turn*, from 0.
2. Allot. Each distinct row, now called a *group*, is given a stretch of the list of terms.
3. Place. Each id writes its *term*, which says where its gradient lies, at its turn there.

A row with more than SHORT ids is cut into *pieces*, which many programs can sum at once.
The scratch map holds zeros between calls, so no launch is spent on clearing it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Ids
from ..workspace import Workspace
from .hashing import advance, mix
from .ids import LEARNS, any_lane, lanes, origin, planned, search
from .runtime import WARP, kernel, launch, programs, striding

SHORT = 32
# The ids in a piece, unless that would make more than MOST_PIECES of a row. It must be above SHORT,
# which then bounds the number of pieces.
PIECE = 256
MOST_PIECES = 128

# The fields of `Groups.totals`. The scratch map begins with the same three, as running counts.
NUM_GROUPS, NUM_TERMS, NUM_PIECES = (tl.constexpr(field) for field in range(3))
_HEADER = 4
HEADER = tl.constexpr(_HEADER)


class Groups(NamedTuple):
    """Only the device knows how much of each list is in use. All but `factors` are int32."""

    totals: Tensor
    rows: Tensor  # Each group's row,
    firsts: Tensor  # its first term, or `-1 - first_piece` if it was cut,
    counts: Tensor  # and how many of those it has.
    pieces: Tensor  # [n, 2]: each piece's first term, and how many it has.
    terms: Tensor  # A row of `upstream`; or `-1 - row`, if it must be multiplied by
    factors: Tensor  # this float32. A plain sum never touches these.


@triton.jit
def _draw(counter: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    """Where each lane's amount starts, in a stretch that one atomic takes for them all."""
    start = tl.atomic_add(counter, tl.sum(amounts, 0), sem="relaxed")
    return start + tl.cumsum(amounts, 0) - amounts


@kernel("capacity", "length", "slots", "batch_size")
def _count_kernel(
    scratch: tl.tensor,
    capacity: tl.tensor,
    rows: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    cell_of_id: tl.tensor,
    turns: tl.tensor,
    cell_of_group: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    cells = scratch + HEADER  # A cell is two numbers: its row + 1, and its count.
    position = lanes(COUNT)
    inside = position < length
    learns = planned(plan, search(offsets, position, slots, batch_size), LEARNS) != 0
    row = tl.load(rows + position, mask=inside & learns, other=-1)
    at = (((mix(row) >> 32) * capacity.to(tl.uint64)) >> 32).to(tl.int64)
    searching = row >= 0
    while any_lane(searching):
        owner = tl.load(cells + 2 * at, mask=searching, other=-1)
        empty = owner == 0
        if any_lane(empty):
            # The swap has no mask. Other lanes swap -1, which no cell holds, for itself.
            place = tl.where(empty, at, tl.minimum(position, capacity - 1))
            old = tl.where(empty, 0, -1)
            before = tl.atomic_cas(
                cells + 2 * place, old, tl.where(empty, row + 1, -1), sem="relaxed"
            )
            owner = tl.where(empty, tl.where(before == 0, row + 1, before), owner)
        searching = searching & (owner != row + 1)
        at = advance(at, searching, capacity)

    turn = tl.atomic_add(cells + 2 * at + 1, 1, mask=row >= 0, sem="relaxed")
    turn = tl.where(row >= 0, turn, -1)
    tl.store(cell_of_id + position, at.to(tl.int32), mask=inside)
    tl.store(turns + position, turn, mask=inside)
    if any_lane(turn == 0):
        group = _draw(scratch + NUM_GROUPS, (turn == 0).to(tl.int32))
        tl.store(cell_of_group + group, at.to(tl.int32), mask=turn == 0)


@kernel()
def _allot_kernel(
    scratch: tl.tensor,
    cell_of_group: tl.tensor,
    start_of_cell: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    pieces: tl.tensor,
    SHORT: tl.constexpr,
    PIECE: tl.constexpr,
    MOST_PIECES: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    num_groups = tl.load(scratch + NUM_GROUPS)
    first = tl.program_id(0).to(tl.int64) * COUNT
    while first < num_groups:
        group = first + tl.arange(0, COUNT)
        live = group < num_groups
        at = tl.load(cell_of_group + group, mask=live, other=0).to(tl.int64)
        cell = scratch + HEADER + 2 * at
        row = tl.load(cell, mask=live, other=0) - 1
        count = tl.load(cell + 1, mask=live, other=0)
        start = _draw(scratch + NUM_TERMS, count)
        tl.debug_barrier()  # Every cell has been read before any is cleared.
        tl.store(cell, 0, mask=live)
        tl.store(cell + 1, 0, mask=live)
        tl.store(start_of_cell + at, start, mask=live)
        tl.store(rows + group, row, mask=live)

        cut = count > SHORT
        if any_lane(cut):
            # The cuts depend on the count alone, which a deterministic run relies on.
            each = tl.maximum((count - 1) // MOST_PIECES + 1, PIECE)
            num_pieces = tl.where(cut, (count - 1) // each + 1, 0)
            first_piece = _draw(scratch + NUM_PIECES, num_pieces)
            done = 0
            while any_lane(done < num_pieces):
                piece = pieces + 2 * (first_piece + done)
                tl.store(piece, start + done * each, mask=done < num_pieces)
                tl.store(piece + 1, tl.minimum(count - done * each, each), mask=done < num_pieces)
                done += 1
            start = tl.where(cut, -1 - first_piece, start)
            count = tl.where(cut, num_pieces, count)
        tl.store(firsts + group, start, mask=live)
        tl.store(counts + group, count, mask=live)
        first += tl.num_programs(0) * COUNT


@kernel("length", "slots", "batch_size", "columns")
def _place_kernel(
    scratch: tl.tensor,
    cell_of_id: tl.tensor,
    turns: tl.tensor,
    start_of_cell: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    totals: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    position = lanes(COUNT)
    turn = tl.load(turns + position, mask=position < length, other=-1)
    live = turn >= 0
    at = tl.load(cell_of_id + position, mask=live, other=0)
    start = tl.load(start_of_cell + at, mask=live, other=0)
    _, source, factor = origin(plan, offsets, position, length, slots, batch_size, columns)
    if weights is not None:
        factor *= tl.load(weights + position, mask=live, other=0.0)
    if places is not None:
        source += tl.load(places + position, mask=live, other=0)
    scaled = factor != 1.0
    tl.store(terms + start + turn, tl.where(scaled, -1 - source, source).to(tl.int32), mask=live)
    tl.store(factors + start + turn, factor, mask=live & scaled)

    if tl.program_id(0) == 0:  # The running counts are final, and go back to zero.
        field = tl.arange(0, HEADER)
        tl.store(totals + field, tl.load(scratch + field))
        tl.debug_barrier()
        tl.store(scratch + field, 0)


def _in_input_order(cell_of_id: Tensor, turns: Tensor, cell_of_group: Tensor) -> None:
    """Redraw the turns, and reorder the groups, as if no id had overtaken another."""
    ordered, order = torch.where(turns >= 0, cell_of_id, -1).sort(stable=True)
    redrawn = torch.arange(len(turns), device=turns.device) - torch.searchsorted(ordered, ordered)
    turns.copy_(torch.where(turns >= 0, redrawn[order.argsort()], -1))
    cell_of_group.copy_(cell_of_id[(turns != 0).to(torch.uint8).argsort(stable=True)])


def _empty_groups(rows: Tensor) -> Groups:
    """Room for the worst case, in one allocation, of which a step touches only what it needs."""
    length = rows.shape[0]
    sizes = (_HEADER, length, length, length, 2 * (length // (SHORT + 1) + 1), length, length)
    # Each list starts at a multiple of 16 bytes.
    aligned = [programs(size, 4) * 4 for size in sizes]
    *lists, factors = rows.new_empty(sum(aligned)).split_with_sizes(aligned)
    return Groups._make((*lists, factors.view(torch.float32)))


def group_by_row(ids: Ids, rows: Tensor, upstream: Tensor, scratch: Workspace) -> Groups:
    """The groups of one or more ids. They depend on none of the caller's tensors."""
    if ids.grouped is not None:
        return ids.grouped
    if upstream.shape[0] * upstream.shape[1] >= 1 << 31:
        raise ValueError(f"a lookup on a GPU takes under 2^31 bags, got {upstream.shape[:2]}")
    length = rows.shape[0]
    capacity = min(2 * length, (1 << 31) - 1)
    groups = _empty_groups(rows)
    cell_of_id = scratch.at_least("cell of id", torch.int32, length)
    turns = scratch.at_least("turns", torch.int32, length)
    cell_of_group = scratch.at_least("cell of group", torch.int32, length)
    start_of_cell = scratch.at_least("start of cell", torch.int32, capacity)
    lookup = (ids.plan, ids.offsets, length, ids.plan.shape[0], ids.batch_size)

    with scratch.zeros("cells", torch.int32, _HEADER + 2 * capacity) as cells:
        launch(
            _count_kernel,
            (programs(length, WARP),),
            *(cells, capacity, rows, *lookup, cell_of_id, turns, cell_of_group),
            COUNT=WARP,
            num_warps=1,
        )
        if torch.are_deterministic_algorithms_enabled():
            _in_input_order(cell_of_id[:length], turns[:length], cell_of_group[:length])
        launch(
            _allot_kernel,
            (striding(length, 128),),
            *(cells, cell_of_group, start_of_cell),
            *(groups.rows, groups.firsts, groups.counts, groups.pieces),
            SHORT=SHORT,
            PIECE=PIECE,
            MOST_PIECES=MOST_PIECES,
            COUNT=128,
            num_warps=1,
        )
        launch(
            _place_kernel,
            (programs(length, 256),),
            *(cells, cell_of_id, turns, start_of_cell, *lookup, upstream.shape[1]),
            *(ids.weights, ids.places, groups.totals, groups.terms, groups.factors),
            COUNT=256,
        )
    return groups


def detach_ids(ids: Ids, rows: Tensor, upstream: Tensor, scratch: Workspace) -> Ids:
    # Grouping is due anyway, and after it the offsets and weights are not needed.
    grouped = group_by_row(ids, rows, upstream, scratch) if rows.shape[0] else None
    return Ids(rows, ids.plan, ids.num_tables, grouped=grouped)
