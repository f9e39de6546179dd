"""Saved rows on their way back into a store, from a checkpoint, a state dict or a pickle."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import checks as check
from .column import Column
from .features.base import State
from .index import KeyIndex
from .partition import Shards, own_rows

_SEGMENT_VALUES = 1 << 22


def checked_rows(
    name: str, saved: Mapping[str, Any], widths: Mapping[str, int], distinct: bool = True
) -> Tensor:
    """Check saved `keys` and the per-key tensors named in `widths`. Returns the keys."""
    keys = check.int64s(f"{name}keys", saved.get("keys"))
    check.shaped(f"{name}keys", keys, (keys.numel(),))
    for field, width in widths.items():
        values = check.tensor(name + field, saved.get(field))
        check.shaped(name + field, values, (len(keys), width))
    # State dicts are sorted, which is far quicker to see than that they are distinct.
    if distinct and not (keys[1:] > keys[:-1]).all() and len(keys.unique()) < len(keys):
        raise ValueError(f"{name}keys holds a key twice; expected distinct keys")
    return keys


class Segment(NamedTuple):
    """Distinct keys that belong to this rank, with values for some columns; or None, to erase."""

    keys: Tensor
    values: Mapping[Column, Tensor] | None


class SavedTable(NamedTuple):
    """One table's contents. A checkpoint may not fit in memory twice, so they come in segments.

    `segments` is gone through twice: once to check them and plan, and once to fill the rows.
    """

    segments: Callable[[], Iterable[Segment]]
    num_keys: int  # At most this many are left after the last segment.
    seed: int | None
    feature_state: Iterable[State]  # A part from each rank that saved it.

    @classmethod
    def of_state(
        cls, state: State, columns: Mapping[str, Column], shards: Shards | None, table_id: int
    ) -> "SavedTable":
        """From what `Store.export` gave."""
        num_keys = len(state["keys"][own_rows(shards, table_id, state)])
        if shards is not None:
            shards.check_complete(num_keys, is_whole_table=False)
        given = {column: state[name] for name, column in columns.items() if name in state}
        size = _SEGMENT_VALUES // columns["vectors"].width

        def segments() -> Iterator[Segment]:
            # In pieces, so that a copy to another device or dtype needs little memory.
            for start in range(0, len(state["keys"]), size):
                piece = slice(start, start + size)
                keys = state["keys"][piece]
                own = own_rows(shards, table_id, {"keys": keys})
                yield Segment(keys[own], {c: values[piece][own] for c, values in given.items()})

        return cls(segments, num_keys, int(state["seed"]), [state])


class RestorePlan(NamedTuple):
    tables: Mapping[int, SavedTable]
    stays: Tensor  # For each row, whether the saved tables have its key too.


def plan_restore(index: KeyIndex, tables: Mapping[int, SavedTable]) -> RestorePlan:
    """Read all segments, so that a bad one raises now, and reserve the room that they need."""
    stays = torch.zeros(index.top, dtype=torch.bool, device=index.device)
    growth = 0
    for table_id, table in tables.items():
        num_absent = 0
        for keys, values in table.segments():
            if values is not None:
                for column, value in values.items():
                    value[:1].to(index.device, column.dtype)  # It raises if there is no data.
                rows = index.find(index.ids(keys.to(index.device), table_id))
                stays[rows[rows >= 0]] = True
                num_absent += int((rows < 0).sum())
        rows = index.rows_of(table_id)
        num_staying = int(stays[rows].sum())
        # An absent key counts in every delta that has it, so the sum may be too high.
        growth += min(num_staying + num_absent, table.num_keys) - len(rows)
    index.reserve(max(growth, 0))
    return RestorePlan(tables, stays)
