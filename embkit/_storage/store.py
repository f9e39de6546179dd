"""The storage behind one module: named tables of vectors that share an index.

`step.py` updates a store's rows, and `placement.py` moves them.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from embkit_kernels.layout import Ids

from .. import _compat
from .._base import user_code
from .._base.guards import uninterrupted
from .._base.locks import reads, writes
from .._base.ranks import ALONE, Ranks
from .column import Column
from .features.admission import Admission
from .features.base import Feature
from .features.changes import Changes
from .index import KeyIndex, KeysByTable
from .initializer import Initializer
from .optimizer_state import OptimizerState
from .options import Options, make_features
from .partition import Shards, shard_entry
from .pending import Pending
from .saved import RestorePlan, SavedTable, plan_restore
from .tier import Tier

F = TypeVar("F", bound=Feature)
_COMPARED_VALUES = 1 << 22
_EVICTED_AT_ONCE = 1 << 12
_EVICTED_VALUES = 1 << 19


class Store:
    """A table's id is its place in `names`.

    Attributes:
        columns: what is saved for each key: its vector, and the features' columns.
        features: whatever is kept beyond vectors. They are told of all that happens to rows.
        trainable: the tables that have `requires_grad` on.
        optimizer_states: those of the optimisers that are still alive, oldest first.
        version: goes up whenever vectors are overwritten.
    """

    def __init__(
        self,
        options: Options,
        seed: int,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        tier: Tier | None = None,
    ) -> None:
        self.options = options
        self.names = options.names
        self.dim = options.dim
        self.counters: tuple[str, ...] = options.counters
        self.tier = tier
        self.shards: Shards | None = None
        self.index = KeyIndex(len(self.names), capacity, device, tier.folder if tier else None)
        self._table_lock = self.index._table_lock
        self.vectors = self.index.add_column(self.dim, dtype)
        self.initializer = Initializer(self.index, self.vectors, self.names, options.init, seed)
        # Mean gradients count occurrences, even in a table that has no counters.
        self.pending = Pending(self.index, self.dim, max(len(self.counters), 1))
        self.features = make_features(
            options, self.index, self.vectors, self.initializer, self.pending
        )
        self._admission = self.feature(Admission)  # type: ignore[type-abstract]
        self.columns = {"vectors": self.vectors}
        for feature in self.features:
            self.columns.update(feature.columns)
        self.trainable = frozenset(range(len(self.names)))
        self.optimizer_states = weakref.WeakKeyDictionary[OptimizerState, None]()
        self.out_dtype = torch.float32
        self.version = 0

    @property
    def ranks(self) -> Ranks:
        return self.shards or ALONE

    @property
    def device(self) -> torch.device:
        """Where lookups belong. Between passes, a tiered store's rows are elsewhere."""
        return self.index.device if self.tier is None else self.tier.device

    def feature(self, kind: type[F]) -> F | None:
        return next((each for each in self.features if isinstance(each, kind)), None)

    @uninterrupted
    def training_rows(self, ids: Ids, repeats: Tensor | None = None) -> Tensor:
        """Each id's row in a training lookup. A new key gets one, if it is admitted."""
        if self._admission is None:
            return self._insert(ids)
        rows = self.index.find(ids)
        new_rows = self._insert(self._admission.admitted(ids, rows, repeats))
        return rows.maximum(new_rows)  # An id is -1 in one of the two, at least.

    def _insert(self, ids: Ids, initialize: bool = True) -> Tensor:
        initializer = self.initializer
        in_kernel = initialize and not initializer.is_users
        rows, new = self.index.insert(ids, initializer.first_values if in_kernel else None)
        if new is None:
            return rows
        if initialize and not in_kernel:
            try:
                initializer.fill(new, initializer.first_part)
            except BaseException:
                # A key must never be left without its first vector.
                self.evict(new[new >= 0], tell_features=False)
                raise
        for feature in self.features:
            feature.inserted(new)
        return rows

    @uninterrupted
    def insert(self, keys: Tensor, table_id: int, initialize: bool = True) -> Tensor:
        """Each key's row, whatever admission would say. This stalls a GPU."""
        # A GPU's insert reserves room for all its ids, so give it only the absent ones.
        rows = self.index.find(self.index.ids(keys, table_id))
        absent = (rows < 0).nonzero().view(-1)
        rows[absent] = self._insert(self.index.ids(keys[absent], table_id), initialize)
        return rows

    @uninterrupted
    def write(
        self, keys: Tensor, table_id: int, values: Mapping[Column, Tensor], compare: bool = False
    ) -> None:
        """Insert distinct keys, and overwrite their vectors and any other columns given.

        With `compare`, a row that ends as it was is not marked as changed.
        """
        # Convert first, so that running out of memory leaves no key without its values.
        values = {c: value.detach().to(self.index.device, c.dtype) for c, value in values.items()}
        before = {}
        if compare:
            held = self.index.find(self.index.ids(keys, table_id))
            before = {column: column.read(held) for column in {*self.columns.values(), *values}}
        rows = self.insert(keys, table_id, initialize=False)
        for feature in self.features:
            feature.written(rows)
        for column, value in values.items():
            column.write(rows, value)
        if compare:
            differences = [column.differs(rows, old) for column, old in before.items()]
            rows = rows[torch.stack([held < 0, *differences]).any(0)]
        self.mark_changed(rows)
        self.version += 1

    def replace_column(self, column: Column, new: Column) -> None:
        """Give a column the contents of another, and mark the rows in which the two differ."""
        self.index.graphs.revoke()
        for used, _ in self.index.used_rows():
            for rows in used.split(max(1, _COMPARED_VALUES // column.width)):
                rows = rows.clone()  # A copy is aligned, as kernels expect.
                self.mark_changed(rows[column.differs(rows, new.read(rows))])
        column.swap_contents(new)

    def mark_changed(self, rows: Tensor) -> None:
        for feature in self.features:
            feature.changed(rows)

    @uninterrupted
    def erase(self, keys: Tensor, table_id: int, tell_features: bool = True) -> None:
        for group in self.pending.with_gradients():
            group.sum_now()  # This may fail, so it must come before any row is freed.
        if tell_features:
            for feature in self.features:
                feature.erasing(keys, table_id)
        rows = self.index.erase(self.index.ids(keys, table_id))
        self.pending.forget(rows)

    def evict(self, rows: Tensor, tell_features: bool = True) -> None:
        """Erase rows that no backward pass awaits. Unlike `erase`, this leaves lookups valid."""
        if len(rows):
            self.evict_keys(self.index.keys_by_table(rows), tell_features)

    def evict_keys(self, victims: KeysByTable, tell_features: bool = True) -> None:
        generation = self.index.generation
        # A pass fetches a key to erase it, and has little room.
        at_once = min(_EVICTED_AT_ONCE, _EVICTED_VALUES // self.dim)
        for table_id, keys in victims:
            for chunk in keys.split(at_once if self.tier else len(keys)):
                self.erase(chunk.to(self.index.device), table_id, tell_features)
        self.index.generation = generation  # No row that a lookup has saved changed its meaning.
        self.version += 1

    @reads
    def size(self, table_id: int) -> int:
        return sum(len(rows) for rows in self.index.chunks(table_id))

    def chunks(self, table_id: int, size: int) -> Iterator[Tensor]:
        return self.index.chunks(table_id, size)

    def read(self, rows: Tensor) -> dict[str, Tensor]:
        """These rows' keys, and all that is saved for them."""
        fields = {name: column.read(rows) for name, column in self.columns.items()}
        return {"keys": self.index.keys.read(rows).view(-1), **fields}

    def feature_state(self, table_id: int) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for feature in self.features:
            state |= feature.state(table_id)
        return state

    @reads
    def export(self, table_id: int) -> dict[str, Tensor]:
        """A table's entries in a state dict. They are sorted by key, and hold no row numbers."""
        keys, rows = self.index.items(table_id)
        seed = {"seed": keys.new_tensor(self.initializer.seeds[table_id])}
        shard = shard_entry(self.shards, table_id, keys)
        return self.read(rows) | seed | self.feature_state(table_id) | shard

    @writes
    def prepare_restore(self, tables: Mapping[int, SavedTable]) -> RestorePlan:
        """Check saved tables and reserve room for them. No row changes."""
        self.index.check_not_staged()
        for table in tables.values():
            for state in table.feature_state:
                for feature in self.features:
                    feature.check_state(state)
        return plan_restore(self.index, tables)

    @writes
    @uninterrupted
    def restore(self, plan: RestorePlan, clear_other_columns: bool = False) -> None:
        """Replace tables, in place. Every kind of load ends here.

        A key that stays keeps the columns that were not saved, such as an optimiser's, unless
        `clear_other_columns` is set.
        """
        index = self.index
        index.graphs.revoke()
        # Keys that are leaving go first, so that the new ones can have their rows.
        # All are listed before any is erased, so that one scan serves every table.
        held = [(table_id, rows) for table_id in plan.tables for rows in index.chunks(table_id)]
        while held:
            table_id, rows = held.pop()
            stays = plan.stays[rows]
            self.erase(index.keys.read(rows[~stays]).view(-1), table_id)
            if clear_other_columns:
                for column in set(index.columns) - {index.keys, index.table_ids}:
                    column.clear(rows[stays])
        # The room was counted without the erased keys.
        index.raw.entries.drop_tombstones(index.raw, index.top)
        seeds = list(self.initializer.seeds)
        # Going back to an earlier state, as `fit` does, must not put every row in the next delta.
        compare = self.feature(Changes) is not None and not clear_other_columns
        for table_id, table in plan.tables.items():
            for keys, values in table.segments():
                if values is None:
                    self.erase(keys.to(index.device), table_id)
                else:
                    values = self._with_later_columns(values, len(keys))
                    self.write(keys.to(index.device), table_id, values, compare)
            if table.seed is not None:
                seeds[table_id] = table.seed
        self.initializer.set_seeds(seeds)
        states = {table_id: table.feature_state for table_id, table in plan.tables.items()}
        for feature in self.features:
            feature.load_state(states, self.shards)
        index.generation += 1

    def _with_later_columns(
        self, values: Mapping[Column, Tensor], num_rows: int
    ) -> dict[Column, Tensor]:
        """Saved values, with defaults for the columns that an earlier release did not have."""
        defaults = {
            self.columns[name]: torch.full((num_rows, 1), value, device=self.index.device)
            for name, value in _compat.LATER_COLUMNS.items()
            if name in self.columns
        }
        return defaults | dict(values)

    @reads
    def __getstate__(self) -> dict[str, Any]:
        """By key, so that pickles hold no addresses and outlive changes to the layout."""
        options = vars(self.options).items()
        state = {
            "options": {name: user_code.Argument(name, value) for name, value in options},
            "out_dtype": self.out_dtype,
            "trainable": sorted(self.trainable),
            "shards": self.shards,
            "tier": self.tier and tuple(self.tier),
            "tables": [self.export(table_id) for table_id in range(len(self.names))],
        }
        return _compat.versioned(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _compat.upgraded(state, _compat.store_from_format_1)
        vectors = state["tables"][0]["vectors"]
        tier = state["tier"] and Tier(*state["tier"]).where_possible(vectors.device)
        device = torch.device("cpu") if tier else vectors.device
        Store.__init__(self, Options(**state["options"]), 0, 0, vectors.dtype, device, tier)
        self.out_dtype = state["out_dtype"]
        self.trainable = frozenset(state["trainable"])
        self.shards = state["shards"] and state["shards"].follow(self.device)
        tables = {
            table_id: SavedTable.of_state(each, self.columns, self.shards, table_id)
            for table_id, each in enumerate(state["tables"])
        }
        self.restore(self.prepare_restore(tables))
