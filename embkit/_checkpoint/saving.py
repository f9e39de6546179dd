"""Writing checkpoints, a segment at a time."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embkit_kernels.layout import dtype_name

from .._base.guards import uninterrupted
from .._base.ranks import Ranks
from .._nn.module import dense_only, ranks_of, unwrapped
from .._storage.store import Store
from ..optim import _SparseOptimizer
from . import folder as files
from .folder import MANIFEST, Content, Segment, Writer, locked, read_manifest
from .parts import Table, as_folder, describe_optimizer, tables_of
from .tree import Encoder


def _read(table: Table, rows: Tensor) -> dict[str, Tensor]:
    store = table.module._store
    return store.read(rows) | {name: store.index.read(c, rows) for name, c in table.state.items()}


def _no_rows(table: Table) -> dict[str, Tensor]:
    return _read(table, torch.empty(0, dtype=torch.int32, device=table.module.device))


def fields_of(table: Table) -> dict[str, Any]:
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
        chunks = store.chunks(table.table_id, size)
    else:
        chunks = store.index.chunks(table.table_id, size, unless=store.changes.current)
        erased = torch.cat([_no_rows(table)["keys"].cpu(), *store.changes.erased[table.table_id]])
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
            and store.changes.follows(table.table_id, previous["id"], table.columns().values())
            and fields_of(table) == previous["tables"].get(name, {}).get("fields")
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


def _dense(writer: Writer, module: nn.Module, optimizers: Sequence[Any]) -> Content:
    with dense_only():
        state = {"module": module.state_dict(), "optimizers": [*map(_optimizer_state, optimizers)]}
    state["versions"] = getattr(state["module"], "_metadata", {})
    encoder = Encoder(writer)
    tree = encoder.encode(state, "state")
    encoder.flush()
    return {"state": tree, "segments": encoder.segments}


def _share(writer: Writer, table: Table, delta: bool) -> Content:
    """Write this rank's rows of a table, and describe them."""
    store = table.module._store
    policy = store.policy_state(table.table_id) if isinstance(store, Store) else {}
    label = {"shard": store.shards.signature} if table.is_split else {}
    return {
        "seed": store.seeds[table.table_id] if isinstance(store, Store) else None,
        "keys": store.size(table.table_id),
        "fields": fields_of(table),
        "segments": [segment | label for segment in _segments(writer, table, delta)],
        "policy": [writer.add(policy) | label] if policy else [],
    }


@contextlib.contextmanager
def writing(
    path: Any, ranks: Ranks, delta: bool, check: Callable[[Path, Content], None]
) -> Iterator[Writer]:
    """A save in progress on every rank. `check` may refuse the checkpoint that is there."""
    with contextlib.ExitStack() as stack:
        with ranks.raise_together():
            folder = as_folder(path)
            previous = None
            if ranks.rank == 0:
                if not delta and not folder.is_dir():
                    folder.mkdir(parents=True, exist_ok=True)
                    files.sync(folder.parent)
                stack.enter_context(locked(folder, writing=True))
                previous = read_manifest(folder) if delta or (folder / MANIFEST).exists() else None
        writer = Writer(folder, ranks.all_gather_object(previous)[0], ranks)
        with ranks.raise_together():
            if writer.previous is not None:
                check(folder, writer.previous)
            if ranks.rank == 0:
                stack.enter_context(writer)
        with ranks.raise_together():
            writer.check_shared()
        yield writer


def written(
    writer: Writer,
    ranks: Ranks,
    module: nn.Module,
    optimizers: Sequence[Any],
    tables: dict[str, Table],
    share: Callable[[str, Table], Content],
    delta: bool,
) -> Content:
    """Write the segments, and give the manifest's content. Rank 0 writes what all ranks have."""
    with ranks.raise_together():
        dense = _dense(writer, module, optimizers) if ranks.rank == 0 else None
        mine = {n: share(n, t) for n, t in tables.items() if ranks.rank == 0 or t.is_split}
    everyone = ranks.all_gather_object(mine)
    described = {}
    for name in tables:
        shares = [each[name] for each in everyone if name in each]
        earlier = [writer.previous["tables"][name]] if delta and writer.previous else []
        described[name] = shares[0] | {
            "keys": sum(each["keys"] for each in shares),
            "segments": [s for each in (*earlier, *shares) for s in each["segments"]],
            "policy": [s for each in shares for s in each.get("policy", ())],
        }
    covering = [describe_optimizer(each, tables) for each in optimizers]
    return {"optimizers": covering, "dense": dense, "tables": described}


@uninterrupted
def commit(writer: Writer, ranks: Ranks, content: Content, then: Callable[[], None]) -> None:
    with ranks.raise_together():
        if ranks.rank == 0:
            writer.commit(content)
    then()


def _save(
    path: Any, module: nn.Module, optimizers: Sequence[Any], delta: bool, metadata: Any = None
) -> None:
    module = unwrapped(module)
    ranks = ranks_of(module)
    with ranks.raise_together():
        metadata = as_json(metadata)
        tables = tables_of(module, optimizers)
        covering = [describe_optimizer(each, tables) for each in optimizers]
    ranks.check_same("the tables and optimisers", (list(tables), covering, delta))

    def check(folder: Path, previous: Content) -> None:
        if delta:
            _check_delta(folder, previous, tables, covering)

    def settle() -> None:
        for table in tables.values():
            table.settle(writer.id)

    with writing(path, ranks, delta, check) as writer:
        content = written(
            writer, ranks, module, optimizers, tables, lambda _, t: _share(writer, t, delta), delta
        )
        content["metadata"] = writer.previous["metadata"] if delta and writer.previous else metadata
        commit(writer, ranks, content, settle)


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
    With sharded tables this is collective: each rank writes its rows to the one shared folder.
    """
    _save(path, module, optimizers, delta=False, metadata=metadata)


def save_delta(
    path: str | os.PathLike[str], module: nn.Module, *optimizers: torch.optim.Optimizer
) -> None:
    """Add the rows changed and the keys erased since this module last saved to or loaded `path`.

    Pass the same optimisers as then. Dense state is written whole.
    """
    _save(path, module, optimizers, delta=True)
