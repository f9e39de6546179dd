"""A checkpoint that says which model it holds, and how that model's data is read."""

import dataclasses
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from embkit_kernels.layout import dtype_name

from .. import models
from .._base import checks as check
from .._checkpoint.folder import read_manifest
from .._checkpoint.loading import load
from .._checkpoint.parts import as_folder
from .._checkpoint.saving import save
from .._data.dataset import Dataset
from .._data.schema import Schema
from .._nn.cvm import CVM
from .._nn.module import unwrapped
from .._storage.eviction.lfu import LFU
from .._storage.eviction.lru import LRU
from .._storage.eviction.score_decay import ScoreDecay
from .._storage.eviction.ttl import TTL
from .._storage.features.admission import MinCount
from .._storage.features.ctr_rows import CTRRows
from .._storage.options import DTYPES

# A folder can name only these, so opening one runs no code of its own.
_MODELS = {name: getattr(models, name) for name in models.__all__}
_OPTIONS = {kind.__name__: kind for kind in (CVM, CTRRows, MinCount, LRU, LFU, TTL, ScoreDecay)}
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}
_TAKE_AN_OPTION = ("cvm", "rows", "admit", "evict")
# The first release's command recorded only `dim`, and trained with these.
_UNRECORDED = {"hidden": [128, 64], "cross_layers": 2, "rank": 32, "pooling": "sqrtn"}


def _plain(value: Any) -> Any:
    """An argument as JSON holds it. A function is a `TypeError`."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if type(value) in _OPTIONS.values():
        return {"name": type(value).__name__, **_plain(dataclasses.asdict(value))}
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    return [_plain(each) for each in value]


def _argument(name: str, plain: Any) -> Any:
    """The reverse of `_plain`."""
    if name == "dtype":
        return _DTYPES[plain]
    if name in _TAKE_AN_OPTION and plain is not None:
        return _OPTIONS[plain["name"]](**{key: plain[key] for key in plain.keys() - {"name"}})
    return plain


def _description(model: nn.Module) -> dict[str, Any]:
    """Its name and arguments; or, under "own", what only its maker can build again."""
    name = type(model).__name__
    arguments: Any = getattr(model, "_arguments", None)
    if _MODELS.get(name) is not type(model) or arguments is None:
        return {"name": name, "own": f"a {name} that embkit cannot build"}
    described = {"name": name}
    for argument, value in arguments.items():
        try:
            described[argument] = _plain(value)
        except TypeError:
            return {"name": name, "own": f"a {name} whose {argument} is code"}
    return described


def save_model(
    path: str | os.PathLike[str],
    model: nn.Module,
    schema: Schema | Dataset | None,
    *optimizers: torch.optim.Optimizer,
) -> None:
    """`save`, with what `load_model` and the command line need to use the model again.

    Args:
        path, model, optimizers: as for `save`. `save_delta` and `load` work on the folder too.
        schema: the one that the model was trained with, or the data set that has it.
    """
    own = schema.schema if isinstance(schema, Dataset) else schema
    if not isinstance(own, Schema | None):
        raise TypeError(f"schema must be a Schema or a Dataset, got {check.describe(own)}")
    metadata = {"model": _description(unwrapped(model)), "schema": own and own.to_dict()}
    save(path, model, *optimizers, metadata=metadata)


def recorded_in(folder: Path) -> tuple[dict[str, Any], Schema | None]:
    """The model's description, and the schema."""
    metadata = read_manifest(folder)["metadata"]
    if not isinstance(metadata, dict) or not {"model", "schema"} <= set(metadata):
        raise ValueError(
            f"{folder} has no schema; expected a checkpoint that embkit train or save_model wrote"
        )
    schema = None if metadata["schema"] is None else Schema.from_dict(metadata["schema"])
    return metadata["model"], schema


def rebuilt(folder: Path, device: torch.device | str | None) -> tuple[Any, Any]:
    """The folder's model, as yet untrained, and its schema."""
    described: Any
    described, schema = recorded_in(folder)
    if "own" in described:
        raise ValueError(
            f"{folder} holds {described['own']}; build it, and give it to load_model as model="
        )
    if "slots" not in described and schema is not None:
        inputs = {"slots": schema.slots, "num_dense": sum(schema.dense.values())}
        described = _UNRECORDED | inputs | described
    check.choice(f"the model in {folder}", described.get("name"), _MODELS)
    arguments = {key: _argument(key, value) for key, value in described.items() if key != "name"}
    # Its first values will be replaced, so drawing them must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        model = _MODELS[described["name"]](**arguments, device="cpu")
    return model.to(check.resolve_device(device)), schema


def load_model(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
) -> tuple[Any, Any]:
    """The model and the schema that `save_model` or `embkit train` saved, with all deltas.

    The model can be trained further, and is in eval mode.

    Args:
        path: the folder.
        model: one to load into. Only a built-in model whose arguments hold no function can do
            without, since a checkpoint holds no code.
        device: where to build the model.
    """
    folder = as_folder(path)
    if model is None:
        model, _ = rebuilt(folder, device)
    elif device is not None:
        raise ValueError("device is for a model that load_model builds; move your own with .to()")
    else:
        recorded_in(folder)
    assert model is not None
    schema = load(folder, model)["schema"]  # Another save may have come since the first look.
    return model.eval(), None if schema is None else Schema.from_dict(schema)
