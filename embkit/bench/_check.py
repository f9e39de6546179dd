"""Checking a contender's answer before it is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._contenders import EPS, Contender
from ._cvm import gather
from ._workloads import Sample


def _first_update(rule: str, gradient: Tensor) -> Tensor:
    """What an optimiser's first step subtracts, at a learning rate of 1."""
    if rule == "sgd":
        return gradient
    squares = gradient.square()
    if rule != "adagrad":  # row-wise
        squares = squares.mean(1, keepdim=True)
    return gradient / (squares.sqrt() + EPS)


def _expected(
    sample: Sample, vectors: Sequence[Tensor], upstream: Tensor, rule: str | None, lr: float
) -> Tensor:
    """The pooled output after one step of `rule`, or none, in float64 from plain indexing."""
    size = sample.batch.batch_size
    pooled = []
    for slot, table in enumerate(vectors):
        offsets = sample.batch.offsets[slot * size : (slot + 1) * size + 1]
        sample_of_id = torch.repeat_interleave(offsets.diff())
        ids = sample.rows[int(offsets[0]) : int(offsets[-1])]
        distinct, row_of_id = ids.unique(return_inverse=True)
        rows = table[distinct].double()
        if rule is not None:
            gradient = torch.zeros_like(rows)
            gradient.index_add_(0, row_of_id, upstream[sample_of_id, slot].double())
            rows -= lr * _first_update(rule, gradient)
        sums = rows.new_zeros(size, rows.shape[1])
        pooled.append(sums.index_add_(0, sample_of_id, rows[row_of_id]))
    return torch.stack(pooled, 1).float()


def _expected_cvm(sample: Sample, vectors: Sequence[Tensor]) -> Tensor:
    rows = gather(sample, vectors).double()
    offsets = sample.batch.offsets
    keep = rows[:, 0] + 4 * rows[:, 1] >= 5  # the filter, for whole counts
    rows[:, 2:] = (rows[:, 2:].float() * 128 + 0.5).trunc() / 128
    # A bag's sum is the running sum at its end, less that at its start.
    running = torch.nn.functional.pad((rows * keep[:, None]).cumsum(0), (0, 0, 1, 0))
    totals = running[offsets].diff(dim=0)
    totals[:, :2] = totals[:, :2].log1p()
    totals[:, 1] -= totals[:, 0]
    return totals.view(len(vectors), -1, rows.shape[1]).transpose(0, 1).float()


def check_answer(
    name: str, contender: Contender, sample: Sample, vectors: Sequence[Tensor], upstream: Tensor
) -> None:
    """Compare the first forward pass, and the one after a step, with the reference."""

    def compare(found: Tensor, rule: str | None, when: str) -> None:
        if found.shape != upstream.shape:
            raise ValueError(
                f"{name} gave shape {tuple(found.shape)}; expected {tuple(upstream.shape)}"
            )
        if not found.isfinite().all():
            raise ValueError(f"{name} gave NaN or infinity {when}")
        if contender.exact:
            if contender.workload.cvm:
                expected = _expected_cvm(sample, vectors)
            else:
                expected = _expected(sample, vectors, upstream, rule, contender.lr)
            slack = contender._slack
            if not torch.allclose(found.float(), expected, rtol=1e-3 * slack, atol=1e-4 * slack):
                error = (found - expected).abs().max().item()
                raise ValueError(f"{name} gave a wrong answer {when}, off by up to {error:.3g}")

    prepared = contender.prepare(sample)
    compare(contender(prepared).detach(), None, "in its first forward pass")
    if not contender.trains:
        return
    contender._whole_step(prepared, upstream)
    if contender.rule is not None:
        with torch.no_grad():
            compare(contender(prepared), contender.rule, "after a step")
