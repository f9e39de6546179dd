"""What is timed: table shapes and streams of ids."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base import checks as check
from .._base.batch import SparseBatch, offsets_from
from .._base.zipf import raw_ids, zipf


class Sample(NamedTuple):
    """One batch, in two forms."""

    batch: SparseBatch
    """Raw 64-bit ids."""
    rows: Tensor
    """The same ids as ready-made row numbers within their slot, most frequent first."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """Tables of float32 rows, with sum pooling, and the ids that reach them."""

    name: str
    batch_size: int = 2048
    min_ids: int = 1
    max_ids: int = 1
    slots: int = 26
    ids_per_slot: int = 100_000
    skew: float = 1.05
    dim: int = 16
    optimizer: str = "rowwise_adagrad"
    new_ids: bool = False
    """Whether every timed batch brings raw ids that were never seen before."""
    cvm: bool = False
    """Whether this times `ops.fused_seqpool_cvm` on gathered rows, rather than a table."""

    def __post_init__(self) -> None:
        for field in ("batch_size", "slots", "ids_per_slot", "dim"):
            check.integer(field, getattr(self, field), 1)
        min_ids = check.integer("min_ids", self.min_ids)
        check.integer("max_ids", self.max_ids, max(1, min_ids))
        check.integer("dim", self.dim, 3 if self.cvm else 1)
        check.number("skew", self.skew)
        check.choice("optimizer", self.optimizer, ["rowwise_adagrad", "sgd"])

    @property
    def slot_names(self) -> list[str]:
        return [f"s{slot}" for slot in range(self.slots)]

    def keys(self, slot: int) -> Tensor:
        """A slot's raw ids, by row number."""
        return torch.from_numpy(raw_ids(np.arange(self.ids_per_slot), slot))

    @property
    def _mean_ids(self) -> float:
        """How many ids a batch has on average, over all slots."""
        return self.slots * self.batch_size * (self.min_ids + self.max_ids) / 2

    def _sample(self, random: np.random.Generator, device: torch.device) -> Sample:
        lengths = random.integers(self.min_ids, self.max_ids + 1, (self.slots, self.batch_size))
        rows = [zipf(random, self.ids_per_slot, self.skew, count) for count in lengths.sum(1)]
        keys = np.concatenate([raw_ids(part, slot) for slot, part in enumerate(rows)])
        offsets = offsets_from(torch.from_numpy(lengths))
        batch = SparseBatch(self.slot_names, torch.from_numpy(keys), offsets)
        return Sample(batch.to(device), torch.from_numpy(np.concatenate(rows)).to(device))


def _named(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


MAIN = _named(
    Workload("small"),
    Workload("large", batch_size=8192),
    Workload("ragged", min_ids=0, max_ids=20),
    Workload(
        "cvm",
        batch_size=1024,
        min_ids=0,
        max_ids=6,
        slots=100,
        ids_per_slot=4096,
        skew=0,
        dim=11,
        cvm=True,
    ),
)
SWEEPS = _named(
    *(Workload(f"width-{dim}", dim=dim) for dim in (8, 24, 64, 128)),
    Workload("flatter", skew=0.8, batch_size=3001),
    Workload("uniform", skew=0),
    Workload("missing", min_ids=0),
    Workload("one-table", slots=1, batch_size=53_248, ids_per_slot=2_600_000),
    Workload("new-ids", skew=0, new_ids=True),
    Workload("big-table", skew=0, ids_per_slot=500_000),
    *(Workload(f"batch-{size}", batch_size=size) for size in (1, 8, 64)),
)
GPU = _named(
    Workload(
        "sequence", batch_size=104_858, slots=10, ids_per_slot=4_000_000, dim=128, optimizer="sgd"
    ),
    Workload(
        "find", batch_size=1 << 20, slots=1, ids_per_slot=1 << 26, skew=0, dim=8, optimizer="sgd"
    ),
)
WORKLOADS = MAIN | SWEEPS | GPU


def resolve(workload: str | Workload, changes: dict[str, Any]) -> Workload:
    if not isinstance(workload, Workload):
        check.choice("workload", workload, WORKLOADS)
        workload = WORKLOADS[workload]
    for field in changes:
        check.choice("each changed field", field, [f.name for f in dataclasses.fields(Workload)])
    return dataclasses.replace(workload, **changes)


def shrunk(workload: Workload, factor: int) -> Workload:
    """With batches and tables that many times smaller, under a name that says so."""
    if factor == 1:
        return workload
    return dataclasses.replace(
        workload,
        name=f"{workload.name}/{factor}",
        batch_size=max(1, round(workload.batch_size / factor)),
        ids_per_slot=max(1, round(workload.ids_per_slot / factor)),
    )
