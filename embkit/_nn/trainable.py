"""What the training modules have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from .._base import checks as check
from .._base.keys import signed
from .._storage import placement
from .._storage.ctr_rows import CTRRows, counter_names
from .._storage.policies import Evict, MinCount, counters_for
from .._storage.store import DTYPES, Store
from .module import TableModule

MAX_TABLES = 32767


def new_store(
    names: tuple[str, ...],
    dim: int,
    seed: int | None,
    init: float,
    capacity: int,
    dtype: torch.dtype,
    device: torch.device | str | None,
    counters: Sequence[str],
    rows: CTRRows | None,
    admit: MinCount | None,
    evict: Evict | None,
    least_counters: int = 0,
) -> Store:
    check.integer("the number of tables", len(names), 1, MAX_TABLES)
    dim = check.integer("dim", dim, 1, check.MAX_DIM)
    capacity = check.integer("capacity", capacity)
    check.choice("dtype", dtype, DTYPES)
    init = check.number("init", init)
    if rows is not None and not isinstance(rows, CTRRows):
        raise TypeError(f"rows must be a CTRRows, got {check.describe(rows)}")
    if rows is not None and dim % rows.share:
        raise ValueError(f"dim is {dim}; expected a multiple of share={rows.share}")
    counters = counter_names(
        counters, max(least_counters, 2 if rows else 0, counters_for(admit, evict))
    )
    if seed is None:
        seed = int(torch.randint((1 << 63) - 1, (), device="cpu"))
    seed = signed(check.integer("seed", seed, -(1 << 63), (1 << 64) - 1))
    return Store(
        names,
        dim,
        seed,
        init,
        capacity,
        dtype,
        check.resolve_device(device),
        counters,
        rows,
        admit,
        evict,
    )


class TrainableModule(TableModule):
    """Some tables of a growing store."""

    _store: Store
    _SCALARS = ("seed",)
    _OPTIONAL = ("shard", "steps", "export", "sketch", "waiting_keys", "waiting_counts")

    @property
    def device(self) -> torch.device:
        return self._store.index.device

    def num_keys(self) -> int:
        store = self._store
        if self._table_ids != store.table_ids:
            return sum(store.ranks.all_gather_object(super().num_keys()))
        whole = store.index if store.index.active_pass is None else store.index.active_pass
        return sum(store.ranks.all_gather_object(len(whole)))

    def reset_counts(self) -> None:
        """Set every key's counters to zero. Vectors stay, earned ones included."""
        store = self._store
        for table_id in self._table_ids if self.counters else ():
            for rows in store.chunks(table_id, 1 << 22):
                store.index.clear([store.columns["counts"]], rows)
                store.touch(rows)

    def shrink(self) -> int:
        """With `ScoreDecay`, let a day pass: decay the counters, and delete what has faded.

        Returns how many keys were deleted, over all ranks. Their rows are reused.
        """
        store = self._store
        if "unseen_days" not in store.columns:
            raise ValueError("shrink() needs a table made with evict=ScoreDecay()")
        return sum(store.ranks.all_gather_object(store.shrink(self._table_ids)))

    def compact(self) -> None:
        """Give back the memory of erased keys, unused capacity and workspaces. No value changes."""
        placement.compact(self._store)

    def _events(
        self, clicks: Tensor | None, conversions: Tensor | None, shape: tuple[int, ...]
    ) -> Tensor | None:
        """What an occurrence adds to the counters, for each place in `shape`, if anything."""
        given = {"click": clicks, "conversion": conversions}
        for name, value in given.items():
            if value is not None and name not in self.counters:
                raise ValueError(
                    f"{name}s were given, but the table's counters are {self.counters}"
                )
        if not self.counters or (len(self.counters) > 1 and clicks is None and conversions is None):
            return None
        events = torch.ones(*shape, len(self.counters), dtype=torch.float64, device=self.device)
        for column, name in enumerate(self.counters[1:], 1):
            if (value := given[name]) is None:
                raise ValueError(f"{name}s must be given too: the counters are {self.counters}")
            check.tensor(f"{name}s", value, self.device)
            check.shaped(f"{name}s", value, shape[: max(value.ndim, 1)])
            events[..., column] = value.detach().reshape(
                value.shape + (1,) * (len(shape) - value.ndim)
            )
        return events.view(-1, len(self.counters))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, lookups neither insert keys nor send gradients to these tables."""
        fixed = self._store.fixed
        self._store.fixed = fixed - self._table_ids if requires_grad else fixed | self._table_ids
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self._store.pending_for(self._table_ids):
            group.clear(discarded=True)
        super().zero_grad(set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        store = self._store
        stored = fn(torch.empty(0, dtype=self.dtype, device=store.device))
        returned = fn(torch.empty(0, dtype=store.out_dtype, device=store.device))
        check.choice("dtype", stored.dtype, DTYPES)
        placement.move(store, stored.device, stored.dtype)
        store.out_dtype = returned.dtype
        return super()._apply(fn, recurse)

    def _widths(self) -> dict[str, int]:
        return {field: column.width for field, column in self._store.columns.items()}

    def _restore(self, tables: Mapping[int, dict[str, Tensor]]) -> None:
        self._store.restore(tables)
