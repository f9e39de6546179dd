"""A pass over a tiered table: a small index on the device stands in for the whole one.

The two swap their contents, so whoever holds the index or a column follows without knowing.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import TABLE_ID, Ids

from .index import KeyIndex

_CHUNK_ROWS = 1 << 17
# What makes an index the object that others hold. The rest of its attributes are its contents.
_IDENTITY = {"keys", "table_ids", "columns", "active_pass", "generation", "graphs", "_table_lock"}


class Tier(NamedTuple):
    """The options of `embkit.tier`."""

    device: torch.device  # where passes run
    folder: Path | None
    pass_size: int

    def where_possible(self, fallback: torch.device) -> "Tier":
        """For a pickle on another machine: a GPU or folder that is gone must not lock rows in."""
        gpu_is_gone = self.device.type == "cuda" and self.device.index >= torch.cuda.device_count()
        folder = self.folder if self.folder and self.folder.is_dir() else None
        return Tier(fallback if gpu_is_gone else self.device, folder, self.pass_size)


class Pass:
    """Until `end`, `index` holds only the rows fetched from the whole table, and new ones."""

    def __init__(self, index: KeyIndex, device: torch.device) -> None:
        self._staged = index
        self._whole = KeyIndex(index.num_tables, 0, device)  # It is empty until the swap.
        self._staged_columns = [c for c in index.columns if c not in (index.keys, index.table_ids)]
        self._whole_columns = [
            self._whole.add_column(column.width, column.dtype) for column in self._staged_columns
        ]
        self._num_fetched = 0  # These keys are in both indexes.
        self._swap_contents()
        index.active_pass = self

    def _swap_contents(self) -> None:
        staged = self._staged
        whole = self._whole
        staged.keys.swap_contents(whole.keys)
        staged.table_ids.swap_contents(whole.table_ids)
        for one, other in zip(self._staged_columns, self._whole_columns, strict=True):
            one.swap_contents(other)
        for name in vars(staged).keys() - _IDENTITY:
            vars(staged)[name], vars(whole)[name] = vars(whole)[name], vars(staged)[name]
        staged.generation += 1

    def __len__(self) -> int:
        return len(self._whole) + len(self._staged) - self._num_fetched

    def _copy(self, rows: Tensor, to_device: bool) -> None:
        """Copy rows, with all their columns, from one index to the other."""
        sides = [(self._whole, self._whole_columns), (self._staged, self._staged_columns)]
        (source, source_columns), (target, target_columns) = sides if to_device else sides[::-1]
        for chunk in rows.split(_CHUNK_ROWS):
            ids, order = target.mixed_ids(*source.keys_of(chunk))
            chunk = chunk[order.to(chunk.device)]
            # Read before inserting, so that running out of memory leaves no key without its row.
            values = [column.read(chunk).to(target.device) for column in source_columns]
            new_rows, _ = target.insert(ids, fetch=False)
            for column, value in zip(target_columns, values, strict=True):
                column.write(new_rows, value)
            if to_device:
                self._num_fetched += len(chunk)

    def stage(self, rows: Tensor) -> None:
        """Bring distinct rows of the whole table, but for those that are here already."""
        if self._num_fetched:
            ids, order = self._staged.mixed_ids(*self._whole.keys_of(rows))
            absent = self._staged.find(ids, fetch=False) < 0
            rows = rows[order[absent].cpu()]
        self._staged.reserve(len(rows))
        self._copy(rows, to_device=True)

    def fetch(self, ids: Ids) -> None:
        """Stage what a lookup would otherwise miss. This stalls a GPU."""
        absent = self._staged.find(ids, fetch=False) < 0
        if ids.mask is not None:
            absent &= ids.mask
        positions = absent.nonzero().view(-1)
        if not len(positions):
            return
        slots = torch.zeros_like(positions)
        if ids.offsets is not None:
            slot_ends = ids.offsets[:: ids.batch_size][1:-1].contiguous()
            slots = torch.searchsorted(slot_ends, positions, right=True)
        table_ids = ids.plan[slots, TABLE_ID]
        used = table_ids >= 0
        wanted, _ = self._whole.mixed_ids(ids.keys[positions][used], table_ids[used])
        found = self._whole.find(wanted)
        self.stage(found[found >= 0].unique())
        # Make room for whatever may be inserted next, so that writing back cannot run out of it.
        num_new = len(self._staged) - self._num_fetched
        self._whole.reserve(num_new + int((found < 0).sum()))

    def erase(self, ids: Ids) -> None:
        self.fetch(ids)
        table_id = int(ids.plan[0, TABLE_ID])
        erased = self._whole.erase(self._whole.ids(ids.keys.cpu(), table_id))
        self._num_fetched -= len(erased)

    def end(self, changed: bool) -> None:
        """Write back, and let the index hold the whole table again."""
        staged = self._staged
        if changed or len(staged) > self._num_fetched:
            used = staged.table_ids.head(staged.top).view(-1) > 0
            self._copy(used.nonzero().view(-1).int(), to_device=False)
        staged.active_pass = None
        self._swap_contents()
