"""Scratch memory that is kept from step to step."""

import ctypes
import math
import mmap
from typing import ClassVar

import torch
from torch import Tensor


def _prefer_huge_pages(buffer: Tensor) -> None:
    """On Linux, spare a large host buffer most of its TLB misses. A refusal does no harm."""
    if buffer.is_cpu and buffer.nbytes >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        span = (
            ctypes.c_void_p(buffer.data_ptr() + skipped),
            ctypes.c_size_t(buffer.nbytes - skipped),
        )
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


class Workspace:
    """Named buffers from torch's allocator, which only grow. One thread and one stream use them."""

    reuse: ClassVar[bool] = True  # off only to measure what reuse saves

    def __init__(self, device: torch.device) -> None:
        self._device, self._buffers = device, dict[tuple[str, torch.dtype], Tensor]()

    def take(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Uninitialised memory, valid until the same name is taken again."""
        count, buffer = math.prod(shape), self._buffers.get((name, dtype))
        if buffer is None or buffer.shape[0] < count:
            with torch.inference_mode(False):
                buffer = torch.empty(count + count // 8, dtype=dtype, device=self._device)
            if self.reuse:
                _prefer_huge_pages(buffer)
                self._buffers[name, dtype] = buffer
        return buffer[:count] if len(shape) == 1 else buffer[:count].view(shape)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())
