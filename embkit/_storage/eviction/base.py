"""What all eviction policies share.

A policy holds only its options, so one can serve many tables. What it knows of a table's keys lives
in that table's `Eviction`, which it is handed in every call.
"""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ..._base import checks as check
from ..column import Column
from ..features.ages import Ages
from ..features.base import Feature, State, StepEnd
from ..index import KeyIndex
from ..partition import Shards
from ..pending import Group, Pending


class EvictionPolicy:
    """Override `_victims`, and declare what it needs. Most policies can subclass `KeyLimit`."""

    _COUNTERS: ClassVar[int] = 0  # 1 for shows, or 2 for shows and clicks.
    _AGES: ClassVar[bool] = False
    _COLUMNS: ClassVar[dict[str, torch.dtype]] = {}  # Its own numbers, saved for each key.
    _SCALARS: ClassVar[tuple[str, ...]] = ()  # Its own integers, saved for each table.

    def _trained(self, table: "Eviction", rows: Tensor) -> None:
        """These rows were just updated, or set."""

    def _counted(self, table: "Eviction", rows: Tensor, counts: Tensor) -> None:
        """These rows were just given so many more counts."""

    def _victims(self, table: "Eviction", end: StepEnd) -> Tensor | None:
        """The rows to evict after a step, chosen from `table.evictable(...)`."""
        return None


class Eviction(Feature):
    """One store's side of a policy."""

    def __init__(
        self,
        policy: EvictionPolicy,
        index: KeyIndex,
        pending: Pending,
        columns: Mapping[str, Column],
        ages: Ages | None,
    ) -> None:
        self.policy = policy
        self.index = index
        self.vectors = columns["vectors"]
        self.counts = columns.get("counts")
        self.ages = ages
        self._pending = pending
        self.columns = {name: index.add_column(1, dtype) for name, dtype in policy._COLUMNS.items()}
        self.scalars = {name: [0] * index.num_tables for name in policy._SCALARS}
        self.state_names = policy._SCALARS

    def evictable(self, table_ids: Iterable[int]) -> Tensor:
        """The rows of these tables that await no gradient."""
        index = self.index
        # Stored table ids start at 1, and 0 marks a free row.
        chosen = torch.zeros(index.num_tables + 1, dtype=torch.bool, device=index.device)
        chosen[[table_id + 1 for table_id in table_ids]] = True
        allowed = chosen[index.table_ids.head(index.top).view(-1).int()]
        for rows in self._pending.awaited_rows():
            allowed[rows[rows >= 0]] = False
        return allowed.nonzero().view(-1).int()

    def check_step(self, group: Group) -> None:
        if self.policy._COUNTERS and group.samples is None:
            raise ValueError(
                f"{type(self.policy).__name__} needs counts, but no lookup in this step was "
                "counted. Give clicks if the table counts them, or count=True to sequence()"
            )

    def written(self, rows: Tensor) -> None:
        self.policy._trained(self, rows)

    def counted(self, rows: Tensor, counts: Tensor) -> None:
        self.policy._counted(self, rows, counts)

    def stepped(self, rows: Tensor, table_ids: frozenset[int]) -> None:
        self.policy._trained(self, rows)

    def end_step(self, end: StepEnd) -> Tensor | None:
        return self.policy._victims(self, end)

    def state(self, table_id: int) -> dict[str, Tensor]:
        return {
            name: torch.tensor(values[table_id], device=self.index.device)
            for name, values in self.scalars.items()
        }

    def check_state(self, saved: State) -> None:
        for name in self.scalars.keys() & saved.keys():
            check.shaped(name, saved[name], ())

    def load_state(self, tables: Mapping[int, Iterable[State]], shards: Shards | None) -> None:
        for name, values in self.scalars.items():
            for table_id, parts in tables.items():
                for saved in parts:
                    values[table_id] = int(saved.get(name, 0))


class Rows:
    """Some of a table's rows, as a policy judges them. Each attribute reads a fresh copy."""

    def __init__(self, table: Eviction, rows: Tensor) -> None:
        self._table = table
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def keys(self) -> Tensor:
        """int64 `[n]`."""
        return self._table.index.keys.read(self._rows).view(-1)

    @property
    def vectors(self) -> Tensor:
        """float32 `[n, dim]`."""
        return self._table.vectors.read(self._rows).float()

    @property
    def age(self) -> Tensor:
        """int32 `[n]`: the steps since each key was last trained."""
        assert self._table.ages is not None, "the policy must set _AGES"
        return self._table.ages.of(self._rows)

    @property
    def counts(self) -> Tensor:
        """float64 `[n, counters]`: shows, then clicks and conversions if they are kept."""
        if self._table.counts is None:
            raise AttributeError('rows.counts needs a table made with counters=["show"]')
        return self._table.counts.read(self._rows)
