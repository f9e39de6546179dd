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
from .._checkpoint.folder import Reader
from .._checkpoint.loading import load
from .._checkpoint.lock import locked
from .._checkpoint.manifest import Content, read_manifest
from .._checkpoint.parts import as_folder
from .._checkpoint.saving import write_checkpoint
from .._data.dataset import Dataset
from .._data.raw_ids import RawIds
from .._data.schema import Schema
from .._nn.cvm import CVM
from .._nn.module import remember_task, task_of, unwrapped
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


def _new(kind: Any, arguments: Mapping[str, Any]) -> Any:
    # Its first values will be replaced, so drawing them must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        return kind(**arguments, device="cpu")


def _has_other_layers(model: Any) -> bool:
    """Whether a user has swapped one, as a ReLU for a Tanh, which no state dict would show."""

    def layers(of: nn.Module) -> list[nn.Module]:
        children = (child for name, child in of.named_children() if name != "bag")
        return [each for child in children for each in child.modules() if not [*each.children()]]

    built = layers(_new(type(model), model._arguments | {"capacity": 1}))
    own = layers(model)
    return len(own) != len(built) or not all(map(isinstance, own, map(type, built)))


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
            return described | {"own": f"a {name} whose {argument} is code"}
    if _has_other_layers(model):
        described["own"] = f"a {name} whose layers were changed"
    return described


def _check_fit(described: dict[str, Any], schema: Schema) -> None:
    if lacking := [slot for slot in described.get("slots", ()) if slot not in schema.slots]:
        raise ValueError(f"schema lacks the model's slots {lacking}; it has {list(schema.slots)}")
    num_dense = sum(schema.dense.values())
    if described.get("num_dense", num_dense) != num_dense:
        raise ValueError(
            f"schema has {num_dense} dense features, but the model has {described['num_dense']}"
        )
    if schema.label and described.get("num_labels") not in (None, len(schema._label_names)):
        raise ValueError(
            f"schema has the label {schema.label!r}, but the model has {described['num_labels']}"
        )


def save_model(
    path: str | os.PathLike[str],
    model: nn.Module,
    schema: Schema | Dataset | None,
    *optimizers: torch.optim.Optimizer,
    keep_ids: bool = False,
) -> None:
    """`save`, with what `load_model` and the command line need to use the model again.

    Args:
        path, model, optimizers: as for `save`. `save_delta` and `load` work on the folder too.
        schema: the one that the model was trained with, or the data set that has it.
        keep_ids: whether to store the schema's raw ids, which may be private.
    """
    own = schema.schema if isinstance(schema, Dataset) else schema
    if not isinstance(own, Schema | None):
        raise TypeError(f"schema must be a Schema or a Dataset, got {check.describe(own)}")
    if keep_ids and not (own and own._ids.tables()):
        raise ValueError("keep_ids needs a schema that has raw ids; read with keep_ids=")
    model = unwrapped(model)
    described = _description(model)
    if own is not None:
        _check_fit(described, own)
    metadata = {"model": described, "schema": own and own.to_dict(), "task": task_of(model)}
    attachments = own._ids.packed() if own and keep_ids else None
    write_checkpoint(model, path, optimizers, False, metadata, attachments)


def _recorded(folder: Path, content: Content) -> tuple[Any, Any]:
    """From the base's content, since a delta may have metadata of its own."""
    metadata = content["metadata"]
    if not isinstance(metadata, dict) or not {"model", "schema"} <= set(metadata):
        raise ValueError(
            f"{folder} has no schema; expected a checkpoint that embkit train or save_model wrote"
        )
    if metadata["schema"] is None:
        return metadata["model"], None
    return metadata["model"], Schema.from_dict(metadata["schema"])


def schema_in(folder: Path) -> Any:
    """With its raw ids, if those were stored."""
    with locked(folder, writing=False), Reader(folder) as reader:
        content = read_manifest(folder, upto=0)
        _, schema = _recorded(folder, content)
        packed = {name: reader.read(each) for name, each in content.get("attachments", {}).items()}
    return dataclasses.replace(schema, _ids=RawIds.unpacked(packed)) if packed else schema


def rebuilt(folder: Path, device: torch.device | str | None) -> tuple[Any, Any]:
    """The folder's model, as yet untrained, and its schema."""
    described, schema = _recorded(folder, read_manifest(folder, upto=0))
    if "own" in described:
        raise ValueError(
            f"{folder} holds {described['own']}; build it, and give it to load_model as model="
        )
    if "slots" not in described and schema is not None:
        inputs = {"slots": schema.slots, "num_dense": sum(schema.dense.values())}
        described = _UNRECORDED | inputs | described
    check.choice(f"the model in {folder}", described.get("name"), _MODELS)
    arguments = {key: _argument(key, value) for key, value in described.items() if key != "name"}
    model = _new(_MODELS[described["name"]], arguments)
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
    if model is not None and device is not None:
        raise ValueError("device is for a model that load_model builds; move your own with .to()")
    with locked(folder, writing=False):  # so that the schema and the rows are of one save
        schema = schema_in(folder)
        loaded: Any = rebuilt(folder, device)[0] if model is None else model
        # Tables load by name, but the dense layers have learnt the slots' order.
        metadata = read_manifest(folder, upto=0)["metadata"]
        slots = metadata["model"].get("slots")
        own = (getattr(unwrapped(loaded), "_arguments", None) or {}).get("slots")
        if slots and own and slots != own:
            raise ValueError(f"the model in {folder} has the slots {slots}, not {own}")
        load(folder, loaded)
    remember_task(loaded, schema.task if schema else metadata.get("task", "binary"))
    return loaded.eval(), schema
