"""PaddleBox's lossy export: a checkpoint of the keys that are worth serving."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._nn.module import holds_tables_still, unwrapped
from .._storage.eviction.base import Eviction
from .._storage.eviction.score_decay import ScoreDecay
from .._storage.store import Store
from . import dense
from . import folder as files
from .folder import Reader, Writer
from .manifest import Content
from .parts import Table, as_folder, tables_of
from .saving import as_json, commit, fields_of, write_parts, writing
from .segments import segments_of

_FIELDS = ("vectors", "counts")


def _fields(table: Table) -> dict[str, Any]:
    return {name: spec for name, spec in fields_of(table).items() if name in _FIELDS}


def _as_integer(save_id: str) -> int:
    """Enough of a save's id to recognise it, in the form that a policy can keep."""
    return int(save_id[-15:], 16)


def _scoring(store: Store) -> tuple[Eviction, ScoreDecay] | None:
    eviction = store.feature(Eviction)
    if eviction is None or not isinstance(eviction.policy, ScoreDecay):
        return None
    return eviction, eviction.policy


def _exported_keys(folder: Path, name: str, saved: Content, table: Table) -> Tensor:
    """The keys that an export holds, of those that belong to this rank."""
    keys = torch.empty(0, dtype=torch.int64, device="cpu")
    for erases, fields in segments_of(Reader(folder), name, saved, table):
        if erases:
            keys = keys[~torch.isin(keys, fields["keys"])]
        else:
            keys = torch.cat([keys, fields["keys"]])
    return keys.unique()


def _write_table(
    writer: Writer, table: Table, keys_before: Tensor, delta: bool
) -> tuple[Content, list[Tensor]]:
    """Write this rank's deletions and worthy rows. Gives their description, and those rows."""
    store = table.store
    assert isinstance(store, Store)
    index = store.index
    segments = []
    scoring = _scoring(store)
    rows_before = index.find(index.ids(keys_before.to(index.device), table.table_id))
    stays = rows_before >= 0
    if scoring:  # A key that was erased and came back is no longer the one that was exported.
        stays = scoring[0].columns["exported"].read(rows_before).view(-1) > 0
    stays = stays.cpu()
    if not stays.all():
        segments.append(writer.add({"keys": keys_before[~stays]}) | {"holds": "erased"})
    keys = [keys_before[stays]]
    written_rows = []
    for rows in store.chunks(table.table_id, max(1, files.SEGMENT_BYTES // (8 * store.dim + 32))):
        if scoring:
            eviction, policy = scoring
            rows = policy._worth_exporting(eviction, rows, delta)
        if len(rows):
            fields = {n: v for n, v in store.read(rows).items() if n in ("keys", *_FIELDS)}
            segments.append(writer.add(fields) | {"holds": "rows"})
            keys.append(fields["keys"].cpu())
            written_rows.append(rows)
    count = len(torch.cat(keys).unique())
    content = {"seed": None, "keys": count, "fields": _fields(table), "segments": segments}
    return content, written_rows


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
    _export(unwrapped(module), path, delta, metadata)


@holds_tables_still
def _export(module: nn.Module, path: Any, delta: bool, metadata: Any) -> None:
    ranks = dense.ranks_for_checkpoint(module)
    with ranks.raise_together():
        metadata = as_json(metadata)
        tables = tables_of(module, ())
        scored: dict[str, tuple[Store, Eviction]] = {}
        for name, table in tables.items():
            if not isinstance(table.store, Store):
                raise ValueError("module has a frozen table; expected training tables")
            if scoring := _scoring(table.store):
                scored[name] = (table.store, scoring[0])
        if not scored:
            raise ValueError("module has no table with evict=ScoreDecay(), so no score; use save()")
    dense_state = dense.gathered(module, (), ranks)
    written_rows: dict[str, list[Tensor]] = {}

    def check(folder: Path, previous: Content) -> None:
        if not previous.get("export"):
            raise ValueError(f"{folder} holds a full checkpoint, which an export must not replace")
        if not delta:
            return
        found = {name: saved["fields"] for name, saved in previous["tables"].items()}
        if found != {name: _fields(table) for name, table in tables.items()}:
            raise ValueError(f"the export in {folder} has other tables; use delta=False")
        for name, (_, eviction) in scored.items():
            if eviction.scalars["export"][tables[name].table_id] != _as_integer(previous["id"]):
                raise ValueError(
                    f"the export in {folder} is not the one that this module wrote last, which "
                    "its scores count from; use delta=False"
                )

    def write_table(name: str, table: Table) -> Content:
        keys_before = torch.empty(0, dtype=torch.int64, device="cpu")
        if base:
            keys_before = _exported_keys(as_folder(path), name, base["tables"][name], table)
        content, written_rows[name] = _write_table(writer, table, keys_before, delta)
        return content

    def count_gains_from_here() -> None:
        for name, (store, eviction) in scored.items():
            eviction.scalars["export"][tables[name].table_id] = _as_integer(writer.id)
            for rows in written_rows.get(name, ()):
                eviction.columns["delta_score"].clear(rows)
                eviction.columns["exported"].fill(rows, 1)
                store.mark_changed(rows)

    with writing(path, ranks, tables, delta, check) as (writer, base):
        if base and metadata is None:
            metadata = base["metadata"]
        content = write_parts(writer, ranks, dense_state, tables, write_table)
        content |= {"optimizers": [], "metadata": metadata, "export": True}
        commit(writer, ranks, content, then=count_gains_from_here)
