"""Writing checkpoints, a segment at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embkit_kernels.layout import dtype_name

from .._guards import uninterrupted
from .._module import dense_only
from .._storage.store import Store
from ..optim import _SparseOptimizer
from . import folder as files
from .folder import MANIFEST, Content, Segment, Writer, locked, read_manifest
from .parts import Table, as_folder, describe_optimizer, tables_of, unwrapped
from .tree import Encoder


def _read(table: Table, rows: Tensor) -> dict[str, Tensor]:
    store = table.module._store
    return store.read(rows) | {name: store.index.read(c, rows) for name, c in table.state.items()}


def _no_rows(table: Table) -> dict[str, Tensor]:
    return _read(table, torch.empty(0, dtype=torch.int32, device=table.module.device))


def _fields(table: Table) -> dict[str, Any]:
    fields = _no_rows(table).items()
    return {
        k: {"width": v.shape[1], "dtype": dtype_name(v.dtype)} for k, v in fields if k != "keys"
    }


def _segments(writer: Writer, table: Table, delta: bool) -> Iterator[Segment]:
    store = table.module._store
    row_bytes = sum(
        part.element_size() * part.shape[1:].numel() for part in _no_rows(table).values()
    )
    size = max(1, files.SEGMENT_BYTES // row_bytes)
    if not delta:
        chunks = store.chunks(table.space, size)
    else:
        chunks = store.index.chunks(table.space, size, unless=store.changes.current)
        erased = torch.cat([_no_rows(table)["keys"].cpu(), *store.changes.erased[table.space]])
        for keys in erased.unique().split(files.SEGMENT_BYTES // 8) if len(erased) else ():
            yield writer.add({"keys": keys}) | {"holds": "erased"}
    for rows in filter(len, chunks):
        yield writer.add(_read(table, rows)) | {"holds": "rows"}


def _check_delta(
    folder: Path, previous: Content, tables: dict[str, Table], described: list[Any]
) -> None:
    for name in sorted({*tables, *previous["tables"]}):
        table = tables.get(name)
        store = table and table.module._store
        if not (
            table
            and isinstance(store, Store)
            and store.changes
            and store.changes.follows(table.space, previous["id"], table.columns().values())
            and _fields(table) == previous["tables"].get(name, {}).get("fields")
        ):
            raise ValueError(
                f"table {name!r} does not continue the checkpoint in {folder}. A delta needs the "
                "training tables and optimisers that were last saved to it or loaded from it, "
                "with the same dtypes; use save()"
            )
    if described != previous["optimizers"]:
        names = [each["class"] for each in previous["optimizers"]]
        raise ValueError(
            f"a delta to {folder} needs the same optimisers as before, {names}; use save()"
        )
    for saved in previous["tables"].values():
        for segment in saved["segments"]:
            files.check_size(folder, segment)  # a delta on a broken chain could never be loaded


def _optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if not isinstance(optimizer, _SparseOptimizer):
        return optimizer.state_dict()
    steps = [member.steps for member in optimizer._members]
    return torch.optim.Optimizer.state_dict(optimizer) | {"steps": steps}


@uninterrupted
def _commit(writer: Writer, content: Content, tables: dict[str, Table]) -> None:
    writer.commit(content)
    for table in tables.values():
        table.settle(writer.id)


def _save(
    path: Any, module: nn.Module, optimizers: Sequence[Any], delta: bool, metadata: Any = None
) -> None:
    folder, module = as_folder(path), unwrapped(module)
    try:
        metadata = json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be what JSON can hold: {error}") from None
    tables = tables_of(module, optimizers)
    covering = [describe_optimizer(each, tables) for each in optimizers]
    if not delta and not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        files.sync(folder.parent)
    with locked(folder, writing=True):
        previous = read_manifest(folder) if delta or (folder / MANIFEST).exists() else None
        if delta and previous:
            _check_delta(folder, previous, tables, covering)
        with Writer(folder, previous) as writer:
            with dense_only():
                state = {
                    "module": module.state_dict(),
                    "optimizers": [*map(_optimizer_state, optimizers)],
                }
            state["versions"] = getattr(state["module"], "_metadata", {})
            encoder, described = Encoder(writer), {}
            tree = encoder.encode(state, "state")
            encoder.flush()
            for name, table in tables.items():
                store = table.module._store
                earlier = previous["tables"][name]["segments"] if delta and previous else []
                described[name] = {
                    "seed": store.seeds[table.space] if isinstance(store, Store) else None,
                    "keys": store.size(table.space),
                    "fields": _fields(table),
                    "segments": [*earlier, *_segments(writer, table, delta)],
                }
            content = {
                "optimizers": covering,
                "dense": {"state": tree, "segments": encoder.segments},
                "tables": described,
                "metadata": previous["metadata"] if delta and previous else metadata,
            }
            _commit(writer, content, tables)


def save(
    path: str | os.PathLike[str],
    module: nn.Module,
    *optimizers: torch.optim.Optimizer,
    metadata: Any = None,
) -> None:
    """Write a module's tables and dense state, and its optimisers, to a folder.

    The folder's earlier checkpoint and its deltas are replaced only once this one is safely on
    disk, so a crash or a full disk leaves that one loadable. Other files are left alone.
    Pending gradients are not saved. `metadata` is any JSON value, which `load` returns.
    """
    _save(path, module, optimizers, delta=False, metadata=metadata)


def save_delta(
    path: str | os.PathLike[str], module: nn.Module, *optimizers: torch.optim.Optimizer
) -> None:
    """Add the rows changed and the keys erased since this module last saved to or loaded `path`.

    Pass the same optimisers as then. Dense state is written whole.
    """
    _save(path, module, optimizers, delta=True)
