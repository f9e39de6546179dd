"""Writing checkpoints, a segment at a time."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embkit_kernels.layout import dtype_name

from .. import _compat
from .._base.guards import uninterrupted
from .._base.ranks import Ranks
from .._nn.module import holds_tables_still, unwrapped
from .._storage.store import Store
from ..optim._combine import separated
from . import dense
from . import folder as files
from .folder import Writer
from .lock import locked
from .manifest import Content, Manifests, Segment, merged, save_of
from .names import with_plain_tables
from .parts import Table, as_folder, describe_optimizer, start_from, tables_of, track_changes
from .tree import Encoder


def _read(table: Table, rows: Tensor) -> dict[str, Tensor]:
    state = {name: column.read(rows) for name, column in table.state.items()}
    return table.store.read(rows) | state


def _stored_as(table: Table) -> dict[str, tuple[int, torch.dtype]]:
    """The width and dtype of each field but the keys."""
    if isinstance(table.store, Store):
        return {name: (column.width, column.dtype) for name, column in table.columns().items()}
    empty = table.store.read(torch.empty(0, dtype=torch.int32, device=table.module.device))
    return {name: (each.shape[1], each.dtype) for name, each in empty.items() if name != "keys"}


def fields_of(table: Table) -> dict[str, Any]:
    return {
        name: {"width": width, "dtype": dtype_name(dtype)}
        for name, (width, dtype) in _stored_as(table).items()
    }


def _write_segments(
    writer: Writer, table: Table, changed: dict[int, Tensor] | None
) -> Iterator[Segment]:
    """All of a table, or for a delta its erasures and its part of the store's `changed` rows."""
    store = table.store
    row_bytes = 8 + sum(width * dtype.itemsize for width, dtype in _stored_as(table).values())
    size = max(1, files.SEGMENT_BYTES // row_bytes)
    if changed is None:
        chunks = store.chunks(table.table_id, size)
    else:
        assert isinstance(store, Store)
        # Erasures come first, since a key may have come back since.
        if erased := track_changes(store).erased_keys(writer.save.base, table.table_id):
            for keys in torch.cat(erased).unique().split(files.SEGMENT_BYTES // 8):
                yield writer.add({"keys": keys}) | {"holds": "erased"}
        parts = changed[table.table_id].split(size) if table.table_id in changed else ()
        chunks = (rows.clone() for rows in parts)  # A copy is aligned, as kernels expect.
    for rows in chunks:
        if len(rows):
            yield writer.add(_read(table, rows)) | {"holds": "rows"}


def _has_fields(table: Table, saved: dict[str, Any]) -> bool:
    """Whether a table has these fields, and beyond them only what an earlier release lacked."""
    own = fields_of(table)
    later = _compat.LATER_COLUMNS.keys() - saved.keys()
    return {field: spec for field, spec in own.items() if field not in later} == saved


def _check_delta(
    folder: Path, previous: Content, tables: dict[str, Table], described: list[Any]
) -> None:
    for name in sorted({*tables, *previous["tables"]}):
        if not (
            name in tables
            and name in previous["tables"]
            and tables[name].continues(save_of(previous))
            and _has_fields(tables[name], previous["tables"][name]["fields"])
        ):
            raise ValueError(
                f"table {name!r} does not continue the checkpoint in {folder}. A delta needs the "
                "training tables and optimisers that its newest save came from or was loaded into, "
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


def _write_dense(writer: Writer, state: dense.State) -> Content:
    encoder = Encoder(writer.add)
    tree = encoder.encode(state, "state")
    encoder.flush()
    return {"state": tree, "segments": encoder.segments}


def _write_table(
    writer: Writer, table: Table, size: int, changed: dict[int, Tensor] | None
) -> Content:
    """Write this rank's rows of a table, and describe them."""
    store = table.store
    seed = None
    state = {}
    if isinstance(store, Store):
        seed = store.initializer.seeds[table.table_id]
        state = store.feature_state(table.table_id)
    label = (
        {"shard": table.shards.signature(table.table_id)} if table.shards and table.is_split else {}
    )
    return {
        "seed": seed,
        "keys": size,
        "fields": fields_of(table),
        "segments": [segment | label for segment in _write_segments(writer, table, changed)],
        "policy": [writer.add(state) | label] if state else [],
    }


@contextlib.contextmanager
def writing(
    path: Any,
    ranks: Ranks,
    tables: dict[str, Table],
    delta: bool,
    check: Callable[[Path, Content], None],
) -> Iterator[tuple[Writer, Content | None]]:
    """A save in progress on every rank, and the checkpoint that it adds to, if it is a delta.

    `check` may refuse the checkpoint that is there.
    """
    with contextlib.ExitStack() as stack:
        with ranks.raise_together():
            folder = as_folder(path)
            manifests = Manifests(folder)
            previous = None
            if ranks.rank == 0:
                if not delta and not folder.is_dir():
                    folder.mkdir(parents=True, exist_ok=True)
                    files.sync(folder.parent)
                stack.enter_context(locked(folder, writing=True))
                previous = merged(manifests.saves()) if delta else manifests.base_if_any()
        previous = ranks.all_gather_object(previous)[0]
        writer = Writer(manifests, previous, delta, ranks)
        with ranks.raise_together():
            if previous is not None:
                previous = with_plain_tables(previous, tables)
                check(folder, previous)
            if ranks.rank == 0:
                stack.enter_context(writer)
        with ranks.raise_together():
            writer.check_shared()
        yield writer, previous if delta else None


def write_parts(
    writer: Writer,
    ranks: Ranks,
    dense_state: dense.State | None,
    tables: dict[str, Table],
    write_table: Callable[[str, Table], Content],
) -> Content:
    """Write the segments, and give the manifest's content. Rank 0 writes what all ranks have."""
    with ranks.raise_together():
        dense_part = None if dense_state is None else _write_dense(writer, dense_state)
        own = {
            name: write_table(name, table)
            for name, table in tables.items()
            if ranks.rank == 0 or table.is_split
        }
    by_rank = ranks.all_gather_object(own)
    described = {}
    for name in tables:
        parts = [each[name] for each in by_rank if name in each]
        described[name] = parts[0] | {
            "keys": sum(part["keys"] for part in parts),
            "segments": [segment for part in parts for segment in part["segments"]],
            "policy": [segment for part in parts for segment in part.get("policy", ())],
        }
    return {"dense": dense_part, "tables": described}


@uninterrupted
def commit(writer: Writer, ranks: Ranks, content: Content, then: Callable[[], None]) -> None:
    """Put the manifest in place. Ctrl-C must not come between that and `then`."""
    with ranks.raise_together():
        if ranks.rank == 0:
            writer.commit(content)
    then()


@holds_tables_still
def write_checkpoint(
    module: nn.Module,
    path: Any,
    optimizers: Sequence[Any],
    delta: bool,
    metadata: Any = None,
    attachments: Mapping[str, Mapping[str, Tensor]] | None = None,
) -> None:
    """`attachments` are named sets of tensors, which are written with a base and outlive deltas."""
    optimizers = separated(optimizers)
    ranks = dense.ranks_for_checkpoint(module)
    with ranks.raise_together():
        metadata = as_json(metadata)
        tables = tables_of(module, optimizers)
        covering = [describe_optimizer(each, tables) for each in optimizers]
    ranks.check_same("the tables and optimisers", (list(tables), covering, delta))
    dense_state = dense.gathered(module, optimizers, ranks)

    def check(folder: Path, previous: Content) -> None:
        if delta:
            _check_delta(folder, previous, tables, covering)

    @functools.cache  # One scan serves all of a store's tables.
    def changed_rows(store: Store) -> dict[int, Tensor]:
        return track_changes(store).changed_rows(writer.save.base)

    @functools.cache
    def sizes(store: Store) -> list[int]:
        return store.index.sizes()

    def write_table(name: str, table: Table) -> Content:
        store = table.store
        if not delta:
            return _write_table(writer, table, store.size(table.table_id), None)
        assert isinstance(store, Store)
        return _write_table(writer, table, sizes(store)[table.table_id], changed_rows(store))

    with writing(path, ranks, tables, delta, check) as (writer, base):
        if base and metadata is None:
            metadata = base["metadata"]
        content = write_parts(writer, ranks, dense_state, tables, write_table)
        content |= {"optimizers": covering, "metadata": metadata}
        with ranks.raise_together():
            if attachments and ranks.rank == 0:
                content["attachments"] = {name: writer.add(v) for name, v in attachments.items()}
        then = functools.partial(start_from, writer.save, tables, writer.replaced)
        commit(writer, ranks, content, then)


def as_json(metadata: Any) -> Any:
    try:
        return json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be what JSON can hold: {error}") from None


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
    With sharded tables or `fully_shard`, this is collective, and the ranks share one folder.
    Other threads may read the tables meanwhile. One that would change them waits.
    """
    write_checkpoint(unwrapped(module), path, optimizers, delta=False, metadata=metadata)


def save_delta(
    path: str | os.PathLike[str],
    module: nn.Module,
    *optimizers: torch.optim.Optimizer,
    metadata: Any = None,
) -> None:
    """Add the rows changed and the keys erased since this module last saved to or loaded `path`.

    Pass the same optimisers as then. Dense state is written whole. A delta only adds files, so a
    replica needs just those. `metadata` is this delta's own; by default, the one before is kept.
    """
    write_checkpoint(unwrapped(module), path, optimizers, delta=True, metadata=metadata)
