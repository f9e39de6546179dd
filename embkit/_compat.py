"""The names that release d99296d wrote into pickles. No other file knows them."""

import importlib
import sys
import types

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


def install() -> None:
    for old, paths in _OLD_MODULES.items():
        module = sys.modules.setdefault(f"embkit.{old}", types.ModuleType(f"embkit.{old}"))
        for path in paths:
            home, _, name = f"embkit.{path}".rpartition(".")
            value = getattr(importlib.import_module(home), name)
            setattr(module, name, value)
            if old in ("_batch", "_cvm", "_ctr_rows", "_policies"):
                torch.serialization.add_safe_globals([(value, f"embkit.{old}.{name}")])
