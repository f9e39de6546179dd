"""Shuffling samples between ranks that each read their own part of the data."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import BY_HASH, Partition

from .._base import checks as check
from .._base.batch import offsets_from
from .._base.ranks import Ranks
from .dataset import Dataset, Passes, order_of
from .samples import Samples


def _targets(samples: Samples, by: str | None, ranks: int, random: torch.Generator) -> Tensor:
    """Each sample's rank: by the first id of a slot, or at random if it has none."""
    start = int(torch.randint(ranks, (), generator=random, device="cpu"))
    targets = ((order_of(samples.size, True, random) + start) % ranks).int()
    if by is not None:
        slot = samples.slots.index(by)
        has_id = samples.lengths[:, slot] > 0
        keys = samples.keys[(samples.starts[:-1] + samples.lengths[:, :slot].sum(1))[has_id]]
        owners = torch.empty_like(keys, dtype=torch.int32)
        backend_for(keys.device).owners(keys, Partition(BY_HASH, ranks, None), owners)
        targets[has_id] = owners
    return targets


def _exchanged(samples: Samples, targets: Tensor, ranks: Ranks) -> Samples:
    device = ranks.device
    weights = samples.weights
    if any(ranks.all_gather_object(weights is not None)) and weights is None:
        weights = torch.ones_like(samples.keys, dtype=torch.float32)
    by_sample = ranks.routing(targets.to(device))
    by_id = ranks.routing(targets.repeat_interleave(samples.starts.diff()).to(device))
    parts = [(by_sample, samples.lengths), (by_id, samples.keys), (by_id, weights)]
    parts += [(by_sample, samples.dense), (by_sample, samples.labels)]
    moved: list[Any] = [
        None if p is None else routing.send(p.to(device)).cpu() for routing, p in parts
    ]
    return Samples(samples.slots, offsets_from(moved[0].sum(1)), *moved)


class Across(Passes):
    """What `Dataset.shuffle_across_ranks` returns. Going through its batches is collective."""

    def __init__(self, local: Dataset, by: str | None, seed: int | None, group: Any) -> None:
        self.ranks = ranks = Ranks(group)
        with ranks.raise_together():
            check.choice("by", by, [None, *local.slots])
            seed = int(torch.randint(1 << 62, (), device="cpu")) if seed is None else seed
            seed = check.integer("seed", seed, 0, (1 << 64) - 1)
        ranks.check_same("by, slots and dense features", (by, local.slots, local.num_dense))
        schemas = ranks.all_gather_object(local.schema and local.schema.to_dict())
        ranks.check_same("the presence of labels", local._samples.labels is not None)
        if any(each != schemas[0] for each in schemas):
            raise ValueError(
                "the ranks read their data with different schemas, so its columns or scaling "
                "differ. Read one file that all can see, and then each rank's own with like="
            )
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        self._samples = Samples.of(local._samples.pack(nothing))
        self.schema = local.schema
        self._local = local
        self._by = by
        self._random = torch.Generator("cpu").manual_seed((seed + ranks.rank) % (1 << 64))

    def _passes(self) -> Iterator[Samples]:
        own = self._local._passes()
        while True:
            with self.ranks.raise_together():
                samples = next(own, None)
            if not any(self.ranks.all_gather_object(samples is not None)):
                return
            samples = samples or self._samples
            targets = _targets(samples, self._by, self.ranks.size, self._random)
            yield _exchanged(samples, targets, self.ranks)

    def _dealt(self, order: Tensor, size: int, rank: int, ranks: int) -> tuple[Tensor, ...]:
        if ranks != 1:
            raise ValueError("this data is one rank's share already; give no world_size")
        steps = -(-max(self.ranks.all_gather_object(len(order))) // size)
        return order.tensor_split(steps) if steps else ()

    def __repr__(self) -> str:
        return f"Dataset(shuffled across {self.ranks.size} ranks, {self._roles()})"
