"""Splitting tables over ranks."""

import os
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from embkit_kernels.layout import BY_HASH, BY_REMAINDER

from .._base import checks as check
from .._base.guards import uninterrupted
from .._base.locks import writes
from .._base.ranks import Ranks
from .._nn.module import stores_in, tables_in
from .._nn.slots import Slotted
from .._storage import placement
from .._storage.column import Column
from .._storage.features.changes import Changes
from .._storage.partition import Shards
from .._storage.store import Store
from .by_table import TableShards
from .exchange import AllToAllShards

M = TypeVar("M", bound=nn.Module)
CHUNK_VALUES = 1 << 22
_RULES = {"hash": BY_HASH, "remainder": BY_REMAINDER}


def _columns(store: Store) -> list[Column]:
    """Everything that a key has, in an order that all ranks share."""
    states = [column for state in store.optimizer_states for column in state.columns.values()]
    return [*store.columns.values(), *states]


def _send_to_owners(store: Store, shards: Shards, table_id: int, rows: Tensor) -> None:
    """Of several ranks' copies of a key, rank 0's wins, and then the owner's."""
    index = store.index
    columns = _columns(store)
    keys = index.keys.read(rows).view(-1)
    owners = shards.owners(keys, table_id)
    leaving = owners != shards.rank
    keys, rows, owners = (part[leaving] for part in (keys, rows, owners))
    size = CHUNK_VALUES // store.dim
    # Every rank takes part in as many rounds as the fullest needs.
    for start in range(0, max(shards.all_gather_object(len(keys))), size):
        chunk = slice(start, start + size)
        routing = shards.routing(owners[chunk])
        keys_by_source = routing.send(keys[chunk]).split(routing.received)
        values_by_source = {
            column: routing.send(column.read(rows[chunk])).split(routing.received)
            for column in columns
        }
        for source, new_keys in enumerate(keys_by_source):
            wanted = (index.find(index.ids(new_keys, table_id)) < 0) | (source == 0)
            values = {column: parts[source][wanted] for column, parts in values_by_source.items()}
            store.write(new_keys[wanted], table_id, values)
    store.erase(keys, table_id)


@writes
@uninterrupted
def _shard_store(store: Store, shards: Shards) -> None:
    store.initializer.set_seeds(shards.all_gather_object(store.initializer.seeds)[0])
    for state in store.optimizer_states:
        state.steps = shards.all_gather_object(state.steps)[0]
    feature_states = {}
    for table_id in range(len(store.names)):
        own = {name: value.cpu() for name, value in store.feature_state(table_id).items()}
        # Where states cannot be merged, the last one stays. That is to be rank 0's.
        feature_states[table_id] = shards.all_gather_object(own)[::-1]
    if changes := store.feature(Changes):
        changes.forget_checkpoints()
    # List every table's rows before any moves, so that one scan serves them all.
    held = [store.index.rows_of(table_id) for table_id in range(len(store.names))]
    for table_id, rows in enumerate(held):
        _send_to_owners(store, shards, table_id, rows)
    store.shards = shards
    for feature in store.features:
        feature.load_state(feature_states, shards)
    placement.compact(store)


def ranks_of_group(group: Any) -> Ranks:
    ranks = Ranks(group)
    if not ranks.joined and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            "WORLD_SIZE is above 1, but there is no process group. "
            "Call torch.distributed.init_process_group() first"
        )
    return ranks


def _check_shardable(store: Store, ranks: Ranks) -> None:
    if store.shards is not None:
        # A ShardedEmbedding may sit in the model. It is left as it is.
        if store.shards.limit is None:
            raise ValueError("module has a table that is sharded already")
        if ranks.size > 1 and not store.shards.joined:
            raise ValueError(
                "module has a ShardedEmbedding from before the process group; make it on the ranks"
            )
    store.index.check_not_staged()
    if store.pending.with_gradients():
        raise ValueError("module has pending gradients; call step() or zero_grad() first")


def _table_owners(module: nn.Module, stores: list[Store], size: int) -> list[tuple[int, ...]]:
    """Give each rank a run of the tables, so that all pool about equally many values a sample."""
    num_slots = Counter(
        (child._store, table_id)
        for child in tables_in(module)
        if isinstance(child, Slotted)
        for table_id in child._table_id_of.values()
    )
    loads = [
        [store.dim * (num_slots[store, table_id] or 1) for table_id in range(len(store.names))]
        for store in stores
    ]
    total = sum(map(sum, loads))
    before = 0
    owners = []
    for store_loads in loads:
        own = []
        for load in store_loads:
            own.append((2 * before + load) * size // (2 * total))  # It goes by its middle.
            before += load
        owners.append(tuple(own))
    return owners


def shard(
    module: M, group: Any = None, partition: str = "hash", wire_dtype: torch.dtype | None = None
) -> M:
    """Split every training table in a module over a process group, in place, and return it.

    Every rank calls this on the same model. From then on, calls on the tables are collective and
    see the whole table; `local_keys()` and `state_dict()` are local. Rows that exist already go to
    their owners, and all ranks take rank 0's seed. With no process group, nothing changes.

    Args:
        module: a table, or any module that holds some. Dense parameters are left to DDP.
        group: by default, all ranks.
        partition: a key's owner, by "hash", or as the "remainder" of key / ranks. With "table",
            each rank has whole tables and pools for all, which sends less if bags are long.
        wire_dtype: `torch.bfloat16` or `torch.float16`, to round the vectors and gradients that
            travel. By default they are exact.
    """
    ranks = ranks_of_group(group)
    with ranks.raise_together():
        reached = stores_in(module)
        if not reached:
            raise ValueError(f"module, a {type(module).__name__}, holds no embkit training table")
        ranks.follow(next(iter(reached)).device)
        check.choice("partition", partition, (*_RULES, "table"))
        check.choice("wire_dtype", wire_dtype, (None, torch.float32, torch.bfloat16, torch.float16))
        for store in reached:
            _check_shardable(store, ranks)
    stores = [store for store in reached if store.shards is None]
    described = [
        (store.options.comparable(), [(column.width, column.dtype) for column in _columns(store)])
        for store in stores
    ]
    owners = _table_owners(module, stores, ranks.size)
    ranks.check_same("partition, tables and optimisers", (partition, wire_dtype, described, owners))
    if not ranks.joined:
        return module
    wire_dtype = None if wire_dtype == torch.float32 else wire_dtype
    for store, table_owners in zip(stores, owners, strict=True):
        shards: Shards
        if partition == "table":
            shards = TableShards(group, table_owners, wire_dtype)
        else:
            shards = AllToAllShards(group, _RULES[partition], wire_dtype=wire_dtype)
        _shard_store(store, shards.follow(store.device))
    return module
