"""Counting the occurrences of keys that wait for a row. Integer atomics are exact in any order."""

import triton.language as tl
from torch import Tensor

from ..layout import Blocks, Ids
from .hashing import GOLDEN, mix
from .ids import TABLE_ID, lanes, planned, search, unmasked
from .memory import cells
from .runtime import kernel, launch, programs

_COUNT = 512
COUNT = tl.constexpr(_COUNT)


@kernel("count")
def _tally_kernel(rows: tl.tensor, count: tl.tensor, amounts: tl.tensor, blocks: tl.tensor) -> None:
    position = lanes(COUNT)
    row = tl.load(rows + position, mask=position < count, other=-1)
    amount = tl.full([COUNT], 1, tl.int32)
    if amounts is not None:
        amount = tl.load(amounts + position, mask=row >= 0, other=0)
    tl.atomic_add(cells(blocks, row, row >= 0, 1, tl.int32), amount, mask=row >= 0, sem="relaxed")


@kernel("length", "slots", "batch_size", "size")
def _sketch_rows_kernel(
    keys: tl.tensor,
    plan: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    salts: tl.tensor,
    size: tl.tensor,
    out: tl.tensor,
) -> None:
    position = lanes(COUNT)
    level = tl.program_id(1).to(tl.int64)
    inside = position < length
    table_id = planned(plan, search(offsets, position, slots, batch_size), TABLE_ID)
    live = unmasked(mask, position, inside & (table_id >= 0))
    key = tl.load(keys + position, mask=live, other=0)
    stream = mix(key ^ tl.load(salts + table_id, mask=live, other=0))
    hashed = mix(stream + level.to(tl.uint64) * GOLDEN) >> 32
    row = level * size + ((hashed * size.to(tl.uint64)) >> 32).to(tl.int64)
    tl.store(out + level * length + position, tl.where(live, row, -1).to(tl.int32), mask=inside)


def tally(column: Blocks, rows: Tensor, amounts: Tensor | None) -> None:
    count = rows.shape[0]
    launch(_tally_kernel, (programs(count, _COUNT),), rows, count, amounts, column.addresses)


def sketch_rows(ids: Ids, salts: Tensor, size: int, out: Tensor) -> None:
    depth, length = out.shape
    launch(
        _sketch_rows_kernel,
        (programs(length, _COUNT), depth),
        *(ids.keys, ids.plan, ids.offsets, ids.mask, length, ids.plan.shape[0], ids.batch_size),
        *(salts, size, out),
    )
