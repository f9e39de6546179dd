"""The memory of the last few lookups' outputs, kept for the next ones.

torch caches a GPU's memory, but not the host's. There, glibc often gives a step's output and its
gradient back to the system, and the next step's page faults can take longer than all its kernels.
All tables share what is kept, so it does not grow with their number.
"""

import math
import threading

import torch
from torch import Tensor, UntypedStorage

from .._base.torch_internals import is_checkpointed, is_held_elsewhere

# A smaller output has too few pages to repay this. A larger one is given huge pages instead.
_KEPT_BYTES = range(256 << 10, 32 << 20)
_MOST_KEPT = 4  # Enough for two lookups a step, even if the last step's outputs are still held.

_kept: list[UntypedStorage] = []  # The longest unused comes first.
_lock = threading.Lock()


def _take_kept(nbytes: int) -> UntypedStorage | None:
    for place in range(len(_kept)):
        if _kept[place].nbytes() == nbytes and not is_held_elsewhere(_kept, place):
            storage = _kept.pop(place)
            # After `share_memory_()`, another process may still read it. After `.numpy()`, it
            # can no longer be resized, as a new tensor's memory can.
            return storage if storage.resizable() and not storage.is_shared() else None
    return None


def new_output(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An uninitialised float32 tensor on the device of `like`.

    It lies in the memory of an earlier one of its size, if nothing holds that any more.
    """
    nbytes = 4 * math.prod(shape)
    # When a selective checkpoint repeats a lookup, it needs the same operators as the first time.
    is_wanted = nbytes in _KEPT_BYTES and like.is_cpu and not is_checkpointed()
    # A thread never waits here, so a fork or a Ctrl-C that leaves the lock held cannot hang one.
    if not (is_wanted and _lock.acquire(blocking=False)):
        return like.new_empty(shape, dtype=torch.float32)
    try:
        storage = _take_kept(nbytes)
        if storage is None:
            del _kept[: 1 - _MOST_KEPT]
            out = like.new_empty(shape, dtype=torch.float32)
        else:
            # With `view`, autograd would forbid changing the output in place.
            out = like.new_empty(0, dtype=torch.float32).set_(storage).resize_(shape)
        _kept.append(out.untyped_storage())
        return out
    finally:
        _lock.release()


def release_outputs() -> None:
    if _lock.acquire(blocking=False):
        try:
            _kept.clear()
        finally:
            _lock.release()
