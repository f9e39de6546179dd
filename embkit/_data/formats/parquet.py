"""Parquet files."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet

from ..cells import Chunk
from ..sources import Source
from .arrow import CHUNK_ROWS, chunk_of

MAGIC = b"PAR1"


def chunks(source: Source) -> Iterator[Chunk]:
    # Parquet's index is at its end, so a file that cannot seek is first read into memory.
    seekable = not source.zipped and source.stream.seekable()
    try:
        stream = source.stream if seekable else pa.BufferReader(b"".join(source.pieces()))
        file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        first_row = 1
        for batch in file.iter_batches(CHUNK_ROWS):
            yield chunk_of(source.name, batch, first_row)
            first_row += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.name} is not a readable Parquet file: {error}") from None
