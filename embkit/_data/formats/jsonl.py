"""JSON Lines: an object on each line, whose fields are the columns."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from ..._base.keys import exact_limit
from ..cells import KEY_RULE, Chunk, is_list
from ..sources import Block
from .arrow import array_of, chunk_of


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


def _may_be_rounded(column: pa.Array) -> bool:
    """Arrow makes floats of a field's integers, if one is beyond int64 or is a fraction."""
    values = column.flatten() if is_list(column) else column
    if not pa.types.is_floating(values.type):
        return False
    return bool((np.abs(values.to_numpy(False)) >= exact_limit(np.float64)).any())


def _numbered_lines(block: Block) -> list[tuple[int, bytes]]:
    lines = enumerate(block.data.split(b"\n"), block.first_line)
    return [(number, line) for number, line in lines if line.strip()]


def _where(name: str, block: Block, row: int) -> str:
    lines = _numbered_lines(block)
    number, _ = lines[min(row, len(lines) - 1)]
    return f"{name}, line {number}"


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a field's name is repeated")
    return fields


def _objects(name: str, block: Block) -> Iterator[dict[str, Any]]:
    decode = json.JSONDecoder(object_pairs_hook=_fields).decode
    for number, line in _numbered_lines(block):
        try:
            row = decode(line.decode())
            if not isinstance(row, dict):
                raise ValueError(f"it is {row!r:.60}")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"{name}, line {number} is not one JSON object: {cause}") from None
        yield row


def _slow_chunk(name: str, block: Block, is_used: Callable[[str], bool]) -> Chunk:
    """For ids of 64 bits, for fields whose type varies, and to find a damaged line."""
    rows = list(_objects(name, block))
    fields = dict.fromkeys(field for row in rows for field in row)
    columns = []
    for field in fields:
        values = [row.get(field) for row in rows]
        try:
            column = array_of(field, values, KEY_RULE) if is_used(field) else pa.nulls(len(rows))
        except (TypeError, UnicodeError, RecursionError):
            raise ValueError(
                f"{_where(name, block, 0)} onwards, column {field!r}: expected ids or numbers, "
                "or lists of them; leave it out with ignore="
            ) from None
        columns.append((field, column))
    return Chunk(columns, len(rows), partial(_where, name, block))


def chunks(name: str, blocks: Iterator[Block], is_used: Callable[[str], bool]) -> Iterator[Chunk]:
    for block in blocks:
        if not block.data.strip():
            continue
        try:
            chunk = chunk_of(name, _parse(block.data), 0)
        except pa.ArrowException:
            chunk = None
        if chunk is None or any(is_used(n) and _may_be_rounded(c) for n, c in chunk.columns):
            chunk = _slow_chunk(name, block, is_used)
        yield chunk._replace(where=partial(_where, name, block), ragged=True)
