"""Data that already has columns: Parquet, Arrow and pandas."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ..._base import checks as check
from ..._base.keys import elements, is_list, key_of
from ..cells import Chunk
from ..sources import Source

ROWS = 1 << 15


def chunk_of(name: str, batch: Any, first_row: int) -> Chunk:
    columns = [c.combine_chunks() if isinstance(c, pa.ChunkedArray) else c for c in batch.columns]
    named = list(zip(batch.schema.names, columns, strict=True))
    return Chunk(named, len(batch), lambda row: f"{name}, row {first_row + row}")


def parquet_chunks(source: Source) -> Iterator[Chunk]:
    direct = not source.zipped and source.stream.seekable()
    try:
        file = pyarrow.parquet.ParquetFile(
            source.stream if direct else pa.BufferReader(b"".join(source.pieces())),
            pre_buffer=False,
        )
        first = 1
        for batch in file.iter_batches(ROWS):
            yield chunk_of(source.name, batch, first)
            first += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.name} is not a readable Parquet file: {error}") from None


def _as_text(value: Any) -> Any:
    """Any cell as text with the same key and the same value, or as a list of such."""
    if is_list(value) and not isinstance(value, Mapping):
        return [_as_text(each) for each in elements(value)]
    value = value.item() if hasattr(value, "is_floating_point") else value
    if isinstance(value, bool | np.bool_ | str):
        return str(value)
    if isinstance(value, float | np.floating):  # an exponent marks one that has lost digits
        rounded = abs(float(value)) >= 2.0 ** (np.finfo(type(value)).nmant + 1)
        return f"{value:.16e}" if rounded else str(value)
    return (
        None
        if key_of(value) is None
        else value.decode()
        if isinstance(value, bytes)
        else str(value)
    )


def array_of(name: str, values: Any) -> pa.Array:
    """Python objects of mixed types, which Arrow would refuse or round."""
    try:
        cells = [_as_text(value) for value in values]
        if not any(isinstance(cell, list) for cell in cells):
            return pa.array(cells, pa.large_string())
        return pa.array(
            [c if isinstance(c, list) else [c] for c in cells], pa.list_(pa.large_string())
        )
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
