"""Bringing a frozen copy up to date with the checkpoint that it came from."""

import copy
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from .._frozen.refreshed import Change, refreshed
from .._frozen.store import Fields, FrozenStore
from .._nn.module import holds_tables_still, unwrapped
from .._storage.features.changes import Save
from . import dense
from .folder import Reader, check_files
from .lock import locked
from .manifest import Content, Manifests, UnknownFormatError, merged, save_of
from .matching import whole_match
from .names import with_plain_tables
from .parts import Table, as_folder, tables_of
from .segments import change_for_frozen, for_frozen

M = TypeVar("M", bound=nn.Module)


def frozen_tables_of(module: nn.Module) -> dict[str, Table]:
    tables = tables_of(module, ())
    if not tables:
        raise ValueError(f"frozen, a {type(module).__name__}, holds no embkit table")
    for name, table in tables.items():
        if not isinstance(table.store, FrozenStore):
            raise ValueError(f"table {name!r} is a training table; expected what freeze() gives")
    return tables


def _held_save(manifests: Manifests, tables: dict[str, Table]) -> Save | None:
    """The save of this folder that all the tables hold, if there is one."""
    stores: list[Any] = [(table.store, table.table_id) for table in tables.values()]
    base = manifests.base_if_any()
    for held in set.intersection(*(set(store.saves(table_id)) for store, table_id in stores)):
        numbers = manifests.delta_numbers(held.base)
        # A replica may have been sent the deltas alone.
        if not (base["id"] == held.base if base else numbers):
            continue
        # After a rollback, another delta may have taken the number.
        if held.number not in numbers or manifests.delta(held.base, held.number)["id"] == held.id:
            return held
    return None


def _whole_saves(manifests: Manifests, tables: dict[str, Table]) -> Iterator[Content]:
    """Those that follow the tables' own save, or else all. Raises at one that is not whole."""
    held = _held_save(manifests, tables)
    names = None
    if held is None:
        check_files(manifests.folder, base := manifests.base())
        yield base
        held = save_of(base)
        names = base["tables"]
    newest = max(manifests.delta_numbers(held.base), default=0)
    if newest < held.number:
        raise ValueError(
            f"the copy holds delta {held.number}, but {manifests.folder} ends at {newest}. "
            "To go back, use load()"
        )
    for _ in range(held.number, newest):
        delta = manifests.delta_after(held, names)
        check_files(manifests.folder, delta)
        yield delta
        held = save_of(delta)
        names = delta["tables"]


def _new_stores(
    reader: Reader, content: Content, tables: dict[str, Table], has_base: bool
) -> dict[FrozenStore, FrozenStore]:
    whole: dict[Any, dict[int, Fields]] = defaultdict(dict)
    changes: dict[Any, dict[int, Change]] = defaultdict(dict)
    for name, table in tables.items():
        store: Any = table.store
        saved = content["tables"][name]
        if has_base:
            whole[store][table.table_id] = for_frozen(reader, name, store, saved)
        else:
            changes[store][table.table_id] = change_for_frozen(reader, name, store, saved)
    stores = {store: refreshed(store, own) for store, own in changes.items()}
    for store, rows in whole.items():
        stores[store] = store.sharing_rows()
        stores[store].adopt(store.replaced(rows))
    for table in tables.values():
        stores[table.store].note_saves(table.table_id, [save_of(content)])
    return stores


def _updated(module: M, folder: Path, tables: dict[str, Table], saves: list[Content]) -> M:
    content = with_plain_tables(merged(saves), tables)
    whole_match(folder, content, tables, ())
    reader = Reader(folder)
    weights = dense.read_dense(reader, content, module, {}, None)
    stores = _new_stores(reader, content, tables, has_base=save_of(saves[0]).number == 0)
    # deepcopy takes the new stores for copies that it has already made.
    result = copy.deepcopy(module, {id(old): new for old, new in stores.items()})
    dense.load_all_or_none([result], weights)
    return result


@holds_tables_still
def _refresh(module: M, folder: Path) -> tuple[M, Exception | None]:
    """Gives the newest whole version, and what is wrong with the one after it."""
    tables = frozen_tables_of(module)
    manifests = Manifests(folder)
    saves: list[Content] = []
    flaw = None
    with locked(folder, writing=False), torch.inference_mode(False):
        try:
            for save in _whole_saves(manifests, tables):
                saves.append(save)
        except (FileNotFoundError, ValueError) as error:
            if isinstance(error, UnknownFormatError) or not any(folder.glob("embkit*.json")):
                raise
            flaw = error
        return _updated(module, folder, tables, saves) if saves else module, flaw


def refresh(frozen: M, path: str | os.PathLike[str]) -> M:
    """A new frozen copy, which has the deltas of a checkpoint that `frozen` lacks.

    `frozen` is left as it is, so other threads may go on using it. The two share their rows, and
    the time goes with the keys changed since the table was built, until they are so many that it
    is built anew. If nothing is new, `frozen` itself is returned. If it did not come from this
    base, the whole checkpoint is read.

    A save whose files are missing or damaged, as while they are being copied, is not applied:
    the result is the version before it, and a warning names the file.

    Args:
        frozen: what `freeze`, `load_frozen` or `refresh` gave. Its dtype and `min_count` are kept.
        path: the checkpoint's folder.
    """
    module: Any = unwrapped(frozen)
    result, flaw = _refresh(module, as_folder(path))
    if flaw is not None:
        warnings.warn(f"refresh stopped at the last save that is whole: {flaw}", stacklevel=2)
    return frozen if result is module else result
