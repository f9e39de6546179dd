"""Many slots, pooled in one launch."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from embkit_kernels.layout import Ids

from .._base import checks as check
from .._base.batch import SparseBatch
from .._base.guards import eager
from .._base.torch_internals import version_of
from .._storage.eviction.base import EvictionPolicy
from .._storage.features.admission import MinCount
from .._storage.features.counters import counter_names
from .._storage.features.ctr_rows import CTRRows
from .._storage.initializer import Init
from .._storage.options import Options
from .._storage.partition import Remote
from .cvm import CVM, sample_mask
from .embedding import HashEmbedding
from .lookup import begin_remote, look_up
from .pooling import Feedback, OutputLayout
from .slots import Slotted, check_slot, poolings_of, table_names
from .trainable import TrainableModule, new_store


def _fingerprint(batch: SparseBatch) -> Any:
    """Differs once a batch has been changed in place. Inference tensors keep no version."""
    tensors = (batch.keys, batch.offsets)
    return batch.slots, [None if each.is_inference() else version_of(each) for each in tensors]


class _Prefetched(NamedTuple):
    batch: SparseBatch
    fingerprint: Any
    remote: Remote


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

    _prefetched: tuple[_Prefetched, ...] = ()

    def __init__(
        self,
        slots: Sequence[str],
        dim: int,
        *,
        pooling: str | Mapping[str, str] = "sum",
        shared: Mapping[str, str] | None = None,
        cvm: CVM | None = None,
        seed: int | None = None,
        init: Init = 0.01,
        capacity: int = 1024,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        counters: Sequence[str] = (),
        rows: CTRRows | None = None,
        admit: MinCount | None = None,
        evict: EvictionPolicy | None = None,
    ) -> None:
        slots = check.names("slots", slots)
        tables = table_names(slots, {} if shared is None else shared)
        poolings = poolings_of(slots, pooling)
        names = tuple(dict.fromkeys(tables.values()))
        table_ids = {name: table_id for table_id, name in enumerate(names)}
        if cvm is not None:
            if not isinstance(cvm, CVM):
                raise TypeError(f"cvm must be a CVM, got {check.describe(cvm)}")
            if set(poolings.values()) != {"sum"}:
                raise ValueError(f'cvm needs pooling="sum", got {pooling!r}')
            cvm._resolve(len(slots), check.integer("dim", dim, 1))
            counters = counter_names(counters, at_least=cvm.cvm_offset)
        options = Options(names, dim, init, counters, rows, admit, evict)
        prefixes = {table_id: f"{name}." for name, table_id in table_ids.items()}
        super().__init__(new_store(options, seed, capacity, dtype, device), prefixes)
        self._table_id_of = {slot: table_ids[table] for slot, table in tables.items()}
        self._pooling = poolings
        self._cvm = cvm
        self._views: dict[int, HashEmbedding] = {}
        self._layouts: dict[tuple[str, ...], OutputLayout] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layouts": {}, "_prefetched": ()}

    def _layout_for(self, slots: tuple[str, ...]) -> OutputLayout:
        """How a batch with these slots, in this order, is pooled."""
        if slots not in self._layouts:
            num_columns = len(self._table_id_of)
            cvm = self._cvm._resolve(num_columns, self.dim) if self._cvm else (None, ())
            destinations = self._destinations(slots)
            self._layouts[slots] = OutputLayout(destinations, num_columns, self._table_ids, *cvm)
        return self._layouts[slots]

    def _take_prefetched(self, batch: SparseBatch) -> Remote | None:
        for place, (sent, fingerprint, remote) in enumerate(self._prefetched):
            if sent.keys is batch.keys and sent.offsets is batch.offsets:
                self._prefetched = self._prefetched[place + 1 :]
                if fingerprint != _fingerprint(batch):
                    raise ValueError("batch was changed in place after prefetch()")
                return remote
        return None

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
                adds a show and the label for each occurrence, times the sample's weight if it has
                one. Without labels nothing is counted.
            conversions: the same for the conversion counter.
            grad_mask: `[B]`. Samples where it is 0 give the table no gradient and no counts.
        """
        keys, offsets, weights = self._tensors(batch)
        layout = self._layout_for(batch.slots)
        size = batch.batch_size
        events = self._events((size,), clicks, conversions, batch._notes.get("sample_weight"))
        return look_up(
            self._store,
            layout,
            self.training,
            keys,
            offsets,
            weights,
            feedback=Feedback(events, size, sample_mask(grad_mask, size, self.device)),
            remote=self._take_prefetched(batch),
        )

    @eager
    def prefetch(self, batch: SparseBatch) -> None:
        """On a sharded bag, start sending a coming batch's keys to their owners.

        Call it on every rank, before the work that should hide the traffic. No row is read or
        inserted until the bag is called with this batch. The last two such batches are kept.
        """
        keys, offsets, weights = self._tensors(batch)
        store = self._store
        if store.shards is None:
            return
        slots = self._layout_for(batch.slots).slots
        ids = Ids(keys, store.index.plan(slots, frozenset()), len(store.names), offsets, weights)
        remote = store._table_lock.write(begin_remote, store, slots, ids, batch.batch_size)
        begun = _Prefetched(copy.copy(batch), _fingerprint(batch), remote)
        self._prefetched = (*self._prefetched[-1:], begun)

    def table(self, slot: str) -> HashEmbedding:
        """A slot's table: a trainable view of the same rows, in the same train or eval mode."""
        check_slot("slot", slot, self._table_id_of)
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
