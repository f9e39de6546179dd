"""Moving an index's rows: into its holes, or to another device, dtype or folder."""

from collections.abc import Mapping
from pathlib import Path

import torch

from embkit_kernels import backend_for

from .column import Column, zeros
from .index import KeyIndex, empty_entries

_CHUNK_ROWS = 1 << 16


def compact(index: KeyIndex) -> None:
    """Move the last rows into the holes that erased keys left, and free what is then unused."""
    index.check_not_staged()
    size = len(index)
    entries = empty_entries(size, index.device)
    used = index.table_ids.head(index.top).view(-1) > 0
    holes = (~used[:size]).nonzero().view(-1).int()
    last_rows = used[size:].nonzero().view(-1).int() + size

    # A hole belongs to no key until its table id is written. That comes last, so that a failure
    # before it only has to wipe the holes.
    others = [column for column in index.columns if column is not index.table_ids]
    chunks = list(zip(holes.split(_CHUNK_ROWS), last_rows.split(_CHUNK_ROWS), strict=True))
    try:
        for column in others:
            for targets, sources in chunks:
                column.write(targets, column.read(sources))
        index.table_ids.write(holes, index.table_ids.read(last_rows))
    except BaseException:
        for column in others:
            column.clear(holes)
        raise

    index.raw = index.raw._replace(free=index.raw.free[:1].clone(), top=0)
    index.rebuild(entries, size)
    try:
        for column in index.columns:
            column.clear(last_rows)
        for column in index.columns:
            column.truncate(size + 1)
    finally:
        index.adopt(index.raw, size)


def move(
    index: KeyIndex,
    device: torch.device,
    casts: Mapping[Column, torch.dtype],
    folder: Path | None = None,
) -> None:
    """Move to a device or to files, and cast columns. Nothing changes until all is copied."""
    index.check_not_staged()
    backend_for(device)  # It refuses a device that has no kernels.
    size = len(index)
    stays = (device, folder) == (index.device, index.folder)
    copies = {}
    for column in casts if stays else index.columns:
        # Every lookup reads keys, so they stay in memory.
        own_folder = None if column in (index.keys, index.table_ids) else folder
        copies[column] = column.converted(device, casts.get(column, column.dtype), own_folder)

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if device == index.device:
            return tensor
        return zeros(len(tensor), tensor.dtype, device).copy_(tensor)

    raw = index.raw
    raw = raw._replace(entries=moved(raw.entries), size=moved(raw.size), free=moved(raw.free))
    for column, copy in copies.items():
        column.swap_contents(copy)
    index.folder = folder
    index.adopt(raw, size)
