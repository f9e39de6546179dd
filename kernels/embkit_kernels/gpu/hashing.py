"""The hash function, and a step of linear probing."""

import triton
import triton.language as tl

from .. import layout

GOLDEN = tl.constexpr(layout.GOLDEN)
MIX_1 = tl.constexpr(layout.MIX_1)
MIX_2 = tl.constexpr(layout.MIX_2)


@triton.jit
def mix(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.uint64)
    bits = (bits ^ (bits >> 30)) * MIX_1
    bits = (bits ^ (bits >> 27)) * MIX_2
    return bits ^ (bits >> 31)


@triton.jit
def advance(at: tl.tensor, moving: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    at += moving.to(tl.int64)
    return tl.where(at == capacity, 0, at)
