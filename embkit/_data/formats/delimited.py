"""CSV and its relatives. Arrow parses; this finds the header and delimiter, and says where."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..cells import Chunk, folded, with_points
from ..sources import Block

_DELIMITERS = ("\t", ",", ";", "::", "|")
_LOOK = 50  # lines searched for the header
_UNIT = "\x1f"  # stands in for "::", as Arrow takes one character


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(
            csv.reader(
                [line.replace("::", _UNIT) if delimiter == "::" else line],
                delimiter=_single(delimiter),
                skipinitialspace=True,
            )
        )
    except csv.Error:  # a cell beyond the csv module's size
        return line.split(delimiter)


def _single(delimiter: str) -> str:
    return _UNIT if delimiter == "::" else delimiter


def _layout(
    name: str, lines: list[str], wanted: Collection[str], names: Sequence[Sequence[str]]
) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names, and how many lines come before the data."""
    stated = re.fullmatch(r'"?sep=(.)"?[ ,;\t]*', lines[0], re.IGNORECASE)
    rows = [
        (delimiter, number, _cells(line, delimiter))
        for number, line in enumerate(lines)
        for delimiter in ([stated[1]] if stated else _DELIMITERS)
        if line.strip() and not (stated and number == 0)
    ]
    known = {folded(each) for each in wanted}
    matches = [(len(known & {folded(cell) for cell in row[2]}), len(row[2]) > 1) for row in rows]
    # Headerless data may well hold one of the names; it will not hold them all.
    if rows and max(matches)[0] >= (min(map(len, names)) if names else 1):
        delimiter, number, cells = rows[matches.index(max(matches))]
        return delimiter, cells, number + 1
    shapes = Counter((delimiter, len(cells)) for delimiter, _, cells in rows if len(cells) > 1)
    (delimiter, width), _ = shapes.most_common(1)[0] if shapes else ((",", 1), 0)
    if names:
        fitting = next((each for each in names if len(each) == width), names[0])
        return delimiter, list(fitting), int(bool(stated))
    for row in rows:
        if row[0] == delimiter and len(row[2]) == width and sum(map(bool, row[2])) > width // 2:
            return delimiter, row[2], row[1] + 1
    raise ValueError(f"{name} has no header in its first {_LOOK} lines; give the columns' names")


def _records(block: Block, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """The slow way, for when something is wrong: each record that is not blank, with its line."""
    # Long runs are shortened, as the csv module has a limit on a cell's size.
    text = re.sub(
        rf'([^\n"{re.escape(delimiter)}]{{99}})[^\n"{re.escape(delimiter)}]+',
        r"\1",
        block.data.decode(),
    )
    reader = csv.reader(io.StringIO(text, "\n"), delimiter=delimiter, strict=True)
    line = block.first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = block.first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{name}, line {line}: a quote is not closed properly ({error})") from None


def _where(block: Block, delimiter: str, name: str, row: int) -> str:
    line, _ = next(
        itertools.islice(_records(block, delimiter, name), row, None), (block.first_line, 0)
    )
    return f"{name}, line {line}"


def _parse(block: Block, delimiter: str, header: list[str], name: str) -> list[pa.Array]:
    def on_ragged(row: Any) -> str:
        return "error" if row.text.replace(delimiter, "").strip() else "skip"

    quoted = b'"' in block.data
    places = [str(place) for place in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block.data),
            pyarrow.csv.ReadOptions(
                column_names=places, block_size=len(block.data) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=quoted, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(places, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        for line, cells in _records(block, delimiter, name):
            if len(cells) != len(header):
                end = (
                    f"ends before column {header[len(cells)]!r}"
                    if len(cells) < len(header)
                    else f"runs past the last column, {header[-1]!r}"
                )
                raise ValueError(
                    f"{name}, line {line} {end}: {len(cells)} fields, for {len(header)} names"
                ) from None
        raise ValueError(f"{name}, from line {block.first_line}: {error!s:.200}") from None
    if quoted and (block.data.count(b'"') % 2 or len(table) != block.data.count(b"\n")):
        sum(1 for _ in _records(block, delimiter, name))  # Arrow lets an open quote swallow rows
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    blank = np.ones(len(table), bool)
    for column in columns:
        if not blank.any():
            return columns
        blank &= pc.utf8_is_space(column).fill_null(True).to_numpy(False)
    return [column.filter(~blank) for column in columns]


def chunks(
    name: str,
    blocks: Iterator[Block],
    wanted: Collection[str],
    names: Sequence[Sequence[str]],
    lists: Collection[str],
) -> Iterator[Chunk]:
    """The header is the line that holds most of `wanted`. Without one, `names` lists choices."""
    first = next(blocks)
    lines = first.data.split(b"\n", _LOOK)
    delimiter, header, skipped = _layout(
        name, [line.decode() for line in lines[:_LOOK]], wanted, names
    )
    body = Block(b"\n".join(lines[skipped:]), first.first_line + skipped)
    single = _single(delimiter)
    header = [cell.strip() for cell in header]
    lists = set(map(folded, lists))
    if not single.isascii() or single in '"\n\0':
        raise ValueError(f"{name}, line 1: {single!r} cannot be a delimiter")
    for data, line in itertools.chain([body], blocks):
        if delimiter == "::":
            data = data.replace(b"::", _UNIT.encode())
        if b'"' in data and b' "' in data:  # Arrow would take a quote after a space as text
            data = re.sub(rb'("[^"]*")|(%b) +(?=")' % re.escape(single.encode()), rb"\1\2", data)
        block = Block(data or b"\n", line)
        columns = list(zip(header, _parse(block, single, header, name), strict=True))
        if delimiter == ";" and b"," in data:  # such files write decimal commas
            columns = [
                (title, column if folded(title) in lists else with_points(column))
                for title, column in columns
            ]
        yield Chunk(columns, len(columns[0][1]), partial(_where, block, single, name))
