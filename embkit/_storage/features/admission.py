"""Admission: a key gets its row only once it has occurred often enough."""

import abc
import dataclasses
from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch import Tensor

from embkit_kernels import backend_for
from embkit_kernels.layout import LEARNS, TABLE_ID, Ids

from ..._base import checks as check
from ..._base.keys import signed
from ..._base.torch_internals import pytree
from .. import relocation
from ..column import Column, zeros
from ..index import KeyIndex
from ..partition import Shards, own_rows
from ..report import index_bytes
from .base import Feature, State, StepEnd

DEPTH = 4  # How many cells of a sketch each key counts in.


@dataclasses.dataclass(frozen=True)
class MinCount:
    """Give a key a row once training lookups have met it `n` times, the current one included.

    Until then it reads zeros and learns nothing. `set` does not wait. Every training lookup counts,
    so keep the table outside `torch.utils.checkpoint`, which repeats them.

    Args:
        n: the occurrences needed.
        sketch_bytes: count in a sketch of this fixed size on each rank, not exactly at about 40
            bytes a waiting key. A sketch never makes a key wait longer, but as it fills it admits
            some early, and it does not forget a key that was evicted.
    """

    n: int
    sketch_bytes: int | None = None

    def __post_init__(self) -> None:
        check.integer("n", self.n, 1, 1 << 30)
        if self.sketch_bytes is not None:
            check.integer("sketch_bytes", self.sketch_bytes, 16, 1 << 32)


class Admission(Feature, abc.ABC):
    """Counts the occurrences of keys that wait for a row.

    Attributes:
        device: where the counts lie. A tiered table's stay on the host during its passes.
    """

    needs_host = "admission"
    device: torch.device

    def admitted(self, ids: Ids, rows: Tensor, repeats: Tensor | None) -> Ids:
        """Count the ids that have no row, and mask all but those that should now get one.

        Each id stands for `repeats` occurrences, or for one.
        """
        absent = rows < 0
        if ids.mask is not None:
            absent &= ids.mask
        # Tables that are not learning must not count either, so have their slots ignored.
        plan = ids.plan.clone()
        plan[:, TABLE_ID].masked_fill_(plan[:, LEARNS] == 0, -1)
        waiting = ids._replace(plan=plan, mask=absent)
        if rows.device != self.device:
            waiting, repeats = pytree.tree_map_only(Tensor, Tensor.cpu, (waiting, repeats))
        return ids._replace(mask=self._count(waiting, repeats).to(rows.device))

    @abc.abstractmethod
    def _count(self, ids: Ids, repeats: Tensor | None) -> Tensor:
        """Count the unmasked ids. Says which have now occurred often enough."""


class ExactAdmission(Admission):
    """A second index holds the counts. Keys that were admitted are swept out of it in batches."""

    state_names = ("waiting_keys", "waiting_counts")

    def __init__(self, threshold: int, num_tables: int, device: torch.device) -> None:
        self._threshold = threshold
        self.device = device
        self._index = KeyIndex(num_tables, 0, device)
        self._counts = self._index.add_column(1, torch.int32)
        self._size_after_sweep = 0
        self._longest_lookup = 1024

    def _count(self, ids: Ids, repeats: Tensor | None) -> Tensor:
        self._longest_lookup = max(self._longest_lookup, ids.keys.shape[0])
        rows, _ = self._index.insert(ids)
        self._index.kernels.tally(self._counts.blocks, rows, repeats)
        return self._counts.read(rows).view(-1) >= self._threshold

    def _sweep(self) -> None:
        index = self._index
        admitted = self._counts.head(index.top).view(-1) >= self._threshold
        for table_id, keys in index.keys_by_table(admitted.nonzero().view(-1).int()):
            self.erasing(keys, table_id)
        self._size_after_sweep = len(index)

    def end_step(self, end: StepEnd) -> None:
        # A sweep stalls a GPU, so wait until the index has doubled. The bound on its size is
        # loose by a few lookups there, which alone must not cause a sweep.
        if self._index.size_bound() > 2 * self._size_after_sweep + 8 * self._longest_lookup:
            self._sweep()

    def erasing(self, keys: Tensor, table_id: int) -> None:
        self._index.erase(self._index.ids(keys.to(self.device), table_id))

    def state(self, table_id: int) -> dict[str, Tensor]:
        keys, rows = self._index.items(table_id)
        counts = self._counts.read(rows).view(-1)
        waiting = counts < self._threshold
        return {"waiting_keys": keys[waiting], "waiting_counts": counts[waiting]}

    def check_state(self, saved: State) -> None:
        if "sketch" in saved:
            raise ValueError("the saved table counts in a sketch, but this one's MinCount is exact")
        if "waiting_keys" in saved:
            shape = (saved["waiting_keys"].numel(),)
            for name in self.state_names:
                check.shaped(name, check.int64s(name, saved.get(name)), shape)

    def load_state(self, tables: Mapping[int, Iterable[State]], shards: Shards | None) -> None:
        index = self._index
        # List every table's keys before any is erased, so that one scan serves them all.
        outdated = {table_id: index.items(table_id)[0] for table_id in tables}
        for table_id, parts in tables.items():
            self.erasing(outdated.pop(table_id), table_id)
            for saved in parts:
                if "waiting_keys" not in saved:
                    continue
                own = own_rows(shards, table_id, {"keys": saved["waiting_keys"]})
                keys = saved["waiting_keys"][own].to(index.device, torch.int64)
                counts = saved["waiting_counts"][own].to(index.device)
                rows, _ = index.insert(index.ids(keys, table_id))
                # Before sharding, several ranks may have counted the same key.
                self._counts.write(rows, counts.maximum(self._counts.read(rows).view(-1)))

    def move(self, device: torch.device) -> None:
        relocation.move(self._index, device, {})
        self.device = device

    def compact(self) -> None:
        self._sweep()
        relocation.compact(self._index)

    @property
    def nbytes(self) -> int:
        return index_bytes(self._index)


class SketchAdmission(Admission):
    """A count-min sketch holds the counts of all a module's tables. It is saved with the first."""

    state_names = ("sketch",)

    def __init__(
        self, threshold: int, nbytes: int, names: tuple[str, ...], device: torch.device
    ) -> None:
        self._threshold = threshold
        self._width = nbytes // (4 * DEPTH)
        # Salts keep apart the equal keys of different tables.
        salts = [signed(xxhash.xxh64_intdigest(name.encode())) for name in names]
        self._salts = torch.tensor(salts, device=device)
        self._cells = zeros(DEPTH * self._width, torch.int32, device)
        self.move(device)

    def _count(self, ids: Ids, repeats: Tensor | None) -> Tensor:
        cells = ids.keys.new_empty(DEPTH, ids.keys.shape[0], dtype=torch.int32)
        self._kernels.sketch_rows(ids, self._salts, self._width, cells)
        amounts = None if repeats is None else repeats.repeat(DEPTH)
        self._kernels.tally(self._column.blocks, cells.view(-1), amounts)
        counts = self._column.read(cells.view(-1)).view_as(cells)
        return counts.amin(0) >= self._threshold

    def state(self, table_id: int) -> dict[str, Tensor]:
        return {"sketch": self._cells.view(DEPTH, -1).clone()} if table_id == 0 else {}

    def check_state(self, saved: State) -> None:
        if "waiting_keys" in saved:
            raise ValueError("the saved table counts exactly, but this one's MinCount has a sketch")
        if "sketch" in saved:
            check.shaped("the saved sketch", saved["sketch"], (DEPTH, self._width))

    def load_state(self, tables: Mapping[int, Iterable[State]], shards: Shards | None) -> None:
        # Tables that are not being loaded still need their counts.
        if len(tables) == len(self._salts):
            self._cells.zero_()
        for parts in tables.values():
            for saved in parts:
                if "sketch" in saved:
                    # The maximum of all ranks' sketches undercounts no key, whoever owns it next.
                    cells = saved["sketch"].reshape(-1).to(self._cells)
                    self._cells.copy_(self._cells.maximum(cells))

    def move(self, device: torch.device) -> None:
        self.device = device
        self._cells = self._cells.to(device)
        self._salts = self._salts.to(device)
        self._column = Column.over(self._cells.view(-1, 1))
        self._kernels = backend_for(device)

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes
