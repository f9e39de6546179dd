"""Every guess that the reader makes. `docs/data.md` lists them for users.

A guess is made once and kept in the schema, and later files reuse it wherever it fits. Where two
readings are as likely, this refuses, and names the option that settles it.
"""

import codecs
import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embkit_kernels.cpu.text import MISSING

from . import cells, numbers
from .cells import folded
from .options import Options

# 1. What kind of file it is, from its first bytes.

_CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
_BINARY_FORMATS = {"parquet": rb"PAR1", "feather": rb"ARROW1\0\0|\xff\xff\xff\xff"}
_UNREADABLE = {
    "a zip or Excel file": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "an xz file": rb"\xfd7zXZ",
    "a tar archive": rb"(?s).{257}ustar[\0 ]",
    "an ORC file": rb"ORC[\0-\x1f]",
    "an Avro file": rb"Obj\x01",
    "a NumPy file": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "a file of Feather's first version": rb"FEA1",
}


def _recognised(signatures: dict[str, bytes], start: bytes) -> str | None:
    return next((kind for kind, pattern in signatures.items() if re.match(pattern, start)), None)


def compression(start: bytes) -> str | None:
    return _recognised(_CODECS, start)


encoding = json.detect_encoding  # UTF-8, UTF-16 or UTF-32, by a byte order mark or by zero bytes.
# For Python's `errors=`: a byte that is not UTF-8 is Windows' Latin-1.
OR_LATIN_1 = "embkit.cp1252"


def _as_latin_1(error: Any) -> tuple[str, int]:
    if error.encoding != "utf-8":
        raise error
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(OR_LATIN_1, _as_latin_1)


def binary_format(name: str, start: bytes) -> str | None:
    """None if the file is text."""
    if format := _recognised(_BINARY_FORMATS, start):
        return format
    kind = _recognised(_UNREADABLE, start)
    characters = start.decode(encoding(start), "replace")
    if not kind and characters.count("\0") > len(characters) / 100 + 1:
        kind = "not text"
    if kind:
        raise ValueError(
            f"{name} is {kind}; expected text, Parquet or Feather, "
            f"perhaps compressed by {', '.join(_CODECS)}"
        )
    return None


# 2. The format of text, from its first lines.

HEADER_LINES = 50  # How many lines are searched for a header.
_DELIMITED = ("csv", "tsv", "criteo")
_DELIMITERS = ("\t", ",", ";", "::", "|")
_TOKEN = re.compile(r"[^:,;]+(:[^:,;]+){1,2}")
_OBJECT = re.compile(r'\s*\{\s*".*\}\s*')
_NO_LABEL = re.compile(r"[,;|]|\d[-/.]\d+[-/.]\d")  # Delimited cells, or a date before its time.
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]\d+)?\s*", re.IGNORECASE)


class Dialect(NamedTuple):
    """How delimited text is laid out."""

    delimiter: str
    header: list[str]
    skipped: int  # The lines before the data.

    @property
    def has_decimal_commas(self) -> bool:
        """Spreadsheets write semicolons where the comma is the decimal mark."""
        return self.delimiter == ";"


class _Row(NamedTuple):
    """One way to read one line."""

    delimiter: str
    number: int
    cells: list[str]

    @property
    def is_full(self) -> bool:
        """A title above the header fills few of its line's cells."""
        return len(self.cells) > 1 and 2 * sum(map(bool, self.cells)) > len(self.cells)

    def as_header(self) -> Dialect:
        return Dialect(self.delimiter, [cell.strip() for cell in self.cells], self.number + 1)


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return list(map(str.strip, line.split(delimiter)))
    if len(delimiter) > 1:
        return [cell.strip().strip('"') for cell in line.split(delimiter)]
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except (csv.Error, ValueError):  # A cell is beyond that module's size.
        return line.split(delimiter)


def _stated_delimiter(lines: Sequence[str]) -> str | None:
    """Excel's first line may be `sep=;`."""
    stated = re.fullmatch(r'"?sep=(.)"?[ ,;\t]*', lines[0], re.IGNORECASE)
    return stated and stated[1]


def _rows(lines: Sequence[str], options: Options) -> list[_Row]:
    """Every way to read each line. Those of the known delimiter come first, to win a tie."""
    stated = _stated_delimiter(lines)
    delimiters = [stated] if stated else sorted(_DELIMITERS, key=lambda d: d != options.delimiter)
    return [
        _Row(delimiter, number, _cells(line, delimiter))
        for number, line in enumerate(lines[:HEADER_LINES])
        for delimiter in delimiters
        if line.strip() and not (stated and number == 0)
    ]


def _named_header(rows: Sequence[_Row], options: Options) -> _Row | None:
    """The line that holds most of the columns that were asked for."""
    known = set(map(folded, [*options.named_columns(), *(options.names or ())]))

    def found(row: _Row) -> set[str]:
        return known.intersection(map(folded, row.cells))

    def merit(row: _Row) -> tuple[int, bool, bool]:
        return len(found(row)), row.is_full, len(row.cells) > 1

    best = max(rows, key=merit, default=None) if known else None
    if best is None or not found(best):
        return None
    if not options.names:
        return best
    # Data with no header may well hold one of the names, above all if those are numbers.
    optional = set(map(folded, [*options.labels, options.sample_weight or ""]))
    has_all = found(best) >= set(map(folded, options.names)) - optional
    words = [name for name in found(best) if not _NUMBER.fullmatch(name)]
    return best if has_all or 2 * len(words) > len(best.cells) else None


def _is_data(row: _Row, later: Sequence[_Row]) -> bool:
    """Whether a line is like those after it, as a header would not be."""
    if row.cells == [str(place) for place in range(len(row.cells))]:  # pandas' default names
        return False
    others = [each.cells for each in later if each.cells != row.cells] or [row.cells]
    alike = []
    for first, *rest in zip(row.cells, *others, strict=True):
        filled = [cell for cell in rest if folded(cell) not in ("", *MISSING)]
        if folded(first) in ("", *MISSING) or not filled:
            continue
        if all(map(_NUMBER.fullmatch, filled)):
            alike.append(bool(_NUMBER.fullmatch(first)))
        elif later and first in filled:
            alike.append(True)
    return 2 * sum(alike) > len(alike)


def dialect(name: str, lines: Sequence[str], options: Options) -> Dialect:
    rows = _rows(lines, options)
    if header := _named_header(rows, options):
        return header.as_header()

    shapes = Counter((row.delimiter, len(row.cells)) for row in rows if len(row.cells) > 1)
    ranked = [shape for shape, _ in shapes.most_common()] or [(options.delimiter or ",", 1)]
    if options.names:
        layouts = [list(options.names)]
        if options.like:  # A file to score may lack the labels, and then the weights too.
            layouts.append([column for column in options.names if column not in options.labels])
            layouts.append([column for column in layouts[-1] if column != options.sample_weight])
        skipped = int(bool(_stated_delimiter(lines)))
        for delimiter, width in sorted(ranked, key=lambda shape: shape[0] != options.delimiter):
            for layout in layouts:
                is_usual = 2 * shapes[delimiter, width] >= shapes[ranked[0]]
                if len(layout) == width and is_usual:
                    return Dialect(delimiter, layout, skipped)
        delimiter, width = ranked[0]
        last_cells = [row.cells[-1] for row in rows if row.delimiter == delimiter]
        if width == len(options.names) + 1 and not any(last_cells):  # A delimiter ends each line.
            return Dialect(delimiter, [*options.names, ""], skipped)
        return Dialect(delimiter, layouts[0], skipped)  # Parsing will say what does not fit.

    alike = [row for row in rows if (row.delimiter, len(row.cells)) == ranked[0]]
    full = [row for row in alike if row.is_full or (len(row.cells) == 1 and row.cells[0])]
    if not full or _is_data(full[0], full[1:]):
        raise ValueError(f"{name} seems to have no header; {cells.NAME_THE_COLUMNS}")
    return full[0].as_header()


def look_like_rows(lines: Sequence[str], delimiter: str, num_columns: int) -> bool:
    """Whether the lines that a pair of quotes joins would each be a whole row without them."""
    counts = {line.count(delimiter) + 1 for line in lines if line.strip()}
    return len(lines) > 1 and num_columns > 1 and counts == {num_columns}


def _token_format(name: str, lines: Sequence[str], label: str | None) -> str | None:
    split = [tokens for line in lines if (tokens := line.partition("#")[0].split())]
    # The first token may be a label, so only those after it show whether these are tokens.
    later = next((tokens[1:] for tokens in split[:3] if tokens[1:]), [])
    if not later or not all(map(_TOKEN.fullmatch, later)):
        return None
    firsts = [tokens[0] for tokens in split[:3]]
    if ":" not in firsts[0]:
        if any(_NO_LABEL.search(first) for first in firsts):
            return None
        return "libffm" if later[0].count(":") == 2 else "libsvm"
    if not all(map(_TOKEN.fullmatch, firsts)):  # Only the header has colons.
        return None

    def always_names_label(side: int) -> bool:
        return all(label in [token.split(":")[side] for token in tokens] for tokens in split)

    if always_names_label(0) == always_names_label(-1):
        raise ValueError(
            f"{name} could be slot:value or value:slot text, and the label {label!r} does not "
            "tell which; give the format in format="
        )
    return "slot:value" if always_names_label(0) else "value:slot"


def text_format(name: str, lines: Sequence[str], options: Options) -> str:
    """Any delimited text is "csv"."""
    start = "".join(line.strip()[:9] for line in lines)
    if re.match(r'\{\s*["}]', start):
        return "jsonl"
    if re.match(r'\[\s*\{\s*"', start):
        raise ValueError(f"{name} is one JSON array; expected JSON Lines, an object on each line")
    if not options.is_tokens and (options.names or options.found_format in _DELIMITED):
        return "csv"
    header = _named_header(_rows(lines, options), options)
    if header and len(header.cells) > 1 and not options.is_tokens:
        return "csv"
    if options.is_tokens:
        assert options.found_format
        needed = set(map(folded, [*(options.sparse or ()), *(options.dense or ())]))
        has_all = header and len(needed) > 1 and needed <= set(map(folded, header.cells))
        return "csv" if has_all else options.found_format
    if not header and 2 * sum(bool(_OBJECT.fullmatch(line)) for line in lines) > len(lines):
        return "jsonl"  # Reading it will name the first line, which is no object.
    return _token_format(name, lines, options.first_label) or "csv"


# 3. Each column's role, from its first values. These come as `cells.flattened` gives them.

# What pandas calls the row index that it writes beside the data. The name may also be empty.
_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")
_AMOUNT = r"^\(?[+-]?([$€£¥₹][\s\pZ]?-?[\d.,]+|[\d.,]+[\s\pZ]?[$€£¥₹%])\)?$"
_MEASURE = r"^-?\d+[.,]\d+[\s\pZ]?\pL{1,4}$"  # such as 2.5 kg
_LIST = r"^\[([^,\]]+(,[^,\]]+)+)?\]$"
_PLAIN_ID = r"^\d*[A-Za-z]\w*$"
_TIME = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d"
_UNIX_TIMES = [(10**digits, 25 * 10 ** (digits - 1)) for digits in (9, 12, 15, 18)]  # 2001 to 2049
_LEAST_ROWS = 1 << 15
_LEAST_CELLS = 1 << 21
_FEW = 20  # So few rows prove nothing about what a column is.
ENOUGH_FOR_A_WARNING = 4096  # values


def rows_for_roles(chunk: cells.Chunk) -> float:
    """How many of the first rows decide the roles. It must not depend on how they are cut up."""
    if chunk.ragged:  # A slot may first appear late.
        return math.inf
    return max(_LEAST_ROWS, _LEAST_CELLS // max(len(chunk.columns), 1))


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(folded(name)))


def _has_fractions(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool((finite != np.trunc(finite)).any())


def _count(values: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(values, pattern)).as_py() or 0


def _distinct_text(parts: Sequence[pa.Array]) -> pa.Array:
    text = pa.chunked_array([part for part in parts if cells.is_text(part)], pa.large_string())
    return pc.utf8_trim_whitespace(text.unique()).drop_null()


def _mark_after_groups(text: pa.Array) -> str | None:
    """The decimal mark, if some number has both marks, as 1.250,5 does."""
    return next((mark for mark, both in numbers.BOTH_MARKS.items() if _count(text, both)), None)


def is_dense(parts: Sequence[pa.Array], missing: Sequence[str] | None) -> bool:
    """Whether these are numbers other than whole ones, or are true and false."""
    floats = [part for part in parts if pa.types.is_floating(part.type)]
    if any(_has_fractions(part.to_numpy(False)) for part in floats):
        return True
    text = _distinct_text(parts)
    if not _count(text, r"(?i)[.,]|e-|^(true|false)$"):
        return False
    words = numbers.tidied(text, missing).drop_null()
    if len(words) > 0 and _count(words, "^(true|false)$") == len(words):
        return True
    words = numbers.with_points(words, _mark_after_groups(words))
    numeric = words.filter(pc.match_substring_regex(words, numbers.NUMBER))
    # A few words among numbers are damage, which reading reports. Exponents alone are hex ids.
    pointed = numeric.filter(pc.match_substring_regex(numeric, r"\.|e-")).cast(pa.float64())
    return 2 * len(numeric) > len(words) and _has_fractions(pointed.to_numpy())


def _counts_rows_or_time(column: pa.Array) -> bool:
    column = column.drop_null()
    if _count(column, r"^-?\d{1,18}$|^[12]\d{18}$") < len(column):
        return False
    values = column.cast(pa.int64()).to_numpy()
    num_distinct = len(np.unique(values))
    if num_distinct < _FEW:
        return False
    steps = np.diff(values)
    if any(low <= values.min() and values.max() < high for low, high in _UNIX_TIMES):
        return 2 * num_distinct > len(values) or bool((steps >= 0).all())
    return 2 * num_distinct > len(values) and bool(np.mean(steps == 1) > 0.9)


def doubt_about_ids(name: str, first: pa.Array) -> str | None:
    """A warning, if the first values of a column of ids seem to be something else."""
    spread = first[:: len(first) // 128 + 1].drop_null()
    if 2 * _count(spread, _PLAIN_ID) > len(spread):  # The usual case, quickly.
        return None
    taken = f"column {name!r} is read as ids, but seems to hold"
    otherwise = "If it does hold ids, name it in sparse="
    text = _distinct_text([first])
    if 2 * _count(text, f"{_AMOUNT}|{_MEASURE}") > len(text):
        return f"{taken} amounts. Write them as plain numbers, or use ignore=. {otherwise}"
    if 2 * _count(text, _LIST) > len(text):
        return f"{taken} lists. Give lists={{{name!r}: ','}} to split them. {otherwise}"
    if 2 * _count(text, r"^-?\d+,0+$") > len(text):
        return f"{taken} numbers, and 7,0 is not the id 7. If so, name it in dense=. {otherwise}"
    if 2 * _count(text, _TIME) > max(len(first), 2 * _FEW - 1) or _counts_rows_or_time(first):
        return (
            f"{taken} row numbers or times, which would each get a key. "
            f"Leave it out with ignore=. {otherwise}"
        )
    return None


def doubt_about_numbers(
    name: str, first: pa.Array, decimal: str | None, is_named: bool
) -> str | None:
    """A warning, if the first values of a dense column seem whole, with their thousands grouped.

    `is_named` tells whether it was the user who made it dense.
    """
    if decimal is None and ord(".") not in cells.text_bytes(first):  # The usual case, quickly.
        return None
    text = pc.utf8_trim_whitespace(first)
    num_marked = _count(text, "[.,]")
    if not num_marked:
        return None
    grouping = numbers.COMMA if decimal == numbers.POINT else numbers.POINT
    if _count(text, rf"^[+-]?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+$") < num_marked:
        return None
    if decimal is not None and not is_named:
        return (
            f"column {name!r} is read as dense, as its whole numbers have their thousands "
            "grouped. Name it in dense= or sparse= to say which it is"
        )
    # What writes 888 without a point would not write 1.11 as 1.110.
    if decimal is None and _count(text, r"\.\d\d0$") and _count(text, r"^-?[1-9]\d*$"):
        return f"column {name!r} is read as fractions, but each point {numbers.EITHER_MARK}"
    return None


def dense_width(rows_of_values: Iterable[np.ndarray | None]) -> int:
    """How many values a dense column has: as many as its fullest row, where it first has any."""
    filled = (rows for rows in rows_of_values if rows is not None and len(rows))
    return next((int(np.bincount(rows).max()) for rows in filled), 1)


def decimal_mark(chunk: cells.Chunk, dense: dict[str, list[pa.Array]]) -> str | None:
    """The mark that the dense columns show, if that leaves the other one to group thousands."""
    written = [part for parts in dense.values() for part in parts if cells.is_text(part)]
    if not chunk.has_decimal_commas and all(ord(",") not in cells.text_bytes(p) for p in written):
        return None  # The usual case, quickly.
    texts = {name: _distinct_text(parts) for name, parts in dense.items()}
    every = pa.chunked_array(list(texts.values()), pa.large_string())
    if not chunk.has_decimal_commas and not pc.any(pc.match_substring(every, ",")).as_py():
        return None
    if mark := _mark_after_groups(every):
        return mark
    if pc.any(numbers.has_clear_mark(every, numbers.POINT)).as_py():
        return None
    if pc.any(numbers.has_clear_mark(every, numbers.COMMA)).as_py():
        return numbers.COMMA

    # Each mark that is left stands before three digits.
    pointed = [name for name, text in texts.items() if _count(text, r"\d\.\d")]
    if pointed and chunk.has_decimal_commas:
        raise ValueError(
            f"{chunk.where(0)} onwards, column {pointed[0]!r}: in a file of semicolons, "
            f"a point before three digits {numbers.EITHER_MARK}"
        )
    return None
