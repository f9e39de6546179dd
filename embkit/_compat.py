"""What pickles call things, now and in earlier releases. No other file knows an old name.

Format 1 named each class by the private module that defined it. Format 2 calls `blank` with the
class's public name, so files can move freely. This file imports the rest of embkit only by name,
when it is called, so any layer may use it.
"""

import copyreg
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

FORMAT = 2
State = dict[str, Any]

# A state dict may hold these even if the table has no feature that reads them.
ALWAYS_ACCEPTED_FIELDS = ("steps", "export", "sketch", "waiting_keys", "waiting_counts")
# Columns that the first release did not save, and the value that its rows are to have in them.
LATER_COLUMNS = {"exported": 1}

# Classes that pickles hold but that have no public path: their lasting names, and today's homes.
_PRIVATE = {
    "Across": "embkit._data.dataset:Across",
    "Combined": "embkit.optim._combine:Combined",
    "FrozenEmbedding": "embkit._frozen.modules:FrozenEmbedding",
    "FrozenEmbeddingBag": "embkit._frozen.modules:FrozenEmbeddingBag",
    "FrozenStore": "embkit._frozen.store:FrozenStore",
    "FrozenTorchBag": "embkit._frozen.modules:FrozenTorchBag",
    "Ranks": "embkit._base.ranks:Ranks",
    "RawIds": "embkit._data.raw_ids:RawIds",
    "Samples": "embkit._data.samples:Samples",
    "Shards": "embkit._distributed.exchange:AllToAllShards",
    "Store": "embkit._storage.store:Store",
    "TableShards": "embkit._distributed.by_table:TableShards",
    "TorchRecBags": "embkit._nn.torchrec:TorchRecBags",
}
# The modules that format 1 names, and what it looks for in each. Those not listed have not moved.
_FORMAT_1_MODULES = {
    "_bag": ["HashEmbeddingBag"],
    "_batch": ["Batch", "SparseBatch"],
    "_clip": ["clip_grad_norm_"],
    "_ctr_rows": ["CTRRows"],
    "_cvm": ["CVM"],
    "_data.across": ["Across"],
    "_embedding": ["HashEmbedding"],
    "_hashmap": ["HashMap"],
    "_importance": ["slot_importance"],
    "_keys": ["to_keys"],
    "_launch": ["launch"],
    "_memory": ["MemoryReport"],
    "_planner": ["plan_memory"],
    "_policies": ["LFU", "LRU", "TTL", "MinCount", "ScoreDecay"],
    "_ranks": ["Ranks"],
    "_sharding": ["ShardedEmbedding", "shard"],
    "_storage.shards": ["Shards"],
    "_tiering": ["stage", "tier"],
    "_training": ["evaluate", "fit"],
}
# What these define is plain data, so `torch.load(weights_only=True)` may trust its old names.
_PLAIN_DATA = ("_batch", "_ctr_rows", "_cvm", "_memory", "_policies")
_PUBLIC_MODULES = ("embkit", "embkit.metrics", "embkit.models", "embkit.optim")

_classes: dict[str, type] = {}


def blank(name: str, *arguments: Any) -> Any:
    """An object for pickle to fill. Stored files name this function, so it must stay here."""
    if name not in _classes:
        raise ValueError(f"this pickle holds a {name}, which needs a newer embkit")
    kind: Any = _classes[name]
    return kind.__new__(kind, *arguments)


def _pickle_as(kind: type, name: str) -> None:
    def reduce(value: Any) -> Any:
        _, (_, *arguments), *rest = value.__reduce_ex__(2)
        return blank, (name, *arguments), *rest

    _classes[name] = kind
    copyreg.pickle(kind, reduce)  # This leaves a user's subclasses to name themselves.


def versioned(state: State) -> State:
    return {**state, "_format": FORMAT}


def check_format(state: State) -> None:
    if state.get("_format", 1) > FORMAT:
        raise ValueError(f"this pickle has format {state['_format']}; expected up to {FORMAT}")


def upgraded(state: State, from_format_1: Callable[[State], State]) -> State:
    """A pickled state as today's code would have it."""
    check_format(state)
    if "_format" not in state:
        return from_format_1(state)
    return {name: value for name, value in state.items() if name != "_format"}


def module_from_format_1(state: State) -> State:
    renamed = {
        "_space": "_table_id",
        "_spaces": "_table_ids",
        "_space_of": "_table_id_of",
        "_routes": "_layouts",
        "_ahead": "_prefetched",
    }
    return {renamed.get(name, name): value for name, value in state.items()}


def frozen_store_from_format_1(state: State) -> State:
    old = state["_buffers"].items()
    buffers = {"directory" if name == "spaces" else name: buffer for name, buffer in old}
    return state | {"_buffers": buffers, "_non_persistent_buffers_set": set(buffers)}


def store_from_format_1(state: State) -> State:
    """Its options were dicts of their fields, and early pickles lack some entries."""

    def made(name: str, fields: State) -> Any:
        return _classes[f"embkit.{name}"](**fields)

    options = {
        "names": state["names"],
        "dim": state["tables"][0]["vectors"].shape[1],
        "init": state["init"],
        "counters": state.get("counters", ()),
        "rows": state.get("rows") and made("CTRRows", state["rows"]),
        "admit": state.get("admit") and made(*state["admit"]),
        "evict": state.get("evict") and made(*state["evict"]),
        "mean_gradients": state.get("averages", False),
    }
    trainable = set(range(len(state["names"]))) - set(state["fixed"])
    return {"shards": None, "tier": None} | state | {"options": options, "trainable": trainable}


def _optimizer_from_format_1(kind: Any, tables: list[Any], defaults: State, state: State) -> Any:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(
        {"tables": tables, "defaults": defaults, "state_dict": state, "attributes": {}}
    )
    return optimizer


def install() -> None:
    """Register the names. `import embkit` calls this once all its modules are there."""
    for name, home in _PRIVATE.items():
        _pickle_as(pkgutil.resolve_name(home), name)
    for path in _PUBLIC_MODULES:
        for name in sys.modules[path].__all__:
            if isinstance(kind := getattr(sys.modules[path], name), type):
                _pickle_as(kind, f"{path}.{name}")
    # The safe loader still refuses to fill an object unless its class has been allowed.
    torch.serialization.add_safe_globals([blank])

    for old, names in _FORMAT_1_MODULES.items():
        module = sys.modules.setdefault(f"embkit.{old}", types.ModuleType(f"embkit.{old}"))
        for name in names:
            value = pkgutil.resolve_name(_PRIVATE.get(name, f"embkit:{name}"))
            setattr(module, name, value)
            if old in _PLAIN_DATA:
                torch.serialization.add_safe_globals([(value, f"embkit.{old}.{name}")])
    vars(sys.modules["embkit.optim"])["_unpickle"] = _optimizer_from_format_1
