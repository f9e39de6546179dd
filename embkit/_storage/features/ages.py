"""How many steps ago each key was last trained."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..._base import checks as check
from ..index import KeyIndex
from ..partition import Shards
from .base import Feature, State

AGE_DTYPE = torch.int32


class Ages(Feature):
    """Each table counts its own steps, since several optimisers may share a store."""

    state_names = ("steps",)
    needs_host = "eviction"

    def __init__(self, index: KeyIndex) -> None:
        self._index = index
        self._last_step = index.add_column(1, AGE_DTYPE)
        self.columns = {"last_step": self._last_step}
        self.steps = [0] * index.num_tables

    def _now(self, rows: Tensor) -> Tensor:
        """The step count of each row's table."""
        if len(set(self.steps)) == 1:
            return torch.full_like(rows, self.steps[0])
        # A copy from pinned memory does not stall. Stored table ids start at 1.
        steps = torch.empty(
            len(self.steps) + 1, dtype=AGE_DTYPE, device="cpu", pin_memory=rows.is_cuda
        )
        steps.numpy()[:] = [0, *self.steps]
        table_ids = self._index.table_ids.read(rows).view(-1).int()
        return steps.to(rows.device, non_blocking=True)[table_ids]

    def of(self, rows: Tensor) -> Tensor:
        return self._now(rows) - self._last_step.read(rows).view(-1)

    def inserted(self, rows: Tensor) -> None:
        self._last_step.write(rows, self._now(rows))

    written = inserted

    def stepped(self, rows: Tensor, table_ids: frozenset[int]) -> None:
        for table_id in table_ids:
            self.steps[table_id] += 1
        self._last_step.write(rows, self._now(rows))

    def state(self, table_id: int) -> dict[str, Tensor]:
        return {"steps": torch.tensor(self.steps[table_id], device=self._index.device)}

    def check_state(self, saved: State) -> None:
        if "steps" in saved:
            check.shaped("steps", saved["steps"], ())

    def load_state(self, tables: Mapping[int, Iterable[State]], shards: Shards | None) -> None:
        for table_id, parts in tables.items():
            for saved in parts:
                self.steps[table_id] = int(saved.get("steps", self.steps[table_id]))
