"""Lookups that `torch.utils.checkpoint` repeats during `backward()`.

A repeat must read what the first run read, or the gradients would not be those of the loss.
"""

import torch
from torch import Tensor

from embkit_kernels.layout import LEARNS, Ids

from .._base.torch_internals import is_checkpointed
from .._storage.store import Store


def check_repeatable(store: Store, ids: Ids) -> None:
    """Before a training lookup that runs inside `backward()`."""
    admit = store.options.admit
    if admit is not None and admit.n > 1:
        raise RuntimeError(
            "a table with admit= cannot train under torch.utils.checkpoint, which repeats its "
            "lookups, so that every key would count twice. Look up outside the checkpointed "
            "function, and pass it the vectors"
        )
    if is_checkpointed():  # Then the first run had gradients, and inserted its keys.
        return
    with store.ranks.raise_together():
        if (_learning(ids) & (store.index.find(ids) < 0)).any():
            raise RuntimeError(
                "torch.utils.checkpoint with use_reentrant=True ran this lookup without gradients "
                "first, so its new keys read zeros. Pass use_reentrant=False, or look up outside "
                "the checkpointed function"
            )


def _learning(ids: Ids) -> Tensor:
    """Which ids a training lookup would give a row."""
    slots = torch.zeros_like(ids.keys)
    if ids.offsets is not None and ids.batch_size:
        slot_ends = ids.offsets[:: ids.batch_size][1:-1].contiguous()
        positions = torch.arange(len(slots), device=slots.device)
        slots = torch.searchsorted(slot_ends, positions, right=True)
    learning = ids.plan[slots, LEARNS] != 0
    return learning if ids.mask is None else learning & ids.mask
