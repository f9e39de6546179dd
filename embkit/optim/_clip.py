"""Gradient clipping over dense parameters and tables together."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from .._base import checks as check
from .._base.guards import eager
from .._nn.module import stores_in


@eager
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scale all of a module's gradients so that their joint 2-norm is at most `max_norm`.

    Returns the norm before scaling. With a GradScaler, unscale every optimiser first. With sharded
    tables this is collective, and takes dense gradients to be the same on all ranks, as DDP's are.
    """
    stores = stores_in(module)
    if max_norm != math.inf:
        check.number("max_norm", max_norm)
    tensors: list[Tensor] = list(module.parameters())
    dense = [p.grad for p in tensors if p.grad is not None]
    norms = [get_total_norm(dense)] if dense or not stores else []
    for store, table_ids in stores.items():
        gradients = []
        for group in filter(None, store.pending_for(table_ids)):
            rows, sums = group.merge()
            gradients.append(sums if store.averages is None else sums.clone())
            store.take_means(group, rows, gradients[-1])
            tensors.append(group.handle)
        norm = (
            get_total_norm(gradients) if gradients else torch.zeros((), device=store.index.device)
        )
        norms.append(
            norm if store.shards is None else store.shards.all_reduce(norm.square()).sqrt()
        )
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[-1].device) for norm in norms]))
    clip_grads_with_norm_(tensors, max_norm, total)
    return total
