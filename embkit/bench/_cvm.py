"""The contenders at pooling with counters: a count filter, quantising, and the default head.

A workload's `dim` counts the two counter columns. There is no table: `prepare` gathers each
batch's rows, and a step is forward and backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import fused_seqpool_cvm
from ._contenders import Contender
from ._workloads import Sample, Workload


def plant_counters(vectors: Sequence[Tensor]) -> None:
    """Turn the first two columns, uniform on ±0.5, into counts of which a third fail the filter."""
    for table in vectors:
        table[:, 0] = (table[:, 0] * 12 + 6).floor()
        table[:, 1] = (table[:, 0] * (table[:, 1] + 0.5) ** 4).round()


def gather(sample: Sample, vectors: Sequence[Tensor]) -> Tensor:
    """The row of each id in the batch, slot-major."""
    counts = sample.batch.offsets[:: sample.batch.batch_size].diff().tolist()
    return torch.cat(
        [table[rows] for table, rows in zip(vectors, sample.rows.split(counts), strict=True)]
    )


def _drop_gradient(rows: Tensor) -> None:
    rows.grad = None


class _OnRows(Contender):
    """A contender that is given its rows already gathered."""

    def __init__(self, workload: Workload, vectors: Sequence[Tensor]) -> None:
        super().__init__(workload, vectors)
        self.vectors = vectors

    def leaf(self, rows: Tensor) -> Tensor:
        """Rows whose gradient is let go, as if a table had used it."""
        rows.requires_grad_().register_post_accumulate_grad_hook(_drop_gradient)
        return rows

    def prepare(self, sample: Sample) -> Any:
        return self.leaf(gather(sample, self.vectors)), sample.batch.offsets


class Fused(_OnRows):
    name = "embkit"

    def forward(self, prepared: Any) -> Tensor:
        rows, offsets = prepared
        return fused_seqpool_cvm(rows, offsets, self.workload.batch_size, need_filter=True)


class _Tuned(torch.autograd.Function):
    """In place where it can be, with a backward written out, and summing by `embedding_bag`,
    which is quicker here than `index_add_` or `segment_reduce`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, offsets: Tensor, batch_size: int) -> Tensor:
        ctx.offsets = offsets
        ctx.count = len(rows)
        keep = 0.2 * (rows[:, 0] - rows[:, 1]) + rows[:, 1] >= 0.96
        rounded = rows.mul(128).add_(0.5).trunc_().div_(128)  # whole counts are left as they are
        pooled = torch.nn.functional.embedding_bag(
            torch.arange(len(rows), device=rows.device),
            rounded,
            offsets,
            mode="sum",
            per_sample_weights=keep.float(),
            include_last_offset=True,
        )
        logs = pooled[:, :2].log1p()
        pooled[:, 0] = logs[:, 0]
        pooled[:, 1] = logs[:, 1] - logs[:, 0]
        return pooled.view(-1, batch_size, rows.shape[1]).transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        by_bag = upstream.transpose(0, 1).clone(memory_format=torch.contiguous_format).flatten(0, 1)
        by_bag[:, :2] = 0
        return by_bag.repeat_interleave(ctx.offsets.diff(), 0, output_size=ctx.count), None, None


def _plain(rows: Tensor, offsets: Tensor, batch_size: int) -> Tensor:
    """Ordinary operators under autograd. Gradients pass straight through filter and rounding."""
    detached = rows.detach()
    keep = 0.2 * (detached[:, 0] - detached[:, 1]) + detached[:, 1] >= 0.96
    kept = (detached * 128 + 0.5).trunc() / 128 * keep[:, None]
    if torch.is_grad_enabled():
        kept = kept + (rows - detached)
    bags = torch.repeat_interleave(offsets.diff(), output_size=len(rows))
    pooled = rows.new_zeros(len(offsets) - 1, rows.shape[1]).index_add_(0, bags, kept)
    shows, clicks = pooled[:, :2].detach().log1p().split(1, 1)
    out = torch.cat([shows, clicks - shows, pooled[:, 2:]], 1)
    return out.view(-1, batch_size, rows.shape[1]).transpose(0, 1)


class Batched(_OnRows):
    name = "torch-batched"

    def forward(self, prepared: Any) -> Tensor:
        rows, offsets = prepared
        return _plain(rows, offsets, self.workload.batch_size).contiguous()


class Tuned(_OnRows):
    name = "torch-tuned"

    def forward(self, prepared: Any) -> Tensor:
        return _Tuned.apply(*prepared, self.workload.batch_size)


class PerSlot(_OnRows):
    name = "torch-per-slot"

    def prepare(self, sample: Sample) -> Any:
        size = self.workload.batch_size
        offsets = sample.batch.offsets
        parts = gather(sample, self.vectors).split(offsets[::size].diff().tolist())
        prepared = []
        for slot, rows in enumerate(parts):
            slot_offsets = offsets[slot * size : (slot + 1) * size + 1]
            prepared.append((self.leaf(rows), slot_offsets - slot_offsets[0]))
        return prepared

    def forward(self, prepared: Any) -> Tensor:
        size = self.workload.batch_size
        return torch.cat([_plain(rows, offsets, size) for rows, offsets in prepared], 1)


CVM_CONTENDERS = {kind.name: kind for kind in (Fused, Batched, Tuned, PerSlot)}
