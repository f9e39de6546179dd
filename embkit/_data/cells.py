"""Arrow columns of any type to keys, numbers and labels. The result depends on values alone."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embkit_kernels.cpu import text

from .._base.keys import key_of

MAX_BAG = 100_000
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_DECIMAL_COMMA = r"^([+-]?\d+),(\d+(?:[eE][+-]?\d+)?)$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


class Chunk(NamedTuple):
    """Some rows of a file."""

    columns: list[tuple[str, pa.Array]]
    size: int
    where: Callable[[int], str]  # a row's file and line
    weights: Mapping[str, np.ndarray] = {}  # for the values of list columns
    ragged: bool = False  # whether a column with nothing in it may be absent
    zero_is_padding: bool = False


class CellError(ValueError):
    def __init__(self, place: SupportsInt, cause: str) -> None:
        super().__init__(cause)
        self.place = int(place)


def is_list(column: pa.Array) -> bool:
    return hasattr(column.type, "value_field")


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_large_string(column.type)


def plain(column: pa.Array) -> pa.Array:
    """Scalars as integers, floats or large strings."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    if pa.types.is_nested(column.type):
        raise CellError(0, f"expected ids or numbers, or lists of them, got {column.type}")
    try:
        result = column.cast(pa.large_string())
    except pa.ArrowException:
        raise CellError(0, f"expected ids or numbers, got {column.type} that is not text") from None
    return (
        pc.replace_substring_regex(result, r"\.0+$", "")
        if pa.types.is_timestamp(column.type)
        else result
    )


def flattened(column: pa.Array, separator: str | None = None) -> tuple[pa.Array, np.ndarray | None]:
    """A column's values, and each one's row if there may be several to a row."""
    if not is_list(column):
        column = plain(column)
        if separator is None or not _is_text(column):
            return column, None
        column = pc.split_pattern(column, separator)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if lengths.max(initial=0) > MAX_BAG:
        raise CellError(
            lengths.argmax(), f"{lengths.max():,} values are over the limit of {MAX_BAG:,}"
        )
    return plain(column.flatten()), np.repeat(np.arange(len(column)), lengths)


def keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each value's key, and whether it has one."""
    if pa.types.is_integer(values.type):
        return values.fill_null(0).to_numpy().astype(np.int64), values.is_valid().to_numpy(False)
    if _is_text(values):
        if np.frombuffer(values.buffers()[2] or b"", np.uint8).max(initial=0) > 127:
            values = pc.utf8_trim_whitespace(values)
        (_, offsets, data) = values.buffers()
        size = len(values)
        result = np.empty(size, np.int64)
        states = np.empty(size, np.uint8)
        if size:
            where = (offsets.address + 8 * values.offset, data.address if data else 0)
            text.text_keys(*where, size, result.ctypes.data, states.ctypes.data)
        if values.null_count:
            states *= values.is_valid().to_numpy(False)
        doubtful = states == text.DOUBTFUL
        present = states != text.BLANK
        cells = None
    else:
        cells = values.to_numpy(False)
        whole = (np.abs(cells) < 2.0 ** (np.finfo(cells.dtype).nmant + 1)) & (
            cells == np.trunc(cells)
        )
        result = np.where(whole, cells, 0).astype(np.int64)
        present = ~np.isnan(cells)
        doubtful = present & ~whole
    for place in np.flatnonzero(doubtful):
        try:
            result[place] = key_of(values[place].as_py() if cells is None else cells[place]) or 0
        except ValueError as error:
            raise CellError(place, str(error)) from None
    return result, present


def _tidied(values: pa.Array) -> pa.Array:
    """Text in lower case, with nulls for what is missing, and numbers as Arrow reads them."""
    values = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    values = pc.if_else(pc.is_in(values, pa.array(["", *text.MISSING], values.type)), None, values)
    for old, new in (("^true$", "1"), ("^false$", "0"), ("^\u2212", "-")):
        values = pc.replace_substring_regex(values, old, new)
    return pc.if_else(pc.match_substring_regex(values, _THOUSANDS), values, with_points(values))


def with_points(values: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(values, _DECIMAL_COMMA, r"\1.\2")


def numbers(values: pa.Array) -> np.ndarray:
    """Finite float64, with NaN for what is missing."""
    try:
        result = values.cast(pa.float64(), safe=False).to_numpy(False)
    except pa.ArrowInvalid:
        tidy = _tidied(values)
        if (place := pc.index(pc.match_substring_regex(tidy, _NUMBER), False).as_py()) >= 0:
            cell = values[place].as_py()
            doubt = "; its comma could be a decimal point or a separator" * ("," in cell)
            raise CellError(place, f"{cell!r:.60} is not a number{doubt}") from None
        result = tidy.cast(pa.float64()).to_numpy(False)
    if (huge := np.abs(result) > np.finfo(np.float32).max).any():
        raise CellError(
            huge.argmax(), f"{values[huge.argmax()].as_py()!r:.60} is not a finite float32"
        )
    return result


def looks_dense(values: pa.Array) -> bool:
    """Whether these are numbers other than whole ones, or are true and false."""
    if not _is_text(values):
        cells = values.to_numpy(False)
        return cells.dtype.kind == "f" and bool(
            (cells != np.trunc(cells))[np.isfinite(cells)].any()
        )
    distinct = values.unique()
    words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
    tidy = with_points(_tidied(distinct)).drop_null()
    if 0 < len(tidy) == pc.sum(pc.is_in(words, pa.array(["true", "false"], words.type))).as_py():
        return True
    numeric = tidy.filter(pc.match_substring_regex(tidy, _NUMBER))
    # A few words among numbers are damage, which `numbers` reports. Exponents alone are hex ids.
    pointed = numeric.filter(pc.match_substring_regex(numeric, r"\.|e-")).cast(pa.float64())
    return 2 * len(numeric) > len(tidy) and looks_dense(pointed)
