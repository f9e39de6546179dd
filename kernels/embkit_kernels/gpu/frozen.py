"""The frozen layout's perfect hash. There is no loop and no atomic: a pilot, then one key."""

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import Frozen, Ids
from .hashing import GOLDEN, MIX_1, mix
from .ids import TABLE_ID, lanes, planned
from .runtime import kernel, launch, programs

FIRST = tl.constexpr(layout.FIRST)
CAPACITY = tl.constexpr(layout.CAPACITY)
FIRST_PILOT = tl.constexpr(layout.FIRST_PILOT)
BUCKETS = tl.constexpr(layout.BUCKETS)
SALT = tl.constexpr(layout.SALT)
STORED = tl.constexpr(layout.STORED)
DIRECTORY_WIDTH = tl.constexpr(layout.DIRECTORY_WIDTH)


@triton.jit
def _below(hashed: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (((hashed >> 32) * limit.to(tl.uint64)) >> 32).to(tl.int64)


@triton.jit
def frozen_rows(
    stored_keys: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    key: tl.tensor,
    table_id: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Each live key's row in one table, or -1."""
    own = directory + table_id * DIRECTORY_WIDTH
    live &= tl.load(own + STORED) > 0
    hashed = mix(key + tl.load(own + SALT))
    bucket = tl.load(own + FIRST_PILOT) + _below(hashed, tl.load(own + BUCKETS))
    pilot = tl.load(pilots + bucket, mask=live, other=0).to(tl.uint64)
    row = tl.load(own + FIRST) + _below((hashed ^ pilot * GOLDEN) * MIX_1, tl.load(own + CAPACITY))
    found = live & (tl.load(stored_keys + row, mask=live, other=0) == key)
    return tl.where(found, row, -1).to(tl.int32)


@kernel("length")
def _frozen_find_kernel(
    stored_keys: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    position = lanes(COUNT)
    inside = position < length
    key = tl.load(keys + position, mask=inside, other=0)
    row = frozen_rows(stored_keys, pilots, directory, key, planned(plan, 0, TABLE_ID), inside)
    tl.store(rows + position, row, mask=inside)


def frozen_find(table: Frozen, ids: Ids, rows: Tensor) -> None:
    arguments = (*table[:3], ids.keys, ids.plan, rows.shape[0], rows)
    launch(_frozen_find_kernel, (programs(rows.shape[0], 512),), *arguments, COUNT=512, num_warps=4)
