"""Per-row arrays that grow without moving."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from embkit_kernels.layout import BLOCK_ROWS, Blocks, blocks_of

_HUGE_PAGE = 2 << 20


def _mapped(size: int) -> Tensor:
    """Pages cost nothing until touched, go back to the system when freed, and are huge where that
    fits, which spares most TLB misses."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    # Each growth leaves a few lasting scraps on glibc's heap, which strand a step's freed tensors.
    if slack and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE if slack else 0
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]


def _in_a_file(size: int, folder: Path) -> Tensor:
    with tempfile.NamedTemporaryFile(dir=folder, prefix="embkit-") as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some write
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.from_file(file.name, True, size, dtype=torch.uint8, device="cpu")


def zeros(
    count: int, dtype: torch.dtype, device: torch.device, folder: Path | None = None
) -> Tensor:
    """A flat zeroed tensor for random access: in memory, or in a nameless file in `folder`."""
    size = count * dtype.itemsize
    try:
        with torch.inference_mode(False):
            if folder is not None:
                return _in_a_file(size, folder).view(dtype)
            if device.type == "cpu" and size >= 1 << 16 and hasattr(mmap, "MADV_HUGEPAGE"):
                return _mapped(size).view(dtype)
            return torch.zeros(count, dtype=dtype, device=device)
    except (OSError, OverflowError, torch.OutOfMemoryError) as error:
        where = f"on {device}" if folder is None else f"in {folder}"
        raise MemoryError(f"a table needed {size:,} more bytes {where}: {error}") from error


class Column:
    """One fixed-width value a row, zero until written. Growing adds a slab of whole blocks."""

    def __init__(
        self, width: int, dtype: torch.dtype, device: torch.device, folder: Path | None = None
    ) -> None:
        self.width = width
        self.dtype = dtype
        self.device = device
        self.folder = folder
        self._adopt([])

    @classmethod
    def over(cls, rows: Tensor) -> "Column":
        """A view of a contiguous matrix, for kernels that take columns."""
        column = cls.__new__(cls)
        column.width = rows.shape[1]
        column.dtype = rows.dtype
        column.device = rows.device
        column.slabs = [rows if rows.shape[0] else rows.new_empty(1, column.width)]
        column.blocks = blocks_of(column.slabs[0])
        return column

    def _adopt(self, slabs: list[Tensor]) -> None:
        block_bytes = BLOCK_ROWS * self.width * self.dtype.itemsize
        starts = [
            start
            for slab in slabs
            for start in range(slab.data_ptr(), slab.data_ptr() + slab.nbytes, block_bytes)
        ]
        addresses = torch.tensor(starts, dtype=torch.int64, device=self.device)
        self.slabs = slabs
        self.num_rows = len(starts) * BLOCK_ROWS
        self.blocks = Blocks(addresses, self.width, self.dtype)

    def _slab(self, rows: int) -> Tensor:
        return zeros(rows * self.width, self.dtype, self.device, self.folder).view(rows, self.width)

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self.slabs)

    def grow(self, num_rows: int) -> None:
        if num_rows > self.num_rows:
            # Double up to a huge page a slab, then add about a sixteenth at a time.
            page = max(1, _HUGE_PAGE // (self.width * self.dtype.itemsize))
            step = min(self.num_rows, page * max(1, self.num_rows // 16 // page))
            blocks = -(-max(num_rows - self.num_rows, step) // BLOCK_ROWS)
            self._adopt([*self.slabs, self._slab(blocks * BLOCK_ROWS)])

    def truncate(self, num_rows: int) -> None:
        """Give back the blocks after that many rows. A slab that is cut is copied."""
        kept = []
        wanted = -(-num_rows // BLOCK_ROWS) * BLOCK_ROWS
        for slab in self.slabs:
            if wanted:
                kept.append(
                    slab if len(slab) <= wanted else self._slab(wanted).copy_(slab[:wanted])
                )
                wanted -= len(kept[-1])
        self._adopt(kept)

    def converted(self, device: torch.device, dtype: torch.dtype, folder: Path | None) -> "Column":
        """A copy in another place or of another dtype, with the same row numbers."""
        other = Column(self.width, dtype, device, folder)
        other._adopt([other._slab(len(slab)).copy_(slab) for slab in self.slabs])
        return other

    def exchange(self, other: "Column") -> None:
        """Trade memory with another column, so that whoever holds this one follows a move."""
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
