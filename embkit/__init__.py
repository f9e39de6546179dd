"""Collision-free hash embeddings for click-through-rate models in PyTorch."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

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
    "EmbeddingBag",
    "HashEmbedding",
    "HashEmbeddingBag",
    "HashEmbeddingBagCollection",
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
    "default_optimizers",
    "evaluate",
    "export_by_score",
    "fit",
    "freeze",
    "from_torchrec",
    "launch",
    "load",
    "load_frozen",
    "load_model",
    "metrics",
    "models",
    "ops",
    "optim",
    "plan_memory",
    "predict",
    "read",
    "refresh",
    "save",
    "save_delta",
    "save_frozen",
    "save_model",
    "shard",
    "slot_importance",
    "stage",
    "tier",
    "to_keys",
]


def _only_showing_help() -> bool:
    """Whether this process is the `embkit` command, and was asked for its help."""
    program, *arguments = sys.argv or [""]
    if program == "-m":  # Python is still finding the module, whose name is before the arguments.
        program = sys.orig_argv[-len(sys.argv) :][0].removeprefix("-m")
    is_the_command = os.path.basename(program) in ("embkit", "embkit.exe")
    return is_the_command and (not arguments or "--help" in arguments)


# Loading a stored program or an old pickle relies on what these imports register, so they are put
# off only for the command's help, which would wait seconds for torch. A reload never puts them off.
_deferred: bool = "_deferred" not in globals() and _only_showing_help()
if TYPE_CHECKING or not _deferred:
    from . import _compat, datasets, metrics, models, ops, optim
    from ._base.batch import Batch, SparseBatch
    from ._base.keys import to_keys
    from ._checkpoint.exporting import export_by_score
    from ._checkpoint.loading import load
    from ._checkpoint.mapping import load_frozen, save_frozen
    from ._checkpoint.refreshing import refresh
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
    from ._nn.collection import HashEmbeddingBagCollection
    from ._nn.cvm import CVM
    from ._nn.embedding import HashEmbedding
    from ._nn.hashmap import HashMap
    from ._nn.torch_bag import EmbeddingBag
    from ._nn.torchrec import from_torchrec
    from ._storage.eviction.lfu import LFU
    from ._storage.eviction.lowest_score import LowestScore
    from ._storage.eviction.lru import LRU
    from ._storage.eviction.score_decay import ScoreDecay
    from ._storage.eviction.ttl import TTL
    from ._storage.features.admission import MinCount
    from ._storage.features.ctr_rows import CTRRows
    from ._storage.report import MemoryReport
    from ._training.evaluation import evaluate, predict
    from ._training.importance import slot_importance
    from ._training.loop import default_optimizers, fit
    from ._training.planner import plan_memory
    from ._training.saved_model import load_model, save_model
    from ._training.tiering import stage, tier
    from .optim._clip import clip_grad_norm_

    _compat.install()


def __getattr__(name: str) -> Any:
    # `bench` and `lab` are always imported on first use: `lab` needs Jupyter's packages. The rest
    # may be wanted by a half-imported module of ours, from which a reload could not import.
    if name in ("bench", "lab", "datasets", "metrics", "models", "ops", "optim"):
        return importlib.import_module(f"{__name__}.{name}")
    if _deferred and name in __all__:
        return getattr(importlib.reload(sys.modules[__name__]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
