"""The frozen layout's perfect hash. There is no loop and no atomic: a pilot, then one key.

A patch is searched alongside its table, so that their loads are in flight together. Its filter
would only add a step.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import Frozen, Ids, Patch
from .hashing import GOLDEN, MIX_1, mix
from .ids import TABLE_ID, lanes, planned
from .memory import frozen_cells
from .runtime import kernel, launch, programs

FIRST = tl.constexpr(layout.FIRST)
CAPACITY = tl.constexpr(layout.CAPACITY)
FIRST_PILOT = tl.constexpr(layout.FIRST_PILOT)
BUCKETS = tl.constexpr(layout.BUCKETS)
SALT = tl.constexpr(layout.SALT)
STORED = tl.constexpr(layout.STORED)
LIVE = tl.constexpr(layout.LIVE)
DIRECTORY_WIDTH = tl.constexpr(layout.DIRECTORY_WIDTH)


@triton.jit
def _below(hashed: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (((hashed >> 32) * limit.to(tl.uint64)) >> 32).to(tl.int64)


@triton.jit
def _find_in(index: tl.tuple, key: tl.tensor, table_id: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Each live key's row in one perfect hash, or -1."""
    stored_keys, pilots, directory = index
    own = directory + table_id * DIRECTORY_WIDTH
    live &= tl.load(own + STORED) > 0
    hashed = mix(key + tl.load(own + SALT))
    bucket = tl.load(own + FIRST_PILOT) + _below(hashed, tl.load(own + BUCKETS))
    pilot = tl.load(pilots + bucket, mask=live, other=0).to(tl.uint64)
    row = tl.load(own + FIRST) + _below((hashed ^ pilot * GOLDEN) * MIX_1, tl.load(own + CAPACITY))
    found = live & (tl.load(stored_keys + row, mask=live, other=0) == key)
    return tl.where(found, row, -1).to(tl.int32)


@triton.jit
def frozen_rows(
    index: tl.tuple, patch: tl.tuple, key: tl.tensor, table_id: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each live key's row or -1, and whether that is one of the patch's.

    Both tuples hold keys, pilots and directory. `patch` adds its states, or is all None.
    """
    patch_keys, patch_pilots, patch_directory, states = patch
    row = _find_in(index, key, table_id, live)
    is_patched = row < -1
    if states is not None:
        patch_row = _find_in((patch_keys, patch_pilots, patch_directory), key, table_id, live)
        is_patched = patch_row >= 0
        is_live = tl.load(states + patch_row, mask=is_patched, other=0) == LIVE
        row = tl.where(is_patched, tl.where(is_live, patch_row, -1), row)
    return row, is_patched


@triton.jit
def patched_cells(
    vectors: tl.tensor,
    patch_vectors: tl.tensor,
    row: tl.tensor,
    is_patched: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    start = frozen_cells(vectors, row, WIDTH, DTYPE)
    if patch_vectors is not None:
        start = tl.where(is_patched, frozen_cells(patch_vectors, row, WIDTH, DTYPE), start)
    return start


@kernel("length", "first_patch_row")
def _frozen_find_kernel(
    stored_keys: tl.tensor,
    pilots: tl.tensor,
    directory: tl.tensor,
    patch_keys: tl.tensor,
    patch_pilots: tl.tensor,
    patch_directory: tl.tensor,
    states: tl.tensor,
    first_patch_row: tl.tensor,
    keys: tl.tensor,
    plan: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    position = lanes(COUNT)
    inside = position < length
    key = tl.load(keys + position, mask=inside, other=0)
    index = (stored_keys, pilots, directory)
    patch = (patch_keys, patch_pilots, patch_directory, states)
    row, is_patched = frozen_rows(index, patch, key, planned(plan, 0, TABLE_ID), inside)
    row += tl.where(is_patched & (row >= 0), first_patch_row, 0).to(tl.int32)
    tl.store(rows + position, row, mask=inside)


def patch_arguments(patch: Patch | None) -> tuple[Tensor | None, ...]:
    """Its keys, pilots, directory and states; and then its vectors and counts."""
    if patch is None:
        return (None,) * 6
    return (*patch[:3], patch.states, patch.vectors, patch.counts)


def frozen_find(table: Frozen, ids: Ids, rows: Tensor) -> None:
    finder = (*table[:3], *patch_arguments(table.patch)[:4], table.keys.shape[0])
    arguments: tuple = (*finder, ids.keys, ids.plan, rows.shape[0], rows)
    launch(_frozen_find_kernel, (programs(rows.shape[0], 512),), *arguments, COUNT=512, num_warps=4)
