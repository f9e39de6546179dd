"""Data sets: held in memory, or read in passes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._base import checks as check
from .._base.batch import Batch, SparseBatch, check_offsets
from .ahead import ahead
from .samples import Samples

if TYPE_CHECKING:
    from .schema import Schema


def generator(seed: int | None) -> torch.Generator | None:
    """A host generator for a seed. None stands for torch's own."""
    if seed is None:
        return None
    return torch.Generator("cpu").manual_seed(check.integer("seed", seed, 0, (1 << 64) - 1))


def order_of(size: int, shuffle: bool, random: torch.Generator | None) -> Tensor:
    if shuffle:
        return torch.randperm(size, generator=random, device="cpu")
    return torch.arange(size, device="cpu")


def _batch_sizes(samples: int, size: int, ranks: int) -> list[int]:
    """Sizes to deal to the ranks in turn, the same number to each."""
    rounds, rest = divmod(samples, size * ranks)
    if not rest:
        return [size] * (rounds * ranks)
    parts = ranks
    if rest < 2 * ranks and rounds and ranks > 1:  # too few for a round of their own
        rounds = rounds - 1
        rest = rest + size * ranks
        parts = 2 * ranks
    return (
        [size] * (rounds * ranks) + [rest // parts + rest % parts] + [rest // parts] * (parts - 1)
    )


def _checked(samples: Batch) -> Batch:
    if not isinstance(samples, Batch) or not isinstance(samples.sparse, SparseBatch):
        raise TypeError(f"samples must be a Batch of a SparseBatch, got {check.describe(samples)}")
    size = samples.sparse.batch_size
    sparse = samples.sparse.to("cpu")
    (_, dense, labels) = samples
    check_offsets("offsets", sparse.offsets, len(sparse.keys))
    if dense is not None:
        dense = check.floats("dense", dense).detach().to("cpu", torch.float32)
        if dense.ndim != 2 or len(dense) != size:
            raise ValueError(f"dense has shape {tuple(dense.shape)}; expected ({size}, features)")
        if not dense.isfinite().all():
            raise ValueError("dense holds NaN or infinity; expected finite features")
    if labels is not None:
        labels = check.tensor("labels", labels).detach().to("cpu", torch.float32)
        check.shaped("labels", labels, (size,))
        if len(wrong := labels[(labels != 0) & (labels != 1)]):
            raise ValueError(f"labels holds {wrong[0].item()}; expected 0 or 1")
    return Batch(sparse, dense, labels)


class Dataset:
    """Samples in host memory, with no Python object for each. `read` makes one from files.

    Args:
        samples: all of them as one `Batch`, with labels of 0 or 1 if it has any.

    Attributes:
        schema: how its columns were read, or None if it was not read from columns.
    """

    def __init__(self, samples: Batch) -> None:
        self._samples = Samples.of(_checked(samples))
        self.schema: Schema | None = None

    @classmethod
    def _of(cls, samples: Samples, schema: "Schema | None") -> Any:
        data = cls.__new__(cls)
        data._samples = samples
        data.schema = schema
        return data

    @staticmethod
    def from_arrow(table: Any, **options: Any) -> "Dataset":
        """From an Arrow table or record batch, with the options of `read` for columns."""
        from .reading import read_table

        return read_table(table, **options)

    @staticmethod
    def from_pandas(frame: Any, **options: Any) -> "Dataset":
        """From a pandas frame, with the options of `read` for columns. Its index is ignored."""
        from .formats.tables import table_of_frame
        from .reading import read_table

        return read_table(table_of_frame(frame), **options)

    def __len__(self) -> int:
        return self._samples.size

    @property
    def slots(self) -> tuple[str, ...]:
        return self._samples.slots

    @property
    def num_dense(self) -> int:
        """How many dense features a sample has."""
        return 0 if self._samples.dense is None else self._samples.dense.shape[1]

    def _passes(self) -> Iterator[Samples]:
        yield self._samples

    def _subset(self, chosen: Tensor) -> "Dataset":
        return Dataset._of(Samples.of(self._samples.pack(chosen)), self.schema)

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
        """Every sample once. The next batch is packed in the background.

        Args:
            batch_size: samples a batch; the last ones may be smaller.
            shuffle: whether to shuffle, within each pass if there are several.
            seed: for the shuffle. None uses torch's generator.
            device: where to deliver. A GPU gets at most five copies a batch, from pinned memory.
            rank, world_size: this process's share. Every rank gets the same number of batches,
                some perhaps empty. To shuffle, all must give the same seed.
        """
        size = check.integer("batch_size", batch_size, 1)
        ranks = check.integer("world_size", world_size, 1)
        rank = check.integer("rank", rank, 0, ranks - 1)
        where = check.resolve_device(device)
        if shuffle and seed is None and ranks > 1:
            raise ValueError(
                "seed must be given to shuffle over several ranks, or they would overlap"
            )
        if shuffle and seed is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        random = generator(seed)

        def packed(samples: Samples, parts: Sequence[Tensor]) -> Iterator[Batch]:
            return (samples.pack(chosen, pinned=where.type == "cuda") for chosen in parts)

        def delivered() -> Iterator[Batch]:
            for samples in self._passes():  # in the foreground, as a pass may be collective
                parts = self._dealt(order_of(samples.size, shuffle, random), size, rank, ranks)
                for batch in ahead(packed(samples, parts)):
                    yield batch.to(where, non_blocking=True)
                del samples

        return delivered()

    def _dealt(self, order: Tensor, size: int, rank: int, ranks: int) -> tuple[Tensor, ...]:
        """The samples of each of this rank's batches."""
        sizes = _batch_sizes(len(order), size, ranks)
        return order.split(sizes)[rank::ranks] if sizes else ()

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
        from .across import Across

        return Across(self, by, seed, group)

    def split(
        self, *fractions: float, shuffle: bool = False, seed: int | None = None
    ) -> tuple["Dataset", ...]:
        """Consecutive parts of those sizes. If they add up to less than 1, the rest is one more."""
        ends = list(itertools.accumulate(check.number("each fraction", f) for f in fractions))
        if not ends or ends[-1] > 1 + 1e-9:
            raise ValueError(f"fractions are {fractions}; expected some that add up to at most 1")
        cuts = [round(end * len(self)) for end in (ends[:-1] if ends[-1] > 1 - 1e-9 else ends)]
        return tuple(
            map(self._subset, order_of(len(self), shuffle, generator(seed)).tensor_split(cuts))
        )

    def _roles(self) -> str:
        return (
            f"slots={list(self.slots)}, dense={self.num_dense}"
            if self.schema is None
            else self.schema._roles()
        )

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} samples, {self._roles()})"


class Passes(Dataset):
    """Data larger than memory. The next pass loads while this one is in use."""

    _load: Callable[[], Iterator[Samples]]

    def __len__(self) -> int:
        raise TypeError("data that is read in passes has no length, and cannot be split")

    def __bool__(self) -> bool:
        return True

    def _passes(self) -> Iterator[Samples]:
        return ahead(self._load())

    def __repr__(self) -> str:
        return f"Dataset(in passes, {self._roles()})"
