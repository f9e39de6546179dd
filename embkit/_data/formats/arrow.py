"""Data in memory: Arrow tables, and pandas frames and Python values by way of Arrow."""

import datetime
import decimal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..._base import checks as check
from ..._base.keys import elements, exact_limit, is_integer, is_list
from ..._base.spelling import spelt
from ..cells import Chunk, is_number, plain

CHUNK_ROWS = 1 << 15
_CAST_BY_RULE_1 = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def chunk_of(name: str, batch: Any, first_row: int) -> Chunk:
    """A table or record batch as a chunk. Errors number its rows from `first_row`."""
    columns = [
        column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        for column in batch.columns
    ]
    named = list(zip(batch.schema.names, columns, strict=True))
    return Chunk(named, len(batch), lambda row: f"{name}, row {first_row + row}")


def is_frame(value: Any) -> bool:
    """Whether this is a pandas frame, without importing pandas."""
    return hasattr(value, "iloc") and value.ndim == 2


def table_chunks(table: Any) -> Iterator[Chunk]:
    """From anything that offers Arrow's stream interface."""
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            "table must be an Arrow table, or offer Arrow's stream interface as a polars "
            f"DataFrame does; got {type(table).__name__}"
        )
    table = pa.table(table)
    starts = range(0, len(table), CHUNK_ROWS)
    return (chunk_of("the table", table.slice(start, CHUNK_ROWS), start) for start in starts)


def _as_text(value: Any, key_rule: int) -> Any:
    """Any cell as text with the same key and the same value, or as a list of such."""
    if isinstance(value, str):
        return str(value)
    if is_list(value) and not isinstance(value, Mapping):
        return [_as_text(each, key_rule) for each in elements(value)]
    if hasattr(value, "is_floating_point"):  # a tensor
        value = elements(value)[()]
    if isinstance(value, float | np.floating):  # an exponent marks one that has lost digits
        rounded = abs(float(value)) >= exact_limit(type(value))
        return None if np.isnan(value) else f"{value:.16e}" if rounded else str(value)
    if isinstance(value, bytes):
        return value.decode()
    if is_integer(value):
        return str(value)
    text = spelt(value)
    if key_rule == 1 and text and isinstance(value, _CAST_BY_RULE_1):
        return plain(pa.array([value]), key_rule)[0].as_py()
    return text


def array_of(name: str, values: Any, key_rule: int) -> pa.Array:
    """Python objects of mixed types, which Arrow would refuse or round."""
    try:
        cells = [_as_text(value, key_rule) for value in values]
        if not any(isinstance(cell, list) for cell in cells):
            return pa.array(cells, pa.large_string())
        bags = [cell if isinstance(cell, list) else [cell] for cell in cells]
        return pa.array(bags, pa.list_(pa.large_string()))
    except TypeError as error:
        raise TypeError(f"column {name!r}: {error}") from None


def _may_have_changed(objects: Any, kind: pa.DataType) -> bool:
    """Arrow makes objects conform to the first: a time to a date, or True to a float."""
    if pa.types.is_list(kind):
        return pa.types.is_temporal(kind.value_type)
    if is_number(kind):
        return not set(map(type, objects)) <= {int, float, type(None)}
    return pa.types.is_temporal(kind)


def _array_of_series(name: str, column: Any, key_rule: int) -> pa.Array:
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return array_of(name, column, key_rule)
    if column.dtype == object and key_rule > 1 and _may_have_changed(column, array.type):
        return array_of(name, column, key_rule)
    return array


def table_of_frame(frame: Any, key_rule: int, is_used: Callable[[str], bool]) -> pa.Table:
    """Columns that are not used come as nulls, so they may hold anything."""
    if not is_frame(frame):
        advice = ". Dataset.from_arrow takes it" if hasattr(frame, "__arrow_c_stream__") else ""
        raise TypeError(f"frame must be a pandas DataFrame, got {check.describe(frame)}{advice}")
    arrays = [
        _array_of_series(name, column, key_rule) if is_used(str(name)) else pa.nulls(len(frame))
        for name, column in frame.items()
    ]
    return pa.Table.from_arrays(arrays, [str(name) for name in frame.columns])
