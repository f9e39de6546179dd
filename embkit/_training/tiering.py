"""Tables larger than their device, used a pass at a time."""

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._base import checks as check
from .._base.batch import Batch, SparseBatch
from .._data.dataset import Dataset
from .._nn.bag import HashEmbeddingBag
from .._nn.module import ranks_of, stores_in
from .._nn.trainable import TrainableModule
from .._storage import placement
from .._storage.store import Store
from .._storage.tier import Pass, Tier, rows_named
from ..optim._dense import NOT_TIERED

M = TypeVar("M", bound=nn.Module)


def tier(
    module: M, *, scratch: str | os.PathLike[str] | None = None, pass_size: int = 1 << 18
) -> M:
    """Keep a module's tables in host memory or on disk, in place, and return it.

    Their present device, or that of a later `.to()`, then holds only the keys of one `stage`.
    `fit` and `evaluate` stage by themselves. Between passes the tables work as CPU tables.

    Args:
        module: a table, or any module that holds some. It may be sharded, before or after.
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
        if not all(state.is_lazy for state in store.optimizer_states):
            raise ValueError(NOT_TIERED)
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


def tiered_stores(module: nn.Module) -> list[Store]:
    return [store for store in stores_in(module) if store.tier is not None]


def _keys_in(part: SparseBatch | Tensor, table: TrainableModule) -> Iterator[tuple[int, Tensor]]:
    """What a module would look up, by table id."""
    if not isinstance(table, HashEmbeddingBag):
        if isinstance(part, Tensor):
            yield min(table._table_ids), part
    elif isinstance(part, SparseBatch) and part.batch_size and set(table.slots) <= set(part.slots):
        keys, offsets, _ = part._tensors(torch.device("cpu"))
        spans = itertools.pairwise(offsets[:: part.batch_size].tolist())
        for slot, (start, end) in zip(part.slots, spans, strict=True):
            if slot in table._table_id_of:
                yield table._table_id_of[slot], keys[start:end]


def _wanted(module: nn.Module, data: Any, store: Store) -> tuple[Tensor, Tensor]:
    """The keys that any rank's data names and that this rank owns, and their table ids."""
    tables = [m for m in module.modules() if isinstance(m, TrainableModule) and m._store is store]
    shards = store.shards
    pieces = defaultdict(list)
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    with store.ranks.raise_together():
        for part, table in itertools.product(_sparse_parts(data), tables):
            for table_id, keys in _keys_in(part, table):
                pieces[table_id].append(keys)
        by_table = [torch.cat([nothing, *pieces.pop(each, ())]) for each in range(len(store.names))]
        if shards is not None:
            by_table = [keys.unique() for keys in by_table]
            owners = torch.cat([shards.owners(keys, each) for each, keys in enumerate(by_table)])
    keys = torch.cat(by_table)
    table_ids = torch.repeat_interleave(nothing.new_tensor([*map(len, by_table)])).int()
    if shards is None:
        return keys, table_ids
    routing = shards.routing(owners.to(shards.device))
    keys, table_ids = (routing.send(each.to(shards.device)).cpu() for each in (keys, table_ids))
    return keys, table_ids


@contextlib.contextmanager
def stage(module: nn.Module, data: Any) -> Iterator[None]:
    """A pass: bring the data's keys to the device, and on leaving, write them back.

    That happens after an exception too, so no completed step is lost. A key that was not staged
    is fetched when it is met. Calls over a whole table, such as `save`, `keys` or making an
    optimiser, raise inside a pass. Tables that are not tiered are left alone.
    With sharded tables this is collective, and each rank gives its own data.

    Args:
        module: as given to `tier`.
        data: a `Dataset`, `Batch` or `SparseBatch`; keys, for a `HashEmbedding`; or a list of them.
    """
    stores = tiered_stores(module)
    for store in stores:
        store.index.check_not_staged()
    with contextlib.ExitStack() as stack:
        for store in stores:
            rows = store._table_lock.read(rows_named, store.index, *_wanted(module, data, store))
            stack.callback(placement.end_pass, store)
            placement.begin_pass(store, functools.partial(Pass.stage, rows=rows))
        yield


def _batches_of_a_pass(module: nn.Module, batches: Iterator[Batch]) -> list[Batch]:
    size = min(store.tier.pass_size for store in stores_in(module) if store.tier is not None)
    ranks = ranks_of(module)
    size = min(ranks.all_gather_object(size))
    chosen = []
    samples = 0
    for batch in batches:
        chosen.append(batch)
        # Ranks change passes together, though their batches may differ in size.
        samples += max(ranks.all_gather_object(batch.sparse.batch_size))
        if samples >= size:
            break
    return chosen


def in_passes(module: nn.Module, batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Host batches on the device, each while its pass is staged. Close this when done.

    While one pass is in use, a thread reads the next one's rows.
    """
    stores: list[Any] = tiered_stores(module)
    chosen = _batches_of_a_pass(module, batches)
    with stage(module, chosen), ThreadPoolExecutor(1, "embkit") as reader:
        while following := _batches_of_a_pass(module, batches):
            coming = [
                reader.submit(store.index.active_pass.gather, *_wanted(module, following, store))
                for store in stores
            ]
            yield from (batch.to(device) for batch in chosen)
            for store, gathered in zip(stores, coming, strict=True):
                placement.next_pass(store, gathered.result())
            chosen = following
        yield from (batch.to(device) for batch in chosen)
