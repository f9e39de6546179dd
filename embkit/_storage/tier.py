"""A pass over a tiered table: a small index stands in for the whole one.

The two exchange contents, so every holder of the index or of a column follows without knowing.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import TABLE_ID, Ids

from .index import KeyIndex

_CHUNK = 1 << 17


class Tier(NamedTuple):
    device: torch.device  # where passes run
    folder: Path | None
    pass_size: int


class Pass:
    """Until `end`, `index` holds only the rows fetched from `whole`, and those added since."""

    def __init__(self, index: KeyIndex, device: torch.device) -> None:
        self._index = index
        self.whole = KeyIndex(index.num_tables, 0, device)
        others = (c for c in index.columns if c is not index.keys and c is not index.table_ids)
        self._pairs = [(c, self.whole.add_column(c.width, c.dtype)) for c in others]
        self._shared = 0  # keys that are in both
        index.exchange(self.whole, self._pairs)
        index.active_pass = self

    def __len__(self) -> int:
        return len(self.whole) + len(self._index) - self._shared

    def _copy(self, rows: Tensor, inward: bool) -> None:
        source, target = (self.whole, self._index) if inward else (self._index, self.whole)
        for part in rows.split(_CHUNK):
            ids, order = target.mixed_ids(*source.names_of(part))
            part = part[order.to(part.device)]
            values = [source.read(pair[inward], part).to(target.device) for pair in self._pairs]
            own, _ = target.insert(ids, fetch=False)
            for pair, value in zip(self._pairs, values, strict=True):
                target.write(pair[not inward], own, value)
            self._shared += len(part) * inward

    def stage(self, rows: Tensor) -> None:
        """Bring distinct rows of the whole table, but for those that are here already."""
        if self._shared:
            ids, order = self._index.mixed_ids(*self.whole.names_of(rows))
            rows = rows[order[self._index.find(ids, fetch=False) < 0].cpu()]
        self._index.reserve(len(rows))
        self._copy(rows, inward=True)

    def fetch(self, ids: Ids) -> None:
        """Stage what a lookup would otherwise miss. This stalls a GPU."""
        absent = self._index.find(ids, fetch=False) < 0
        at = (absent if ids.mask is None else absent & ids.mask).nonzero().view(-1)
        if len(at):
            slots = torch.zeros_like(at)
            if ids.offsets is not None:
                ends = ids.offsets[:: ids.batch_size][1:-1].contiguous()
                slots = torch.searchsorted(ends, at, right=True)
            table_ids = ids.plan[slots, TABLE_ID]
            wanted, _ = self.whole.mixed_ids(
                ids.keys[at][table_ids >= 0], table_ids[table_ids >= 0]
            )
            found = self.whole.find(wanted)
            self.stage(found[found >= 0].unique())
            # Room for whatever may be inserted next, so that writing back cannot run out of it.
            self.whole.reserve(len(self._index) - self._shared + int((found < 0).sum()))

    def erase(self, ids: Ids) -> None:
        self.fetch(ids)
        self._shared -= len(
            self.whole.erase(self.whole.ids(ids.keys.cpu(), int(ids.plan[0, TABLE_ID])))
        )

    def end(self, changed: bool) -> None:
        """Write back, and let the index hold the whole table again."""
        index = self._index
        if changed or len(index) > self._shared:
            rows = (index.values(index.table_ids).view(-1) > 0).nonzero().view(-1).int()
            self._copy(rows, inward=False)
        index.active_pass = None
        index.exchange(self.whole, self._pairs)
