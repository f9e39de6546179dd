"""JSON Lines: an object on each line, whose fields are the columns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from ..cells import Chunk
from ..sources import Block
from .arrow import chunk_of


def _text_for_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_text_for_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse(data: bytes) -> pa.Table:
    def read(**options: Any) -> pa.Table:
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        parsing = pyarrow.json.ParseOptions(**options)
        return pyarrow.json.read_json(pa.BufferReader(data), whole, parsing)

    # Arrow takes text that looks like a date for a time, which would give it another key.
    table = read()
    schema = pa.schema([field.with_type(_text_for_times(field.type)) for field in table.schema])
    return table if schema == table.schema else read(explicit_schema=schema)


def _where(name: str, block: Block, row: int) -> str:
    lines = enumerate(block.data.split(b"\n"), block.first_line)
    numbers = [number for number, line in lines if line.strip()]
    return f"{name}, line {numbers[min(row, len(numbers) - 1)]}"


def chunks(name: str, blocks: Iterator[Block]) -> Iterator[Chunk]:
    for block in blocks:
        if not block.data.strip():
            continue
        try:
            table = _parse(block.data)
        except pa.ArrowException as error:
            raise ValueError(f"{name}, from line {block.first_line}: {error!s:.200}") from None
        yield chunk_of(name, table, 0)._replace(where=partial(_where, name, block), ragged=True)
