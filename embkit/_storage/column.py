"""Per-row arrays that grow without moving."""

import contextlib
import mmap

import torch
from torch import Tensor

from embkit_kernels.layout import BLOCK_ROWS, Blocks, blocks_of

_HUGE_PAGE = 2 << 20


def zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A flat zeroed tensor for random access.

    On Linux, host memory is mapped directly: pages cost nothing until touched, go back to the
    system when freed, and are huge where that fits, which spares most TLB misses.
    """
    size = count * dtype.itemsize
    if device.type != "cpu" or size < 1 << 16 or not hasattr(mmap, "MADV_HUGEPAGE"):
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=dtype, device=device)
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        pages = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"could not allocate {size:,} bytes for a table") from error
    with torch.inference_mode(False):
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        start = -memory.data_ptr() % _HUGE_PAGE if slack else 0
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        return memory[start : start + size].view(dtype)


class Column:
    """One fixed-width value a row, zero until written. Growing adds a slab of whole blocks."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.width, self.dtype, self.device = width, dtype, device
        self._adopt([])

    @classmethod
    def over(cls, rows: Tensor) -> "Column":
        """A view of a contiguous matrix, for kernels that take columns."""
        column = cls.__new__(cls)
        column.width, column.dtype, column.device = rows.shape[1], rows.dtype, rows.device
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
        self.slabs, self.num_rows = slabs, len(starts) * BLOCK_ROWS
        self.blocks = Blocks(addresses, self.width, self.dtype)

    def _slab(self, rows: int) -> Tensor:
        return zeros(rows * self.width, self.dtype, self.device).view(rows, self.width)

    def grow(self, num_rows: int) -> None:
        if num_rows > self.num_rows:
            # Double up to a huge page a slab, then add about a sixteenth at a time.
            page = max(1, _HUGE_PAGE // (self.width * self.dtype.itemsize))
            step = min(self.num_rows, page * max(1, self.num_rows // 16 // page))
            blocks = -(-max(num_rows - self.num_rows, step) // BLOCK_ROWS)
            self._adopt([*self.slabs, self._slab(blocks * BLOCK_ROWS)])

    def converted(self, device: torch.device, dtype: torch.dtype | None = None) -> "Column":
        """A copy on another device or of another dtype, with the same row numbers."""
        other = Column(self.width, dtype or self.dtype, device)
        other._adopt([other._slab(len(slab)).copy_(slab) for slab in self.slabs])
        return other

    def become(self, other: "Column") -> None:
        """Take over another column's memory, so that whoever holds this one follows a move."""
        vars(self).update(vars(other))
