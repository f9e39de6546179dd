"""Samples held as columns, and cut into batches."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from . import _checks as check
from ._batch import Batch, SparseBatch, offsets_from


def generator(seed: int | None) -> torch.Generator | None:
    """A host generator for a seed. None stands for torch's own."""
    if seed is None:
        return None
    return torch.Generator("cpu").manual_seed(check.integer("seed", seed, 0, (1 << 64) - 1))


class Dataset:
    """Samples in host memory.

    Args:
        samples: all of them as one `Batch`, with labels of 0 or 1 if it has any.
    """

    def __init__(self, samples: Batch) -> None:
        if not isinstance(samples, Batch) or not isinstance(samples.sparse, SparseBatch):
            raise TypeError(
                f"samples must be a Batch of a SparseBatch, got {check.describe(samples)}"
            )
        size, (_, dense, labels) = samples.sparse.batch_size, samples
        if dense is not None:
            dense = check.floats("dense", dense).detach().to("cpu", torch.float32)
            if dense.ndim != 2 or len(dense) != size:
                raise ValueError(
                    f"dense has shape {tuple(dense.shape)}; expected ({size}, features)"
                )
            if not dense.isfinite().all():
                raise ValueError("dense holds NaN or infinity; expected finite features")
        if labels is not None:
            labels = check.tensor("labels", labels).detach().to("cpu", torch.float32)
            check.shaped("labels", labels, (size,))
            if len(wrong := labels[(labels != 0) & (labels != 1)]):
                raise ValueError(f"labels holds {wrong[0].item()}; expected 0 or 1")
        self._samples = Batch(samples.sparse.to("cpu"), dense, labels)

    def __len__(self) -> int:
        return self._samples.sparse.batch_size

    @property
    def slots(self) -> tuple[str, ...]:
        return self._samples.sparse.slots

    @property
    def num_dense(self) -> int:
        """How many dense features a sample has."""
        return 0 if self._samples.dense is None else self._samples.dense.shape[1]

    def _take(self, chosen: Tensor, sources: Tensor | None = None) -> Batch:
        """The chosen samples. `sources`, `[slots, B]`, can take each slot's bags from others."""
        sparse, dense, labels = self._samples
        firsts = torch.arange(len(self.slots), device="cpu")[:, None] * len(self)
        bags = (firsts + (chosen if sources is None else sources)).view(-1)
        starts, ends = (
            sparse.offsets.index_select(0, bags),
            sparse.offsets[1:].index_select(0, bags),
        )
        offsets = offsets_from(ends - starts)
        positions = (starts - offsets[:-1]).repeat_interleave(ends - starts)
        positions += torch.arange(len(positions), device="cpu")
        weights = None if sparse.weights is None else sparse.weights[positions]
        return Batch(
            SparseBatch._trusted(self.slots, sparse.keys[positions], offsets, weights),
            None if dense is None else dense[chosen],
            None if labels is None else labels[chosen],
        )

    def _order(self, shuffle: bool, seed: int | None) -> Tensor:
        if shuffle:
            return torch.randperm(len(self), generator=generator(seed), device="cpu")
        return torch.arange(len(self), device="cpu")

    def batches(
        self, batch_size: int, shuffle: bool = False, seed: int | None = None
    ) -> Iterator[Batch]:
        """Every sample once; the last batch may be smaller. `seed=None` uses torch's generator."""
        size, order = check.integer("batch_size", batch_size, 1), self._order(shuffle, seed)
        return (self._take(order[start : start + size]) for start in range(0, len(self), size))

    def split(
        self, *fractions: float, shuffle: bool = False, seed: int | None = None
    ) -> tuple["Dataset", ...]:
        """Consecutive parts of those sizes. If they add up to less than 1, the rest is one more."""
        ends = list(itertools.accumulate(check.number("each fraction", f) for f in fractions))
        if not ends or ends[-1] > 1 + 1e-9:
            raise ValueError(f"fractions are {fractions}; expected some that add up to at most 1")
        cuts = [round(end * len(self)) for end in (ends[:-1] if ends[-1] > 1 - 1e-9 else ends)]
        return tuple(Dataset(self._take(p)) for p in self._order(shuffle, seed).tensor_split(cuts))

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} samples, slots={list(self.slots)}, dense={self.num_dense})"
