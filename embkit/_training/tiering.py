"""Tables larger than their device, used a pass at a time."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from embkit_kernels.layout import Ids

from .._base import checks as check
from .._base.batch import Batch, SparseBatch
from .._data.dataset import Dataset
from .._nn.bag import HashEmbeddingBag
from .._nn.embedding import HashEmbedding
from .._nn.module import stores_in
from .._nn.trainable import TrainableModule
from .._storage import placement
from .._storage.store import Store
from .._storage.tier import Tier

M = TypeVar("M", bound=nn.Module)


def tier(
    module: M, *, scratch: str | os.PathLike[str] | None = None, pass_size: int = 1 << 18
) -> M:
    """Keep a module's tables in host memory or on disk, in place, and return it.

    Their present device, or that of a later `.to()`, then holds only the keys of one `stage`.
    `fit` and `evaluate` stage by themselves. Between passes the tables work as CPU tables.

    Args:
        module: a table, or any module that holds some, with no `admit`, `evict` or sharding.
        scratch: a folder for memory-mapped files of vectors and state. They have no name, and
            vanish with the table. Keys and index, about 34 bytes a key, stay in memory.
        pass_size: the samples in each pass of `fit` and `evaluate`, rounded up to whole batches.
    """
    stores = stores_in(module)
    pass_size = check.integer("pass_size", pass_size, 1)
    if not stores:
        raise ValueError(f"module, a {type(module).__name__}, holds no embkit training table")
    if scratch is not None and not Path(scratch).is_dir():
        raise ValueError(f"scratch is {str(scratch)!r}; expected a folder that exists")
    for store in stores:
        store.index.check_not_staged()
        if store.options.admit or store.options.evict or store.shards:
            raise ValueError("a tiered table cannot have admit or evict, or be sharded")
    folder = None if scratch is None else Path(scratch).resolve()
    for store in stores:
        placement.offload(store, Tier(store.device, folder, pass_size))
    return module


def _sparse_parts(data: Any) -> Iterator[SparseBatch | Tensor]:
    if isinstance(data, Dataset):
        yield from (batch.sparse for batch in data.batches(1 << 16))
    elif isinstance(data, Batch | SparseBatch):
        yield (data.sparse if isinstance(data, Batch) else data).to("cpu")
    elif isinstance(data, Tensor):
        yield check.int64s("data", data).cpu().view(-1)
    elif isinstance(data, list | tuple):
        for part in data:
            yield from _sparse_parts(part)
    else:
        raise TypeError(
            f"data must be a Dataset, a batch, keys or a list of them, got {check.describe(data)}"
        )


def _wanted(module: nn.Module, data: Any, stores: list[Store]) -> dict[Store, Tensor]:
    """The rows that the data names, in each store."""
    marks = {s: torch.zeros(s.index.top + 1, dtype=torch.bool, device="cpu") for s in stores}
    tables = [m for m in module.modules() if isinstance(m, TrainableModule) and m._store in marks]
    for part in _sparse_parts(data):
        for table in tables:
            index = table._store.index
            if isinstance(table, HashEmbedding) and isinstance(part, Tensor):
                ids = index.ids(part, table._table_id)
            elif isinstance(table, HashEmbeddingBag) and isinstance(part, SparseBatch):
                if not set(table.slots) <= set(part.slots):
                    continue
                keys, offsets, _ = part._tensors(index.device)
                plan = index.plan(table._layout_for(part.slots).slots, frozenset())
                ids = Ids(keys, plan, index.num_tables, offsets)
            else:
                continue
            marks[table._store][index.find(ids)] = True  # row -1 marks the extra last place
    return {store: marked[:-1].nonzero().view(-1).int() for store, marked in marks.items()}


@contextlib.contextmanager
def stage(module: nn.Module, data: Any) -> Iterator[None]:
    """A pass: bring the data's keys to the device, and on leaving, write them back.

    That happens after an exception too, so no completed step is lost. A key that was not staged
    is fetched when it is met. Calls over a whole table, such as `save`, `keys` or making an
    optimiser, raise inside a pass. Tables that are not tiered are left alone.

    Args:
        module: as given to `tier`.
        data: a `Dataset`, `Batch` or `SparseBatch`; keys, for a `HashEmbedding`; or a list of them.
    """
    stores = [store for store in stores_in(module) if store.tier is not None]
    for store in stores:
        store.index.check_not_staged()
    with contextlib.ExitStack() as stack:
        for store, rows in _wanted(module, data if stores else (), stores).items():
            stack.callback(placement.end_pass, store, store.version)
            placement.begin_pass(store, rows)
        yield


def in_passes(module: nn.Module, batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Host batches on the device, each while its pass is staged. Close this when done."""
    size = min(store.tier.pass_size for store in stores_in(module) if store.tier is not None)
    while True:
        chosen = []
        samples = 0
        for batch in batches:
            chosen.append(batch)
            samples += batch.sparse.batch_size
            if samples >= size:
                break
        if not chosen:
            return
        with stage(module, chosen):
            yield from (batch.to(device) for batch in chosen)
