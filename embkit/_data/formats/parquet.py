"""Parquet files, decoded in batches of bounded size."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ..cells import MAX_BAG, Chunk, is_list
from ..sources import Source
from .arrow import CHUNK_ROWS, chunk_of

_MOST_BYTES = 64 << 20
_LEAST_BYTES = 4 << 20  # Smaller batches would be slow, however small a pass is.
_FIRST_ROWS = 8
_FIRST_FIELD = b"\x15"  # After its mark, a file has a page or its index. Both start with this.


def _open(stream: IO[bytes], **options: Any) -> Any:
    return pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, **options)


def _columns_used(file: Any, names: Sequence[str]) -> Iterator[tuple[str, int, Any]]:
    """The name, row count and metadata of each of those columns in each row group."""
    wanted = set(names)
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            path = column.path_in_schema
            name = path if path in wanted else path.rsplit(".", 2)[0]  # as in tags.list.element
            if name in wanted and group.num_rows:
                yield name, group.num_rows, column


def _longest_repeated(stream: IO[bytes], file: Any, names: list[str]) -> int:
    """The bytes of the longest text that is stored once, for any number of rows.

    Writers record no minimum or maximum that is long, so only columns that lack one are searched.
    """
    paths = {
        column.path_in_schema
        for _, _, column in _columns_used(file, names)
        if column.physical_type == "BYTE_ARRAY"
        and column.has_dictionary_page
        and not (column.statistics and column.statistics.has_min_max)
    }
    if not paths:
        return 0
    encoded = _open(stream, metadata=file.metadata, read_dictionary=list(paths))
    longest = 0
    for group in range(file.num_row_groups):
        first_rows = encoded.iter_batches(1, [group], list(paths), use_threads=False)
        for column in next(first_rows, pa.record_batch([])).columns:
            values = column.values if is_list(column) else column
            if pa.types.is_dictionary(values.type):
                longest = max(longest, pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    return longest


def _rows_at_once(
    name: str, stream: IO[bytes], file: Any, names: list[str], pass_size: float
) -> int:
    stored_bytes = 0
    for title, num_rows, column in _columns_used(file, names):
        if column.num_values > MAX_BAG * num_rows:
            raise ValueError(
                f"{name}, column {title!r}: {column.num_values:,} values in {num_rows:,} rows "
                f"are over the limit of {MAX_BAG:,} a row"
            )
        stored_bytes += max(column.total_uncompressed_size, 8 * column.num_values)
    row_bytes = stored_bytes / max(file.metadata.num_rows, 1)
    # A value that repeats is stored once, so only decoding some rows shows their true size.
    if row_bytes * _FIRST_ROWS < _MOST_BYTES and file.metadata.num_rows > _FIRST_ROWS:
        first = next(file.iter_batches(_FIRST_ROWS, columns=names, use_threads=False))
        row_bytes = max(row_bytes, first.get_total_buffer_size() / _FIRST_ROWS)
    row_bytes = max(row_bytes, _longest_repeated(stream, file, names), 1)
    batch_bytes = min(max(pass_size * row_bytes, _LEAST_BYTES), _MOST_BYTES)
    return min(math.ceil(batch_bytes / row_bytes), CHUNK_ROWS)


def chunks(source: Source, is_used: Callable[[str], bool], pass_size: float) -> Iterator[Chunk]:
    """Columns that are not used are not decoded, and come as nulls."""
    try:
        if source.codec and source.start[4:5] != _FIRST_FIELD:  # Before unpacking all of it.
            raise pa.ArrowInvalid("it does not start as one does")
        stream = source.seekable()
        file = _open(stream)
        every = file.schema_arrow.names
        names = list(filter(is_used, every))
        unused = [name for name in every if not is_used(name)]
        first_row = 1
        size = _rows_at_once(source.name, stream, file, names, pass_size)
        for batch in file.iter_batches(size, columns=names):
            chunk = chunk_of(source.name, batch, first_row)
            nulls = pa.nulls(len(batch))
            chunk.columns.extend((name, nulls) for name in unused)
            yield chunk
            first_row += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.name} is not a readable Parquet file: {error}") from None
