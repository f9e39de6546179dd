"""Feeding a model: on its device, a pass at a time if it is tiered, and a share for each rank."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch
from .._base.ranks import Ranks
from .._data.dataset import Across, Dataset, Passes
from .._data.samples import Samples
from .._nn.module import ranks_of, stores_in, tables_in
from .tiering import in_passes


def device_of(model: nn.Module) -> torch.device:
    # Stores come first, since a tiered table's rows are not where its batches belong.
    holders: list[Any] = [*stores_in(model), *tables_in(model), *model.parameters()]
    return holders[0].device if holders else torch.device("cpu")


def check_labelled(name: str, data: Dataset) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"{name} must be a Dataset, got {type(data).__name__}")
    if not data or data._samples.labels is None:
        raise ValueError(f"{name} has no {'labels' if data else 'samples'}")


def steps_in(data: Dataset, batch_size: int, ranks: Ranks) -> int | None:
    check.integer("batch_size", batch_size, 1)
    return None if isinstance(data, Passes) else math.ceil(len(data) / (batch_size * ranks.size))


def _fingerprint(samples: Samples) -> int:
    """Dense features are left out, since two machines may round their scaling differently."""
    digest = xxhash.xxh3_64()
    for part in (samples.lengths, samples.keys, samples.labels):
        if part is not None:
            digest.update(part.contiguous().view(-1).numpy().data)
    return digest.intdigest()


class _SameOnAllRanks(Passes):
    """Data of which each rank takes a share. The ranks compare every pass before they use it."""

    def __init__(self, data: Dataset, ranks: Ranks) -> None:
        self._samples = data._samples
        self.schema = data.schema
        self._data = data
        self._ranks = ranks

    def _passes(self) -> Iterator[Samples]:
        passes = self._data._passes()
        while True:
            with self._ranks.raise_together():
                samples = next(passes, None)
            fingerprint = None if samples is None else _fingerprint(samples)
            if len(set(self._ranks.all_gather_object(fingerprint))) > 1:
                raise ValueError(
                    "the ranks were given different data. Give each all of it, and it takes its "
                    "share; or else give data.shuffle_across_ranks()"
                )
            if samples is None:
                return
            yield samples
            del samples  # or it would stay in memory while the next pass loads


def batches_for(model: nn.Module, data: Dataset, size: int, shuffle: bool) -> Any:
    """This rank's batches, on the model's device, as a generator that must be closed."""
    ranks = ranks_of(model)
    device = device_of(model)
    if any(store.tier for store in stores_in(model)):
        if ranks.size > 1:
            raise ValueError("model has both tiered and sharded tables; expected one kind")
        return in_passes(model, data.batches(size, shuffle), device)
    if ranks.size == 1 or isinstance(data, Across):
        return data.batches(size, shuffle, device=device)
    data = _SameOnAllRanks(data, ranks)
    seed = None
    if shuffle:  # All ranks must shuffle alike, or their shares would overlap.
        seed = ranks.all_gather_object(int(torch.randint(1 << 62, (), device="cpu")))[0]
    return data.batches(size, shuffle, seed, device=device, rank=ranks.rank, world_size=ranks.size)


def logits_and_labels(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Logits and labels. The model sees labels only in training, to count them."""
    assert batch.labels is not None
    inputs = batch if model.training else batch._replace(labels=None)
    logits = check.floats("the model's output", model(inputs))
    check.shaped("the model's output", logits, batch.labels.shape)
    return logits.float(), batch.labels
