"""The data layout that both back ends read and write.

A *column* holds one fixed-width value a row, in blocks of `BLOCK_ROWS` rows that never move.
One index serves all of a module's tables, which it knows by their numbers, the *table ids*.

The index's hash map belongs to the back end. The CPU's is in `cpu/buckets.py`. The GPU's is open
addressing with linear probing over 64-bit entries, `tag << 32 | reference`:

    hashed = mix(key) + table_id * GOLDEN
    tag    = low 32 bits of hashed
    home   = (high 32 bits of hashed) * len(entries) >> 32

`GOLDEN` is odd, so one key has a different tag in every table. An equal tag and an equal key
therefore prove the table equal too, and a lookup never reads a table id. No key is reserved.

The *frozen* layout has no probing. Each table has a perfect hash, after PTHash (Pibiri and Trani,
2021): keys fall into small buckets, and a bucket's 16-bit pilot sends its keys to unshared rows.

    hashed = mix(key + salt)
    pilot  = pilots[(hashed >> 32) * buckets >> 32]
    row    = ((hashed ^ pilot * GOLDEN) * MIX_1 >> 32) * capacity >> 32

The key is stored if that row holds it. An unused row holds a key that belongs elsewhere.
A refreshed table has a *patch* in front: a second, small one of the keys that have changed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

BLOCK_SHIFT = 14
BLOCK_ROWS = 1 << BLOCK_SHIFT
MAX_ROWS = (1 << 31) - BLOCK_ROWS
MAX_ENTRIES = (1 << 32) - 1

# References. CLAIMED + position stands for a key of the running insert that has no row yet.
EMPTY = 0
ERASED = 1
FIRST_ROW = 2
CLAIMED = 1 << 31

# SplitMix64's constants.
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB

NOISE_1 = 0x2C1B3C6D
NOISE_2 = 0x297A2D39  # odd, for a cheap 32-bit hash

# The fields of a plan's row. A slot whose TABLE_ID is -1 is ignored.
TABLE_ID, COLUMN, POOLING, LEARNS = range(4)
PLAN_WIDTH = 4
SUM, MEAN, SQRTN = range(3)

# The fields of a frozen table's line in the directory.
FIRST, CAPACITY, FIRST_PILOT, BUCKETS, SALT, STORED = range(6)
DIRECTORY_WIDTH = 6

# The state of a patch's row, if it is in use.
LIVE = 1
GONE = -1

# What stands before a pooled vector, with L = log(1 + x) of the pooled counters.
NO_HEAD = 0
SHOW = 1  # L(show)
SHOW_RATE = 2  # L(show), L(click) - L(show)
SHOW_CLICK = 3  # L(show), L(click)
CLICK_CONVERSION = 4  # L(click), L(conversion) - L(click)
SHOW_CLICK_CONVERSION = 5  # L(show), then the same
HEAD_WIDTHS = (0, 1, 2, 2, 2, 3)
EXACT, TRUNCATE, FLOOR = range(3)

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)

# A key's owner by hash is (mix(key ^ OWNER_SALT) >> 32) * ranks >> 32. Without the salt, a rank's
# keys would all have their homes in one part of its index.
BY_HASH, BY_REMAINDER, BY_RANGE = range(3)
OWNER_SALT = 0x2545F4914F6CDD1D


class Blocks(NamedTuple):
    """A column."""

    addresses: Tensor  # int64: where each block starts, aligned to 16 bytes
    width: int
    dtype: torch.dtype


Allocate = Callable[[int, torch.dtype, torch.device], Tensor]
"""Gives that many zeros, or raises MemoryError."""


class Entries(Protocol):
    """A back end's hash map. It starts empty, and needs a `reserve` before any kernel reads it.

    Where a method takes `num_rows`, no row from that one on is in use.
    """

    @property
    def nbytes(self) -> int: ...

    @property
    def room(self) -> int:
        """The number of keys up to which `reserve` has nothing to do."""

    def reserve(self, index: "Index", num_keys: int, num_rows: int) -> None:
        """Grow to hold that many keys in all. A failed allocation leaves it usable."""

    def emptied(self, num_keys: int) -> "Entries":
        """A new map with no keys, and just the room for the `num_keys` that this one has."""

    def note_erased(self, count: int) -> None:
        """Called after `erase`, which leaves it to the caller to count the keys that went."""

    def drop_tombstones(self, index: "Index", num_rows: int) -> None:
        """Win back the room of erased keys, without allocating."""


class Index(NamedTuple):
    """The map from (table id, key) to row.

    A new key draws the ticket `size`, which then goes up by one. Its row is
    `free[top - 1 - ticket]` while `ticket < top`, and the ticket itself after that.
    """

    entries: Entries
    keys: Blocks  # int64
    table_ids: Blocks  # int16: table id + 1, or 0 for an unused row
    size: Tensor  # int32 [1]
    free: Tensor  # int32
    top: int


class Patch(NamedTuple):
    """Rows that take the place of a frozen table's own. They are numbered on from those.

    The first five fields are as in `Frozen`. `filter` has 2^n bits, lowest first in each byte.
    A key can be in the patch only if the bit `(key + table_id) * GOLDEN >> 64 - n` is set.
    """

    keys: Tensor
    pilots: Tensor
    directory: Tensor
    vectors: Tensor
    counts: Tensor
    states: Tensor  # int8 [rows]: LIVE, or GONE for a key that is to read as absent
    filter: Tensor  # uint8


class Frozen(NamedTuple):
    """Read-only tables, one after another."""

    keys: Tensor  # int64 [rows]
    pilots: Tensor  # int16
    directory: Tensor  # int64 [tables, DIRECTORY_WIDTH]
    vectors: Tensor  # [rows, width]; or int8 [rows, int8_row_bytes(width)]
    width: int
    counts: Tensor | None = None  # float32 [rows, counters]
    patch: Patch | None = None


def int8_row_bytes(width: int) -> int:
    """An int8 row is a float32 scale, then the values, padded to a multiple of 4 bytes."""
    return 4 + -(-width // 4) * 4


class Ids(NamedTuple):
    """The ids of one lookup. Without `offsets`, each id is a bag.

    Then there is one slot, unless these came from the CPU's `detach_ids`.
    """

    keys: Tensor  # int64 [n], slot-major
    plan: Tensor  # int32 [slots, PLAN_WIDTH]; tables are below `num_tables`
    num_tables: int
    offsets: Tensor | None = None  # int64 [slots * batch_size + 1]; kernels clamp them to n
    weights: Tensor | None = None  # float32 [n]
    mask: Tensor | None = None  # bool [n]; False ids have row -1
    places: Tensor | None = None  # int32 [n]; in backward, added to an id's output column
    grouped: Any = None  # how a back end's `detach_ids` has grouped the ids by row

    @property
    def batch_size(self) -> int:
        num_bags = self.keys.shape[0] if self.offsets is None else self.offsets.shape[0] - 1
        return num_bags // self.plan.shape[0]


class Partition(NamedTuple):
    """Which rank owns a key. Every key has an owner, even one outside the bounds."""

    rule: int
    ranks: int
    bounds: Tensor | None  # int64 [ranks + 1], for BY_RANGE


class FirstValues(NamedTuple):
    """What new rows start with: a function of the key and of its table's seed."""

    vectors: Blocks
    seeds: Tensor  # int64 [tables]
    scale: float  # values are uniform between -scale and scale
    part: range  # the values of a row to write


Number = float | Tensor
"""A learning rate or step count, on the host or as one value on the device.

A CUDA graph can only follow the second kind. All those of one update are of the same kind.
"""


class StochasticRounding(NamedTuple):
    """The noise that rounds 16-bit rows: a function of the key, the step and the column.

    Noise is added to the bits that will be dropped, so a value rounds up with a probability
    equal to its distance from the neighbour below.
    """

    keys: Blocks
    step: Number


class Update(NamedTuple):
    """One optimiser step. Schedules and bias correction are already folded into `lr`."""

    rule: int
    lr: Number
    weight_decay: float = 0.0
    eps: float = 0.0
    initial: float = 0.0  # added to an Adagrad sum when it is read, so that new state is zero
    rate1: float = 0.0  # 1 - beta1
    rate2: float = 0.0  # 1 - beta2


class RowUpdate(NamedTuple):
    """An `Update`, and the columns that it changes."""

    vectors: Blocks
    state: list[Blocks]
    how: Update
    rounding: StochasticRounding


class CtrUpdate(NamedTuple):
    """PaddleBox's Adagrad on rows of `share` weights followed by `share` equal vectors."""

    share: int
    batch_size: float
    lr: Number
    g2sum: float
    bound: float
    vector_lr: Number
    vector_g2sum: float
    vector_bound: float


class Cvm(NamedTuple):
    """How rows of counters and values are filtered, pooled and headed."""

    counters: int  # 2, or 3 with conversions
    head: int
    skip: int  # leading values left out of the output
    filtered: bool  # by score, against each slot's threshold
    magnitude: int  # leading values in the magnitude filter, or 0 for no such filter
    rounding: int
    positions: int  # output blocks a bag; 1 sums the bag
    close_up: bool  # a filtered row gives up its position
    spill: bool  # the last position sums all the rows that remain
    show_coeff: float
    clk_coeff: float
    min_magnitude: float
    ratio: float  # quantising steps a unit
    pad: float

    def block_width(self, values: int) -> int:
        return HEAD_WIDTHS[self.head] + values - self.skip


class TableRows(NamedTuple):
    """Each id's counters and values, where they lie in a table. Row -1 reads zeros."""

    vectors: Blocks
    counts: Blocks  # float64
    rows: Tensor


class History(NamedTuple):
    """Histories `[batch, groups, slots, steps, dim]`, and ads `[batch, groups, ad_slots, dim]`."""

    batch: int
    groups: int
    slots: int
    steps: int
    dim: int
    ad_slots: int
    first_ad: int


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def blocks_of(matrix: Tensor) -> Blocks:
    """A contiguous matrix that has rows, as a column. Nothing is copied from the host."""
    start = matrix.data_ptr()
    step = BLOCK_ROWS * matrix.shape[1] * matrix.element_size()
    addresses = torch.arange(start, start + matrix.nbytes, step, device=matrix.device)
    return Blocks(addresses, matrix.shape[1], matrix.dtype)
