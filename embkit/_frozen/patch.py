"""A small frozen table of changed and erased keys, in front of a large one that stays as it is."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embkit_kernels.layout import CAPACITY, FIRST, GOLDEN, GONE, LIVE, Patch

from .._storage.column import zeros
from .index import build_index

BUFFERS = tuple(f"patch_{field}" for field in Patch._fields)
# A patch is built at every refresh, and a roomy perfect hash is several times quicker to build.
_LOAD = 0.8
_KEYS_A_BUCKET = 1.5
_FILTER_BITS_A_KEY = 16


class Entries(NamedTuple):
    """Distinct keys of one table, with rows as the frozen layout has them. All are on the host."""

    keys: Tensor
    vectors: Tensor
    counts: Tensor
    states: Tensor  # LIVE or GONE

    def chosen(self, which: Tensor) -> "Entries":
        return Entries(*(field.index_select(0, which) for field in self))


def patch_in(buffers: Mapping[str, Tensor | None]) -> Patch | None:
    if BUFFERS[0] not in buffers:
        return None
    return Patch(*(buffers[name] for name in BUFFERS))  # type: ignore[arg-type]


def entries_of(patch: Patch, table_id: int, without: Tensor) -> Entries:
    """What a patch on the host has for one table, apart from the rows `without`."""
    first, capacity = patch.directory[table_id, [FIRST, CAPACITY]].tolist()
    is_kept = patch.states[first : first + capacity] != 0
    is_kept[without - first] = False
    whole = Entries(patch.keys, patch.vectors, patch.counts, patch.states)
    return whole.chosen(is_kept.nonzero().view(-1) + first)


def _filter(key_sets: list[Tensor]) -> Tensor:
    """See `layout.Patch`. NumPy has the unsigned arithmetic."""
    log_bits = (_FILTER_BITS_A_KEY * max(sum(map(len, key_sets)), 1)).bit_length()
    bits = np.zeros(1 << log_bits, bool)
    for table_id, keys in enumerate(key_sets):
        hashed = (keys + table_id).numpy().view(np.uint64) * np.uint64(GOLDEN)
        bits[(hashed >> np.uint64(64 - log_bits)).view(np.int64)] = True
    return torch.from_numpy(np.packbits(bits, bitorder="little"))


def build_patch(tables: list[list[Entries]]) -> Patch:
    """From each table's entries, in parts that share no key."""
    key_sets = [torch.cat([part.keys for part in parts]) for parts in tables]
    (keys, pilots, directory), all_rows = build_index(key_sets, _LOAD, _KEYS_A_BUCKET)
    _, vectors, counts, states = tables[0][0]
    width = vectors.shape[1]
    vectors = zeros(len(keys) * width, vectors.dtype, keys.device).view(-1, width)
    counts = counts.new_zeros(len(keys), counts.shape[1])
    states = states.new_zeros(len(keys))
    for parts, own_rows in zip(tables, all_rows, strict=True):
        for part, rows in zip(parts, own_rows.split([len(p.keys) for p in parts]), strict=True):
            vectors.index_copy_(0, rows, part.vectors)
            counts.index_copy_(0, rows, part.counts)
            states.index_copy_(0, rows, part.states)
    return Patch(keys, pilots, directory, vectors, counts, states, _filter(key_sets))


def changed_entries(keys: Tensor, vectors: Tensor, counts: Tensor, gone: Tensor) -> Entries:
    """Rows for `keys`, and then marks for the keys that are `gone`."""
    states = keys.new_full((len(keys) + len(gone),), GONE, dtype=torch.int8)
    states[: len(keys)] = LIVE
    padding = (0, 0, 0, len(gone))
    vectors, counts = (torch.nn.functional.pad(each, padding) for each in (vectors, counts))
    return Entries(torch.cat([keys, gone]), vectors, counts, states)
