"""Feeding a model: on its device, a pass at a time if it is tiered, and a share for each rank."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
import xxhash
from torch import nn

from .._base import checks as check
from .._base.batch import Batch, SparseBatch, with_sparse
from .._base.notes import check_labels, mapped
from .._base.ranks import Ranks
from .._data.dataset import Across, Dataset, Passes
from .._data.samples import Samples
from .._nn.module import ranks_of, stores_in, tables_in, task_of
from .tiering import in_passes, tiered_stores

Data = Dataset | Batch | Iterable[Batch]


def device_of(model: nn.Module) -> torch.device:
    # Stores come first, since a tiered table's rows are not where its batches belong.
    holders: list[Any] = [*stores_in(model), *tables_in(model), *model.parameters()]
    return holders[0].device if holders else torch.device("cpu")


class Feed:
    """A user's data, as batches for one model.

    Attributes:
        example: a host batch of no samples, which shows what fields and notes the others have.
        steps: how many batches this rank gets in an epoch, if that is known.
        is_repeatable: whether the data can be gone through again.
        ranks: those that each get a part of the data.
    """

    example: Batch
    steps: int | None
    is_repeatable = True

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._device = device_of(model)
        self.ranks = ranks_of(model)

    def _batches(self, shuffle: bool, device: torch.device) -> Iterator[Batch]:
        raise NotImplementedError

    def batches(self, shuffle: bool = False) -> Any:
        """This rank's batches, on the model's device, as a generator that must be closed."""
        if not tiered_stores(self._model):
            return self._batches(shuffle, self._device)
        return in_passes(self._model, self._batches(shuffle, torch.device("cpu")), self._device)


def _fingerprint(samples: Samples) -> int:
    """Dense features are left out, since two machines may round their scaling differently."""
    digest = xxhash.xxh3_64()
    for part in (samples.lengths, samples.keys, samples.labels, samples.notes.get("sample_weight")):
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


class DatasetFeed(Feed):
    """Cuts a `Dataset` into batches. Each of the model's ranks takes a share."""

    def __init__(self, model: nn.Module, data: Dataset, batch_size: int) -> None:
        super().__init__(model)
        self._data = data
        self._batch_size = batch_size
        self.example = data._samples.example()
        per_step = batch_size * self.ranks.size
        self.steps = None if isinstance(data, Passes) else math.ceil(len(data) / per_step)
        if isinstance(data, Across):
            self.ranks = data.ranks

    def _batches(self, shuffle: bool, device: torch.device) -> Iterator[Batch]:
        ranks = self.ranks
        if ranks.size == 1 or isinstance(self._data, Across):
            return self._data.batches(self._batch_size, shuffle, device=device)
        seed = None
        if shuffle:  # All ranks must shuffle alike, or their shares would overlap.
            seed = ranks.all_gather_object(int(torch.randint(1 << 62, (), device="cpu")))[0]
        return _SameOnAllRanks(self._data, ranks).batches(
            self._batch_size, shuffle, seed, device=device, rank=ranks.rank, world_size=ranks.size
        )


def _emptied(batch: Batch) -> Batch:
    def none_of(values: Any) -> Any:
        return None if values is None else values.new_empty(0, *values.shape[1:], device="cpu")

    sparse = batch.sparse
    keys = none_of(sparse.keys)
    ids = (sparse.slots, keys, keys.new_zeros(1), none_of(sparse.weights))
    empty = SparseBatch._trusted(*ids, mapped(none_of, sparse._notes))
    return Batch(empty, none_of(batch.dense), none_of(batch.labels))


class IterableFeed(Feed):
    """Batches as they come. Each of the model's ranks brings its own, in any number."""

    def __init__(
        self, model: nn.Module, name: str, data: Any, labelled: bool, checks_labels: bool
    ) -> None:
        super().__init__(model)
        self._name = name
        self._data = [data] if isinstance(data, Batch) else data
        self._labelled = labelled
        self._checks_labels = checks_labels
        self.is_repeatable = not isinstance(data, Iterator)
        self.steps = _length_of(self._data) if self.ranks.size == 1 else None

        # The first batch is looked at now, so that bad options are refused before any training.
        with self.ranks.raise_together():
            rest = self._checked_batches()
            first = list(itertools.islice(rest, 1))
        self._begun: Iterator[Batch] | None = itertools.chain(first, rest)
        examples = self.ranks.all_gather_object([_emptied(batch) for batch in first])
        self.is_empty = not any(examples)
        if not self.is_empty:
            self.example = next(filter(None, examples))[0]

    def _checked_batches(self) -> Iterator[Batch]:
        task = None
        for number, batch in enumerate(self._data):
            name = f"batch {number} of {self._name}"
            batch = with_sparse(batch, name)
            if "task" not in batch.sparse._notes and task_of(self._model) != "binary":
                batch = batch.annotated(task=task_of(self._model))
            task = task or batch.task
            if batch.task != task:
                raise ValueError(f"{name} has the task {batch.task!r}, but the first had {task!r}")
            if not self._labelled:
                yield batch
                continue
            if batch.labels is None:
                raise ValueError(f"{name} has no labels")
            labels = check.tensor(f"the labels of {name}", batch.labels)
            size = batch.sparse.batch_size
            check.shaped(f"the labels of {name}", labels, (size, *labels.shape[1:2]))
            if self._checks_labels and labels.is_cpu:
                check_labels(name, labels, batch.task)
            yield batch._replace(labels=labels.float())

    def _in_step(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Lookups are collective, so a rank that has run out goes on with empty batches."""
        while True:
            with self.ranks.raise_together():
                batch = next(batches, None)
            if not any(self.ranks.all_gather_object(batch is not None)):
                return
            yield self.example if batch is None else batch

    def _batches(self, shuffle: bool, device: torch.device) -> Iterator[Batch]:
        batches = self._begun or self._checked_batches()
        self._begun = None
        count = 0
        for batch in batches if self.ranks.size == 1 else self._in_step(batches):
            count += 1
            yield batch.to(device, non_blocking=device.type == "cuda")
        if not count:
            raise ValueError(f"{self._name} gave no batches when it was gone through again")


def _length_of(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader has a length only if its data set does.
        return None


def check_is_data(name: str, data: Any) -> None:
    is_iterable = isinstance(data, Iterable) and not isinstance(data, str | bytes)
    if not is_iterable and not isinstance(data, Dataset):
        raise TypeError(
            f"{name} must be a Dataset or an iterable of batches, got {check.describe(data)}"
        )


def labelled_feed(
    model: nn.Module, name: str, data: Data, batch_size: int, any_labels: bool = False
) -> Feed:
    """With `any_labels`, a user's loss decides what a label may be."""
    check_is_data(name, data)
    check.integer("batch_size", batch_size, 1)
    if isinstance(data, Dataset):
        if not data or data._samples.labels is None:
            raise ValueError(f"{name} has no {'labels' if data else 'samples'}")
        return DatasetFeed(model, data, batch_size)
    feed = IterableFeed(model, name, data, labelled=True, checks_labels=not any_labels)
    if feed.is_empty:
        raise ValueError(f"{name} has no batches")
    return feed
