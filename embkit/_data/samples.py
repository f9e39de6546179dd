"""Samples in flat arrays, sample by sample, so that a shuffled one is a few cache lines."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .._base.batch import Batch, SparseBatch, offsets_from
from .._base.notes import NO_NOTES, Notes, filled, mapped, tensors_in
from .kept import joined_columns


class _Ragged(NamedTuple):
    """A matrix of bags, stored row by row."""

    starts: Tensor  # int64 [rows + 1], into keys
    lengths: Tensor  # int32 [rows, columns]
    keys: Tensor
    weights: Tensor | None


def _transpose(
    source: _Ragged, chosen: Tensor, pinned: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The chosen rows' bags, column by column, as offsets, keys and weights."""
    from embkit_kernels.cpu.packing import pack

    starts = source.starts.numpy()
    rows = chosen.numpy()
    num_keys = int((starts[rows + 1] - starts[rows]).sum())
    num_bags = len(rows) * source.lengths.shape[1]

    def empty(size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned)

    offsets = empty(num_bags + 1, torch.int64)
    keys = empty(num_keys, torch.int64)
    weights = None if source.weights is None else empty(num_keys, torch.float32)
    pack(source, chosen, (offsets, keys, weights))
    return offsets, keys, weights


def _lengths(offsets: Tensor, num_rows: int, num_columns: int) -> Tensor:
    """The bags' lengths, as an int32 matrix."""
    bounds = offsets.numpy()
    lengths = np.empty((num_rows, num_columns), np.int32)
    np.subtract(bounds[1:], bounds[:-1], out=lengths.ravel(), casting="unsafe")
    return torch.from_numpy(lengths)


def _take_rows(values: Tensor | None, chosen: Tensor, pinned: bool) -> Tensor | None:
    if values is None:
        return None
    out = values.new_empty(len(chosen), *values.shape[1:], pin_memory=pinned)
    # NumPy, because torch would wake its threads. With "clip", it writes straight into `out`.
    values.numpy().take(chosen.numpy(), axis=0, out=out.numpy(), mode="clip")
    return out


class Samples(NamedTuple):
    """How a data set is held. It is sample-major, where a batch is slot-major."""

    slots: tuple[str, ...]
    starts: Tensor  # int64 [samples + 1], into keys
    lengths: Tensor  # int32 [samples, slots]
    keys: Tensor
    weights: Tensor | None
    dense: Tensor | None
    labels: Tensor | None
    notes: Notes = NO_NOTES
    bucket_values: Tensor | None = None  # float32, kept so that the edges can be fitted again
    columns: pa.Table | None = None

    @classmethod
    def of(cls, batch: Batch) -> "Samples":
        """From a checked batch on the host."""
        sparse = batch.sparse
        size = sparse.batch_size
        num_slots = len(sparse.slots) or 1  # Data with no ids has one empty bag a sample.
        cpu = torch.device("cpu")
        keys, offsets, weights = sparse._tensors(cpu)
        slots = torch.arange(num_slots + 1, device=cpu)
        # NumPy throughout: torch's threads would spin on the core that is parsing the next block.
        by_slot = _Ragged(offsets[slots * size], _lengths(offsets, num_slots, size), keys, weights)
        bag_starts, keys, weights = _transpose(by_slot, slots[:-1])
        starts = torch.from_numpy(bag_starts.numpy()[::num_slots].copy())
        by_sample = _lengths(bag_starts, size, num_slots)
        ids = (sparse.slots, starts, by_sample, keys, weights)
        return cls(*ids, batch.dense, batch.labels, sparse._notes)

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        """The samples of all parts, in order."""
        if len(parts) == 1:
            return parts[0]
        if any(part.weights is not None for part in parts):
            parts = [part.with_weights() for part in parts]
        noted = {name for part in parts for name in tensors_in(part.notes)}
        notes = [filled(part.notes, noted, part.size) for part in parts]
        joined_notes = {name: torch.cat([each[name] for each in notes]) for name in noted}
        columns = joined_columns([part.columns for part in parts], [part.size for part in parts])

        def join(field: str) -> Any:
            tensors = [getattr(part, field) for part in parts]
            return None if tensors[0] is None else torch.from_numpy(np.concatenate(tensors))

        starts = offsets_from(torch.cat([part.starts.diff() for part in parts]))
        with ThreadPoolExecutor(2) as pool:  # the time goes to page faults, which run in parallel
            names = ["lengths", "keys", "weights", "dense", "labels", "bucket_values"]
            fields = dict(zip(names, pool.map(join, names), strict=True))
        return cls(parts[0].slots, starts, notes=notes[0] | joined_notes, columns=columns, **fields)

    @property
    def size(self) -> int:
        return len(self.lengths)

    def with_weights(self) -> "Samples":
        """The same samples, with weights of 1 if they have none."""
        if self.weights is not None:
            return self
        return self._replace(weights=torch.ones_like(self.keys, dtype=torch.float32))

    def take(self, chosen: Tensor) -> "Samples":
        return Samples.of(self.pack(chosen))._replace(
            bucket_values=_take_rows(self.bucket_values, chosen, pinned=False),
            columns=None if self.columns is None else self.columns.take(chosen.numpy()),
        )

    def emptied(self) -> "Samples":
        """No samples, but the same slots and fields."""
        return self.take(torch.empty(0, dtype=torch.int64, device="cpu"))

    def example(self) -> Batch:
        """A batch of no samples, which shows what fields and notes any other has."""
        return self.pack(torch.empty(0, dtype=torch.int64, device="cpu"))

    def pack(self, chosen: Tensor, pinned: bool = False) -> Batch:
        """The chosen samples as a batch.

        Pinned memory comes from torch's pool, which reuses a buffer once the copy out of it has
        finished.
        """
        by_sample = _Ragged(self.starts, self.lengths, self.keys, self.weights)
        offsets, keys, weights = _transpose(by_sample, chosen, pinned)
        notes = mapped(lambda values: _take_rows(values, chosen, pinned), self.notes)
        sparse = SparseBatch._trusted(self.slots, keys, offsets, weights, notes)
        dense = _take_rows(self.dense, chosen, pinned)
        labels = _take_rows(self.labels, chosen, pinned)
        return Batch(sparse, dense, labels)
