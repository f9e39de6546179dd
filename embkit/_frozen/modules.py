"""Frozen counterparts of the training modules. Their lookups can be traced whole."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from embkit_kernels.layout import SUM

from .._base import checks as check
from .._base.batch import SparseBatch
from .._base.guards import eager
from .._base.locks import reads, writes
from .._base.torch_internals import buffers_of, child_of
from .._nn.module import TableModule
from .._nn.retrieval import SingleTable
from .._nn.slots import Slotted, check_slot
from .._nn.torch_bag import TorchCall
from .._storage.report import MemoryReport
from .operator import frozen_lookup
from .patch import BUFFERS as PATCH_BUFFERS
from .store import BUFFERS, FrozenStore, decoded

_PATCHED = (*BUFFERS, *PATCH_BUFFERS)


class FrozenModule(TableModule):
    """Some tables of a frozen store."""

    _store: FrozenStore

    @property
    def dim(self) -> int:
        return child_of(self, "_store").dim

    @property
    def device(self) -> torch.device:
        return buffers_of(child_of(self, "_store"))["keys"].device

    @property
    def dtype(self) -> torch.dtype:
        """How vectors are stored."""
        return self._store.vectors.dtype

    @reads
    def memory_report(self) -> MemoryReport:
        store = self._store

        def nbytes(*names: str) -> int:
            buffers = store.named_buffers()
            return sum(each.nbytes for name, each in buffers if name.endswith(names))

        return MemoryReport._of(
            sum(store.size(table_id) for table_id in range(len(store.names))),
            index=nbytes("pilots", "directory", "states", "filter"),
            keys=nbytes("keys"),
            vectors=nbytes("vectors"),
            counters=nbytes("counts"),
        )

    def _put_under_ddp(self, ddp: DistributedDataParallel, path: str) -> None:
        """DDP would broadcast the whole table at every step, though it never changes."""
        ddp.parameters_to_ignore.update(
            name for name, _ in self.named_buffers(path, remove_duplicate=False)
        )

    def _check_averaging(self, path: str, with_buffers: bool) -> None:
        if with_buffers:
            raise TypeError(
                f"use_buffers=True would average the keys of the frozen table {path!r}, and lose "
                "its rows. Average only the dense layers, as in AveragedModel(model.tower)"
            )

    def _widths(self) -> dict[str, int]:
        widths = {"vectors": self.dim}
        if self.dtype == torch.int8:
            widths["scales"] = 1
        if self.counters:
            widths["counts"] = len(self.counters)
        return widths

    @writes
    def _restore(self, tables: Mapping[int, dict[str, Tensor]]) -> None:
        store = self._store
        converted = {}
        for table_id, table in tables.items():
            prefix = self._prefixes[table_id]
            if lacking := [prefix + field for field in self._widths() if field not in table]:
                raise ValueError(f"state_dict lacks {lacking}")
            converted[table_id] = store.converted(store.names[table_id], table)
        store.adopt(store.replaced(converted))
        for table_id in tables:
            store.note_saves(table_id, [])

    def _pool(
        self, ids: tuple[Any, ...], plan: Sequence[int], shape: list[int], cvm: list[float]
    ) -> Tensor:
        store = child_of(self, "_store")
        buffers = buffers_of(store)
        has_patch = "patch_keys" in buffers
        table = [buffers[name] for name in (_PATCHED if has_patch else BUFFERS)]
        out = frozen_lookup(*ids, table, store.dim, plan, shape, cvm)
        dtype = buffers["output"].dtype
        return out if dtype == torch.float32 else out.to(dtype)

    def _unpooled(self, table_id: int, keys: Tensor, mask: Tensor | None) -> Tensor:
        flat, mask = check.keys_and_mask(keys, mask, self.device)
        out = self._pool((flat, None, None, mask), [table_id, 0, SUM, 0], [1, self.dim], [])
        return out.view(*keys.shape, self.dim)


class FrozenEmbedding(FrozenModule, SingleTable):
    """A read-only `HashEmbedding`, made by `freeze`. Unknown keys read zeros."""

    def __init__(self, store: FrozenStore, table_id: int) -> None:
        super().__init__(store, {table_id: ""})
        self._table_id = table_id

    def forward(
        self, keys: Tensor, mask: Tensor | None = None, **feedback: Tensor | None
    ) -> Tensor:
        """Vectors of shape `keys.shape + (dim,)`. Labels are accepted and ignored."""
        _check_feedback(feedback)
        return self._unpooled(self._table_id, keys, mask)

    def _keys_and_vectors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        fields = self._store.read(rows)
        return fields["keys"], decoded(fields)

    def _find(self, keys: Tensor) -> Tensor:
        return self._store.find(check.int64s("keys", keys, self.device).view(-1), self._table_id)

    @reads
    def _read(self, keys: Tensor, field: str) -> Tensor:
        rows = self._find(keys)
        fields = self._store.read(rows)
        values = decoded(fields) if field == "vectors" else fields[field].double()
        return torch.where(rows[:, None] >= 0, values, 0).view(*keys.shape, values.shape[1])

    @eager
    def get(self, keys: Tensor) -> Tensor:
        """A copy of the vectors as stored, or as float32 for int8; zeros for an absent key."""
        return self._read(keys, "vectors")

    @eager
    def counts(self, keys: Tensor) -> Tensor:
        """As for `HashEmbedding`, but rounded to float32."""
        if not self.counters:
            raise ValueError("this table has no counters")
        return self._read(keys, "counts")

    @eager
    @reads
    def contains(self, keys: Tensor) -> Tensor:
        return (self._find(keys) >= 0).view(keys.shape)

    @eager
    @reads
    def keys(self) -> Tensor:
        """The stored keys, in ascending order."""
        return self._store.gathered("keys", self._store.rows_of(self._table_id)).sort().values


class FrozenTorchBag(TorchCall, FrozenEmbedding):  # type: ignore[misc]
    """A read-only `EmbeddingBag`, made by `freeze`."""

    def __init__(self, store: FrozenStore, source: TorchCall) -> None:
        FrozenEmbedding.__init__(self, store, source._table_id)
        for name in TorchCall.OPTIONS:
            setattr(self, name, getattr(source, name))

    def _pooled(self, keys: Tensor, offsets: Tensor, weights: Tensor | None, how: int) -> Tensor:
        plan = [self._table_id, 0, how, 0]
        return self._pool((keys, offsets, weights, None), plan, [1, self.dim], []).squeeze(1)

    def _vectors(self, keys: Tensor) -> Tensor:
        vectors = self._unpooled(self._table_id, keys, None)
        return vectors if self.max_norm is None else self._within_max_norm(vectors)[0]


class FrozenEmbeddingBag(FrozenModule, Slotted):
    """A read-only `HashEmbeddingBag`, made by `freeze`. Unknown keys read zeros."""

    def __init__(self, store: FrozenStore, source: Slotted) -> None:
        super().__init__(store, dict(source._prefixes))
        self._table_id_of = dict(source._table_id_of)
        self._pooling = dict(source._pooling)
        self._cvm = source._cvm
        self._shape = [len(self.slots), self.width]
        self._options = []
        self._plan = self._new_plan(self.slots)
        if self._cvm is not None:
            how, thresholds = self._cvm._resolve(len(self.slots), self.dim)
            self._options = [float(value) for value in (*how, *thresholds)]

    def _new_plan(self, slots: tuple[str, ...]) -> tuple[int, ...]:
        return tuple([field for slot in self._destinations(slots) for field in (*slot, 0)])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_other_plans"}

    @functools.cached_property  # Made on first use, since no pickle has it.
    def _other_plans(self) -> dict[tuple[str, ...], tuple[int, ...]]:
        """For batches with more slots, or another order. Making one would double a small lookup."""
        return {}

    def _plan_for(self, slots: tuple[str, ...]) -> tuple[int, ...]:
        if slots == self.slots:
            return self._plan
        if torch.compiler.is_compiling():  # A traced call must not change the module.
            return self._new_plan(slots)
        if slots not in self._other_plans:
            self._other_plans[slots] = self._new_plan(slots)
        return self._other_plans[slots]

    def forward(self, batch: SparseBatch, **feedback: Tensor | None) -> Tensor:
        """Pool each bag, giving `[B, slots, width]`. Labels are accepted and ignored."""
        if feedback:
            _check_feedback(feedback)
        keys, offsets, weights = self._tensors(batch)
        ids = (keys, offsets, weights, None)
        return self._pool(ids, self._plan_for(batch.slots), self._shape, self._options)

    def prefetch(self, batch: SparseBatch) -> None:
        """Nothing: a frozen table is never sharded."""

    def table(self, slot: str) -> FrozenEmbedding:
        """A slot's table: a view of the same rows."""
        check_slot("slot", slot, self._table_id_of)
        return FrozenEmbedding(self._store, self._table_id_of[slot]).eval()

    def _look_up(self, slot: str, keys: Tensor, mask: Tensor, labels: Any) -> Tensor:
        return self._unpooled(self._table_id_of[slot], keys, mask)


def _check_feedback(feedback: Mapping[str, Any]) -> None:
    for name in feedback:
        if name not in ("clicks", "conversions", "grad_mask"):
            raise TypeError(f"forward() got an unexpected keyword argument {name!r}")
