"""What all eviction policies share.

A policy is a frozen dataclass of its options, so one can serve many modules. What it knows of a
store's keys lives in that store's `Eviction`, which it is handed in every call.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ..._base import checks as check
from ..column import Column
from ..features.ages import Ages
from ..features.base import Feature, State, StepEnd
from ..group import Group
from ..index import KeyIndex, KeysByTable
from ..partition import Shards
from ..pending import Pending


class EvictionPolicy:
    """Declare what the policy needs, and override `_is_due` and `_victims`.

    To keep a table under `max_keys`, subclass `KeyLimit` instead, and write only `_scores`.
    """

    _COUNTERS: ClassVar[int] = 0  # 1 for shows, or 2 with clicks. They are `eviction.counts`.
    _AGES: ClassVar[bool] = False  # Whether it needs `eviction.ages`.
    # Its own number for each key, as `eviction.columns[name]`. It is saved, and starts at zero.
    _COLUMNS: ClassVar[dict[str, torch.dtype]] = {}
    # The same for one integer a table, as `eviction.scalars[name][table_id]`.
    _SCALARS: ClassVar[tuple[str, ...]] = ()

    def _trained(self, eviction: "Eviction", rows: Tensor) -> None:
        """These rows were just updated, or set. On a GPU they are padded with -1."""

    def _counted(self, eviction: "Eviction", rows: Tensor, counts: Tensor) -> None:
        """These rows, padded likewise, were just given so many more counts."""

    def _is_due(self, eviction: "Eviction", end: StepEnd) -> bool:
        """Whether to look for victims, which stalls a GPU and reads the whole table.

        This runs after every step, even a skipped one.
        """
        return False

    def _victims(self, eviction: "Eviction", end: StepEnd) -> Tensor:
        """The rows to evict: some of `eviction.evictable(...)`."""
        raise NotImplementedError


class Eviction(Feature):
    """One store's side of a policy."""

    needs_host = "eviction"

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
        self._awaited: list[Tensor] | None = None  # As rows of the whole table, during a pass.
        self.columns = {name: index.add_column(1, dtype) for name, dtype in policy._COLUMNS.items()}
        self.scalars = {name: [0] * index.num_tables for name in policy._SCALARS}
        self.state_names = policy._SCALARS

    def evictable(self, table_ids: Iterable[int]) -> Tensor:
        """The rows of these tables that await no gradient."""
        index = self.index
        # Stored table ids start at 1, and 0 marks a free row.
        chosen = torch.zeros(index.num_tables + 1, dtype=torch.bool, device=index.device)
        chosen[[table_id + 1 for table_id in table_ids]] = True
        allowed = chosen.index_select(0, index.table_ids.head(index.top).view(-1).int())
        for rows in self._pending.awaited_rows() if self._awaited is None else self._awaited:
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

    def end_step(self, end: StepEnd) -> KeysByTable | None:
        if not self.policy._is_due(self, end):
            return None
        with contextlib.ExitStack() as stack:
            # A policy judges all keys, whichever of them a tiered table has staged.
            if (current := self.index.active_pass) is not None:
                stack.callback(setattr, self, "_awaited", None)
                awaited = list(self._pending.awaited_rows())
                self._awaited = stack.enter_context(current.paused(awaited))
            victims = self.policy._victims(self, end)
            return self.index.keys_by_table(victims) if len(victims) else None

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
    """Some of a table's rows, as a policy judges them. Each attribute reads a fresh copy.

    A policy reads its own columns by `eviction.columns[name].read(rows._numbers)`.
    """

    def __init__(self, eviction: Eviction, rows: Tensor) -> None:
        self._eviction = eviction
        self._numbers = rows

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def keys(self) -> Tensor:
        """int64 `[n]`."""
        return self._eviction.index.keys.read(self._numbers).view(-1)

    @property
    def vectors(self) -> Tensor:
        """float32 `[n, dim]`."""
        return self._eviction.vectors.read(self._numbers).float()

    @property
    def age(self) -> Tensor:
        """int32 `[n]`: the steps since each key was last trained."""
        assert self._eviction.ages is not None, "the policy must set _AGES"
        return self._eviction.ages.of(self._numbers)

    @property
    def counts(self) -> Tensor:
        """float64 `[n, counters]`: shows, then clicks and conversions if they are kept."""
        if self._eviction.counts is None:
            raise AttributeError('rows.counts needs a table made with counters=["show"]')
        return self._eviction.counts.read(self._numbers)
