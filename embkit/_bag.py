"""Many slots, pooled in one launch."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from embkit_kernels.layout import MEAN, SQRTN, SUM

from . import _checks as check
from ._batch import SparseBatch
from ._ctr_rows import CTRRows
from ._cvm import CVM, sample_mask
from ._embedding import HashEmbedding
from ._guards import eager
from ._lookup import Feedback, Route, lookup
from ._module import TableModule, new_store

_POOLINGS = {"sum": SUM, "mean": MEAN, "sqrtn": SQRTN}


def _table_names(slots: tuple[str, ...], shared: Any) -> dict[str, str]:
    """Each slot's table, following `shared` to its end."""
    if not isinstance(shared, Mapping):
        raise TypeError(f"shared must be a dict from slot to slot, got {check.describe(shared)}")
    for name in (*shared, *shared.values()):
        check.choice("each name in shared", name, slots)
    tables = {}
    for slot in slots:
        chain = [slot]
        while (target := shared.get(chain[-1], chain[-1])) != chain[-1]:
            if target in chain:
                raise ValueError(f"shared goes in a circle: {[*chain, target]}")
            chain.append(target)
        tables[slot] = chain[-1]
    return tables


def _poolings(slots: tuple[str, ...], pooling: Any) -> dict[str, str]:
    given = pooling if isinstance(pooling, Mapping) else dict.fromkeys(slots, pooling)
    for slot, name in given.items():
        check.choice("each slot in pooling", slot, slots)
        check.choice("pooling", name, _POOLINGS)
    return {slot: given.get(slot, "sum") for slot in slots}


class HashEmbeddingBag(TableModule):
    """A table for each slot, with lookup and pooling fused over all of them.

    Args:
        slots: the slots' names, in the order of the output.
        dim: the width of every vector.
        pooling: "sum", "mean" or "sqrtn"; or a dict of them by slot, where the rest sum. The last
            two divide by a bag's id count or its root, whatever the ids' weights.
        shared: slots that use another slot's table, such as `{"history": "item"}`.
        cvm: a `CVM`, to filter by counters and put them before each pooled vector.
        seed, init, capacity, dtype, device, counters, rows: as for `HashEmbedding`.

    Example:
        >>> bag = HashEmbeddingBag(["item", "history"], dim=8, shared={"history": "item"})
        >>> bag(SparseBatch.from_lists({"item": [[3], [4]], "history": [[4, 5], []]})).shape
        torch.Size([2, 2, 8])
    """

    _cvm: CVM | None = None  # for pickles that were made without it

    def __init__(
        self,
        slots: Sequence[str],
        dim: int,
        *,
        pooling: str | Mapping[str, str] = "sum",
        shared: Mapping[str, str] | None = None,
        cvm: CVM | None = None,
        seed: int | None = None,
        init: float = 0.01,
        capacity: int = 1024,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        counters: Sequence[str] = (),
        rows: CTRRows | None = None,
    ) -> None:
        slots = check.names("slots", slots)
        tables = _table_names(slots, {} if shared is None else shared)
        poolings = _poolings(slots, pooling)
        spaces = {name: space for space, name in enumerate(dict.fromkeys(tables.values()))}
        if cvm is not None:
            if not isinstance(cvm, CVM):
                raise TypeError(f"cvm must be a CVM, got {check.describe(cvm)}")
            if set(poolings.values()) != {"sum"}:
                raise ValueError(f'cvm needs pooling="sum", got {pooling!r}')
            cvm._resolve(len(slots), check.integer("dim", dim, 1))
        options = (
            seed,
            init,
            capacity,
            dtype,
            device,
            counters,
            rows,
            cvm.cvm_offset if cvm else 0,
        )
        store = new_store(tuple(spaces), dim, *options)
        super().__init__(store, {space: f"{name}." for name, space in spaces.items()})
        self._space_of = {slot: spaces[table] for slot, table in tables.items()}
        self._pooling, self._cvm = poolings, cvm
        self._views: dict[int, HashEmbedding] = {}
        self._routes: dict[tuple[str, ...], Route] = {}

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(self._space_of)

    @property
    def width(self) -> int:
        """The output's last size: `dim`, unless `cvm` changes it."""
        if self._cvm is None:
            return self.dim
        how, _ = self._cvm._resolve(len(self.slots), self.dim)
        return how.positions * how.block_width(self.dim)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_routes": {}}

    def _route(self, batch: SparseBatch) -> Route:
        _check_batch(batch, ())
        if (route := self._routes.get(batch.slots)) is None:
            _check_batch(batch, self.slots)
            mine = {
                slot: (space, column, _POOLINGS[self._pooling[slot]])
                for column, (slot, space) in enumerate(self._space_of.items())
            }
            slots = tuple(mine.get(slot, (-1, 0, SUM)) for slot in batch.slots)
            cvm = self._cvm._resolve(len(mine), self.dim) if self._cvm else (None, ())
            route = self._routes[batch.slots] = Route(slots, len(mine), self._spaces, *cvm)
        return route

    @eager
    def forward(
        self,
        batch: SparseBatch,
        *,
        clicks: Tensor | None = None,
        conversions: Tensor | None = None,
        grad_mask: Tensor | None = None,
    ) -> Tensor:
        """Pool each bag, giving `[B, slots, width]`. The batch's other slots are ignored.

        In training, with gradients enabled, unknown keys are inserted. Otherwise they read zeros.

        Args:
            batch: the ids.
            clicks: the labels, `[B]`. Counters are read as they were; after `backward()`, `step()`
                adds a show and the label for each occurrence. Without labels nothing is counted.
            conversions: the same for the conversion counter.
            grad_mask: `[B]`. Samples where it is 0 give the table no gradient and no counts.
        """
        route, (keys, offsets, weights) = self._route(batch), batch._tensors(self.device)
        if weights is not None and route.cvm is not None:
            raise ValueError("the batch has weights, which pooling with cvm does not take")
        size = batch.batch_size
        events = self._events(clicks, conversions, (size,))
        feedback = Feedback(events, size, sample_mask(grad_mask, size, self.device))
        return lookup(self._store, route, self.training, keys, offsets, weights, feedback=feedback)

    def table(self, slot: str) -> HashEmbedding:
        """A slot's table: a trainable view of the same rows, in the same train or eval mode."""
        check.choice("slot", slot, self._space_of)
        space = self._space_of[slot]
        if space not in self._views:
            self._views[space] = HashEmbedding._view(self._store, space).train(self.training)
        return self._views[space]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for view in self._views.values():
            view.train(mode)
        return self

    @eager
    def sequence(self, batch: SparseBatch, slot: str, max_len: int) -> tuple[Tensor, Tensor]:
        """The last `max_len` ids of a slot's bags, unpooled, unweighted and in order.

        Returns vectors `[B, max_len, dim]` with zero padding at the end, and a boolean mask
        `[B, max_len]` that is True where there is an id.
        """
        table, max_len = self.table(slot), check.integer("max_len", max_len, 1)
        _check_batch(batch, [slot])
        keys, offsets, _ = batch._tensors(self.device)
        first, size = batch.slots.index(slot) * batch.batch_size, batch.batch_size
        ends = offsets[first + 1 : first + size + 1, None]
        starts = torch.maximum(offsets[first : first + size, None], ends - max_len)
        positions = starts + torch.arange(max_len, device=self.device)
        mask = positions < ends
        chosen = keys[positions.clamp(0, len(keys) - 1)] if len(keys) else positions
        return table(chosen, mask), mask

    def extra_repr(self) -> str:
        return f"slots={list(self.slots)}, dim={self.dim}, dtype={self.dtype}"


def _check_batch(batch: Any, needed: Sequence[str]) -> None:
    if not isinstance(batch, SparseBatch):
        raise TypeError(f"batch must be a SparseBatch, got {type(batch).__name__}")
    if missing := [slot for slot in needed if slot not in batch.slots]:
        raise ValueError(f"batch lacks the slots {missing}; it has {list(batch.slots)}")
