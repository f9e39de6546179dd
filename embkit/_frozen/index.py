"""Building the perfect hash, and `StaticHashMap` on top of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import MAX_ROWS, SUM, Frozen, Ids

from .._base import checks as check
from .._base.constants import constant
from .._base.guards import eager

LOAD = 0.97
KEYS_A_BUCKET = 2.5  # so keys and pilots cost 9.05 bytes a key
EMPTY_LINE = (0, 1, 0, 1, 0, 0)  # A directory's line for a table with no keys.


def build_index(
    key_sets: Sequence[Tensor], load: float = LOAD, keys_a_bucket: float = KEYS_A_BUCKET
) -> tuple[tuple[Tensor, Tensor, Tensor], list[Tensor]]:
    """From each table's distinct host keys: the keys, pilots and directory; and their rows."""
    from embkit_kernels.cpu.frozen import build

    check.integer("the number of keys", sum(map(len, key_sets)), 0, int(MAX_ROWS * load))
    stored_keys = []
    all_pilots = []
    all_rows = []
    directory = []
    first_row = 0
    first_pilot = 0
    for keys in key_sets:
        keys = keys.contiguous()
        capacity = int(len(keys) / load) + 2
        pilots = keys.new_zeros(int(len(keys) / keys_a_bucket) + 1, dtype=torch.int16)
        rows = torch.empty_like(keys)
        salt = 0
        while not build(keys, capacity, salt, pilots, rows):
            salt += 1
        # No key is reserved to mark an unused row, so it holds a key that hashes elsewhere.
        filler = int(keys[0]) if len(keys) else 0
        stored_keys.append(keys.new_full((capacity,), filler).index_copy_(0, rows, keys))
        directory.append((first_row, capacity, first_pilot, len(pilots), salt, len(keys)))
        all_pilots.append(pilots)
        all_rows.append(rows.add_(first_row))
        first_row += capacity
        first_pilot += len(pilots)
    lines = torch.tensor(directory, dtype=torch.int64, device="cpu")
    return (torch.cat(stored_keys), torch.cat(all_pilots), lines), all_rows


def lines_fit(directory: Tensor, num_rows: int, num_pilots: int) -> bool:
    """Whether a lookup by this directory stays within that many rows and pilots."""
    return all(
        0 <= first < first + capacity <= num_rows
        and 0 <= first_pilot < first_pilot + buckets <= min(num_pilots, MAX_ROWS)
        and 0 <= stored <= capacity
        for first, capacity, first_pilot, buckets, _, stored in directory.tolist()
    )


def find_rows(table: Frozen, keys: Tensor, table_id: int) -> Tensor:
    """The int32 rows of flat keys, -1 where absent."""
    plan = constant((table_id, 0, SUM, 0), torch.int32, keys.device).view(1, -1)
    rows = torch.empty_like(keys, dtype=torch.int32)
    backend_for(keys.device).frozen_find(table, Ids(keys, plan, table_id + 1), rows)
    return rows


class StaticHashMap:
    """A map from keys to their positions, built once and then only read, from any thread.

    It is a perfect hash of about 13 bytes a key, and lives on the keys' device.

    Args:
        keys: distinct integers, 1-D. Every int64 is a key.
    """

    def __init__(self, keys: Tensor) -> None:
        keys = check.int64s("keys", keys)
        check.shaped("keys", keys, (keys.numel(),))
        backend_for(keys.device)
        ordered = keys.sort().values
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(f"keys holds {int(repeated[0])} twice; expected distinct keys")
        index, (rows,) = build_index([keys.cpu()])
        # Row -1 reads the extra last element.
        positions = rows.new_full((len(index[0]) + 1,), -1, dtype=torch.int32)
        positions[rows] = torch.arange(len(keys), dtype=torch.int32, device="cpu")
        stored, pilots, directory, self._positions = (
            p.to(keys.device) for p in (*index, positions)
        )
        self._index = (stored, pilots, directory)
        self._size = len(keys)

    @eager
    def find(self, keys: Tensor) -> Tensor:
        """Each key's position, or -1, as int64 of the same shape."""
        flat = check.int64s("keys", keys, self._positions.device).view(-1)
        rows = find_rows(Frozen(*self._index, self._positions, 1), flat, 0)
        return self._positions[rows].long().view(keys.shape)

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"StaticHashMap({self._size} keys, device='{self._positions.device}')"
