"""PaddleBox's lossy export: a checkpoint of the keys that are worth serving."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._nn.module import ranks_of, unwrapped
from .._storage.store import Store
from . import folder as files
from .folder import Content, Writer
from .loading import segments_of
from .parts import Table, as_folder, tables_of
from .saving import as_json, commit, fields_of, writing, written

_FIELDS = ("vectors", "counts")


def _fields(table: Table) -> dict[str, Any]:
    return {name: spec for name, spec in fields_of(table).items() if name in _FIELDS}


def _number(save_id: str) -> int:
    return int(save_id[-15:], 16)


def _exported_keys(folder: Path, saved: Content | None, table: Table) -> Tensor:
    keys = torch.empty(0, dtype=torch.int64, device="cpu")
    for erases, fields in segments_of(folder, saved, table.shards) if saved else ():
        keys = (
            keys[~torch.isin(keys, fields["keys"])] if erases else torch.cat([keys, fields["keys"]])
        )
    return keys.unique()


def _share(writer: Writer, table: Table, before: Tensor, delta: bool, done: list[Any]) -> Content:
    store = table.module._store
    index = table.module._store.index
    stays = (index.find(index.ids(before.to(index.device), table.table_id)) >= 0).cpu()
    segments = [] if stays.all() else [writer.add({"keys": before[~stays]}) | {"holds": "erased"}]
    keys = [before[stays]]
    for rows in store.chunks(table.table_id, max(1, files.SEGMENT_BYTES // (8 * store.dim + 32))):
        if len(rows := store.eviction.exported(rows, delta) if store.eviction else rows):
            fields = {n: v for n, v in store.read(rows).items() if n in ("keys", *_FIELDS)}
            segments.append(writer.add(fields) | {"holds": "rows"})
            keys.append(fields["keys"].cpu())
            done.append((store, rows))
    count = len(torch.cat(keys).unique())
    return {"seed": None, "keys": count, "fields": _fields(table), "segments": segments}


def export_by_score(
    path: str | os.PathLike[str], module: nn.Module, *, delta: bool = False, metadata: Any = None
) -> None:
    """Write a checkpoint for serving, with only the keys that pass their table's `ScoreDecay`.

    It holds vectors, counters and dense state, and `load` reads it, usually into a frozen model.
    Tables with no `ScoreDecay` are written whole. It is as safe as `save`, and as collective.

    Args:
        path: a folder. One that holds a full checkpoint is refused.
        module: a training table, or any module that holds some.
        delta: add to the folder's export the keys that have gained enough score since they were
            last written, and the deletions. Smaller changes wait, so the result is approximate.
        metadata: as for `save`. A delta keeps the earlier one by default.
    """
    module = unwrapped(module)
    ranks = ranks_of(module)
    done = list[Any]()
    with ranks.raise_together():
        metadata = as_json(metadata)
        tables = tables_of(module, ())
        stores = [table.module._store for table in tables.values()]
        if not all(isinstance(store, Store) for store in stores):
            raise ValueError("module has a frozen table; expected training tables")
        scored = [
            (t.module._store.eviction, t.table_id)
            for t in tables.values()
            if "delta_score" in t.columns()
        ]
        if not scored:
            raise ValueError("module has no table with evict=ScoreDecay(), so no score; use save()")

    def check(folder: Path, previous: Content) -> None:
        if not previous.get("export"):
            raise ValueError(f"{folder} holds a full checkpoint, which an export must not replace")
        found = {name: saved["fields"] for name, saved in previous["tables"].items()}
        if delta and found != {name: _fields(table) for name, table in tables.items()}:
            raise ValueError(f"the export in {folder} has other tables; use delta=False")
        if delta and any(
            each.exports[table_id] != _number(previous["id"]) for each, table_id in scored
        ):
            raise ValueError(
                f"the export in {folder} is not the one that this module wrote last, which its "
                "scores count from; use delta=False"
            )

    def share(name: str, table: Table) -> Content:
        saved = writer.previous["tables"][name] if delta and writer.previous else None
        return _share(writer, table, _exported_keys(as_folder(path), saved, table), delta, done)

    def reset() -> None:
        for each, table_id in scored:
            each.exports[table_id] = _number(writer.id)
        for store, rows in done:
            if "delta_score" in store.columns:
                store.index.clear([store.columns["delta_score"]], rows)
                store.touch(rows)

    with writing(path, ranks, delta, check) as writer:
        if delta and writer.previous and metadata is None:
            metadata = writer.previous["metadata"]
        content = written(writer, ranks, module, (), tables, share, delta)
        commit(writer, ranks, content | {"metadata": metadata, "export": True}, reset)
