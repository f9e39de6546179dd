"""Samples in flat arrays, sample by sample, so that a shuffled one is a few cache lines."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.batch import Batch, SparseBatch, offsets_from


def _gather(
    source: tuple[Tensor, Tensor, Tensor, Tensor | None], chosen: Tensor, pinned: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    from embkit_kernels.cpu.packing import pack

    starts = source[0].numpy()
    rows = chosen.numpy()
    count = int((starts[rows + 1] - starts[rows]).sum())
    bags = len(rows) * source[1].shape[1]

    def empty(size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned)

    weights = None if source[3] is None else empty(count, torch.float32)
    out = (empty(bags + 1, torch.int64), empty(count, torch.int64), weights)
    pack(source, chosen, out)
    return out


class Samples(NamedTuple):
    slots: tuple[str, ...]
    starts: Tensor  # int64 [samples + 1], into keys
    lengths: Tensor  # int32 [samples, slots]
    keys: Tensor
    weights: Tensor | None
    dense: Tensor | None
    labels: Tensor | None

    @classmethod
    def of(cls, batch: Batch) -> "Samples":
        """From a checked batch on the host. The packer transposes, whichever way round."""
        sparse = batch.sparse
        size = batch.sparse.batch_size
        cpu = torch.device("cpu")
        keys, offsets, weights = sparse._tensors(cpu)
        slots = torch.arange(len(sparse.slots) + 1, device=cpu)
        # NumPy throughout: torch's threads would spin on the core that is parsing the next block.
        lengths = np.diff(offsets.numpy()).astype(np.int32).reshape(len(sparse.slots), size)
        source = (offsets[slots * size], torch.from_numpy(lengths), keys, weights)
        bags, keys, weights = _gather(source, slots[:-1])
        starts, own = (
            torch.from_numpy(a.copy()) for a in (bags.numpy()[:: len(lengths)], lengths.T)
        )
        return cls(sparse.slots, starts, own, keys, weights, *batch[1:])

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        def join(field: int) -> Any:
            tensors: list[Any] = [part[field] for part in parts]
            return None if tensors[0] is None else torch.from_numpy(np.concatenate(tensors))

        if len(parts) == 1:
            return parts[0]
        if any(part.weights is not None for part in parts):
            parts = [
                p._replace(weights=torch.ones_like(p.keys, dtype=torch.float32))
                if p.weights is None
                else p
                for p in parts
            ]
        starts = offsets_from(torch.cat([part.starts.diff() for part in parts]))
        with ThreadPoolExecutor(2) as pool:  # the time goes to page faults, which run in parallel
            return cls(parts[0].slots, starts, *pool.map(join, range(2, 7)))

    @property
    def size(self) -> int:
        return len(self.lengths)

    def pack(self, chosen: Tensor, pinned: bool = False) -> Batch:
        """The chosen samples, slot-major. Pinned memory comes from torch's pool, which reuses a
        buffer once the copy out of it has finished."""
        offsets, keys, weights = _gather(
            (self.starts, self.lengths, self.keys, self.weights), chosen, pinned
        )

        def rows(values: Tensor | None) -> Tensor | None:
            if values is None:
                return None
            out = values.new_empty(len(chosen), *values.shape[1:], pin_memory=pinned)
            values.numpy().take(chosen.numpy(), 0, out.numpy(), "clip")  # torch would wake threads
            return out

        sparse = SparseBatch._trusted(self.slots, keys, offsets, weights)
        return Batch(sparse, rows(self.dense), rows(self.labels))
