"""Which rank owns which key."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import Partition

from .._base.constants import constant
from .._base.ranks import Ranks


class Shards(Ranks):
    """The ranks of a sharded store. With `limit`, its keys are 0 to limit - 1."""

    lap: Callable[[str], None] | None = None  # told the name of each stage of a lookup as it ends

    def __init__(
        self, group: Any, rule: int, bounds: tuple[int, ...] = (), limit: int | None = None
    ) -> None:
        super().__init__(group)
        self.rule = rule
        self.bounds = bounds
        self.limit = limit

    @property
    def signature(self) -> list[int]:
        """Names this rank's share of the keys."""
        return [self.rank, self.size, self.rule, *self.bounds]

    def partition(self, device: torch.device) -> Partition:
        bounds = constant(self.bounds, torch.int64, device) if self.bounds else None
        return Partition(self.rule, self.size, bounds)

    def own_ids(self) -> range:
        assert self.limit is not None
        if self.bounds:
            return range(*self.bounds[self.rank : self.rank + 2])
        return range(self.rank, self.limit, self.size)

    def check_complete(self, found: int, expected: int) -> None:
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
    if "shard" in saved and (found := saved["shard"].tolist()) != (shards and shards.signature):
        raise ValueError(
            f"state_dict holds only the share of rank {found[0]} of {found[1]}, which this table "
            "is not. To change ranks or partition, use embkit.save and embkit.load"
        )
    return slice(None) if shards is None else shards.owners(saved["keys"]) == shards.rank


def shard_entry(shards: Shards | None, like: Tensor) -> dict[str, Tensor]:
    """What marks a state dict as partial."""
    return {"shard": like.new_tensor(shards.signature)} if shards and shards.size > 1 else {}
