"""Feather, which is Arrow's own file format, and Arrow's stream format."""

from collections.abc import Iterator

import pyarrow as pa

from ..cells import Chunk
from ..sources import Source
from .arrow import CHUNK_ROWS, chunk_of


def _batches(source: Source) -> Iterator[pa.RecordBatch]:
    file = source.seekable()
    file.seek(0)
    if not source.start.startswith(b"ARROW1"):
        return iter(pa.ipc.open_stream(file))
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def chunks(source: Source) -> Iterator[Chunk]:
    first_row = 1
    try:
        for batch in _batches(source):
            batch.validate(full=True)  # Its offsets are used as they are, and kernels trust them.
            for start in range(0, len(batch), CHUNK_ROWS):
                yield chunk_of(source.name, batch.slice(start, CHUNK_ROWS), first_row + start)
            first_row += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.name} is not a readable Feather file: {error}") from None
