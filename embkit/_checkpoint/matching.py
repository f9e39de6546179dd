"""Which of a checkpoint's tables and optimisers fit those that it is loaded into."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._nn.slots import Slotted
from .._storage.store import Store
from ..optim._base import SparseOptimizer
from .manifest import Content
from .parts import Table, check_same_names, describe_optimizer


class Match(NamedTuple):
    """What is to be loaded.

    Attributes:
        optimizers: by their place among those saved.
        skipped: the names of what will not be. None means that a misfit is an error.
    """

    tables: dict[str, Table]
    optimizers: dict[int, Any]
    skipped: list[str] | None


def _check_table_names(folder: Path, content: Content, tables: dict[str, Table]) -> None:
    new_slots = [
        table.store.names[table.table_id]
        for name, table in tables.items()
        if name not in content["tables"] and isinstance(table.module, Slotted)
    ]
    advice = ""
    if new_slots:
        advice = (
            ". If the model was trained without those columns, leave them out when reading, with "
            f"ignore={new_slots} or like= the schema that it was trained with"
        )
    check_same_names(folder, "tables", content["tables"], tables, advice)


def _check_table(folder: Path, name: str, table: Table, saved: Content) -> None:
    store = table.store
    widths = {field: spec["width"] for field, spec in saved["fields"].items()}
    needed = {"vectors": store.dim} | {field: each.width for field, each in table.state.items()}
    if "scales" in widths:
        needed["scales"] = 1
    # A frozen table may leave saved counters behind, but a training table may not.
    if store.counters or isinstance(store, Store):
        needed["counts"] = len(store.counters)
    if isinstance(store, Store):
        needed |= {field: each.width for field, each in store.columns.items() if field in widths}
        # What has no seed was frozen or exported, and never has this field.
        if saved["seed"] is not None:
            needed["has_vector"] = int("has_vector" in store.columns)
    for field, width in needed.items():
        if widths.get(field, 0) != width:
            raise ValueError(
                f"table {name!r} in {folder} has {field} of width {widths.get(field, 0)}; "
                f"expected {width}"
            )


def whole_match(
    folder: Path, content: Content, tables: dict[str, Table], optimizers: Sequence[Any]
) -> Match:
    _check_table_names(folder, content, tables)
    found = [each["class"] for each in content["optimizers"]]
    given = [type(optimizer).__name__ for optimizer in optimizers]
    if given and given != found:
        raise ValueError(f"{folder} has the optimisers {found}, not {given}")
    for name, table in tables.items():
        _check_table(folder, name, table, content["tables"][name])
    return Match(tables, dict(enumerate(optimizers)), skipped=None)


def check_covers(folder: Path, content: Content, match: Match) -> None:
    for place, optimizer in match.optimizers.items():
        covers = describe_optimizer(optimizer, match.tables)["covers"]
        if covers != content["optimizers"][place]["covers"]:
            raise ValueError(f"optimizers[{place}] covers other parameters than in {folder}")


def _fits(optimizer: Any, saved: Content, tables: dict[str, Table]) -> bool:
    """State by key fits a table at a time. A dense optimiser's fits whole, or not at all."""
    own = describe_optimizer(optimizer, tables)
    if isinstance(optimizer, SparseOptimizer):
        return own["class"] == saved["class"] and len(own["covers"]) == len(saved["covers"])
    return own == saved


def partial_match(
    folder: Path, content: Content, tables: dict[str, Table], optimizers: Sequence[Any]
) -> Match:
    pairs = enumerate(zip(optimizers, content["optimizers"], strict=False))
    fitting = {place: each for place, (each, saved) in pairs if _fits(each, saved, tables)}
    prefixes = tuple(f"optimizer{place}." for place in fitting)
    loaded = {}
    for name, saved in content["tables"].items():
        if name not in tables:
            continue
        state = {
            field: column
            for field, column in tables[name].state.items()
            if field.startswith(prefixes) and field in saved["fields"]
        }
        table = tables[name]._replace(state=state)
        try:
            _check_table(folder, name, table, saved)
        except ValueError:
            continue
        loaded[name] = table
    skipped = sorted({*tables, *content["tables"]} - loaded.keys())
    skipped += [f"optimizers[{place}]" for place in range(len(optimizers)) if place not in fitting]
    return Match(loaded, fitting, skipped)
