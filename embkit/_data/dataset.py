"""Data sets: held in memory, read in passes, or shuffled across ranks."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .._base import checks as check
from .._base.batch import Batch, check_offsets, with_sparse
from .._base.notes import check_labels, tensors_in
from .._base.ranks import Ranks
from .._base.streams import SideWork
from .._base.torch_internals import pytree
from .ahead import ahead
from .cells import Chunk
from .formats.arrow import is_frame, table_chunks, table_of_frame
from .kept import cuts_at, order_by
from .options import Options, check_options
from .pipeline import finished, load_first_pass, with_derived_slots
from .samples import Samples
from .schema import Progress, Schema
from .shuffling import batch_sizes, exchange_samples, sample_order, target_ranks


def generator(seed: int | None) -> torch.Generator | None:
    """A host generator for a seed. None stands for torch's own."""
    if seed is None:
        return None
    return torch.Generator("cpu").manual_seed(check.integer("seed", seed, 0, (1 << 64) - 1))


def _random_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def _checked(samples: Batch) -> Batch:
    """A user's batch on the host, with finite float32 features, and labels that fit its task."""
    samples = with_sparse(samples, "samples")
    size = samples.sparse.batch_size
    sparse = samples.sparse.to("cpu")
    _, dense, labels = samples
    check_offsets("offsets", sparse.offsets, len(sparse.keys))
    if dense is not None:
        dense = check.floats("dense", dense).detach().to("cpu", torch.float32)
        if dense.ndim != 2 or len(dense) != size:
            raise ValueError(f"dense has shape {tuple(dense.shape)}; expected ({size}, features)")
        if not dense.isfinite().all():
            raise ValueError("dense holds NaN or infinity; expected finite features")
    if labels is not None:
        labels = check.tensor("labels", labels).detach().to("cpu", torch.float32)
        has_several = labels.ndim == 2 and labels.shape[1] > 1
        check.shaped("labels", labels, (size, labels.shape[1]) if has_several else (size,))
        check_labels("labels", labels, samples.task)
    return Batch(sparse, dense, labels)


def _positions(indices: Any, size: int) -> Tensor:
    """The samples that an index stands for. Kernels trust them, so all are in range."""
    if isinstance(indices, slice):
        return torch.from_numpy(np.arange(*indices.indices(size)))
    given = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    if given.ndim > 1 or (given.size and given.dtype.kind not in "iub"):
        raise TypeError(
            f"indices must be positions, a slice or a mask, got {check.describe(indices)}"
        )
    if given.dtype.kind == "b":
        if given.shape != (size,):
            raise IndexError(f"the mask has {given.size:,} values; expected {size:,}")
        return torch.from_numpy(np.flatnonzero(given))
    outside = given[(given < -size) | (given >= size)]
    if outside.size:
        raise IndexError(f"there is no sample {outside[0]} among {size:,}")
    return torch.from_numpy(given.reshape(-1).astype(np.int64) % max(size, 1))


def _fraction_cuts(fractions: Sequence[float], size: int) -> list[int]:
    ends = list(itertools.accumulate(check.number("each fraction", f) for f in fractions))
    if not ends or ends[-1] > 1 + 1e-9:
        raise ValueError(f"fractions are {fractions}; expected some that add up to at most 1")
    if ends[-1] > 1 - 1e-9:  # nothing is left for one more part
        ends.pop()
    return [round(end * size) for end in ends]


class Dataset:
    """Samples in host memory, with no Python object for each. `read` makes one from files.

    Args:
        samples: all of them as one `Batch`. For weights, users or regression, see its
            `annotated`.

    Attributes:
        schema: how its columns were read, or None if it was not read from columns.
    """

    _missing_words: Mapping[str, int] = {}  # By column, the cells such as NA that were read.

    def __init__(self, samples: Batch) -> None:
        self._samples = Samples.of(_checked(samples))
        self.schema: Schema | None = None

    @classmethod
    def _of(cls, samples: Samples, schema: Schema | None) -> Any:
        """From samples that need no checks."""
        data = cls.__new__(cls)
        data._samples = samples
        data.schema = schema
        return data

    @staticmethod
    def _of_chunks(name: str, chunks: Iterator[Chunk], options: Options) -> "Dataset":
        progress = Progress(decimal=options.decimal)
        schema, samples, _ = load_first_pass(name, chunks, options, progress)
        data = Dataset._of(finished(schema, samples), schema)
        data._missing_words = dict(+progress.words)
        return data

    @staticmethod
    def from_arrow(table: Any, **options: Any) -> "Dataset":
        """From an Arrow table, a polars frame or anything else with Arrow's stream interface.

        It takes the options of `read` for columns.
        """
        checked = check_options(**options)
        if is_frame(table):  # Its own stream would include the index, and round mixed ids.
            table = table_of_frame(table, checked.key_rule, checked.column_filter())
        data = Dataset._of_chunks("the table", table_chunks(table), checked)
        checked.warn()
        return data

    @staticmethod
    def from_pandas(frame: Any, **options: Any) -> "Dataset":
        """From a pandas frame, with the options of `read` for columns. Its index is ignored."""
        checked = check_options(**options)
        table = table_of_frame(frame, checked.key_rule, checked.column_filter())
        data = Dataset._of_chunks("the table", table_chunks(table), checked)
        checked.warn()
        return data

    def __len__(self) -> int:
        return self._samples.size

    @property
    def slots(self) -> tuple[str, ...]:
        return self._samples.slots

    @property
    def num_dense(self) -> int:
        """How many dense features a sample has."""
        return 0 if self._samples.dense is None else self._samples.dense.shape[1]

    @property
    def num_labels(self) -> int:
        """How many labels a sample has, or would have if it were labelled."""
        if self._samples.labels is None:
            return len(self.schema._label_names) if self.schema else 0
        return math.prod(self._samples.labels.shape[1:])

    @property
    def columns(self) -> pa.Table:
        """Those named in `keep`, as they were read, with a row for each sample."""
        return pa.table({}) if self._samples.columns is None else self._samples.columns

    def __getitem__(self, indices: Any) -> "Dataset":
        """A data set of some samples: by position or positions, by a slice, or by a mask."""
        return Dataset._of(self._samples.take(_positions(indices, len(self))), self.schema)

    __getitems__ = __getitem__  # A DataLoader then takes a batch's samples in one call.

    def to_batch(self) -> Batch:
        """All samples as one batch. As `collate_fn`, it lets a DataLoader take a data set."""
        return self._samples.pack(torch.arange(len(self), device="cpu"))

    def _passes(self) -> Iterator[Samples]:
        """The samples, in as many parts as must take turns in memory."""
        yield self._samples

    def batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        *,
        device: torch.device | str = "cpu",
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[Batch]:
        """Every sample once. The next batch is packed and copied in the background.

        Args:
            batch_size: samples a batch; the last ones may be smaller.
            shuffle: whether to shuffle, within each pass if there are several.
            seed: for the shuffle. None uses torch's generator.
            device: where to deliver. A GPU gets one copy for each tensor, from pinned memory.
            rank, world_size: this process's share. Every rank gets the same number of batches,
                some perhaps empty. To shuffle, all must give the same seed.
        """
        batch_size = check.integer("batch_size", batch_size, 1)
        world_size = check.integer("world_size", world_size, 1)
        rank = check.integer("rank", rank, 0, world_size - 1)
        target = check.resolve_device(device)
        if shuffle and seed is None:
            if world_size > 1:
                raise ValueError(
                    "seed must be given to shuffle over several ranks, or they would overlap"
                )
            seed = _random_seed()
        random = generator(seed)

        def sent(samples: Samples, chosen: Tensor) -> tuple[Batch, SideWork]:
            batch = samples.pack(chosen, pinned=target.type == "cuda")
            copying = SideWork("copies", target)
            with copying.running():
                return batch.to(target, non_blocking=True), copying

        # An inner generator, so that bad arguments raise at the call, not at the first batch.
        def delivered() -> Iterator[Batch]:
            for samples in self._passes():  # in the foreground, as a pass may be collective
                order = sample_order(samples.size, shuffle, random)
                indices = self._batch_indices(order, batch_size, rank, world_size)
                for batch, copying in ahead(map(functools.partial(sent, samples), indices)):
                    copying.hand_over(*pytree.tree_leaves((batch, tensors_in(batch.sparse._notes))))
                    yield batch
                del samples  # or three passes would be in memory at once

        return delivered()

    def _batch_indices(
        self, order: Tensor, batch_size: int, rank: int, world_size: int
    ) -> tuple[Tensor, ...]:
        """The indices of the samples in each of this rank's batches."""
        sizes = batch_sizes(len(order), batch_size, world_size)
        return order.split(sizes)[rank::world_size] if sizes else ()

    def shuffle_across_ranks(
        self, by: str | None = None, *, seed: int | None = None, group: Any = None
    ) -> "Dataset":
        """For ranks that each read their own files: data whose every pass is dealt among them.

        This call is collective, and so is going through the result's `batches`. All ranks get the
        same number of batches, and no sample is dropped. The result has no `len()` or `split()`.

        Args:
            by: a slot, such as the user. Samples with the same first id in it go to one rank.
                By default, samples are dealt at random, anew each time.
            seed: for the dealing. None uses torch's generator.
            group: by default, all ranks.
        """
        return Across(self, by, seed, group)

    def split(
        self,
        *fractions: float,
        shuffle: bool = False,
        seed: int | None = None,
        rescale: bool = False,
        by: str | None = None,
        at: Sequence[Any] | None = None,
    ) -> tuple["Dataset", ...]:
        """Consecutive parts of those sizes. If they add up to less than 1, the rest is one more.

        Args:
            shuffle, seed: whether to shuffle first, and with what.
            rescale: let the first part alone decide the scaling and the buckets, so that held-out
                rows have no say. The parts then carry that schema, which is the one to serve with.
            by: a kept column of numbers or times. The samples are put in its order first.
            at: in place of sizes, the values of `by` that each start the next part.
        """
        check.choice("rescale", rescale, (False, True))
        if at is not None and (by is None or fractions):
            raise ValueError("at needs by, the column to cut, and takes the place of fractions")
        if by is not None and shuffle:
            raise ValueError("by puts the samples in order, so shuffle cannot be given too")
        order = sample_order(len(self), shuffle, generator(seed))
        cuts = _fraction_cuts(fractions, len(self)) if at is None else []
        if by is not None:
            positions, values = order_by(self.columns, by)
            order = torch.from_numpy(positions)
            if at is not None:
                cuts = cuts_at(by, values, at)
        parts = tuple(self[chosen] for chosen in order.tensor_split(cuts))
        if rescale and self.schema is not None:
            _fit_to_first(parts, self.schema)
        return parts

    def _roles(self) -> str:
        if self.schema is None:
            return f"slots={list(self.slots)}, dense={self.num_dense}"
        missing = f", taken as missing: {self._missing_words}" if self._missing_words else ""
        return self.schema._roles() + missing

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} samples, {self._roles()})"


def _fit_to_first(parts: tuple[Dataset, ...], old: Schema) -> None:
    first = parts[0]._samples
    new = old._with_edges_of(first.bucket_values)
    if old.mean is not None and first.dense is not None:
        new = new._refitted(first.dense)
    for part in parts:
        samples = part._samples
        if old.mean is not None and samples.dense is not None:
            samples = samples._replace(dense=new._rescaled(samples.dense, old))
        part._samples = samples if new.buckets == old.buckets else with_derived_slots(new, samples)
        part.schema = new


class Passes(Dataset):
    """Data larger than memory. The next pass loads while this one is in use.

    `_samples` is empty here. It only tells which slots, dense features and labels there are.
    """

    _load: Callable[[], Iterator[Samples]]

    def __len__(self) -> int:
        raise TypeError("data that is read in passes has no length, and cannot be split")

    @property
    def columns(self) -> pa.Table:
        raise TypeError("data that is read in passes does not hold its kept columns")

    def __bool__(self) -> bool:
        return True

    def _passes(self) -> Iterator[Samples]:
        return ahead(self._load())

    def __repr__(self) -> str:
        return f"Dataset(in passes, {self._roles()})"


class Across(Passes):
    """What `Dataset.shuffle_across_ranks` returns. Going through its batches is collective."""

    def __init__(self, local: Dataset, by: str | None, seed: int | None, group: Any) -> None:
        self.ranks = ranks = Ranks(group)
        with ranks.raise_together():
            check.choice("by", by, [None, *local.slots])
            if seed is None:
                seed = _random_seed()
            seed = check.integer("seed", seed, 0, (1 << 64) - 1)
        ranks.check_same("by, slots and dense features", (by, local.slots, local.num_dense))
        schemas = ranks.all_gather_object(local.schema and local.schema._meaning().to_dict())
        ranks.check_same("the presence of labels", local._samples.labels is not None)
        ranks.check_same("the labels", (local.num_labels, local._samples.notes.get("task")))
        if any(each != schemas[0] for each in schemas):
            raise ValueError(
                "the ranks read their data with different schemas, so its columns or scaling "
                "differ. Read one file that all can see, and then each rank's own with like="
            )
        self._samples = local._samples.emptied()
        self.schema = local.schema
        self._local = local
        self._by = by
        self._random = torch.Generator("cpu").manual_seed((seed + ranks.rank) % (1 << 64))

    def _passes(self) -> Iterator[Samples]:
        local_passes = self._local._passes()
        while True:
            with self.ranks.raise_together():
                samples = next(local_passes, None)
            if not any(self.ranks.all_gather_object(samples is not None)):
                return
            if samples is None:  # this rank has run out, but still receives from the others
                samples = self._samples
            targets = target_ranks(samples, self._by, self.ranks.size, self._random)
            yield exchange_samples(samples, targets, self.ranks)

    def _batch_indices(
        self, order: Tensor, batch_size: int, rank: int, world_size: int
    ) -> tuple[Tensor, ...]:
        if world_size != 1:
            raise ValueError("this data is one rank's share already; give no world_size")
        # All ranks take as many steps as the one with the most samples needs.
        most_samples = max(self.ranks.all_gather_object(len(order)))
        steps = math.ceil(most_samples / batch_size)
        return order.tensor_split(steps) if steps else ()

    def __repr__(self) -> str:
        return f"Dataset(shuffled across {self.ranks.size} ranks, {self._roles()})"
