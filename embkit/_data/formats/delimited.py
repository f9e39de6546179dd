"""CSV and its relatives. Arrow parses; this checks the quotes, and says where a fault is."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..cells import Chunk, folded
from ..guess import Dialect, look_like_rows
from ..options import Options
from ..sources import Block

_UNIT = "\x1f"  # stands in for "::", as Arrow takes one character
_NOT_QUOTES = "If its quotes are ordinary characters, give quoted=False"


class _Record(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]  # There are several if a quoted cell holds a line break.


class _Text(NamedTuple):
    """A block, and how to read it."""

    name: str
    block: Block
    delimiter: str
    header: list[str]
    quoted: bool | None  # None is as True, but refuses quotes that seem to join rows.

    def records(self) -> Iterator[_Record]:
        """The slow way, for when something may be wrong. Blank records are among them."""
        # Long runs are shortened, as the csv module has a limit on a cell's size.
        plain = rf'[^\n"{re.escape(self.delimiter)}]'
        text = re.sub(rf"({plain}{{99}}){plain}+", r"\1", self.block.data.decode())
        lines = io.StringIO(text, "\n").readlines()
        quoting = csv.QUOTE_NONE if self.quoted is False else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
        done = 0
        try:
            for cells in reader:
                yield _Record(self.block.first_line + done, cells, lines[done : reader.line_num])
                done = reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"{self.name}, line {self.block.first_line + done}: a quote is not closed "
                f"properly ({error}). {_NOT_QUOTES}"
            ) from None

    def where(self, row: int, has_blank_rows: bool) -> str:
        rows = (
            record.line
            for record in self.records()
            if any(map(str.strip, record.cells))
            or (has_blank_rows and max(len(record.cells), 1) == len(self.header))
        )
        line = next(itertools.islice(rows, row, None), self.block.first_line)
        return f"{self.name}, line {line}"

    def refuse_ragged_rows(self) -> None:
        header = self.header
        for line, cells, lines in self.records():
            if len(cells) == len(header) or not any(map(str.strip, cells)):
                continue
            if len(cells) < len(header):
                end = f"ends before column {header[len(cells)]!r}"
            else:
                end = f"runs past the last column, {header[-1]!r}"
            counts = f"{len(cells)} fields, for {len(header)} names"
            hint = f". A quote joins it to the next line. {_NOT_QUOTES}" if len(lines) > 1 else ""
            raise ValueError(f"{self.name}, line {line} {end}: {counts}{hint}")

    def refuse_swallowed_rows(self) -> None:
        """Arrow lets an open quote run on, and two stray ones join the rows between them."""
        for line, _, lines in self.records():
            if self.quoted is None and look_like_rows(lines, self.delimiter, len(self.header)):
                raise ValueError(
                    f"{self.name}, line {line}: a quote opens here and closes on line "
                    f"{line + len(lines) - 1}, but those lines look like rows. {_NOT_QUOTES}; "
                    "if that is one cell, give quoted=True"
                )

    def columns(self) -> list[pa.Array]:
        def on_ragged(row: Any) -> str:
            return "error" if row.text.replace(self.delimiter, "").strip() else "skip"

        data = self.block.data
        has_quotes = self.quoted is not False and b'"' in data
        places = [str(place) for place in range(len(self.header))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=places, block_size=len(data) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=has_quotes and '"',
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=len(places) > 1,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(places, pa.large_string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            self.refuse_ragged_rows()
            where = f"{self.name}, from line {self.block.first_line}"
            raise ValueError(f"{where}: {error!s:.200}") from None
        if has_quotes and (data.count(b'"') % 2 or len(table) != data.count(b"\n")):
            self.refuse_swallowed_rows()
        return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]


def _blank_rows(columns: list[pa.Array]) -> np.ndarray:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        if blank.any():
            blank &= pc.utf8_is_space(column).fill_null(True).to_numpy(False)
    return blank


def _texts(
    name: str, blocks: Iterator[Block], dialect: Dialect, quoted: bool | None
) -> Iterator[_Text]:
    delimiter, header, skipped = dialect
    single = _UNIT if delimiter == "::" else delimiter
    if not single.isascii() or single in '"\n\0':
        raise ValueError(f"{name}, line 1: {single!r} cannot be a delimiter")
    first = next(blocks)
    body = Block(first.data.split(b"\n", skipped)[-1], first.first_line + skipped)
    for data, line in itertools.chain([body], blocks):
        if delimiter == "::":
            data = data.replace(b"::", _UNIT.encode())
        # Arrow would take a quote after a space as text.
        if quoted is not False and b'"' in data and b' "' in data:
            data = re.sub(rb'("[^"]*")|(%b) +(?=")' % re.escape(single.encode()), rb"\1\2", data)
        if data:
            yield _Text(name, Block(data, line), single, header, quoted)


def chunks(
    name: str, blocks: Iterator[Block], dialect: Dialect, options: Options
) -> Iterator[Chunk]:
    labels = set(map(folded, options.labels))
    label_places = [place for place, name in enumerate(dialect.header) if folded(name) in labels]
    # A row that is to be scored is a sample even if it is blank, or later predictions would shift.
    keeps_blank = options.like is not None
    for text in _texts(name, blocks, dialect, options.quoted):
        columns = text.columns()
        if keeps_blank and label_places:
            keeps_blank = bool(_blank_rows([columns[place] for place in label_places]).all())
        blank = _blank_rows(columns)
        if blank.any() and not keeps_blank:
            if options.like is not None and not blank[blank.argmax() :].all():
                line = text.where(int(blank.argmax()), has_blank_rows=True)
                warnings.warn(f"{line} is blank among labelled rows, so is no sample", stacklevel=1)
            columns = [column.filter(~blank) for column in columns]
        yield Chunk(
            list(zip(dialect.header, columns, strict=True)),
            len(columns[0]),
            partial(text.where, has_blank_rows=keeps_blank),
            delimiter=dialect.delimiter,
            has_decimal_commas=dialect.has_decimal_commas,
        )
