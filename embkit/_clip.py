"""Gradient clipping over dense parameters and tables together."""

import math

import torch
from torch import Tensor, nn

from . import _checks as check
from ._guards import eager
from ._module import stores_in


@eager
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scale all of a module's gradients so that their joint 2-norm is at most `max_norm`.

    Returns the norm before scaling. With a GradScaler, unscale every optimiser first.
    """
    stores = stores_in(module)
    if max_norm != math.inf:
        check.number("max_norm", max_norm)
    tensors: list[Tensor] = list(module.parameters())
    for store, spaces in stores.items():
        for group in store.pending_for(spaces):
            group.merge()
            tensors.append(group.handle)
    return torch.nn.utils.clip_grad_norm_(tensors, max_norm)
