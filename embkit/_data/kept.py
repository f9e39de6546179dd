"""Raw columns that are carried along with the samples, and putting samples in order by one."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._base import checks as check
from . import cells
from .columns import Columns
from .formats.arrow import array_of

_TEXT = pa.large_string()
_TIMES = (pa.timestamp("ns"), pa.timestamp("ns", "UTC"))


def _selectable(column: pa.Array) -> pa.Array:
    """Arrow cannot pick rows of a view, and chunks' dictionaries differ."""
    if pa.types.is_dictionary(column.type):
        return _selectable(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type):
        return column.cast(_TEXT)
    if cells.is_list(column) and column.null_count == len(column):  # absent from JSON or tokens
        return pa.nulls(len(column))
    if cells.is_list(column) and pa.types.is_string_view(column.type.value_type):
        return column.cast(pa.large_list(_TEXT))
    return column


def kept_columns(columns: Columns, names: Sequence[str]) -> pa.Table | None:
    if not names:
        return None
    return pa.table({name: _selectable(columns.raw(name)) for name in names})


def _joined_column(name: str, parts: Sequence[pa.Table]) -> pa.ChunkedArray:
    own = [
        part.select([name]) if name in part.column_names else pa.table({name: pa.nulls(len(part))})
        for part in parts
    ]
    with contextlib.suppress(pa.ArrowException):
        return pa.concat_tables(own, promote_options="permissive")[name]
    try:  # One file has numbers, say, where another has text.
        return pa.concat_tables([part.cast(pa.schema({name: _TEXT})) for part in own])[name]
    except pa.ArrowException:
        kinds = sorted({str(part[name].type) for part in own})
        raise ValueError(f"the kept column {name!r} has several types: {kinds}") from None


def joined_columns(parts: Sequence[pa.Table | None], sizes: Sequence[int]) -> pa.Table | None:
    """A part that lacks a column has nulls in it."""
    names = dict.fromkeys(name for part in parts if part is not None for name in part.column_names)
    if not names:
        return None
    tables = [
        pa.table({name: pa.nulls(size) for name in names}) if part is None else part
        for part, size in zip(parts, sizes, strict=True)
    ]
    return pa.table({name: _joined_column(name, tables) for name in names})


def _comparable(what: str, values: pa.Array) -> pa.Array:
    """Numbers, times without a zone, or times in UTC. As text, 10 would come before 9."""
    if cells.is_list(values) and pc.all(pc.equal(pc.list_value_length(values), 1)).as_py():
        values = values.flatten()  # Token formats have only lists.
    if cells.is_number(values.type):
        return values
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return values.cast(_TIMES[bool(getattr(values.type, "tz", None))])
    with contextlib.suppress(pa.ArrowException):
        text = pc.utf8_trim_whitespace(values.cast(_TEXT))
        for kind in (pa.int64(), pa.float64(), *_TIMES):
            with contextlib.suppress(pa.ArrowInvalid):
                return text.cast(kind)
    raise ValueError(
        f"{what} must hold only numbers, or only times such as 2024-01-31 or 2024-01-31T09:00Z "
        f"that all have a zone or all lack one; it starts with {values[:3].to_pylist()!r:.120}"
    )


def _kind(values: pa.Array) -> str:
    if cells.is_number(values.type):
        return "numbers"
    return "times with a zone" if values.type.tz else "times without a zone"


def order_by(columns: pa.Table, name: str) -> tuple[np.ndarray, pa.Array]:
    """The samples from earliest to latest, equals as they came; and their values in that order."""
    if name not in columns.column_names:
        raise ValueError(
            f"by must be one of the kept columns {columns.column_names}, got {name!r}; "
            f"read with keep=[{name!r}]"
        )
    column = columns[name].combine_chunks()
    is_missing = column.is_null(nan_is_null=True)
    if not pc.any(is_missing).as_py():
        column = _comparable(f"column {name!r}", column)
        is_missing = column.is_null(nan_is_null=True)
    if pc.any(is_missing).as_py():
        raise ValueError(f"column {name!r} is missing in sample {pc.index(is_missing, True)}")
    order = np.argsort(column.to_numpy(False), kind="stable")
    return order, column.take(order)


def cuts_at(name: str, ordered: pa.Array, at: Any) -> list[int]:
    """Where the first value that reaches each of `at` is."""
    if not isinstance(at, list | tuple) or not at:
        raise TypeError(f"at must be a list of one or more cuts, got {check.describe(at)}")
    bounds = _comparable("at", array_of("at", at, cells.KEY_RULE))
    if bounds.null_count or _kind(bounds) != _kind(ordered):
        raise ValueError(f"at is {at!r:.120}, but column {name!r} holds {_kind(ordered)}")
    cuts = np.searchsorted(ordered.to_numpy(False), bounds.to_numpy(False)).tolist()
    if (np.diff([0, *cuts, len(ordered)]) <= 0).any():
        span = f"runs from {ordered[0]} to {ordered[-1]}" if len(ordered) else "is empty"
        raise ValueError(
            f"at is {at!r:.120}, which leaves a part empty: cuts must rise, "
            f"and column {name!r} {span}"
        )
    return cuts
