"""Sending keys to their owners.

In a scratch hash map, each distinct key of a table leaves the position of its first occurrence.
Those positions are then sorted by owner and table, so the layout is the same on every run. A
program is one warp with a key in each lane, as in the index.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import Ids, Partition
from ..workspace import Workspace
from .hashing import advance, mix
from .hashmap import EMPTY, FIRST_ROW, KEYS, LOW, hash_key, scan, swap
from .ids import TABLE_ID, any_lane, lanes, planned, search, unmasked
from .runtime import WARP, kernel, launch, programs

BY_HASH = tl.constexpr(layout.BY_HASH)
BY_REMAINDER = tl.constexpr(layout.BY_REMAINDER)
OWNER_SALT = tl.constexpr(layout.OWNER_SALT)
_COUNT = 512
COUNT = tl.constexpr(_COUNT)


@triton.jit
def _owner(key: tl.tensor, ranks: tl.tensor, bounds: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE == BY_HASH:
        owner = ((mix(key ^ OWNER_SALT) >> 32) * ranks.to(tl.uint64)) >> 32
    elif RULE == BY_REMAINDER:
        owner = key % ranks
        owner = tl.where(owner < 0, owner + ranks, owner)
    else:
        owner = search(bounds, key, ranks, 1)
    return owner.to(tl.int32)


@kernel("length", "ranks")
def _owners_kernel(
    keys: tl.tensor,
    length: tl.tensor,
    ranks: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    position = lanes(COUNT)
    key = tl.load(keys + position, mask=position < length, other=0)
    tl.store(out + position, _owner(key, ranks, bounds, RULE), mask=position < length)


@kernel("capacity", "length", "slots", "batch_size")
def _meet_kernel(
    entries: tl.tensor,
    capacity: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    links: tl.tensor,
) -> None:
    position = lanes(KEYS)
    inside = position < length
    key = tl.load(keys + position, mask=inside, other=0)
    table_id = planned(plan, search(offsets, position, slots, batch_size), TABLE_ID)
    live = unmasked(mask, position, inside & (table_id >= 0))
    at, tag = hash_key(key, table_id, capacity)
    mine = tag | (position + FIRST_ROW)
    link = tl.full([KEYS], -1, tl.int64)
    while any_lane(live):
        at, entry = scan(entries, capacity, at, tag, live)
        trying = live & (entry == EMPTY)
        if any_lane(trying):
            before = swap(entries, at, tl.minimum(position, capacity - 1), entry, mine, trying)
            entry = tl.where(trying, tl.where(before == EMPTY, mine, before), entry)
        candidate = live & ((entry ^ tag) >> 32 == 0)
        rival = tl.load(keys + ((entry & LOW) - FIRST_ROW), mask=candidate, other=0)
        met = candidate & (rival == key)
        # Programs start roughly in order, so few of a hot key's occurrences make this atomic.
        tl.atomic_min(entries + at, mine, mask=met & (mine < entry), sem="relaxed")
        link = tl.where(met, at, link)
        live = live & (link < 0)
        at = advance(at, live, capacity)
    tl.store(links + position, link, mask=inside)


@kernel("length", "slots", "batch_size", "num_tables", "ranks", "last")
def _buckets_kernel(
    entries: tl.tensor,
    links: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    num_tables: tl.tensor,
    ranks: tl.tensor,
    bounds: tl.tensor,
    last: tl.tensor,
    firsts: tl.tensor,
    buckets: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    position = lanes(COUNT)
    inside = position < length
    link = tl.load(links + position, mask=inside, other=-1)
    first = (tl.load(entries + link, mask=link >= 0, other=FIRST_ROW - 1) & LOW) - FIRST_ROW
    key = tl.load(keys + position, mask=inside, other=0)
    table_id = planned(plan, search(offsets, position, slots, batch_size), TABLE_ID)
    owner = _owner(key, ranks, bounds, RULE)
    bucket = tl.where(owner == last, ranks - 1, owner - (owner > last)) * num_tables + table_id
    tl.store(firsts + position, first.to(tl.int32), mask=inside)
    bucket = tl.where(first == position, bucket, ranks * num_tables)
    tl.store(buckets + position, bucket.to(buckets.dtype.element_ty), mask=inside)


@kernel("length")
def _lay_out_kernel(
    order: tl.tensor, keys: tl.tensor, length: tl.tensor, out: tl.tensor, ranked: tl.tensor
) -> None:
    place = lanes(COUNT)
    inside = place < length
    position = tl.load(order + place, mask=inside, other=0)
    tl.store(out + place, tl.load(keys + position, mask=inside, other=0), mask=inside)
    tl.store(ranked + position, place.to(tl.int32), mask=inside)


@kernel("length")
def _follow_kernel(places: tl.tensor, ranked: tl.tensor, length: tl.tensor) -> None:
    position = lanes(COUNT)
    first = tl.load(places + position, mask=position < length, other=-1)
    tl.store(places + position, tl.load(ranked + first, mask=first >= 0, other=-1), mask=first >= 0)


def owners(keys: Tensor, partition: Partition, out: Tensor) -> None:
    length = keys.shape[0]
    (rule, ranks, bounds) = partition
    launch(_owners_kernel, (programs(length, _COUNT),), keys, length, ranks, bounds, out, RULE=rule)


def route(
    ids: Ids,
    partition: Partition,
    last: int,
    places: Tensor,
    out: Tensor,
    counts: Tensor,
    scratch: Workspace,
) -> None:
    length = ids.keys.shape[0]
    (rule, ranks, bounds) = partition
    entries = scratch.take("distinct keys", torch.int64, 2 * length + 1).zero_()
    links = scratch.take("links", torch.int64, length)
    narrow = torch.int16 if counts.numel() < 1 << 15 else torch.int32  # half the sort's passes
    buckets = scratch.take("buckets", narrow, length)
    ranked = scratch.take("ranked", torch.int32, length)
    lookup = (ids.keys, ids.plan, ids.offsets)
    sizes = (length, ids.plan.shape[0], ids.batch_size)
    arguments = (entries, entries.shape[0], *lookup, ids.mask, *sizes, links)
    launch(_meet_kernel, (programs(length, WARP),), *arguments, num_warps=1)
    grid = (programs(length, _COUNT),)
    split = (ids.num_tables, ranks, bounds, last)
    launch(
        _buckets_kernel, grid, entries, links, *lookup, *sizes, *split, places, buckets, RULE=rule
    )
    ordered, order = torch.sort(buckets, stable=True)
    launch(_lay_out_kernel, grid, order, ids.keys, length, out, ranked)
    launch(_follow_kernel, grid, places, ranked, length)
    edges = torch.arange(counts.numel() + 1, dtype=narrow, device=counts.device)
    counts.view(-1).copy_(torch.searchsorted(ordered, edges).diff())
