"""Splitting tables over ranks."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from embkit_kernels.layout import BY_HASH, BY_RANGE, BY_REMAINDER, MAX_ROWS

from .._base import checks as check
from .._base.guards import eager, uninterrupted
from .._base.ranks import Ranks
from .._nn.embedding import HashEmbedding
from .._nn.module import stores_in
from .._storage import placement
from .._storage.column import Column
from .._storage.shards import Shards
from .._storage.store import Store
from ..optim import _SparseOptimizer

M = TypeVar("M", bound=nn.Module)
_RULES = {"hash": BY_HASH, "remainder": BY_REMAINDER}
_CHUNK_VALUES = 1 << 22


def _columns(store: Store) -> list[Column]:
    """Everything that a key has, in an order that all ranks share."""
    return [*store.columns.values(), *store.optimizer_columns()]


@uninterrupted
def _deal(store: Store, shards: Shards) -> None:
    """Send rows to their owners. Of several copies of a key, rank 0's wins, then the owner's."""
    index = store.index
    columns = _columns(store)
    store.set_seeds(shards.all_gather_object(store.seeds)[0])
    for member in store.members():
        member.steps = shards.all_gather_object(member.steps)[0]
    size = _CHUNK_VALUES // store.dim
    policies = {}
    for table_id in sorted(store.table_ids):
        own = {name: value.cpu() for name, value in store.policy_state(table_id).items()}
        policies[table_id] = shards.all_gather_object(own)[::-1]  # the last one's clock stays
    for table_id in range(len(store.names)):
        rows = index.rows_of(table_id)
        keys = index.read(index.keys, rows).view(-1)
        owners = shards.owners(keys)
        keys, rows, owners = (part[owners != shards.rank] for part in (keys, rows, owners))
        for start in range(0, max(shards.all_gather_object(len(keys))), size):
            chunk = slice(start, start + size)
            routing = shards.routing(owners[chunk])
            arrived = [
                routing.send(keys[chunk]),
                *(routing.send(index.read(c, rows[chunk])) for c in columns),
            ]
            for source, (new, *values) in enumerate(
                zip(*(part.split(routing.received) for part in arrived), strict=True)
            ):
                wanted = (index.find(index.ids(new, table_id)) < 0) | (source == 0)
                placed = store.set(new[wanted], table_id, {})
                for column, value in zip(columns, values, strict=True):
                    index.write(column, placed, value[wanted])
        store.erase(keys, table_id)
    store.shards = shards
    store.changes = None
    store.restore_policy_state(policies)
    placement.compact(store)


def _ranks_of(group: Any) -> Ranks:
    ranks = Ranks(group)
    if not ranks.joined and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            "WORLD_SIZE is above 1, but there is no process group. "
            "Call torch.distributed.init_process_group() first"
        )
    return ranks


def shard(module: M, group: Any = None, partition: str = "hash") -> M:
    """Split every training table in a module over a process group, in place, and return it.

    Every rank calls this on the same model. From then on, calls on the tables are collective and
    see the whole table; `local_keys()` and `state_dict()` are local. Rows that exist already go to
    their owners, and all ranks take rank 0's seed. With no process group, nothing changes.

    Args:
        module: a table, or any module that holds some. Dense parameters are left to DDP.
        group: by default, all ranks.
        partition: a key's owner, by "hash", or as the "remainder" of key / ranks.
    """
    ranks = _ranks_of(group)
    with ranks.raise_together():
        check.choice("partition", partition, _RULES)
        if not (reached := stores_in(module)):
            raise ValueError(f"module, a {type(module).__name__}, holds no embkit training table")
        for store in reached:
            if store.shards is not None and store.shards.limit is None:
                raise ValueError("module has a table that is sharded already")
            if store.shards is not None and ranks.size > 1 and not store.shards.joined:
                raise ValueError(
                    "module has a ShardedEmbedding from before the process group; "
                    "make it on the ranks"
                )
            if store.tier is not None:
                raise ValueError("module has a tiered table, which cannot be sharded")
            if any(store.pending):
                raise ValueError("module has pending gradients; call step() or zero_grad() first")
    stores = [store for store in reached if store.shards is None]
    layout = [
        (
            s.names,
            s.init,
            s.admission and s.admission.rule,
            s.eviction and s.eviction.rule,
            [(c.width, c.dtype) for c in _columns(s)],
        )
        for s in stores
    ]
    ranks.check_same("partition, tables and optimisers", (partition, layout))
    for store in stores if ranks.joined else ():
        _deal(store, Shards(group, _RULES[partition]))
    return module


def _checked_bounds(bounds: Any, limit: int, ranks: int) -> tuple[int, ...]:
    if isinstance(bounds, Tensor):
        bounds = bounds.tolist()
    if not isinstance(bounds, Sequence):
        raise TypeError(f"bounds must be a list of integers, got {check.describe(bounds)}")
    bounds = tuple(check.integer("each of bounds", bound) for bound in bounds)
    rising = all(low <= high for low, high in itertools.pairwise(bounds))
    if len(bounds) != ranks + 1 or bounds[0] != 0 or bounds[-1] != limit or not rising:
        raise ValueError(
            f"bounds are {list(bounds)}; expected {ranks + 1} that rise from 0 to {limit}"
        )
    return bounds


class ShardedEmbedding(HashEmbedding):
    """A table of ids 0 to N - 1, split over ranks, like DGL's `NodeEmbedding`.

    Every call is collective, this one too. With no process group, one rank holds it all.

    Args:
        num_embeddings: N. Any other id raises on every rank.
        dim: the width of a vector.
        bounds: rank r owns ids from `bounds[r]` up to `bounds[r + 1]`. By default id i goes to
            rank `i % ranks`.
        group: by default, all ranks.
        reduce: how a repeated id's gradients are joined. "sum" adds them, and averages over ranks
            as DDP does. "mean" is DGL's: the mean over all occurrences on all ranks in this step.
        seed, init, dtype, device: as for `HashEmbedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        dim: int,
        *,
        bounds: Sequence[int] | Tensor | None = None,
        group: Any = None,
        reduce: str = "sum",
        seed: int | None = None,
        init: float = 0.01,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> None:
        ranks = _ranks_of(group)
        with ranks.raise_together():
            limit = check.integer("num_embeddings", num_embeddings, 0, MAX_ROWS * ranks.size)
            check.choice("reduce", reduce, ["sum", "mean"])
            edges = () if bounds is None else _checked_bounds(bounds, limit, ranks.size)
            shards = Shards(group, BY_RANGE if edges else BY_REMAINDER, edges, limit)
            own = shards.own_ids()
            super().__init__(
                dim, seed=seed, init=init, capacity=len(own), dtype=dtype, device=device
            )
        ranks.check_same("ShardedEmbedding's arguments", (limit, dim, edges, reduce, init, dtype))
        self.num_embeddings = limit
        store = self._store
        store.shards = shards
        store.set_seeds(ranks.all_gather_object(store.seeds)[0])
        if reduce == "mean":
            store.average()
        for start in range(0, len(own), 1 << 20):
            part = own[start : start + (1 << 20)]
            keys = torch.arange(part.start, part.stop, part.step, device=self.device)
            store.insert_sparingly(keys, 0)

    def _events(self, clicks: Any, conversions: Any, shape: tuple[int, ...]) -> Tensor | None:
        super()._events(clicks, conversions, shape)
        if not self._store.averages:
            return None
        return torch.ones(*shape, 1, dtype=torch.float64, device=self.device).view(-1, 1)

    def erase(self, keys: Tensor) -> None:
        raise TypeError("a ShardedEmbedding keeps all its ids; to erase, shard a HashEmbedding")

    def _get_all(self, column: Column) -> Tensor:
        index = self._store.index
        ranks = self._store.ranks
        out = torch.zeros(self.num_embeddings, column.width, dtype=column.dtype, device="cpu")
        (keys, rows) = index.items(0)
        size = _CHUNK_VALUES // column.width
        for start in range(0, max(ranks.all_gather_object(len(keys))), size):
            values = ranks.all_gather(index.read(column, rows[start : start + size]))
            out[ranks.all_gather(keys[start : start + size]).cpu()] = values.cpu()
        return out

    @uninterrupted
    def _set_all(self, column: Column, values: Tensor) -> None:
        store = self._store
        index = self._store.index
        for rows in index.chunks(0, _CHUNK_VALUES // column.width):
            keys = index.read(index.keys, rows).view(-1)
            index.write(column, rows, values[keys.to(values.device)])
            store.touch(rows)
        store.version += 1

    @eager
    def all_get_embedding(self) -> Tensor:
        """A copy of the whole table, `[N, dim]`, on every rank's CPU."""
        return self._get_all(self._store.vectors)

    @eager
    def all_set_embedding(self, values: Tensor) -> None:
        """Every rank gives the whole table, on any device, and keeps its own rows.

        Optimiser state stays. If any rank's `values` are wrong, all raise and nothing changes.
        """
        with self._store.ranks.raise_together():
            check.floats("values", values, (self.num_embeddings, self.dim))
        with self._store.ranks.raise_together():
            self._set_all(self._store.vectors, values)

    def _member(self, optimizer: Any) -> Any:
        members = optimizer._members if isinstance(optimizer, _SparseOptimizer) else ()
        if not (found := [member for member in members if member.store is self._store]):
            raise ValueError(f"optimizer, a {type(optimizer).__name__}, does not cover this table")
        return found[0]

    @eager
    def all_get_optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The optimiser's `steps`, and each of its states for this table as `[N, width]`."""
        with self._store.ranks.raise_together():
            member = self._member(optimizer)
        return {"steps": member.steps} | {n: self._get_all(c) for n, c in member.state.items()}

    @eager
    def all_set_optimizer_state(
        self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]
    ) -> None:
        """The reverse of `all_get_optimizer_state`, for any number of ranks."""
        with self._store.ranks.raise_together():
            member = self._member(optimizer)
            names = ["steps", *member.state]
            if not isinstance(state, Mapping) or set(state) != set(names):
                found = list(state) if isinstance(state, Mapping) else check.describe(state)
                raise ValueError(f"state must be a dict of {names}, got {found}")
            steps = check.integer("state['steps']", state["steps"])
            for name, column in member.state.items():
                check.floats(f"state[{name!r}]", state[name], (self.num_embeddings, column.width))
        with self._store.ranks.raise_together():
            member.steps = steps
            for name, column in member.state.items():
                self._set_all(column, state[name])

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {super().extra_repr()}"
