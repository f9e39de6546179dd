"""The index: find, insert, erase and rebuild.

A program is one warp with a key in each lane, so probe loops need no barrier. A hit reads one
32-byte sector of entries and one of keys, and makes no atomic.

Inserting takes two launches, and no lane ever waits for another. In the first, a new key claims
an empty entry with its *position in the input*, so its duplicates can recognise it by reading the
input, which is not changing. The second replaces those positions with rows, and writes the new
rows' first vectors.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import FirstValues, Ids, Index
from ..workspace import Workspace
from .hashing import GOLDEN, advance, mix
from .ids import LEARNS, TABLE_ID, any_lane, in_a_bag, lanes, planned, search, unmasked
from .memory import cells
from .rows import init_arguments, init_options, init_tile
from .runtime import WARP, kernel, launch, programs

EMPTY = tl.constexpr(layout.EMPTY)
ERASED = tl.constexpr(layout.ERASED)
FIRST_ROW = tl.constexpr(layout.FIRST_ROW)
CLAIMED = tl.constexpr(layout.CLAIMED)
LOW = tl.constexpr(0xFFFFFFFF)
KEYS = tl.constexpr(WARP)
_PUBLISHED = 128  # The ids that one program publishes, at one for each thread.
PUBLISHED = tl.constexpr(_PUBLISHED)


@triton.jit
def hash_key(
    key: tl.tensor, table_id: tl.tensor, capacity: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A key's home, and its tag in the high half of an entry."""
    hashed = mix(key) + table_id.to(tl.uint64) * GOLDEN
    home = ((hashed >> 32) * capacity.to(tl.uint64)) >> 32
    return home.to(tl.int64), (hashed << 32).to(tl.int64)


@triton.jit
def scan(
    entries: tl.tensor, capacity: tl.tensor, at: tl.tensor, tag: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Walk to the next entry that is empty or has the tag. The index is never full."""
    entry = tl.load(entries + at, mask=live, other=EMPTY)
    while any_lane((entry != EMPTY) & ((entry ^ tag) >> 32 != 0)):
        moving = (entry != EMPTY) & ((entry ^ tag) >> 32 != 0)
        at = advance(at, moving, capacity)
        entry = tl.where(moving, tl.load(entries + at, mask=moving, other=EMPTY), entry)
    return at, entry


@triton.jit
def probe(
    entries: tl.tensor,
    capacity: tl.tensor,
    stored_keys: tl.tensor,
    key: tl.tensor,
    table_id: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each live key's row, or -1, and the place of its entry."""
    at, tag = hash_key(key, table_id, capacity)
    found = tl.full(key.shape, -1, tl.int32)
    # Lanes scan tags until all have a candidate, then wait for their keys together.
    # A second round needs two keys with the same 32-bit tag.
    while any_lane(live):
        at, entry = scan(entries, capacity, at, tag, live)
        row = ((entry & LOW) - FIRST_ROW).to(tl.int32)
        candidate = row >= 0
        stored = tl.load(cells(stored_keys, row, candidate, 1, tl.int64), mask=candidate, other=0)
        found = tl.where(candidate & (stored == key), row, found)
        live = (entry != EMPTY) & (found < 0)
        at = advance(at, live, capacity)
    return found, at


@triton.jit
def swap(
    entries: tl.tensor,
    at: tl.tensor,
    idle: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    do: tl.tensor,
) -> tl.tensor:
    """A masked compare-and-swap. Other lanes swap ERASED for itself, at a place of their own."""
    old = tl.where(do, old, ERASED).to(tl.int64)
    new = tl.where(do, new, ERASED).to(tl.int64)
    return tl.atomic_cas(entries + tl.where(do, at, idle), old, new, sem="relaxed")


@kernel("capacity", "length", "slots", "batch_size")
def _find_kernel(
    entries: tl.tensor,
    capacity: tl.tensor,
    stored_keys: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    rows: tl.tensor,
    ERASE: tl.constexpr,
) -> None:
    position = lanes(KEYS)
    inside = position < length
    key = tl.load(keys + position, mask=inside, other=0)
    table_id = planned(plan, search(offsets, position, slots, batch_size), TABLE_ID)
    live = inside & (table_id >= 0) & in_a_bag(offsets, position, slots, batch_size)
    live = unmasked(mask, position, live)
    row, at = probe(entries, capacity, stored_keys, key, table_id, live)
    if ERASE:  # of a key's duplicates, only the one that gets there first frees the row
        before = tl.atomic_xchg(entries + at, ERASED, mask=row >= 0, sem="relaxed")
        row = tl.where(before == ERASED, -1, row)
    tl.store(rows + position, row, mask=inside)


@kernel("capacity", "length", "slots", "batch_size", "top")
def _claim_kernel(
    entries: tl.tensor,
    capacity: tl.tensor,
    stored_keys: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    rows: tl.tensor,
    stored_table_ids: tl.tensor,
    size: tl.tensor,
    free: tl.tensor,
    top: tl.tensor,
    new: tl.tensor,
    claimed_entries: tl.tensor,
    unfinished: tl.tensor,
) -> None:
    position = lanes(KEYS)
    inside = position < length
    key = tl.load(keys + position, mask=inside, other=0)
    slot = search(offsets, position, slots, batch_size)
    table_id = planned(plan, slot, TABLE_ID)
    learns = planned(plan, slot, LEARNS) != 0
    live = inside & (table_id >= 0) & in_a_bag(offsets, position, slots, batch_size)
    live = unmasked(mask, position, live)
    at, tag = hash_key(key, table_id, capacity)
    row = tl.full([KEYS], -1, tl.int32)
    # A link is the entry that a lane claimed, or -2 - the position of its duplicate that did.
    link = tl.full([KEYS], -1, tl.int64)
    while any_lane(live):
        at, entry = scan(entries, capacity, at, tag, live)
        trying = live & learns & (entry == EMPTY)
        if any_lane(trying):
            idle = tl.minimum(position, capacity - 1)
            before = swap(entries, at, idle, entry, tag | (position + CLAIMED), trying)
            entry = tl.where(trying, before, entry)
            link = tl.where(trying & (before == EMPTY), at, link)
        reference = entry & LOW
        candidate = ((entry ^ tag) >> 32 == 0) & (reference >= FIRST_ROW)
        claimed = candidate & (reference >= CLAIMED)
        stored = candidate & (reference < CLAIMED)
        its_row = (reference - FIRST_ROW).to(tl.int32)
        its_key = tl.load(cells(stored_keys, its_row, stored, 1, tl.int64), mask=stored, other=0)
        rival = tl.load(keys + (reference - CLAIMED), mask=claimed, other=0)
        row = tl.where(stored & (its_key == key), its_row, row)
        link = tl.where(claimed & (rival == key), -2 - (reference - CLAIMED), link)
        live = (entry != EMPTY) & (row < 0) & (link == -1)
        at = advance(at, live, capacity)

    won = link >= 0
    winners = tl.sum(won.to(tl.int32), 0)
    if winners > 0:  # one atomic draws the whole warp's tickets
        ticket = tl.atomic_add(size, winners, sem="relaxed") + tl.cumsum(won.to(tl.int32), 0) - 1
        reused = tl.load(free + (top - 1 - ticket), mask=won & (ticket < top), other=0)
        row = tl.where(won, tl.where(ticket < top, reused, ticket), row)
        tl.store(cells(stored_keys, row, won, 1, tl.int64), key, mask=won)
        tl.store(
            cells(stored_table_ids, row, won, 1, tl.int16), (table_id + 1).to(tl.int16), mask=won
        )
        tl.store(claimed_entries + position, link, mask=won)
    # Until the next launch, a duplicate of a new key has its link in place of a row.
    tl.store(rows + position, tl.where(link < -1, link.to(tl.int32), row), mask=inside)
    tl.store(new + position, tl.where(won, row, -1), mask=inside)
    tl.store(unfinished + tl.program_id(0), any_lane(link != -1).to(tl.int32))


@kernel("length")
def _publish_kernel(
    entries: tl.tensor,
    claimed_entries: tl.tensor,
    unfinished: tl.tensor,
    rows: tl.tensor,
    new: tl.tensor,
    length: tl.tensor,
    stored_keys: tl.tensor = None,
    stored_table_ids: tl.tensor = None,
    seeds: tl.tensor = None,
    vectors: tl.tensor = None,
    unit: tl.tensor = None,
    START: tl.constexpr = 0,
    STOP: tl.constexpr = 0,
    WIDTH: tl.constexpr = 0,
    DTYPE: tl.constexpr = "",
    ROWS: tl.constexpr = 0,
    COLUMNS: tl.constexpr = 0,
) -> None:
    position = lanes(PUBLISHED)
    inside = position < length
    # Late in training, most programs have no new key, and end here.
    if any_lane(tl.load(unfinished + position // KEYS, mask=inside, other=0)):
        link = tl.load(rows + position, mask=inside, other=-1)
        follows = link < -1
        tl.store(rows + position, tl.load(new + (-2 - link), mask=follows, other=-1), mask=follows)

        row = tl.load(new + position, mask=inside, other=-1)
        won = row >= 0
        at = tl.load(claimed_entries + position, mask=won, other=0)
        entry = tl.load(entries + at, mask=won, other=0)
        tl.store(entries + at, (entry >> 32 << 32) | (row.to(tl.int64) + FIRST_ROW), mask=won)
        if vectors is not None:
            table = (stored_keys, stored_table_ids, seeds, vectors, unit)
            first = tl.program_id(0).to(tl.int64) * PUBLISHED
            stop = tl.minimum(first + PUBLISHED, length)
            while first < stop:
                part = first + tl.arange(0, ROWS)
                some = tl.load(new + part, mask=part < stop, other=-1)
                init_tile(table, some, START, STOP, WIDTH, DTYPE, COLUMNS)
                first += ROWS


@kernel("capacity", "num_rows")
def _rebuild_kernel(
    entries: tl.tensor,
    capacity: tl.tensor,
    stored_keys: tl.tensor,
    stored_table_ids: tl.tensor,
    num_rows: tl.tensor,
) -> None:
    row = lanes(KEYS)
    inside = row < num_rows
    table_id = tl.load(cells(stored_table_ids, row, inside, 1, tl.int16), mask=inside, other=0) - 1
    live = table_id >= 0
    key = tl.load(cells(stored_keys, row, live, 1, tl.int64), mask=live, other=0)
    at, tag = hash_key(key, table_id, capacity)
    idle = tl.minimum(row, capacity - 1)
    empty = tl.full([KEYS], EMPTY, tl.int64)
    while any_lane(live):
        live = live & (swap(entries, at, idle, empty, tag | (row + FIRST_ROW), live) != EMPTY)
        at = advance(at, live, capacity)


def array_of(index: Index) -> Tensor:
    return index.entries.array  # type: ignore[attr-defined]


def _probe_arguments(index: Index, ids: Ids) -> tuple:
    """The leading arguments of every kernel that looks ids up."""
    return (
        *(array_of(index), array_of(index).shape[0], index.keys.addresses),
        *(ids.keys, ids.plan, ids.offsets, ids.mask),
        *(ids.keys.shape[0], ids.plan.shape[0], ids.batch_size),
    )


def find(index: Index, ids: Ids, rows: Tensor) -> None:
    grid = (programs(rows.shape[0], WARP),)
    launch(_find_kernel, grid, *_probe_arguments(index, ids), rows, ERASE=False, num_warps=1)


def insert(
    index: Index,
    ids: Ids,
    rows: Tensor,
    reserve: Callable[[int], Index],
    first_values: Callable[[], FirstValues] | None,
    scratch: Workspace,
) -> Tensor:
    length = rows.shape[0]
    claimed_entries = torch.empty_like(rows, dtype=torch.int64)
    new = torch.empty_like(rows)
    unfinished = rows.new_empty(programs(length, WARP))  # Whether each warp met a new key.
    index = reserve(length)  # counting the misses first would stall the host
    first = first_values() if first_values else None
    launch(
        _claim_kernel,
        (programs(length, WARP),),
        *_probe_arguments(index, ids),
        *(rows, index.table_ids.addresses, index.size, index.free, index.top),
        *(new, claimed_entries, unfinished),
        num_warps=1,
    )
    launch(
        _publish_kernel,
        (programs(length, _PUBLISHED),),
        *(array_of(index), claimed_entries, unfinished, rows, new, length),
        *(init_arguments(index, first) if first else ()),
        **(init_options(first) if first else {}),
    )
    return new


def erase(index: Index, ids: Ids, rows: Tensor) -> None:
    grid = (programs(rows.shape[0], WARP),)
    launch(_find_kernel, grid, *_probe_arguments(index, ids), rows, ERASE=True, num_warps=1)


def rebuild(index: Index, num_rows: int) -> None:
    launch(
        _rebuild_kernel,
        (programs(num_rows, WARP),),
        *(
            array_of(index),
            array_of(index).shape[0],
            index.keys.addresses,
            index.table_ids.addresses,
        ),
        num_rows,
        num_warps=1,
    )
