"""Which rank owns which key, and what a lookup needs from the ranks.

`_distributed/` fills in the abstract classes.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import Ids, Partition

from .._base.constants import constant
from .._base.ranks import Ranks, Wait
from .column import Column
from .index import KeyIndex, Slots
from .pending import BagGradients

BY_TABLE = 3  # It follows the rules of `layout.Partition`, but needs no kernel.

Arrival = tuple[BagGradients, BagGradients | None, Tensor | None]
"""A backward's gradients and counts for this rank's rows.

If they came from several ranks, a last value is NaN if any rank's were not finite, and otherwise 0.
"""


class RemoteLookup(abc.ABC):
    """One lookup in tables that are split by key, whose keys are on their way to their owners."""

    samples: int  # on all ranks together
    served_rows: Tensor  # of the keys that this rank owns, once they have been pulled

    @abc.abstractmethod
    def served_ids(self, learning: frozenset[int]) -> tuple[Ids, Tensor | None]:
        """The keys that any rank wants from this one, and their occurrences if those were sent."""

    @abc.abstractmethod
    def pull(self, rows: Tensor, columns: list[Column], keep: bool) -> tuple[Tensor, list[Column]]:
        """Send out the `rows` of the served ids, and receive those that this rank wants.

        Gives each id's place in the copies, and the copies. Unless `keep` is set, the next lookup
        overwrites them.
        """

    @abc.abstractmethod
    def push(
        self, gradients: BagGradients, counts: BagGradients | None, scale: float
    ) -> Callable[[], Arrival]:
        """Start sending scaled gradients, and counts, to their keys' owners.

        Gives a function that waits for those that come here.
        """


class JoinedBatch(NamedTuple):
    """All ranks' samples, in the slots whose tables this rank owns."""

    slots: Slots
    columns: list[int]  # Where each of those belongs in the whole output.
    keys: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    mask: Tensor | None
    events: Tensor | None


class OwnerLookup(abc.ABC):
    """One lookup in tables that lie whole on their ranks, whose ids are on their way there."""

    samples: int  # on all ranks together
    weights_learn: bool  # on any rank

    @abc.abstractmethod
    def join(self, ids: Ids, events: Tensor | None) -> JoinedBatch:
        """Wait for the ids, and send their weights and mask, and the samples' events."""

    @abc.abstractmethod
    def deliver(self, pooled: Tensor) -> Tensor:
        """Send out the joined batch's output. Gives that of this rank's samples, in all slots."""

    @abc.abstractmethod
    def collect(self, upstream: Tensor, scale: float) -> Callable[[], tuple[Tensor, Tensor]]:
        """The reverse, scaled. The function waits for it, and for the flag of an `Arrival`."""

    @abc.abstractmethod
    def send_back(self, by_id: Tensor) -> Tensor:
        """Takes a value for each id of the joined batch, and gives one for each of this rank's."""


Remote = RemoteLookup | OwnerLookup


class Shards(Ranks, abc.ABC):
    """The ranks of a sharded store. With `limit`, its keys are 0 to limit - 1, and all exist."""

    wire_dtype: torch.dtype | None = None

    def __init__(
        self,
        group: Any,
        rule: int,
        bounds: tuple[int, ...] = (),
        limit: int | None = None,
        wire_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group)
        self.wire_dtype = wire_dtype
        self.rule = rule
        self.bounds = bounds
        self.limit = limit

    @abc.abstractmethod
    def begin_lookup(
        self, index: KeyIndex, slots: Slots, ids: Ids, samples: int, count_repeats: bool
    ) -> Remote:
        """Start sending a lookup's keys. With `count_repeats`, owners learn how often each came."""

    def on_the_wire(self, values: Tensor) -> Tensor:
        """Vectors or gradients as they are to travel."""
        is_narrow = self.wire_dtype is None or values.element_size() <= self.wire_dtype.itemsize
        return values if is_narrow else values.to(self.wire_dtype)

    def start_transfer(
        self, values: Tensor, sent: Sequence[int], out: Tensor, received: Sequence[int]
    ) -> Wait:
        """`start_all_to_all`, where `out` may have a wider dtype than the values travel in."""
        arriving = out if out.dtype == values.dtype else torch.empty_like(out, dtype=values.dtype)
        wait = self.start_all_to_all(values, sent, arriving, received)
        return wait if arriving is out else lambda: (wait(), out.copy_(arriving))

    def start_overflow_check(self, *gradients: Tensor) -> Callable[[], Tensor]:
        """Gives a function that waits for the last value of an `Arrival`."""
        sums = [each.sum(dtype=torch.float32) for each in gradients]
        flag = torch.stack(sums).sum().mul_(0).view(1)  # Infinity times 0 is NaN.
        wait = self.start_all_reduce(flag)
        return lambda: (wait(), flag)[1]

    def signature(self, table_id: int) -> list[int]:
        """Names this rank's share of a table, in whatever it saves."""
        return [self.rank, self.size, self.rule, *self.bounds]

    def partition(self, device: torch.device) -> Partition:
        bounds = constant(self.bounds, torch.int64, device) if self.bounds else None
        return Partition(self.rule, self.size, bounds)

    def own_ids(self) -> range:
        assert self.limit is not None
        if self.bounds:
            return range(self.bounds[self.rank], self.bounds[self.rank + 1])
        return range(self.rank, self.limit, self.size)

    def check_complete(self, found: int, is_whole_table: bool) -> None:
        """Refuse saved rows that would leave some id of a fixed range without one."""
        if self.limit is None:
            return
        expected = self.limit if is_whole_table else len(self.own_ids())
        if found != expected:
            raise ValueError(
                f"a ShardedEmbedding of {self.limit:,} ids needs them all, "
                f"but was given {found:,} where it has {expected:,}"
            )

    def outside(self, keys: Tensor) -> Tensor:
        assert self.limit is not None
        return (keys < 0) | (keys >= self.limit)

    def owners(self, keys: Tensor, table_id: int) -> Tensor:
        if self.limit is not None and len(wrong := keys[self.outside(keys)]):
            raise ValueError(f"keys holds {int(wrong[0])}; expected ids from 0 to {self.limit - 1}")
        out = torch.empty_like(keys, dtype=torch.int32)
        backend_for(keys.device).owners(keys.contiguous(), self.partition(keys.device), out)
        return out


def own_rows(shards: Shards | None, table_id: int, saved: Mapping[str, Tensor]) -> Tensor | slice:
    """Which saved rows belong here. They are a whole table's, or else say whose share they are."""
    if "shard" in saved:
        found = saved["shard"].tolist()
        if shards is None or found != shards.signature(table_id):
            raise ValueError(
                f"state_dict holds only the share of rank {found[0]} of {found[1]}, which this "
                "table is not. To change ranks or partition, use embkit.save and embkit.load"
            )
    if shards is None:
        return slice(None)
    return shards.owners(saved["keys"], table_id) == shards.rank


def shard_entry(shards: Shards | None, table_id: int, like: Tensor) -> dict[str, Tensor]:
    """What marks a state dict as one rank's share."""
    if shards is None or shards.size == 1:
        return {}
    return {"shard": like.new_tensor(shards.signature(table_id))}
