"""Pooling with counters, on a matrix of rows."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels import backend_for
from embkit_kernels.layout import SUM, Cvm, Ids

from .._base import checks as check
from .._base.batch import check_offsets
from .._base.constants import constant
from .._base.guards import eager
from .._base.saved_tensors import check_form, form_of
from .._base.torch_internals import direct_apply
from .._nn.cvm import CVM, masked, sample_mask


@functools.cache
def _plan(slots: int, device: torch.device) -> Tensor:
    """Tells the kernel to sum every slot into its own output column."""
    fields = [(0, column, SUM, 1) for column in range(slots)]
    return torch.tensor(fields, dtype=torch.int32, device=device)


_cached_options = functools.lru_cache(maxsize=64, typed=True)(CVM)


def _checked_options(options: dict[str, Any]) -> CVM:
    """A model gives the same ones at every step, and checking them all takes a while."""
    are_plain = all(isinstance(value, int | float | str) for value in options.values())
    return _cached_options(**options) if are_plain else CVM(**options)


class _Seqpool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        offsets: Tensor,
        counts: Tensor | None,
        mask: Tensor | None,
        layout: Cvm,
        thresholds: tuple[float, ...],
    ) -> Tensor:
        places = None  # the output position that each row goes to, which backward needs
        if layout.positions > 1 and ctx.needs_input_grad[0]:
            places = rows.new_full(rows.shape[:1], -1, dtype=torch.int32)
        ids = Ids(rows, _plan(len(thresholds), rows.device), 1, offsets, places=places)
        width = layout.positions * layout.block_width(rows.shape[1] - layout.counters)
        out = rows.new_empty(ids.batch_size, len(thresholds), width)
        limits = constant(thresholds, rows.dtype, rows.device)
        # Kernels stay in bounds whatever the offsets, and the CPU's checks them at next to no cost.
        are_sound = backend_for(rows.device).cvm_pool(rows, ids, layout, limits, out)
        if not are_sound and (offsets.is_cpu or not ids.batch_size):
            check_offsets("offsets", offsets, rows.shape[0])
        ctx.save_for_backward(offsets, places, counts, mask)
        ctx.forms = form_of(offsets), form_of(counts)
        ctx.layout = layout
        ctx.shape = rows.shape
        return out

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        offsets, places, counts, mask = ctx.saved_tensors
        check_form("offsets", offsets, ctx.forms[0])
        check_form("cvm", counts, ctx.forms[1])
        out = upstream.new_empty(ctx.shape)
        ids = Ids(out, _plan(upstream.shape[1], out.device), 1, offsets, places=places)
        counts = None if counts is None else masked(counts.float(), mask)
        backend_for(out.device).cvm_spread(ids, ctx.layout, masked(upstream, mask), counts, out)
        return out, None, None, None, None, None


_apply_seqpool = direct_apply(_Seqpool)


@eager
def fused_seqpool_cvm(
    rows: Tensor,
    offsets: Tensor,
    batch_size: int,
    *,
    cvm: Tensor | None = None,
    grad_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Filter, quantise and sum the bags of all slots in one launch, giving `[B, slots, width]`.

    In backward, a row's values get the gradient of the position that the row went to, as if it
    had been neither filtered nor quantised. Its counters get zeros.

    Args:
        rows: `[n, counters + values]`, slot-major: show, click, perhaps conversion, then values.
        offsets: `[slots * B + 1]`, as in `SparseBatch`. Their values are checked on the CPU only.
        batch_size: B.
        cvm: `[B, counters]`. If given, a row's counters get its sample's `cvm` as their "gradient",
            which is how PaddleBox carries counts to its table.
        grad_mask: `[B]`. Samples where it is 0 give no gradient and no counts.
        **options: those of `embkit.CVM`.
    """
    settings = _checked_options(options)
    device = check.stored("rows", check.floats("rows", rows)).device
    size = check.integer("batch_size", batch_size)
    counters = settings.cvm_offset
    if rows.ndim != 2 or not counters < rows.shape[1] <= counters + check.MAX_DIM:
        raise ValueError(
            f"rows has shape {tuple(rows.shape)}; expected [n, {counters} counters + values], "
            f"with 1 to {check.MAX_DIM} values"
        )
    offsets = check.int64s("offsets", offsets, device)
    bags = offsets.numel() - 1
    # An empty batch does not show how many slots it has, so the thresholds tell.
    slots = bags // size if size else len(settings.threshold_vec or [0])
    if offsets.ndim != 1 or slots < 1 or bags != slots * size:
        raise ValueError(
            f"offsets has shape {tuple(offsets.shape)}; expected [slots * batch_size + 1] "
            f"for batch_size={size}"
        )
    layout, thresholds = settings._resolve(slots, rows.shape[1] - counters)
    if cvm is not None:
        check.shaped("cvm", check.tensor("cvm", cvm, device), (size, counters))
        cvm = None if layout.skip else cvm.detach()
    mask = sample_mask(grad_mask, size, device)
    pooled = _apply_seqpool(rows.float().contiguous(), offsets, cvm, mask, layout, thresholds)
    return pooled if rows.dtype is torch.float32 else pooled.to(rows.dtype)


def cvm(rows: Tensor, cvm: Tensor | None = None, use_cvm: bool = True) -> Tensor:
    """Turn each row's show and click into L(show), L(click) - L(show), or drop them.

    `rows` is `[n, 2 + values]`. `cvm`, `[n, 2]`, is as in `fused_seqpool_cvm`.
    """
    count = len(check.floats("rows", rows)) if rows.ndim else 0
    offsets = torch.arange(count + 1, device=rows.device)
    return fused_seqpool_cvm(rows, offsets, count, cvm=cvm, use_cvm=use_cvm).squeeze(1)
