"""Reading a table's segments, for a training store or for a frozen one."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _compat
from .._frozen.refreshed import Change
from .._frozen.store import Fields, FrozenStore, decoded, encoded
from .._storage import saved as storage
from .._storage.features.ctr_rows import EarnedVectors
from .._storage.partition import own_rows
from .._storage.store import Store
from .folder import Reader
from .manifest import Content, Segment
from .parts import Table

_FEW_ROWS = 4096  # So many are held unfolded where the number of keys is not known.


def _relevant(segments: Sequence[Segment], table: Table | None) -> Iterator[Segment]:
    """Leaves out what other ranks wrote, if keys were split as they are now."""
    own = table.shards.signature(table.table_id) if table and table.shards else None
    for segment in segments:
        rank, *split = segment.get("shard", [0])
        if own is None or split != own[1:] or rank == own[0]:
            yield segment


def _checked_keys(where: str, fields: Fields, widths: dict[str, int]) -> Tensor:
    """A segment's keys, if it has the fields that the manifest lists, and no others."""
    # A delta may add to segments of an earlier release, which had fewer columns.
    absent = _compat.LATER_COLUMNS.keys() - fields.keys()
    widths = {field: width for field, width in widths.items() if field not in absent}
    if fields.keys() != {"keys", *widths}:
        raise ValueError(
            f"{where}the fields are {sorted(fields)}, but the manifest says that it holds "
            f"{sorted(['keys', *widths])}"
        )
    try:
        return storage.checked_rows(where, fields, widths, distinct=False)
    except TypeError as error:  # It is the file that is wrong, and not an argument.
        raise ValueError(error) from None


def segments_of(
    reader: Reader, name: str, saved: Content, table: Table | None = None, keep: bool = False
) -> Iterator[tuple[bool, Fields]]:
    """In order, whether each segment erases, and those of its checked rows that belong here."""
    row_widths = {field: spec["width"] for field, spec in saved["fields"].items()}
    segments = list(_relevant(saved["segments"], table))
    num_rows = 0
    for segment in segments:
        fields = reader.read(segment, keep)
        erases = segment["holds"] == "erased"
        where = f"in {reader.folder / segment['file']}, "
        fields["keys"] = _checked_keys(where, fields, {} if erases else row_widths)
        num_rows += 0 if erases else len(fields["keys"])
        own = own_rows(table.shards, table.table_id, fields) if table else slice(None)
        yield erases, {field: values[own] for field, values in fields.items()}
    if len(segments) == len(saved["segments"]) and num_rows < saved["keys"]:
        raise ValueError(
            f"table {name!r} in {reader.folder} has {saved['keys']:,} keys, but its segments hold "
            f"only {num_rows:,}"
        )


class _FeatureStates:
    """Each rank's saved state. It is read anew at every pass, since a sketch can be large."""

    def __init__(self, reader: Reader, saved: Content, table: Table) -> None:
        self._reader = reader
        self._segments = list(_relevant(saved.get("policy", ()), table))

    def __iter__(self) -> Iterator[Fields]:
        return (self._reader.read(segment, keep=True) for segment in self._segments)


def for_training(reader: Reader, name: str, table: Table, saved: Content) -> storage.SavedTable:
    store = table.store
    assert isinstance(store, Store)
    earned = store.feature(EarnedVectors)

    def segments() -> Iterator[storage.Segment]:
        for erases, fields in segments_of(reader, name, saved, table, keep=True):
            if erases:
                yield storage.Segment(fields["keys"], None)
                continue
            if earned and "has_vector" not in fields:
                fields["has_vector"] = earned.inferred(decoded(fields))
            fields |= encoded(name, fields, store.vectors.dtype)
            columns = table.columns().items()
            values = {column: fields[field] for field, column in columns if field in fields}
            yield storage.Segment(fields["keys"], values)
        if store.shards is not None:
            store.shards.check_complete(saved["keys"], is_whole_table=True)

    states = _FeatureStates(reader, saved, table)
    return storage.SavedTable(segments, saved["keys"], saved["seed"], states)


def _folded(parts: list[tuple[bool, Fields]]) -> Fields:
    """The rows that are left by segments, in order, each of which may erase. This empties them."""
    mentioned = torch.cat([fields["keys"] for _, fields in parts])
    has_row = torch.cat(
        [torch.full_like(fields["keys"], not erases, dtype=torch.bool) for erases, fields in parts]
    )
    row_of_mention = has_row.cumsum(0) - 1

    # A key's last mention decides, and a stable sort leaves it last among its equals.
    keys, order = mentioned.sort(stable=True)
    is_last = torch.ones_like(has_row)
    is_last[:-1] = keys[:-1] != keys[1:]
    chosen = row_of_mention[order[is_last & has_row[order]]]
    rows = [fields for erases, fields in parts if not erases]
    return {field: torch.cat([part.pop(field) for part in rows])[chosen] for field in list(rows[0])}


def _for_frozen(
    reader: Reader, name: str, store: FrozenStore, saved: Content, erased: list[Tensor]
) -> Fields:
    parts = [(False, store.no_rows())]
    num_held = 0
    limit = 2 * saved["keys"] or _FEW_ROWS
    for erases, fields in segments_of(reader, name, saved):
        # Deltas may repeat the same keys any number of times, so drop outdated rows on the way.
        if num_held > limit:
            parts = [(False, _folded(parts))]
            num_held = len(parts[0][1]["keys"])
            limit = max(2 * num_held, limit)
        parts.append((erases, fields if erases else store.converted(name, fields)))
        num_held += len(fields["keys"])
        if erases:
            erased.append(fields["keys"])
    return _folded(parts)


def for_frozen(reader: Reader, name: str, store: FrozenStore, saved: Content) -> Fields:
    """A table as its last delta left it, converted for a frozen store."""
    return _for_frozen(reader, name, store, saved, [])


def change_for_frozen(reader: Reader, name: str, store: FrozenStore, deltas: Content) -> Change:
    """What some deltas do to a table, whose other keys they do not hold."""
    erased: list[Tensor] = []
    without_count = deltas | {"keys": 0}  # That counts the whole table's, which are not all here.
    rows = _for_frozen(reader, name, store, without_count, erased)
    return Change(torch.cat([rows["keys"], *erased]).unique(), rows)
