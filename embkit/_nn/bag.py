"""Many slots, pooled in one launch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from embkit_kernels.layout import Ids

from .._base import checks as check
from .._base.batch import SparseBatch
from .._base.guards import eager
from .._distributed.exchange import Exchange
from .._storage.ctr_rows import CTRRows
from .._storage.policies import Evict, MinCount
from .cvm import CVM, sample_mask
from .embedding import HashEmbedding
from .lookup import Feedback, Route, lookup
from .slots import Slotted, poolings_of, table_names
from .trainable import TrainableModule, new_store


def _marks(batch: SparseBatch) -> Any:
    """Differs once a batch has been changed in place."""
    return batch.slots, [t.is_inference() or t._version for t in (batch.keys, batch.offsets)]


class HashEmbeddingBag(TrainableModule, Slotted):
    """A table for each slot, with lookup and pooling fused over all of them.

    Args:
        slots: the slots' names, in the order of the output.
        dim: the width of every vector.
        pooling: "sum", "mean" or "sqrtn"; or a dict of them by slot, where the rest sum. The last
            two divide by a bag's id count or its root, whatever the ids' weights.
        shared: slots that use another slot's table, such as `{"history": "item"}`.
        cvm: a `CVM`, to filter by counters and put them before each pooled vector.
        seed, init, capacity, dtype, device, counters, rows, admit, evict: as for `HashEmbedding`.

    Example:
        >>> bag = HashEmbeddingBag(["item", "history"], dim=8, shared={"history": "item"})
        >>> bag(SparseBatch.from_lists({"item": [[3], [4]], "history": [[4, 5], []]})).shape
        torch.Size([2, 2, 8])
    """

    _ahead: tuple[tuple[SparseBatch, Any, Exchange], ...] = ()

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
        admit: MinCount | None = None,
        evict: Evict | None = None,
    ) -> None:
        slots = check.names("slots", slots)
        tables = table_names(slots, {} if shared is None else shared)
        poolings = poolings_of(slots, pooling)
        table_ids = {name: table_id for table_id, name in enumerate(dict.fromkeys(tables.values()))}
        if cvm is not None:
            if not isinstance(cvm, CVM):
                raise TypeError(f"cvm must be a CVM, got {check.describe(cvm)}")
            if set(poolings.values()) != {"sum"}:
                raise ValueError(f'cvm needs pooling="sum", got {pooling!r}')
            cvm._resolve(len(slots), check.integer("dim", dim, 1))
        least = cvm.cvm_offset if cvm else 0
        store = new_store(
            tuple(table_ids),
            dim,
            seed,
            init,
            capacity,
            dtype,
            device,
            counters,
            rows,
            admit,
            evict,
            least,
        )
        super().__init__(store, {table_id: f"{name}." for name, table_id in table_ids.items()})
        self._table_id_of = {slot: table_ids[table] for slot, table in tables.items()}
        self._pooling = poolings
        self._cvm = cvm
        self._views: dict[int, HashEmbedding] = {}
        self._routes: dict[tuple[str, ...], Route] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_routes": {}, "_ahead": ()}

    def _route(self, slots: tuple[str, ...]) -> Route:
        if (route := self._routes.get(slots)) is None:
            columns = len(self._table_id_of)
            cvm = self._cvm._resolve(columns, self.dim) if self._cvm else (None, ())
            route = self._routes[slots] = Route(
                self._destinations(slots), columns, self._table_ids, *cvm
            )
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
        keys, offsets, weights = self._tensors(batch)
        route = self._route(batch.slots)
        size = batch.batch_size
        events = self._events(clicks, conversions, (size,))
        feedback = Feedback(events, size, sample_mask(grad_mask, size, self.device))
        exchange = None
        for place, (sent, marks, begun) in enumerate(self._ahead):
            if sent.keys is batch.keys and sent.offsets is batch.offsets:
                self._ahead = self._ahead[place + 1 :]
                exchange = begun
                if marks != _marks(batch):
                    raise ValueError("batch was changed in place after prefetch()")
                break
        ids = (keys, offsets, weights)
        return lookup(self._store, route, self.training, *ids, feedback=feedback, exchange=exchange)

    @eager
    def prefetch(self, batch: SparseBatch) -> None:
        """On a sharded bag, start sending a coming batch's keys to their owners.

        Call it on every rank, before the work that should hide the traffic. No row is read or
        inserted until the bag is called with this batch. The last two such batches are kept.
        """
        (keys, offsets, _) = self._tensors(batch)
        store = self._store
        if store.shards is not None:
            slots = self._route(batch.slots).slots
            ids = Ids(keys, keys, len(store.names), offsets)
            begun = Exchange(store, slots, ids, batch.batch_size)
            self._ahead = (*self._ahead[-1:], (copy.copy(batch), _marks(batch), begun))

    def table(self, slot: str) -> HashEmbedding:
        """A slot's table: a trainable view of the same rows, in the same train or eval mode."""
        check.choice("slot", slot, self._table_id_of)
        table_id = self._table_id_of[slot]
        if table_id not in self._views:
            self._views[table_id] = HashEmbedding._view(self._store, table_id).train(self.training)
        return self._views[table_id]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for view in self._views.values():
            view.train(mode)
        return self

    @eager
    def _look_up(self, slot: str, keys: Tensor, mask: Tensor, labels: Any) -> Tensor:
        return self.table(slot)._look_up(keys, mask, labels)
