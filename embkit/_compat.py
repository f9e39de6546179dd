"""The names that release d99296d wrote into pickles. No other file knows them."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

# Each old module, and the public names that were defined in it.
_OLD_MODULES = {
    "_bag": ["HashEmbeddingBag"],
    "_batch": ["Batch", "SparseBatch"],
    "_clip": ["clip_grad_norm_"],
    "_ctr_rows": ["CTRRows"],
    "_cvm": ["CVM"],
    "_embedding": ["HashEmbedding"],
    "_hashmap": ["HashMap"],
    "_importance": ["slot_importance"],
    "_keys": ["to_keys"],
    "_launch": ["launch"],
    "_memory": ["MemoryReport"],
    "_planner": ["plan_memory"],
    "_policies": ["LFU", "LRU", "TTL", "MinCount", "ScoreDecay"],
    "_ranks": ["_base.ranks.Ranks"],
    "_sharding": ["ShardedEmbedding", "shard"],
    "_tiering": ["stage", "tier"],
    "_training": ["evaluate", "fit"],
}


FORMAT = 2
State = dict[str, Any]


def versioned(state: State) -> State:
    return {**state, "format": FORMAT}


def upgraded(state: State, from_format_1: Callable[[State], State]) -> State:
    state = dict(state)
    return state if state.pop("format", 1) == FORMAT else from_format_1(state)


def module_from_format_1(state: State) -> State:
    renamed = {"_space": "_table_id", "_spaces": "_table_ids", "_space_of": "_table_id_of"}
    return {renamed.get(name, name): value for name, value in state.items()}


def frozen_store_from_format_1(state: State) -> State:
    buffers = {"directory" if n == "spaces" else n: b for n, b in state["_buffers"].items()}
    return state | {"_buffers": buffers, "_non_persistent_buffers_set": set(buffers)}


def install() -> None:
    for old, paths in _OLD_MODULES.items():
        module = sys.modules.setdefault(f"embkit.{old}", types.ModuleType(f"embkit.{old}"))
        for path in paths:
            home, _, name = f"embkit.{path}".rpartition(".")
            value = getattr(importlib.import_module(home), name)
            setattr(module, name, value)
            if old in ("_batch", "_cvm", "_ctr_rows", "_policies"):
                torch.serialization.add_safe_globals([(value, f"embkit.{old}.{name}")])
