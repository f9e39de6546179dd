"""The memory of training lookups' outputs, kept from step to step.

torch caches a GPU's memory, but not the host's. There, glibc often gives a step's output and its
gradient back to the system, and the next step's page faults can take longer than all its kernels.
"""

import math

import torch
from torch import Tensor, UntypedStorage

from .._base.torch_internals import is_checkpointed, is_held_elsewhere

_LEAST_VALUES = 1 << 16  # A smaller output has too few pages to repay this.
_MOST_KEPT = 4  # Enough for two lookups a step, even if the last step's outputs are still held.


def _fits(storage: UntypedStorage, count: int) -> bool:
    # Sharing leaves its mark. Another process may still read it, and NumPy has fixed its size.
    was_shared = storage.is_shared() or not storage.resizable()
    return storage.nbytes() == 4 * count and not was_shared


class Outputs:
    """Hands out float32 tensors, each in the memory of an earlier one that nothing holds any more.

    It keeps no more than was once in use at the same time. One thread uses it at a time.
    """

    def __init__(self) -> None:
        self._storages: list[UntypedStorage] = []

    def take(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """An uninitialised tensor on the device of `like`."""
        count = math.prod(shape)
        # A checkpoint is there to free memory, and its repeat must call the same operators.
        if count < _LEAST_VALUES or not like.is_cpu or is_checkpointed():
            return like.new_empty(shape, dtype=torch.float32)

        held = []
        for place in range(len(self._storages)):
            if is_held_elsewhere(self._storages, place):
                held.append(self._storages[place])
            elif _fits(self._storages[place], count):
                out = like.new_empty(0, dtype=torch.float32)
                # With `view`, autograd would forbid changing the output in place.
                return out.set_(self._storages[place]).resize_(shape)

        # Free those that did not fit before asking for more.
        self._storages = held
        out = like.new_empty(shape, dtype=torch.float32)
        self._storages = [*held, out.untyped_storage()][-_MOST_KEPT:]
        return out

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)
