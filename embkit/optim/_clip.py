"""Gradient clipping over dense parameters and tables together."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from .._base import checks as check
from .._base.dtensors import mesh_of, whole
from .._base.guards import eager
from .._base.locks import lock_of
from .._nn.module import stores_in
from .._storage.step import summed_gradients


@eager
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scale all of a module's gradients so that their joint 2-norm is at most `max_norm`.

    Returns the norm before scaling. With a GradScaler, unscale every optimiser first. With sharded
    tables this is collective. Dense gradients must then be the same on all ranks, as DDP's are, or
    be split by `fully_shard`.
    """
    return lock_of(stores_in(module)).write(_clip, module, max_norm)


def _clip(module: nn.Module, max_norm: float) -> Tensor:
    stores = stores_in(module)
    if max_norm != math.inf:
        check.number("max_norm", max_norm)
    # torch's functions take tensors that are all ordinary, or all split over the same ranks.
    by_mesh: dict[Any, list[Any]] = defaultdict(list)
    for parameter in module.parameters():
        if parameter.grad is not None:
            by_mesh[mesh_of(parameter.grad)].append(parameter)
    norms = [whole(get_total_norm([p.grad for p in each])) for each in by_mesh.values()]
    if not norms and not stores:
        return torch.zeros(())
    for store, table_ids in stores.items():
        groups = store.pending.with_gradients(table_ids)
        gradients = [summed_gradients(store, group)[1] for group in groups]
        by_mesh[None] += [group.handle for group in groups]
        if gradients:
            norm = get_total_norm(gradients)
        else:
            norm = torch.zeros((), device=store.index.device)
        if store.shards is not None:  # Each rank has the gradients of its own rows.
            norm = store.shards.all_reduce(norm.square()).sqrt()
        norms.append(norm)
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[-1].device) for norm in norms]))
    for tensors in by_mesh.values():
        clip_grads_with_norm_(tensors, max_norm, total)
    return total
