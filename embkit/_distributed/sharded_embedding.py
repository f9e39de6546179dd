"""A sharded table of a fixed range of ids, with the calls of DGL's `NodeEmbedding`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from embkit_kernels.layout import BY_RANGE, BY_REMAINDER, MAX_ROWS

from .._base import checks as check
from .._base.guards import eager, uninterrupted
from .._base.locks import reads, writes
from .._nn.embedding import HashEmbedding
from .._nn.trainable import TrainableModule, new_store
from .._storage.column import Column
from .._storage.index import CHUNK_ROWS
from .._storage.initializer import Init
from .._storage.optimizer_state import OptimizerState
from .._storage.options import Options
from ..optim._base import SparseOptimizer
from .exchange import AllToAllShards
from .sharding import CHUNK_VALUES, ranks_of_group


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
        init: Init = 0.01,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> None:
        ranks = ranks_of_group(group)
        with ranks.raise_together():
            ranks.follow(check.resolve_device(device))
            limit = check.integer("num_embeddings", num_embeddings, 0, MAX_ROWS * ranks.size)
            check.choice("reduce", reduce, ["sum", "mean"])
            edges = () if bounds is None else _checked_bounds(bounds, limit, ranks.size)
            shards = AllToAllShards(group, BY_RANGE if edges else BY_REMAINDER, edges, limit)
            own = shards.own_ids()
            options = Options(("",), dim, init, mean_gradients=reduce == "mean")
            store = new_store(options, seed, len(own), dtype, device)
        arguments = (limit, edges, dtype, options.comparable())
        ranks.check_same("ShardedEmbedding's arguments", arguments)
        TrainableModule.__init__(self, store, {0: ""})
        self.num_embeddings = limit
        store.shards = shards.follow(store.device)
        store.initializer.set_seeds(ranks.all_gather_object(store.initializer.seeds)[0])
        with ranks.raise_together():
            for start in range(0, len(own), CHUNK_ROWS):
                ids = own[start : start + CHUNK_ROWS]
                store.insert(torch.arange(ids.start, ids.stop, ids.step, device=self.device), 0)

    def _events(self, shape: tuple[int, ...], *labels: Any, **named: Any) -> Tensor | None:
        super()._events(shape, *labels, **named)  # It refuses labels.
        if not self._store.options.mean_gradients:
            return None
        return torch.ones(*shape, 1, dtype=torch.float64, device=self.device).view(-1, 1)

    def erase(self, keys: Tensor) -> None:
        raise TypeError("a ShardedEmbedding keeps all its ids; to erase, shard a HashEmbedding")

    @reads
    def _get_all(self, column: Column) -> Tensor:
        index = self._store.index
        ranks = self._store.ranks
        out = torch.zeros(self.num_embeddings, column.width, dtype=column.dtype, device="cpu")
        (keys, rows) = index.items(0)
        size = CHUNK_VALUES // column.width
        for start in range(0, max(ranks.all_gather_object(len(keys))), size):
            values = ranks.all_gather(column.read(rows[start : start + size]))
            out[ranks.all_gather(keys[start : start + size]).cpu()] = values.cpu()
        return out

    @writes
    @uninterrupted
    def _set_all(self, column: Column, values: Tensor) -> None:
        store = self._store
        index = self._store.index
        for rows in index.chunks(0, CHUNK_VALUES // column.width):
            keys = index.keys.read(rows).view(-1)
            column.write(rows, values[keys.to(values.device)])
            store.mark_changed(rows)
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

    def _state_of(self, optimizer: Any) -> OptimizerState:
        if not (isinstance(optimizer, SparseOptimizer) and self._store in optimizer._states):
            raise ValueError(f"optimizer, a {type(optimizer).__name__}, does not cover this table")
        return optimizer._states[self._store]

    @eager
    @reads
    def all_get_optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The optimiser's `steps`, and each of its states for this table as `[N, width]`."""
        with self._store.ranks.raise_together():
            own = self._state_of(optimizer)
        return {"steps": own.steps} | {n: self._get_all(c) for n, c in own.columns.items()}

    @eager
    @writes
    def all_set_optimizer_state(
        self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]
    ) -> None:
        """The reverse of `all_get_optimizer_state`, for any number of ranks."""
        with self._store.ranks.raise_together():
            own = self._state_of(optimizer)
            names = ["steps", *own.columns]
            if not isinstance(state, Mapping) or set(state) != set(names):
                found = list(state) if isinstance(state, Mapping) else check.describe(state)
                raise ValueError(f"state must be a dict of {names}, got {found}")
            steps = check.integer("state['steps']", state["steps"])
            for name, column in own.columns.items():
                check.floats(f"state[{name!r}]", state[name], (self.num_embeddings, column.width))
        with self._store.ranks.raise_together():
            own.steps = steps
            for name, column in own.columns.items():
                self._set_all(column, state[name])

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {super().extra_repr()}"
