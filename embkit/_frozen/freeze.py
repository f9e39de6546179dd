"""Turning a model into a read-only copy."""

import copy
from typing import Any

import torch
from torch import nn

from .._base import checks as check
from .._base.ranks import ALONE
from .._distributed.sharding import ShardedEmbedding
from .._nn.bag import HashEmbeddingBag
from .._nn.embedding import HashEmbedding
from .._nn.module import TableModule, stores_in, unwrapped
from .modules import FrozenEmbedding, FrozenEmbeddingBag
from .store import DTYPES, FrozenStore

_CHUNK_VALUES = 1 << 22


def _frozen_store(
    table: TableModule, table_ids: frozenset[int], dtype: torch.dtype | None, min_count: float
) -> FrozenStore:
    source = table._store
    if min_count and not source.counters:
        raise ValueError('min_count needs tables that count shows: train with counters=["show"]')
    output = source.output.dtype if isinstance(source, FrozenStore) else source.out_dtype
    like = torch.empty(0, dtype=dtype or table.dtype, device=table.device)
    store = FrozenStore(source.names, source.dim, source.counters, min_count, like, output)
    tables = []
    ranks = ALONE if isinstance(source, FrozenStore) else source.ranks
    nothing = like.new_empty(0, dtype=torch.int32)
    for table_id, name in enumerate(source.names):
        chunks = (
            source.chunks(table_id, _CHUNK_VALUES // source.dim) if table_id in table_ids else ()
        )
        with ranks.raise_together():
            parts = [store.converted(name, source.read(rows)) for rows in (nothing, *chunks)]
        own = {field: torch.cat([part.pop(field) for part in parts]) for field in list(parts[0])}
        tables.append(
            {f: ranks.all_gather(values.to(ranks.device)).cpu() for f, values in own.items()}
        )
    store.adopt(store.built(tables))
    return store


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
        min_count: leave out keys with fewer shows than this, now and at any later `load`.
    """
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    check.choice("dtype", dtype, (None, *DTYPES))
    min_count = check.number("min_count", min_count)
    reached = stores_in(module, frozen=True)
    if not reached:
        raise ValueError(f"module, a {type(module).__name__}, holds no embkit table")
    module = unwrapped(module)
    stores: dict[Any, FrozenStore] = {}
    replacements: dict[int, Any] = {}
    for table in (child for child in module.modules() if isinstance(child, TableModule)):
        if type(table) not in (
            HashEmbedding,
            HashEmbeddingBag,
            FrozenEmbedding,
            FrozenEmbeddingBag,
            ShardedEmbedding,
        ):
            raise TypeError(
                f"{type(table).__name__} subclasses a table; hold one as an attribute instead"
            )
        if (source := table._store) not in stores:
            assert not isinstance(dtype, str)
            stores[source] = _frozen_store(table, reached[source], dtype, min_count)
        if isinstance(table, HashEmbeddingBag | FrozenEmbeddingBag):
            replacements[id(table)] = FrozenEmbeddingBag(stores[source], table)
        else:
            replacements[id(table)] = FrozenEmbedding(stores[source], min(table._table_ids))
    with torch.inference_mode(False):  # or a later load could not write to the copy
        frozen = copy.deepcopy(module, replacements)
    frozen.zero_grad()
    return frozen.eval().requires_grad_(False)
