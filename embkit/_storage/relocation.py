"""Moving an index's rows: into its holes, or to another device, dtype or folder."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import Index

from .column import Column, zeros
from .index import KeyIndex

_CHUNK_ROWS = 1 << 16


def index_with_rows(keys: Tensor, rows: Tensor, free: Tensor) -> KeyIndex:
    """An index of one table, in which these keys have these rows and the `free` ones are holes."""
    top = len(rows) + len(free)
    index = KeyIndex(1, top, keys.device)
    index.keys.write(rows, keys)
    index.table_ids.fill(rows, 1)
    stack = zeros(len(free) + 1, torch.int32, keys.device)
    stack[: len(free)] = free
    raw = index.raw._replace(free=stack, top=top)
    raw.size.fill_(len(rows))
    index.kernels.rebuild(raw, top)
    index.adopt(raw, len(rows))
    return index


def compact(index: KeyIndex) -> None:
    """Move the last rows into the holes that erased keys left, and free what is then unused."""
    index.check_not_staged()
    size = len(index)
    entries = index.raw.entries.emptied(size)
    used = index.table_ids.head(index.top).view(-1) > 0
    holes = (~used[:size]).nonzero().view(-1).int()
    last_rows = used[size:].nonzero().view(-1).int() + size

    # The old hash map serves until the new one is full, so a failure only has to wipe the holes.
    raw = index.raw._replace(entries=entries, free=index.raw.free[:1].clone(), top=0)
    chunks = list(zip(holes.split(_CHUNK_ROWS), last_rows.split(_CHUNK_ROWS), strict=True))
    try:
        for column in index.columns:
            for targets, sources in chunks:
                column.write(targets, column.read(sources))
        index.kernels.rebuild(raw, size)
    except BaseException:
        for column in index.columns:
            column.clear(holes)
        raise

    try:
        for column in index.columns:
            column.clear(last_rows)
        for column in index.columns:
            column.truncate(size + 1)
    finally:
        index.adopt(raw, size)


def move(
    index: KeyIndex,
    device: torch.device,
    casts: Mapping[Column, torch.dtype],
    folder: Path | None = None,
) -> None:
    """Move to a device or to files, and cast columns. Nothing changes until all is copied."""
    index.check_not_staged()
    kernels = backend_for(device)
    size = len(index)
    stays = (device, folder) == (index.device, index.folder)
    copies = {}
    for column in casts if stays else index.columns:
        # Every lookup reads keys, so they stay in memory.
        own_folder = None if column in (index.keys, index.table_ids) else folder
        copies[column] = column.converted(device, casts.get(column, column.dtype), own_folder)

    raw = index.raw
    if device != index.device:
        # Each back end has its own kind of hash map, so build a new one from the copied keys.
        counter, free = (zeros(len(t), t.dtype, device).copy_(t) for t in (raw.size, raw.free))
        keys = copies[index.keys].blocks
        table_ids = copies[index.table_ids].blocks
        raw = Index(kernels.new_entries(device, zeros), keys, table_ids, counter, free, raw.top)
        raw.entries.reserve(raw, max(size, 1), 0)
        kernels.rebuild(raw, index.top)
    for column, copy in copies.items():
        column.swap_contents(copy)
    index.folder = folder
    index.adopt(raw, size)
