"""The inputs of attention over a behaviour history."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels import backend_for
from embkit_kernels.layout import History

from .._base import checks as check
from .._base.guards import eager
from .._base.saved_tensors import check_form, form_of
from .._base.torch_internals import stand_in_maker


class _AttentionInputs(torch.autograd.Function):
    """`seen` is the history's slots that match the candidate's, and `side` is the others."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, ads: Tensor, shape: History) -> tuple[Tensor, ...]:
        steps = (shape.groups, shape.batch, shape.steps)
        ad_width = shape.ad_slots * shape.dim
        side_width = shape.slots * shape.dim - ad_width
        attention = history.new_empty(*steps, 4 * ad_width)
        mask = history.new_empty(steps)
        side = history.new_empty(*steps, side_width)
        seen = history.new_empty(*steps, ad_width)
        outs = [attention, mask, side, seen]
        backend_for(history.device).attention_inputs(shape, history, ads, outs)
        ctx.save_for_backward(history, ads)
        ctx.forms = form_of(history), form_of(ads)
        ctx.mark_non_differentiable(mask)
        ctx.shape = shape
        return attention, mask, side, seen

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        history, ads = ctx.saved_tensors
        check_form("input", history, ctx.forms[0])
        check_form("ad_input", ads, ctx.forms[1])
        attention_grad, _, side_grad, seen_grad = upstream
        gradients = [check.plain(grad) for grad in (attention_grad, side_grad, seen_grad)]
        history_grad = torch.empty_like(history)
        ads_grad = torch.empty_like(ads)
        backend_for(history.device).attention_inputs_backward(
            ctx.shape, history, ads, gradients, [history_grad, ads_grad]
        )
        return history_grad, ads_grad, None


def _traceable(history: Tensor, ads: Tensor, shape: History) -> tuple[Tensor, ...]:
    """`_AttentionInputs` in torch's operators, for a compiler to fuse or for `torch.export`."""
    first = shape.first_ad
    last = shape.first_ad + shape.ad_slots
    steps = history.unflatten(1, (shape.groups, shape.slots, shape.steps, -1))
    steps = steps.permute(1, 0, 3, 2, 4)  # [groups, batch, steps, slots, dim]
    seen = steps[:, :, :, first:last]
    side = steps[:, :, :, :first] if first else steps[:, :, :, last:]
    candidate = ads.unflatten(1, (shape.groups, 1, shape.ad_slots, -1))
    candidate = candidate.transpose(0, 1).expand_as(seen)
    attention = torch.cat([seen, candidate, seen - candidate, seen * candidate], 3).flatten(3)
    mask = (steps != 0).any((3, 4)).float()
    return attention, mask, side.flatten(3), seen.flatten(3)


def _flat(name: str, value: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    """A `[size, *shape]` argument, which may come flattened already, as a float32 matrix."""
    flat = (size, math.prod(shape))
    expected = flat if value.ndim == 2 else (size, *shape)
    if value.shape != expected:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected {flat} or {(size, *shape)}"
        )
    return check.stored(name, value).reshape(flat).float().contiguous()


def fused_seq_tensor(
    input: Tensor,
    ad_input: Tensor,
    batch_count: int,
    max_length: int,
    slot_num: int,
    fea_emb_dim: int,
    ad_slot_num: int,
    ad_slot_offset: int = 0,
    *,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Lay out a history h and a candidate a for attention, in one launch, with true gradients.

    Args:
        input: histories, `[B, G, S, T, D]` or flattened to `[B, G*S*T*D]`.
        ad_input: candidates, `[B, G, A, D]` or flattened likewise.
        batch_count, max_length, slot_num, fea_emb_dim, ad_slot_num: G, T, S, D and A, with A < S.
        ad_slot_offset: where the A slots that match the candidate start: 0, or S - A.
        lengths: `[B]` or `[B, G]`, for the mask. Without it, a step counts if any value is not 0.

    Returns:
        The attention input (h, a, h - a, h * a) `[B, T, 4AD]`; a 0/1 mask `[B, T]`; the other
        slots `[B, T, (S-A)D]`; and h `[B, T, AD]`. None is multiplied by the mask. For G > 1 they
        are `[G, B*T, 4AD]`, `[G, B, T]`, `[G, B*T, (S-A)D]` and `[G, B*T, A, D]`.
    """
    device = check.floats("input", input).device
    size = input.shape[0] if input.ndim else 0
    groups = check.integer("batch_count", batch_count, 1)
    steps = check.integer("max_length", max_length, 1)
    slots = check.integer("slot_num", slot_num, 2)
    dim = check.integer("fea_emb_dim", fea_emb_dim, 1, check.MAX_DIM)
    ads = check.integer("ad_slot_num, which must be below slot_num,", ad_slot_num, 1, slots - 1)
    check.choice("ad_slot_offset", ad_slot_offset, (0, slots - ads))
    history = _flat("input", input, size, (groups, slots, steps, dim))
    check.floats("ad_input", ad_input, None, device)
    candidates = _flat("ad_input", ad_input, size, (groups, ads, dim))
    if lengths is not None:
        lengths = check.int64s("lengths", lengths, device)
        check.shaped("lengths", lengths, (size,) if lengths.ndim == 1 else (size, groups))

    is_traced = torch.compiler.is_compiling() or stand_in_maker()
    attention_inputs = _traceable if is_traced else _AttentionInputs.apply
    shape = History(size, groups, slots, steps, dim, ads, int(ad_slot_offset))
    outputs = attention_inputs(history, candidates, shape)
    attention, mask, side, seen = (output.to(input.dtype) for output in outputs)
    if lengths is not None:
        by_group = lengths[None] if lengths.ndim == 1 else lengths.T
        limits = by_group[..., None].expand(groups, size, 1)
        mask = (torch.arange(steps, device=device) < limits).to(input.dtype)
    if groups == 1:
        return attention.squeeze(0), mask.squeeze(0), side.squeeze(0), seen.squeeze(0)
    return (
        attention.flatten(1, 2),
        mask,
        side.flatten(1, 2),
        seen.reshape(groups, size * steps, ads, dim),
    )
