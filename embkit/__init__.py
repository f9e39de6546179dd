"""Collision-free hash embeddings for click-through-rate models in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _compat, datasets, metrics, models, ops, optim
from ._base.batch import Batch, SparseBatch
from ._base.keys import to_keys
from ._checkpoint.exporting import export_by_score
from ._checkpoint.loading import load
from ._checkpoint.saving import save, save_delta
from ._data.dataset import Dataset
from ._data.reading import read
from ._data.schema import Schema
from ._distributed.launch import launch
from ._distributed.sharded_embedding import ShardedEmbedding
from ._distributed.sharding import shard
from ._frozen.freeze import freeze
from ._frozen.index import StaticHashMap
from ._nn.bag import HashEmbeddingBag
from ._nn.cvm import CVM
from ._nn.embedding import HashEmbedding
from ._nn.hashmap import HashMap
from ._storage.eviction.lfu import LFU
from ._storage.eviction.lowest_score import LowestScore
from ._storage.eviction.lru import LRU
from ._storage.eviction.score_decay import ScoreDecay
from ._storage.eviction.ttl import TTL
from ._storage.features.admission import MinCount
from ._storage.features.ctr_rows import CTRRows
from ._storage.report import MemoryReport
from ._training.evaluation import evaluate
from ._training.importance import slot_importance
from ._training.loop import fit
from ._training.planner import plan_memory
from ._training.tiering import stage, tier
from .optim._clip import clip_grad_norm_

if TYPE_CHECKING:
    from . import bench as bench
    from . import lab as lab

__version__ = "0.1.0"
__all__ = [
    "CVM",
    "LFU",
    "LRU",
    "TTL",
    "Batch",
    "CTRRows",
    "Dataset",
    "HashEmbedding",
    "HashEmbeddingBag",
    "HashMap",
    "LowestScore",
    "MemoryReport",
    "MinCount",
    "Schema",
    "ScoreDecay",
    "ShardedEmbedding",
    "SparseBatch",
    "StaticHashMap",
    "clip_grad_norm_",
    "datasets",
    "evaluate",
    "export_by_score",
    "fit",
    "freeze",
    "launch",
    "load",
    "metrics",
    "models",
    "ops",
    "optim",
    "plan_memory",
    "read",
    "save",
    "save_delta",
    "shard",
    "slot_importance",
    "stage",
    "tier",
    "to_keys",
]

_compat.install()


def __getattr__(name: str) -> Any:
    if name in ("bench", "lab"):  # imported on first use: `lab` needs Jupyter's packages
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
