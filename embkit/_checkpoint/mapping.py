"""Frozen models on disk in their own layout, so that they open at once and processes share them."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embkit_kernels.layout import DIRECTORY_WIDTH, MAX_ROWS, dtype_name, int8_row_bytes

from .._base import checks as check
from .._base.ranks import ALONE
from .._frozen.freeze import with_frozen_stores
from .._frozen.index import EMPTY_LINE, lines_fit
from .._frozen.modules import FrozenEmbedding, FrozenEmbeddingBag, FrozenTorchBag
from .._frozen.store import BUFFERS, DTYPES, FrozenStore
from .._nn.bag import HashEmbeddingBag
from .._nn.cvm import CVM
from .._nn.embedding import HashEmbedding
from .._nn.module import TableModule, holds_tables_still, remember_task, task_of, unwrapped
from .._nn.slots import Slotted
from .._nn.torch_bag import EmbeddingBag
from .._storage.features.changes import Save
from . import dense
from .forms import DENSE_STATE, FROZEN, check_form
from .frozen_file import FrozenReader, FrozenWriter
from .manifest import Content
from .names import plain_name
from .parts import Table, check_same_names, tables_of
from .refreshing import frozen_tables_of
from .tree import Encoder, decode


def _as_file(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path, got {type(path).__name__}")
    if Path(path).is_dir():
        raise IsADirectoryError(f"path is the folder {path}; a frozen model is one file")
    return Path(path)


def _arguments_of(module: nn.Module) -> Content | None:
    """For a lone table, how to make one like it."""
    if isinstance(module, FrozenEmbeddingBag):
        names = module._store.names
        arguments = {
            "slots": module.slots,
            "pooling": module._pooling,
            "shared": {slot: names[table_id] for slot, table_id in module._table_id_of.items()},
            "cvm": module._cvm and dataclasses.asdict(module._cvm),
        }
        return {"class": "HashEmbeddingBag", "arguments": arguments}
    if isinstance(module, FrozenTorchBag):
        arguments = {name: getattr(module, name) for name in module.OPTIONS}
        return {"class": "EmbeddingBag", "arguments": arguments}
    if isinstance(module, FrozenEmbedding):
        return {"class": "HashEmbedding", "arguments": {}}
    return None


def _lone_table(file: FrozenReader) -> nn.Module:
    """An empty table like the one that was saved. Its constructor checks what the file says."""
    described = file.content["module"]
    if described is None:
        raise ValueError(
            f"{file.path} holds a model, and no code; build one, and give it as module"
        )
    kinds = {kind.__name__: kind for kind in (HashEmbedding, HashEmbeddingBag, EmbeddingBag)}
    try:
        store = file.content["stores"][0]
        arguments = dict(described["arguments"], dim=store["dim"])
        if arguments.get("cvm") is not None:
            arguments["cvm"] = CVM(**arguments["cvm"])
        table = kinds[described["class"]](**arguments, seed=0, capacity=0, device="cpu")
        return table.to(getattr(torch, store["output"]))
    except (LookupError, TypeError, ValueError) as error:
        raise file.damaged(f"content.module cannot be built: {error!r}") from None


def _slots_of(module: nn.Module) -> dict[str, list[str]]:
    """Of each bag inside a model, whose dense layers have learnt their order."""
    bags = [(path, each) for path, each in module.named_modules() if isinstance(each, Slotted)]
    return {plain_name(module, path): list(bag.slots) for path, bag in bags if path}


def _write_store(writer: FrozenWriter, store: FrozenStore, tables: Iterable[Table]) -> Content:
    """A view of one table shares its bag's store, whose other tables must stay out of the file."""
    others = set(range(len(store.names))) - {t.table_id for t in tables if t.store is store}
    left_out = {table_id: store.no_rows() for table_id in others if store.size(table_id)}
    buffers = {name: getattr(store, name) for name in BUFFERS}
    if left_out or store.raw.patch:
        buffers = store.replaced(left_out)
    return {
        "dim": store.dim,
        "counters": list(store.counters),
        "min_count": store.min_count,
        "output": dtype_name(store.out_dtype),
        "tensors": writer.add(buffers),
    }


@holds_tables_still
def _save(module: nn.Module, path: Path) -> None:
    tables: dict[str, Any] = frozen_tables_of(module)
    stores = list(dict.fromkeys(table.store for table in tables.values()))
    writer = FrozenWriter()
    encoder = Encoder(writer.add)
    state = encoder.encode(dense.gathered(module, (), ALONE), "state")
    encoder.flush()
    content = {
        "module": json.loads(json.dumps(_arguments_of(module), default=lambda each: each.tolist())),
        "task": task_of(module),
        "slots": _slots_of(module),
        "dense": {"state": state, "segments": encoder.segments},
        "stores": [_write_store(writer, store, tables.values()) for store in stores],
        "tables": {
            name: {
                "store": stores.index(table.store),
                "line": table.table_id,
                "saves": [save._asdict() for save in table.store.saves(table.table_id)],
            }
            for name, table in tables.items()
        },
    }
    writer.write(path, content)


def save_frozen(path: str | os.PathLike[str], frozen: nn.Module) -> None:
    """Write a frozen table or model to one file, which `load_frozen` maps into memory.

    A file of that name is replaced by a new one and never written over, so processes that have
    mapped it go on undisturbed. The file remembers which save it holds, for `refresh`.
    """
    module = unwrapped(frozen)
    frozen_tables_of(module)
    path = _as_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _save(module, path)


def _mapped_buffers(file: FrozenReader, number: int, verify: bool) -> dict[str, Tensor]:
    """One store's. Whatever they hold, these checks keep every kernel within them."""
    saved = file.content["stores"][number]
    buffers = {
        name: file.tensor(name, saved["tensors"][name], verify or name == "directory")
        for name in BUFFERS
    }
    keys, pilots, directory, vectors, _ = buffers.values()
    width = int8_row_bytes(saved["dim"]) if vectors.dtype == torch.int8 else saved["dim"]
    num_rows = min(keys.numel(), MAX_ROWS)
    expected = {
        "keys": ([torch.int64], (num_rows,)),
        "pilots": ([torch.int16], (pilots.numel(),)),
        "directory": ([torch.int64], (directory.numel() // DIRECTORY_WIDTH, DIRECTORY_WIDTH)),
        "vectors": (DTYPES, (num_rows, width)),
        "counts": ([torch.int32], (num_rows, len(saved["counters"]))),
    }
    for name, (dtypes, shape) in expected.items():
        if buffers[name].dtype not in dtypes or buffers[name].shape != shape:
            raise file.damaged(f"{name} has another dtype or shape than its table needs")
    # Only the directory says where kernels read, so it is checked as a copy that cannot change.
    buffers["directory"] = directory.clone()
    if not lines_fit(buffers["directory"], len(keys), len(pilots)):
        raise file.damaged("its directory points outside its rows")
    return buffers


def _mapped_store(
    file: FrozenReader, like: TableModule, names: dict[int, str], verify: bool
) -> FrozenStore:
    """A store that stands in for a module's, whose tables have these names in the file."""
    tables = {table_id: file.content["tables"][name] for table_id, name in names.items()}
    numbers = {table["store"] for table in tables.values()}
    if len(numbers) > 1:
        raise ValueError(f"the tables {list(names.values())} are not of one bag in {file.path}")
    if (number := numbers.pop()) >= len(file.content["stores"]):
        raise file.damaged("a table's store is not among content.stores")
    saved = file.content["stores"][number]
    counters = tuple(saved["counters"])
    if saved["dim"] != like.dim or counters[: len(like.counters)] != like.counters:
        raise ValueError(
            f"table {names[min(names)]!r} in {file.path} has the dim {saved['dim']} and the "
            f"counters {counters}; expected {like.dim} and {like.counters}"
        )
    buffers = _mapped_buffers(file, number, verify)
    lines = buffers["directory"]
    if any(table["line"] >= len(lines) for table in tables.values()):
        raise file.damaged("a table's line is not in its directory")

    own_names = like._store.names
    output = like._store.out_dtype  # Its dense layers keep their dtype too.
    empty = buffers["vectors"].new_empty(0, device=like.device)
    store = FrozenStore(own_names, like.dim, counters, saved["min_count"], empty, output)
    # The module may have its tables in another order.
    buffers["directory"] = lines.new_tensor([EMPTY_LINE] * len(own_names))
    for table_id, table in tables.items():
        buffers["directory"][table_id] = lines[table["line"]]
        saves = [Save(*(each[field] for field in Save._fields)) for each in table["saves"]]
        store.note_saves(table_id, saves)
    store.adopt({name: buffer.to(like.device) for name, buffer in buffers.items()})
    return store


def _dense_weights(file: FrozenReader, module: nn.Module) -> dense.State:
    where = f"{file.path} is damaged: content.dense.state"
    pieces = {
        name: file.tensor("the dense state", entry, verify=True)  # It is read in any case.
        for segment in file.content["dense"]["segments"]
        for name, entry in segment.items()
    }
    saved = decode(file.content["dense"]["state"], pieces, where)
    check_form(saved, DENSE_STATE, where)
    return dense.fitted_weights(file.path, saved, module, None)


def load_frozen(
    path: str | os.PathLike[str], module: nn.Module | None = None, *, verify: bool = False
) -> Any:
    """The frozen table or model that `save_frozen` wrote, with its rows mapped from the file.

    Rows are read as lookups need them, and all processes that map one file share its memory.

    Args:
        path: the file.
        module: a model like the saved one, frozen or not, which is left as it is. The result is a
            frozen copy of it with the file's tables and weights. It keeps its device, and the
            dtype that it computes in. Only a lone table can do without.
        verify: read all rows now, and raise if they are damaged. Sizes are always checked.
    """
    check.choice("verify", verify, (False, True))
    with torch.inference_mode(False):
        file = FrozenReader(_as_file(path), FROZEN)
        module = _lone_table(file) if module is None else unwrapped(module)
        tables = tables_of(module, ())
        check_same_names(file.path, "tables", file.content["tables"], tables)
        weights = _dense_weights(file, module)
        if _slots_of(module) != file.content["slots"]:
            raise ValueError(
                f"module has the slots {_slots_of(module)}, but the model in {file.path} has "
                f"learnt the order {file.content['slots']}"
            )

        def store_for(like: TableModule, table_ids: set[int]) -> FrozenStore:
            own = {
                each.table_id: name for name, each in tables.items() if each.store is like._store
            }
            return _mapped_store(file, like, own, verify)

        frozen = with_frozen_stores(module, store_for)
        dense.load_all_or_none([frozen], [weights])
    remember_task(frozen, file.content["task"])
    return frozen
