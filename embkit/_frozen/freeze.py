"""Turning a model into a read-only copy."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._base import checks as check
from .._distributed.sharded_embedding import ShardedEmbedding
from .._nn.bag import HashEmbeddingBag
from .._nn.embedding import HashEmbedding
from .._nn.module import AnyStore, TableModule, holds_tables_still, tables_in, unwrapped
from .._nn.torch_bag import EmbeddingBag, TorchCall
from .._storage.features.changes import Changes
from .._storage.store import Store
from .modules import FrozenEmbedding, FrozenEmbeddingBag, FrozenTorchBag
from .store import DTYPES, FrozenStore

_CHUNK_VALUES = 1 << 22


_FREEZABLE = (
    HashEmbedding,
    HashEmbeddingBag,
    EmbeddingBag,
    ShardedEmbedding,
    FrozenEmbedding,
    FrozenEmbeddingBag,
    FrozenTorchBag,
)


def _frozen_store(
    table: TableModule, table_ids: set[int], dtype: torch.dtype | None, min_count: float
) -> FrozenStore:
    """A copy of a module's store, in which only these tables have keys."""
    source = table._store
    if min_count and not source.counters:
        raise ValueError('min_count needs tables that count shows: train with counters=["show"]')
    like = torch.empty(0, dtype=dtype or table.dtype, device=table.device)
    frozen = FrozenStore(
        source.names, source.dim, source.counters, min_count, like, source.out_dtype
    )
    ranks = source.ranks
    tables = []
    for table_id, name in enumerate(source.names):
        chunks = [like.new_empty(0, dtype=torch.int32)]  # Even an empty table has its fields.
        if table_id in table_ids:
            chunks += source.chunks(table_id, _CHUNK_VALUES // source.dim)
        with ranks.raise_together():
            parts = [frozen.converted(name, source.read(rows)) for rows in chunks]
        whole = {}
        for field in list(parts[0]):
            own = torch.cat([part.pop(field) for part in parts])  # Popping frees as it goes.
            whole[field] = ranks.all_gather(own.to(ranks.device)).cpu()
        tables.append(whole)
    frozen.adopt(frozen.built(tables))
    if isinstance(source, Store) and (changes := source.feature(Changes)):
        by_rank = ranks.all_gather_object(changes.equal_saves())
        for table_id in table_ids:
            saves = set.intersection(*(set(each.get(table_id, ())) for each in by_rank))
            frozen.note_saves(table_id, sorted(saves))
    elif isinstance(source, FrozenStore) and source.min_count <= min_count:
        for table_id in table_ids:
            frozen.note_saves(table_id, source.saves(table_id))
    return frozen


def freeze(
    module: nn.Module, dtype: torch.dtype | str | None = None, *, min_count: float = 0
) -> Any:
    """An independent read-only copy of a table, or of a model with its tables replaced.

    The copy is in eval mode, needs no gradients, and is called as the original is. It is safe
    under many threads, and works with `torch.compile(fullgraph=True)` and `torch.export`.
    For sharded tables this is collective, and every rank gets the whole table.

    Args:
        module: a table, or any module that holds some. It may be frozen already.
        dtype: how vectors are stored: float32, float16, bfloat16, or int8 with a scale for each
            row. By default, as they are now. Outputs keep their dtype.
        min_count: leave out keys with fewer shows than this, now and after `load` or `refresh`.
    """
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    check.choice("dtype", dtype, (None, *DTYPES))
    min_count = check.number("min_count", min_count)
    assert not isinstance(dtype, str)
    if not tables_in(module):
        raise ValueError(f"module, a {type(module).__name__}, holds no embkit table")
    store_for = functools.partial(_frozen_store, dtype=dtype, min_count=min_count)
    return with_frozen_stores(unwrapped(module), store_for)


@holds_tables_still
def with_frozen_stores(
    module: nn.Module, store_for: Callable[[TableModule, set[int]], FrozenStore]
) -> nn.Module:
    """A frozen copy. `store_for` gets a module of each store, and the table ids that are in use."""
    tables = tables_in(module)
    reached: dict[AnyStore, set[int]] = defaultdict(set)
    for table in tables:
        reached[table._store] |= table._table_ids

    # A bag and the views of its tables share a store, and so must their copies.
    stores: dict[AnyStore, FrozenStore] = {}
    replacements: dict[int, Any] = {}
    for table in tables:
        if type(table) not in _FREEZABLE:
            raise TypeError(
                f"{type(table).__name__} subclasses a table; hold one as an attribute instead"
            )
        source = table._store
        if source not in stores:
            stores[source] = store_for(table, reached[source])
        if isinstance(table, HashEmbeddingBag | FrozenEmbeddingBag):
            replacements[id(table)] = FrozenEmbeddingBag(stores[source], table)
        elif isinstance(table, TorchCall):
            replacements[id(table)] = FrozenTorchBag(stores[source], table)
        else:
            replacements[id(table)] = FrozenEmbedding(stores[source], min(table._table_ids))
    # deepcopy takes the replacements for copies that it has already made. In inference mode,
    # it would make tensors that a later load could not write to.
    with torch.inference_mode(False):
        frozen = copy.deepcopy(module, replacements)
    frozen.zero_grad()
    return frozen.eval().requires_grad_(False)
