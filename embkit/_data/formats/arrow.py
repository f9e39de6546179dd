"""Data in memory: Arrow tables, and pandas frames and Python values by way of Arrow."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..._base import checks as check
from ..._base.keys import elements, exact_limit, is_list, key_of
from ..cells import Chunk

CHUNK_ROWS = 1 << 15


def chunk_of(name: str, batch: Any, first_row: int) -> Chunk:
    """A table or record batch as a chunk. Errors number its rows from `first_row`."""
    columns = [
        column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        for column in batch.columns
    ]
    named = list(zip(batch.schema.names, columns, strict=True))
    return Chunk(named, len(batch), lambda row: f"{name}, row {first_row + row}")


def table_chunks(table: Any) -> Iterator[Chunk]:
    if not isinstance(table, pa.Table | pa.RecordBatch):
        raise TypeError(f"table must be an Arrow table, got {type(table).__name__}")
    starts = range(0, len(table), CHUNK_ROWS)
    return (chunk_of("the table", table.slice(start, CHUNK_ROWS), start) for start in starts)


def _as_text(value: Any) -> Any:
    """Any cell as text with the same key and the same value, or as a list of such."""
    if is_list(value) and not isinstance(value, Mapping):
        return [_as_text(each) for each in elements(value)]
    if hasattr(value, "is_floating_point"):  # a tensor
        value = value.item()
    if isinstance(value, bool | np.bool_ | str):
        return str(value)
    if isinstance(value, float | np.floating):  # an exponent marks one that has lost digits
        rounded = abs(float(value)) >= exact_limit(type(value))
        return f"{value:.16e}" if rounded else str(value)
    if key_of(value) is None:
        return None
    return value.decode() if isinstance(value, bytes) else str(value)


def array_of(name: str, values: Any) -> pa.Array:
    """Python objects of mixed types, which Arrow would refuse or round."""
    try:
        cells = [_as_text(value) for value in values]
        if not any(isinstance(cell, list) for cell in cells):
            return pa.array(cells, pa.large_string())
        bags = [cell if isinstance(cell, list) else [cell] for cell in cells]
        return pa.array(bags, pa.list_(pa.large_string()))
    except TypeError as error:
        raise TypeError(f"column {name!r}: {error}") from None


def table_of_frame(frame: Any) -> pa.Table:
    if not hasattr(frame, "iloc") or frame.ndim != 2:
        raise TypeError(f"frame must be a pandas DataFrame, got {check.describe(frame)}")
    arrays = []
    for name, column in frame.items():
        try:
            arrays.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            arrays.append(array_of(name, column))
    return pa.Table.from_arrays(arrays, [str(name) for name in frame.columns])
