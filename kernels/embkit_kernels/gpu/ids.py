"""Reading a lookup's ids inside a kernel. Offsets are clamped, so bad ones stay in bounds."""

import triton
import triton.language as tl

from .. import layout

TABLE_ID = tl.constexpr(layout.TABLE_ID)
COLUMN = tl.constexpr(layout.COLUMN)
POOLING = tl.constexpr(layout.POOLING)
LEARNS = tl.constexpr(layout.LEARNS)
PLAN_WIDTH = tl.constexpr(layout.PLAN_WIDTH)
SUM = tl.constexpr(layout.SUM)
MEAN = tl.constexpr(layout.MEAN)


@triton.jit
def lanes(COUNT: tl.constexpr) -> tl.tensor:
    """This program's 64-bit positions."""
    return tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def any_lane(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def planned(plan: tl.tensor, slot: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(plan + slot * PLAN_WIDTH + FIELD)


@triton.jit
def search(
    offsets: tl.tensor, position: tl.tensor, count: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """The last i below `count` with `offsets[i * stride] <= position`: a bag, or a slot.

    All lanes take the same number of steps, and neighbours read the same cached offsets.
    """
    low = tl.zeros(position.shape, tl.int64)
    if offsets is not None:
        while count > 1:
            half = count // 2
            low = tl.where(tl.load(offsets + (low + half) * stride) <= position, low + half, low)
            count -= half
    return low


@triton.jit
def in_a_bag(
    offsets: tl.tensor, position: tl.tensor, slots: tl.tensor, batch_size: tl.tensor
) -> tl.tensor:
    """False after the last bag, where a CUDA graph's input of fixed size holds padding."""
    found = position >= 0
    if offsets is not None:
        found = position < tl.load(offsets + slots.to(tl.int64) * batch_size)
    return found


@triton.jit
def bag_range(offsets: tl.tensor, bag: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if offsets is None:
        start = bag
        end = bag + 1
    else:
        start = tl.maximum(tl.load(offsets + bag), 0)
        end = tl.minimum(tl.load(offsets + bag + 1), length)
        end = tl.maximum(end, 0)
        start = tl.minimum(start, end)
    return start, end


@triton.jit
def unmasked(mask: tl.tensor, position: tl.tensor, live: tl.tensor) -> tl.tensor:
    if mask is not None:
        live = live & (tl.load(mask + position, mask=live, other=0) != 0)
    return live


@triton.jit
def bag_scale(pooling: tl.tensor, count: tl.tensor) -> tl.tensor:
    size = tl.maximum(count, 1).to(tl.float32)
    return tl.where(pooling == SUM, 1.0, 1.0 / tl.where(pooling == MEAN, size, tl.sqrt(size)))


@triton.jit
def origin(
    plan: tl.tensor,
    offsets: tl.tensor,
    position: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    columns: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each id's slot, the output row that it was pooled into, and the pooling's factor."""
    bags = slots.to(tl.int64) * batch_size
    # With one id in every bag, a position is its own bag, and nothing needs to be searched.
    bag = tl.minimum(position, bags - 1)
    start, end = bag_range(offsets, bag, length)
    if offsets is not None:
        if any_lane(((position < start) | (position >= end)) & (position < length)):
            bag = search(offsets, position, bags, 1)
            start, end = bag_range(offsets, bag, length)
    slot = bag // batch_size
    source = (bag - slot * batch_size) * columns + planned(plan, slot, COLUMN)
    return slot, source, bag_scale(planned(plan, slot, POOLING), end - start)
