"""The counts of keys that wait for a row: exact, or in a count-min sketch."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import Ids

from .._base import checks as check
from .._base.keys import signed
from .column import Column, zeros
from .index import KeyIndex
from .policies import MinCount
from .shards import Shards, own_rows

DEPTH = 4  # cells of a sketch that a key counts in


class Waiting:
    """A second index, of counts. Those that reached the threshold are swept out in batches."""

    def __init__(self, rule: MinCount, names: tuple[str, ...], device: torch.device) -> None:
        self.rule = rule
        self._index = KeyIndex(len(names), 0, device)
        self._counts = self._index.add_column(1, torch.int32)
        self._swept = 0
        self._longest = 1024

    def count(self, ids: Ids, amounts: Tensor | None) -> Tensor:
        """Count the unmasked ids. Says which have now occurred often enough."""
        index = self._index
        self._longest = max(self._longest, ids.keys.shape[0])
        rows, _ = index.insert(ids)
        index.kernels.tally(self._counts.blocks, rows, amounts)
        return index.read(self._counts, rows).view(-1) >= self.rule.n

    def sweep(self) -> None:
        # The bound is loose by a few lookups on a GPU, which alone must not cause a stall.
        if self._index.size_bound() > 2 * self._swept + 8 * self._longest:
            self._drop_admitted()

    def _drop_admitted(self) -> None:
        index = self._index
        admitted = (index.values(self._counts).view(-1) >= self.rule.n).nonzero().view(-1).int()
        for table_id, keys in index.keys_by_table(admitted):
            self.forget(keys, table_id)
        self._swept = len(index)

    def forget(self, keys: Tensor, table_id: int) -> None:
        self._index.erase(self._index.ids(keys, table_id))

    def compact(self) -> None:
        self._drop_admitted()
        self._index.compact()

    def move(self, device: torch.device) -> None:
        self._index.move(device, {})

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def export(self, table_id: int) -> dict[str, Tensor]:
        keys, rows = self._index.items(table_id)
        counts = self._index.read(self._counts, rows).view(-1)
        return {
            "waiting_keys": keys[counts < self.rule.n],
            "waiting_counts": counts[counts < self.rule.n],
        }

    def check(self, saved: Mapping[str, Tensor]) -> None:
        if "sketch" in saved:
            raise ValueError("the saved table counts in a sketch, but this one's MinCount is exact")
        if "waiting_keys" in saved:
            shape = (saved["waiting_keys"].numel(),)
            for name in ("waiting_keys", "waiting_counts"):
                check.shaped(name, check.int64s(name, saved.get(name)), shape)

    def reset(self, table_ids: frozenset[int], whole: bool) -> None:
        for table_id in table_ids:
            self.forget(self._index.items(table_id)[0], table_id)

    def merge(self, table_id: int, saved: Mapping[str, Tensor], shards: Shards | None) -> None:
        """Raise counts to at least the saved ones."""
        if "waiting_keys" in saved:
            index = self._index
            own = own_rows(shards, {"keys": saved["waiting_keys"]})
            keys, counts = (saved[f"waiting_{n}"][own].to(index.device) for n in ("keys", "counts"))
            rows, _ = index.insert(index.ids(keys.long(), table_id))
            index.write(self._counts, rows, counts.maximum(index.read(self._counts, rows).view(-1)))


class Sketch:
    """One sketch serves all of a module's tables. It is saved with the first."""

    def __init__(self, rule: MinCount, names: tuple[str, ...], device: torch.device) -> None:
        assert rule.sketch_bytes is not None
        self.rule = rule
        self._size = rule.sketch_bytes // (4 * DEPTH)
        salts = [signed(xxhash.xxh64_intdigest(name.encode())) for name in names]
        self._salts = torch.tensor(salts, device=device)
        self._cells = zeros(DEPTH * self._size, torch.int32, device)
        self.move(device)

    def count(self, ids: Ids, amounts: Tensor | None) -> Tensor:
        rows = ids.keys.new_empty(DEPTH, ids.keys.shape[0], dtype=torch.int32)
        self._kernels.sketch_rows(ids, self._salts, self._size, rows)
        amounts = None if amounts is None else amounts.repeat(DEPTH)
        self._kernels.tally(self._column.blocks, rows.view(-1), amounts)
        counts = torch.empty_like(rows)
        self._kernels.read_rows(self._column.blocks, rows.view(-1), counts.view(-1, 1))
        return counts.amin(0) >= self.rule.n

    def sweep(self) -> None: ...

    def forget(self, keys: Tensor, table_id: int) -> None: ...

    def compact(self) -> None: ...

    def move(self, device: torch.device) -> None:
        self._cells = self._cells.to(device)
        self._salts = self._salts.to(device)
        self._column = Column.over(self._cells.view(-1, 1))
        self._kernels = backend_for(device)

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes

    def export(self, table_id: int) -> dict[str, Tensor]:
        return {"sketch": self._cells.view(DEPTH, -1).clone()} if table_id == 0 else {}

    def check(self, saved: Mapping[str, Tensor]) -> None:
        if "waiting_keys" in saved:
            raise ValueError("the saved table counts exactly, but this one's MinCount has a sketch")
        if "sketch" in saved:
            check.shaped("the saved sketch", saved["sketch"], (DEPTH, self._size))

    def reset(self, table_ids: frozenset[int], whole: bool) -> None:
        if whole:
            self._cells.zero_()

    def merge(self, table_id: int, saved: Mapping[str, Tensor], shards: Shards | None) -> None:
        """The maximum of all ranks' sketches undercounts no key, whoever owns it next."""
        if "sketch" in saved:
            self._cells.copy_(self._cells.maximum(saved["sketch"].reshape(-1).to(self._cells)))
