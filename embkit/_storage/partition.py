"""Which rank owns which key, and what a lookup needs from the ranks.

`_distributed/exchange.py` fills in the two abstract classes.
"""

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import Ids, Partition

from .._base.constants import constant
from .._base.ranks import Ranks
from .column import Column
from .index import KeyIndex, Slots
from .pending import BagGradients


class RemoteLookup(abc.ABC):
    """One lookup in a sharded table, whose keys are on their way to their owners."""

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
    ) -> tuple[BagGradients, BagGradients | None, Tensor]:
        """Send scaled gradients, and counts, to their keys' owners. Gives those that came here.

        The last result is NaN if any rank's gradient was not finite, and otherwise 0.
        """


class Shards(Ranks, abc.ABC):
    """The ranks of a sharded store. With `limit`, its keys are 0 to limit - 1, and all exist."""

    def __init__(
        self, group: Any, rule: int, bounds: tuple[int, ...] = (), limit: int | None = None
    ) -> None:
        super().__init__(group)
        self.rule = rule
        self.bounds = bounds
        self.limit = limit

    @abc.abstractmethod
    def begin_lookup(
        self, index: KeyIndex, slots: Slots, ids: Ids, samples: int, count_repeats: bool
    ) -> RemoteLookup:
        """Start sending a lookup's distinct keys, with their occurrences if asked."""

    @property
    def signature(self) -> list[int]:
        """Names this rank's share of the keys, in whatever it saves."""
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

    def owners(self, keys: Tensor) -> Tensor:
        if self.limit is not None and len(wrong := keys[self.outside(keys)]):
            raise ValueError(f"keys holds {int(wrong[0])}; expected ids from 0 to {self.limit - 1}")
        out = torch.empty_like(keys, dtype=torch.int32)
        backend_for(keys.device).owners(keys.contiguous(), self.partition(keys.device), out)
        return out


def own_rows(shards: Shards | None, saved: Mapping[str, Tensor]) -> Tensor | slice:
    """Which saved rows belong here. They are a whole table's, or else say whose share they are."""
    if "shard" in saved:
        found = saved["shard"].tolist()
        if shards is None or found != shards.signature:
            raise ValueError(
                f"state_dict holds only the share of rank {found[0]} of {found[1]}, which this "
                "table is not. To change ranks or partition, use embkit.save and embkit.load"
            )
    if shards is None:
        return slice(None)
    return shards.owners(saved["keys"]) == shards.rank


def shard_entry(shards: Shards | None, like: Tensor) -> dict[str, Tensor]:
    """What marks a state dict as one rank's share."""
    if shards is None or shards.size == 1:
        return {}
    return {"shard": like.new_tensor(shards.signature)}
