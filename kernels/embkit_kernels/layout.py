"""The data layout that both back ends read and write.

A *column* holds one fixed-width value a row, in blocks of `BLOCK_ROWS` rows that never move.
A *space* is a set of keys; one index serves all the spaces of a module.

The index is open addressing with linear probing over 64-bit entries, `tag << 32 | reference`:

    hashed = mix(key) + space * GOLDEN
    tag    = low 32 bits of hashed
    home   = (high 32 bits of hashed) * len(entries) >> 32

`GOLDEN` is odd, so one key has a different tag in every space. An equal tag and an equal key
therefore prove the space equal too, and a lookup never reads the space column. No key is reserved.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SHIFT = 14
BLOCK_ROWS = 1 << BLOCK_SHIFT
MAX_ROWS = (1 << 31) - BLOCK_ROWS
MAX_ENTRIES = (1 << 32) - 1

# References. CLAIMED + position stands for a key of the running insert that has no row yet.
EMPTY, ERASED, FIRST_ROW, CLAIMED = 0, 1, 2, 1 << 31

# SplitMix64's constants.
GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

# The fields of a plan's row. A slot whose SPACE is -1 is ignored.
SPACE, COLUMN, POOLING, LEARNS = range(4)
PLAN_WIDTH = 4
SUM, MEAN, SQRTN = range(3)

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)


class Blocks(NamedTuple):
    """A column."""

    addresses: Tensor  # int64: where each block starts, aligned to 16 bytes
    width: int
    dtype: torch.dtype


class Index(NamedTuple):
    """The map from (space, key) to row.

    A new key draws the ticket `size`, which then goes up by one. Its row is
    `free[top - 1 - ticket]` while `ticket < top`, and the ticket itself after that.
    """

    entries: Tensor  # int64, never full
    keys: Blocks  # int64
    spaces: Blocks  # int16: space + 1, or 0 for an unused row
    size: Tensor  # int32 [1]
    free: Tensor  # int32
    top: int


class Ids(NamedTuple):
    """The ids of one lookup. Without `offsets` there is one slot, and each id is a bag."""

    keys: Tensor  # int64 [n], slot-major
    plan: Tensor  # int32 [slots, PLAN_WIDTH]; spaces are below `num_spaces`
    num_spaces: int
    offsets: Tensor | None = None  # int64 [slots * batch_size + 1]; kernels clamp them to n
    weights: Tensor | None = None  # float32 [n]
    mask: Tensor | None = None  # bool [n]; False ids have row -1

    @property
    def batch_size(self) -> int:
        if self.offsets is None:
            return self.keys.shape[0]
        return (self.offsets.shape[0] - 1) // self.plan.shape[0]


class Update(NamedTuple):
    """One optimiser step. Schedules and bias correction are already folded into `lr`."""

    rule: int
    lr: float
    weight_decay: float = 0.0
    eps: float = 0.0
    initial: float = 0.0  # added to an Adagrad sum when it is read, so that new state is zero
    rate1: float = 0.0  # 1 - beta1
    rate2: float = 0.0  # 1 - beta2


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
