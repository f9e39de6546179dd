"""Collision-free hash embeddings for click-through-rate models in PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import datasets, metrics, models, optim
from ._bag import HashEmbeddingBag
from ._batch import Batch, SparseBatch
from ._clip import clip_grad_norm_
from ._dataset import Dataset
from ._embedding import HashEmbedding
from ._hashmap import HashMap
from ._keys import to_keys
from ._training import evaluate, fit

if TYPE_CHECKING:
    from . import bench as bench
    from . import lab as lab

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Dataset",
    "HashEmbedding",
    "HashEmbeddingBag",
    "HashMap",
    "SparseBatch",
    "clip_grad_norm_",
    "datasets",
    "evaluate",
    "fit",
    "metrics",
    "models",
    "optim",
    "to_keys",
]


def __getattr__(name: str) -> Any:
    if name in ("bench", "lab"):  # imported on first use: `lab` needs Jupyter's packages
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
