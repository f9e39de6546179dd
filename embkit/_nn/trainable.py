"""What the training modules have in common."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from embkit_kernels.layout import MAX_ROWS

from .. import _compat
from .._base import checks as check
from .._base.guards import uninterrupted
from .._base.keys import signed
from .._base.locks import reads, writes
from .._storage import capture, placement
from .._storage.eviction.base import Eviction
from .._storage.eviction.score_decay import ScoreDecay
from .._storage.options import DTYPES, Options
from .._storage.report import MemoryReport, index_bytes
from .._storage.saved import SavedTable
from .._storage.store import Store
from .module import TableModule
from .torch_tools import RefusesDistributedCheckpoint


def new_store(
    options: Options,
    seed: int | None,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device | str | None,
) -> Store:
    capacity = check.integer("capacity", capacity)
    check.choice("dtype", dtype, DTYPES)
    if seed is None:
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu"))
    seed = signed(check.integer("seed", seed, -(1 << 63), (1 << 64) - 1))
    return Store(options, seed, capacity, dtype, check.resolve_device(device))


class TrainableModule(TableModule):
    """Some tables of a growing store."""

    _store: Store
    _SCALARS = ("seed",)

    @property
    def dtype(self) -> torch.dtype:
        """How vectors are stored."""
        return self._store.vectors.dtype

    @property
    def device(self) -> torch.device:
        return self._store.index.device

    @reads
    def num_keys(self) -> int:
        store = self._store
        if len(self._table_ids) < len(store.names):
            count = super().num_keys()
        else:
            count = store.index.num_keys()
        return sum(store.ranks.all_gather_object(count))

    @reads
    def memory_report(self) -> MemoryReport:
        store = self._store
        index = store.index
        states = [column for state in store.optimizer_states for column in state.columns.values()]
        sizes = {
            "index": index.raw.entries.nbytes + index.raw.free.nbytes,
            "keys": index.keys.nbytes + index.table_ids.nbytes,
            "vectors": store.vectors.nbytes,
            "optimizer": sum(column.nbytes for column in states),
        }
        other_columns = index_bytes(index) - sum(sizes.values())
        sizes["counters"] = other_columns + sum(feature.nbytes for feature in store.features)
        sizes["workspaces"] = sum(each.nbytes for each in store.pending.buffers())
        sizes["workspaces"] += index.scratch.nbytes
        return MemoryReport._of(len(index), **sizes)

    @writes
    def reset_counts(self) -> None:
        """Set every key's counters to zero. Vectors stay, earned ones included."""
        if not self.counters:
            return
        store = self._store
        for table_id in self._table_ids:
            for rows in store.index.chunks(table_id):
                counted = rows[store.columns["counts"].read(rows).any(1)]
                store.columns["counts"].clear(counted)
                store.mark_changed(counted)

    @writes
    def shrink(self) -> int:
        """With `ScoreDecay`, let a day pass: decay the counters, and delete what has faded.

        Returns how many keys were deleted, over all ranks. Their rows are reused.
        """
        store = self._store
        eviction = store.feature(Eviction)
        if eviction is None or not isinstance(policy := eviction.policy, ScoreDecay):
            raise ValueError("shrink() needs a table made with evict=ScoreDecay()")

        @uninterrupted
        def pass_a_day() -> int:
            before = len(store.index)
            table_ids = self._table_ids & store.trainable
            store.evict(policy._pass_a_day(eviction, table_ids))
            for table_id in table_ids:
                for rows in store.index.chunks(table_id):
                    store.mark_changed(rows)
            return before - len(store.index)

        return sum(store.ranks.all_gather_object(pass_a_day()))

    @writes
    def reserve(self, num_keys: int) -> None:
        """Make room now for that many keys in all, over a bag's tables and on this rank.

        A step in a CUDA graph cannot grow a table, and is taken only while the table starts it
        with no more keys than this. Eager calls grow the table as they need.
        """
        capture.reserve(self._store, check.integer("num_keys", num_keys, 0, MAX_ROWS))

    def compact(self) -> None:
        """Give back the memory of erased keys, unused capacity and workspaces. No value changes."""
        placement.compact(self._store)

    def _events(
        self,
        shape: tuple[int, ...],
        clicks: Tensor | None,
        conversions: Tensor | None,
        sample_weight: Tensor | None = None,
    ) -> Tensor | None:
        """What an occurrence adds to each counter, for each place in `shape`; or None."""
        if clicks is None and conversions is None and len(self.counters) != 1:
            return None  # There is nothing to count, or there are no labels to count it with.
        labels = {"click": clicks, "conversion": conversions}
        for name, value in labels.items():
            if value is not None and name not in self.counters:
                raise ValueError(
                    f"{name}s were given, but the table's counters are {self.counters}"
                )
        # The first counter is the show, which every occurrence is.
        events = torch.ones(*shape, len(self.counters), dtype=torch.float64, device=self.device)
        for column, name in enumerate(self.counters[1:], 1):
            value = labels[name]
            if value is None:
                raise ValueError(f"{name}s must be given too: the counters are {self.counters}")
            # A label may cover several places, as a sample's does all the keys of its sequence.
            check.tensor(f"{name}s", value, self.device)
            check.shaped(f"{name}s", value, shape[: max(value.ndim, 1)])
            trailing = (1,) * (len(shape) - value.ndim)
            events[..., column] = value.detach().reshape(value.shape + trailing)
        if sample_weight is not None:
            events *= sample_weight.view(-1, *(1,) * len(shape))
        return events.view(-1, len(self.counters))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, lookups neither insert keys nor send gradients to these tables."""
        if requires_grad:
            self._store.trainable |= self._table_ids
        else:
            self._store.trainable -= self._table_ids
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._store.pending.discard(self._table_ids)
        super().zero_grad(set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()`, `.half()` and the like, by seeing what they do to an empty tensor."""
        store = self._store
        stored = fn(torch.empty(0, dtype=self.dtype, device=store.device))
        returned = fn(torch.empty(0, dtype=store.out_dtype, device=store.device))
        check.choice("dtype", stored.dtype, DTYPES)
        placement.move(store, stored.device, stored.dtype)
        store.out_dtype = returned.dtype
        if store.shards is not None:
            store.shards.follow(store.device)
        return super()._apply(fn, recurse)

    def _check_averaging(self, path: str, with_buffers: bool) -> None:
        if self._table_ids & self._store.trainable:
            raise TypeError(
                f"AveragedModel cannot average the embkit table {path!r}: its rows are not "
                "parameters, so they would stay as they are now. Average only the dense layers, "
                "as in AveragedModel(model.tower), or call requires_grad_(False) on the table first"
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for table in self._saved_tables().values():
            name = f"{prefix}{table}seed"
            destination[name] = destination[name].as_subclass(RefusesDistributedCheckpoint)

    def _widths(self) -> dict[str, int]:
        return {field: column.width for field, column in self._store.columns.items()}

    def _optional_fields(self) -> set[str]:
        own = {name for feature in self._store.features for name in feature.state_names}
        return {"shard", *own, *_compat.ALWAYS_ACCEPTED_FIELDS}

    @writes
    def _restore(self, tables: Mapping[int, dict[str, Tensor]]) -> None:
        store = self._store
        saved = {
            table_id: SavedTable.of_state(state, store.columns, store.shards, table_id)
            for table_id, state in tables.items()
        }
        store.restore(store.prepare_restore(saved))
