"""Scratch memory that is kept from step to step."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .capture import refuse_lasting_memory


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`. On Linux, a large host buffer asks for huge pages, which spare TLB misses."""
    refuse_lasting_memory(device)
    try:
        with torch.inference_mode(False):
            buffer = torch.empty(count, dtype=dtype, device=device)
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        size = count * dtype.itemsize
        raise MemoryError(f"a workspace needed {size:,} bytes on {device}: {error}") from error
    if buffer.is_cpu and buffer.nbytes >= 4 << 20:
        _ask_for_huge_pages(buffer)
    return buffer


def prepare_output(out: Tensor) -> None:
    """Call before a CPU kernel fills a new tensor.

    glibc takes a large one fresh from the system every time. In small pages, the faults then take
    several times as long as the kernel.
    """
    if out.nbytes >= 32 << 20:
        _ask_for_huge_pages(out)


def _ask_for_huge_pages(buffer: Tensor) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        start = buffer.data_ptr() + skipped
        size = buffer.nbytes - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


class Workspace:
    """Named buffers from torch's allocator, which only grow. One thread and one stream use them.

    Attributes:
        note: a back end's own record of what it has left in a buffer for a later kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self.note: Any = None
        self._device = device
        self._buffers = dict[tuple[str, torch.dtype], Tensor]()

    def at_least(self, name: str, dtype: torch.dtype, count: int) -> Tensor:
        """Uninitialised memory, valid until the same name is asked for again."""
        buffer = self._buffers.get((name, dtype))
        if buffer is None or buffer.numel() < count:
            buffer = allocate(count + count // 8, dtype, self._device)
            self._buffers[name, dtype] = buffer
        return buffer

    def take(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """The same, in exactly that shape. Making the view takes a few microseconds."""
        count = math.prod(shape)
        flat = self.at_least(name, dtype, count)[:count]
        return flat if len(shape) == 1 else flat.view(shape)

    @contextlib.contextmanager
    def zeros(self, name: str, dtype: torch.dtype, count: int) -> Iterator[Tensor]:
        """At least that many zeros, which the block must leave as zeros. That spares a fill."""
        before = self._buffers.get((name, dtype))
        buffer = self.at_least(name, dtype, count)
        try:
            yield buffer if buffer is before else buffer.zero_()
        except BaseException:
            buffer.zero_()
            raise

    def address(self, name: str, nbytes: int) -> int:
        """`at_least` for a CPU kernel. It starts on a cache line."""
        buffer = self._buffers.get((name, torch.uint8))
        if buffer is None or buffer.numel() < nbytes:
            buffer = self.at_least(name, torch.uint8, nbytes)
        return buffer.data_ptr()

    def buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())
