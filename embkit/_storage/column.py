"""Per-row arrays that grow without moving."""

import contextlib
import ctypes
import math
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.capture import refuse_lasting_memory
from embkit_kernels.layout import BLOCK_ROWS, Blocks, blocks_of

_HUGE_PAGE = 2 << 20
_CHUNK_ROWS = 1 << 16


def _mapped(size: int) -> Tensor:
    """Bytes straight from the system, which cost nothing until touched and go back when freed."""
    # Huge pages spare most TLB misses. They must be aligned, which takes some slack.
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    # The last page may be huge too if at least half of it is used.
    huge = (size + _HUGE_PAGE // 2) // _HUGE_PAGE * _HUGE_PAGE if slack else 0
    if size >= 8 * _HUGE_PAGE and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        # Each growth leaves small objects on glibc's heap, which keep a step's freed tensors there.
        libc.malloc_trim(0)
    pages = mmap.mmap(-1, max(size, huge) + slack, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE if slack else 0
    with contextlib.suppress(OSError):  # Linux can be built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return memory[start : start + size]


def _in_a_file(size: int, folder: Path) -> Tensor:
    with tempfile.NamedTemporaryFile(dir=folder, prefix="embkit-") as file:
        file.truncate(size)
        # Claim the disk space now. Otherwise a full disk would kill the process at a later write.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        return torch.from_file(file.name, True, size, dtype=torch.uint8, device="cpu")


def zeros(
    count: int, dtype: torch.dtype, device: torch.device, folder: Path | None = None
) -> Tensor:
    """A flat zeroed tensor for random access: in memory, or in a nameless file in `folder`."""
    refuse_lasting_memory(device)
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


def _whole_blocks(num_rows: int) -> int:
    return math.ceil(num_rows / BLOCK_ROWS) * BLOCK_ROWS


class Column:
    """One fixed-width value for each row, zero until written.

    Growing adds a *slab*: one allocation of whole blocks. Kernels get the blocks' addresses, so
    nothing is ever copied to make room. Row numbers are int32, and row -1 stands for no row.
    """

    def __init__(
        self, width: int, dtype: torch.dtype, device: torch.device, folder: Path | None = None
    ) -> None:
        self.width = width
        self.dtype = dtype
        self.device = device
        self.folder = folder
        self._kernels = backend_for(device)
        self._adopt([])

    @classmethod
    def over(cls, matrix: Tensor) -> "Column":
        """A view of a contiguous matrix, for kernels that take columns."""
        column = cls.__new__(cls)
        column.width = matrix.shape[1]
        column.dtype = matrix.dtype
        column.device = matrix.device
        column._kernels = backend_for(matrix.device)
        column.slabs = [matrix if matrix.shape[0] else matrix.new_empty(1, column.width)]
        column.blocks = blocks_of(column.slabs[0])
        return column

    def _adopt(self, slabs: list[Tensor]) -> None:
        block_bytes = BLOCK_ROWS * self.width * self.dtype.itemsize
        starts: list[int] = []
        for slab in slabs:
            starts += range(slab.data_ptr(), slab.data_ptr() + slab.nbytes, block_bytes)
        addresses = torch.tensor(starts, dtype=torch.int64, device=self.device)
        self.slabs = slabs
        self.num_rows = len(starts) * BLOCK_ROWS
        self.blocks = Blocks(addresses, self.width, self.dtype)

    def _slab(self, rows: int) -> Tensor:
        return zeros(rows * self.width, self.dtype, self.device, self.folder).view(rows, self.width)

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self.slabs)

    def read(self, rows: Tensor) -> Tensor:
        """A copy of these rows, `[n, width]`. Row -1 reads zeros."""
        out = rows.new_empty(len(rows), self.width, dtype=self.dtype)
        self._kernels.read_rows(self.blocks, rows, out)
        return out

    def write(self, rows: Tensor, values: Tensor) -> None:
        """Overwrite distinct rows. Row -1 is passed over."""
        values = values.detach().to(self.device, self.dtype).contiguous()
        self._kernels.write_rows(self.blocks, rows, values)

    def differs(self, rows: Tensor, values: Tensor) -> Tensor:
        """Whether each row is other than what `read` gave. Bits count, so a NaN equals itself."""
        return (self.read(rows).view(torch.uint8) != values.view(torch.uint8)).any(1)

    def fill(self, rows: Tensor, value: int) -> None:
        """Set every element of these rows to one value."""
        self.write(rows, rows.new_full((len(rows), self.width), value, dtype=self.dtype))

    def clear(self, rows: Tensor) -> None:
        """`fill` with zeros, in bounded memory however many rows there are."""
        for chunk in rows.split(_CHUNK_ROWS):
            self.fill(chunk, 0)

    def head(self, num_rows: int) -> Tensor:
        """A copy of the first rows."""
        parts = []
        for slab in self.slabs:
            parts.append(slab[:num_rows])
            num_rows -= len(parts[-1])
        return torch.cat(parts)

    def grow(self, num_rows: int) -> None:
        if num_rows <= self.num_rows:
            return
        # Double until a slab fills a huge page. Then add whole pages, about a sixteenth at a time.
        page_rows = max(1, _HUGE_PAGE // (self.width * self.dtype.itemsize))
        pages = max(1, self.num_rows // 16 // page_rows)
        least = min(self.num_rows, pages * page_rows)
        added = _whole_blocks(max(num_rows - self.num_rows, least))
        self._adopt([*self.slabs, self._slab(added)])

    def truncate(self, num_rows: int) -> None:
        """Give back the blocks after that many rows."""
        kept = []
        wanted = _whole_blocks(num_rows)
        for slab in self.slabs:
            if not wanted:
                break
            if len(slab) > wanted:  # Part of an allocation cannot be freed, so copy the rest.
                slab = self._slab(wanted).copy_(slab[:wanted])
            kept.append(slab)
            wanted -= len(slab)
        self._adopt(kept)

    def converted(self, device: torch.device, dtype: torch.dtype, folder: Path | None) -> "Column":
        """A copy in another place or of another dtype, with the same row numbers."""
        other = Column(self.width, dtype, device, folder)
        other._adopt([other._slab(len(slab)).copy_(slab) for slab in self.slabs])
        return other

    def swap_contents(self, other: "Column") -> None:
        """Trade memory with another column, so that whoever holds this one follows a move."""
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
