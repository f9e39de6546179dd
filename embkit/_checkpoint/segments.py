"""Reading a table's segments, for a training store or for a frozen one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from .._frozen.store import Fields, FrozenStore, decoded, encoded
from .._storage import saved as storage
from .._storage.features.ctr_rows import EarnedVectors
from .._storage.partition import Shards, own_rows
from .._storage.store import Store
from .folder import Content, Segment, read_segment
from .parts import Table


def _relevant(segments: Sequence[Segment], shards: Shards | None) -> Iterator[Segment]:
    """Leaves out what other ranks wrote, if keys were split as they are now."""
    for segment in segments:
        rank, *split = segment.get("shard", [0])
        if shards is None or split != shards.signature[1:] or rank == shards.rank:
            yield segment


def segments_of(
    folder: Path, saved: Content, shards: Shards | None = None
) -> Iterator[tuple[bool, Fields]]:
    """In order, whether each segment erases, and those of its checked rows that belong here."""
    row_widths = {field: spec["width"] for field, spec in saved["fields"].items()}
    for segment in _relevant(saved["segments"], shards):
        fields = read_segment(folder, segment)
        erases = segment["holds"] == "erased"
        where = f"in {folder / segment['file']}, "
        widths = {} if erases else row_widths
        fields["keys"] = storage.checked_rows(where, fields, widths, distinct=False)
        own = own_rows(shards, {"keys": fields["keys"]})
        yield erases, {field: values[own] for field, values in fields.items()}


class _FeatureStates:
    """Each rank's saved state. It is read anew at every pass, since a sketch can be large."""

    def __init__(self, folder: Path, saved: Content, shards: Shards | None) -> None:
        self._folder = folder
        self._segments = list(_relevant(saved.get("policy", ()), shards))

    def __iter__(self) -> Iterator[Fields]:
        return (read_segment(self._folder, segment) for segment in self._segments)


def for_training(folder: Path, name: str, table: Table, saved: Content) -> storage.SavedTable:
    store = table.store
    assert isinstance(store, Store)
    earned = store.feature(EarnedVectors)

    def segments() -> Iterator[storage.Segment]:
        for erases, fields in segments_of(folder, saved, store.shards):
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

    states = _FeatureStates(folder, saved, store.shards)
    return storage.SavedTable(segments, saved["keys"], saved["seed"], states)


def for_frozen(folder: Path, name: str, store: FrozenStore, saved: Content) -> Fields:
    """A table as its last delta left it, converted for a frozen store."""
    # Line up every mention of a key. Start with none, so that an empty table has its fields.
    parts = [store.converted(name, store.read(store.keys.new_empty(0)))]
    mentioned = [parts[0]["keys"]]
    with_a_row = [parts[0]["keys"].bool()]
    for erases, fields in segments_of(folder, saved):
        mentioned.append(fields["keys"])
        with_a_row.append(torch.full_like(fields["keys"], not erases, dtype=torch.bool))
        if not erases:
            parts.append(store.converted(name, fields))
    has_row = torch.cat(with_a_row)
    row_of_mention = has_row.cumsum(0) - 1

    # A key's last mention decides, and a stable sort leaves it last among its equals.
    keys, order = torch.cat(mentioned).sort(stable=True)
    is_last = torch.ones_like(has_row)
    is_last[:-1] = keys[:-1] != keys[1:]
    chosen = row_of_mention[order[is_last & has_row[order]]]
    return {
        field: torch.cat([part.pop(field) for part in parts])[chosen] for field in list(parts[0])
    }
