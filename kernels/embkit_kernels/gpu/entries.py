"""The array behind the GPU's hash map, and when it is rebuilt. `layout.py` has its layout."""

import torch

from ..layout import MAX_ENTRIES, Allocate, Index
from .hashmap import rebuild

# A rebuilt array is at the low load, and is rebuilt at the high one: 13 to 20 bytes a key.
LOW_LOAD = 0.4
HIGH_LOAD = 0.6


class Entries:
    """As `embkit_kernels.layout.Entries` describes them."""

    def __init__(self, device: torch.device, allocate: Allocate) -> None:
        self._allocate = allocate
        self.array = torch.empty(0, dtype=torch.int64, device=device)
        self._tombstones = 0  # Entries of erased keys, which probes must step over.

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    @property
    def room(self) -> int:
        return int(HIGH_LOAD * len(self.array)) - self._tombstones

    def _array_for(self, num_keys: int) -> torch.Tensor:
        size = min(int(num_keys / LOW_LOAD) + 64, MAX_ENTRIES)
        return self._allocate(size, torch.int64, self.array.device)

    def _refill(self, array: torch.Tensor, index: Index, num_rows: int) -> None:
        self.array = array
        self._tombstones = 0
        rebuild(index, num_rows)

    def reserve(self, index: Index, num_keys: int, num_rows: int) -> None:
        if num_keys > self.room:
            self._refill(self._array_for(num_keys), index, num_rows)

    def emptied(self, num_keys: int) -> "Entries":
        other = Entries(self.array.device, self._allocate)
        other.array = self._array_for(num_keys)
        return other

    def note_erased(self, count: int) -> None:
        self._tombstones += count

    def drop_tombstones(self, index: Index, num_rows: int) -> None:
        if self._tombstones:
            self._refill(self.array.zero_(), index, num_rows)
