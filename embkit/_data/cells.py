"""Arrow columns of any type to keys, numbers and labels. The result depends on values alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embkit_kernels.cpu import text

from .._base.keys import exact_limit, key_of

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
    """A bad value, at index `place` of its array. The caller adds the file, line and column."""

    def __init__(self, place: SupportsInt, cause: str) -> None:
        super().__init__(cause)
        self.place = int(place)


def folded(name: str) -> str:
    """A column's name as it is compared: without letter case or spaces around it."""
    return name.strip().casefold()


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
    if pa.types.is_timestamp(column.type):  # so that its key does not depend on the time unit
        return pc.replace_substring_regex(result, r"\.0+$", "")
    return result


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


def _exact_key(value: Any, place: SupportsInt) -> int:
    """The slow way, for the few values that the fast ways cannot settle."""
    try:
        return key_of(value) or 0
    except ValueError as error:
        raise CellError(place, str(error)) from None


def _text_keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    all_bytes = np.frombuffer(values.buffers()[2] or b"", np.uint8)
    if all_bytes.max(initial=0) > 127:  # the kernel trims only ASCII spaces
        values = pc.utf8_trim_whitespace(values)
    _, offsets, data = values.buffers()
    size = len(values)
    result = np.empty(size, np.int64)
    states = np.empty(size, np.uint8)
    if size:
        offsets_at = offsets.address + 8 * values.offset
        data_at = data.address if data else 0
        text.text_keys(offsets_at, data_at, size, result.ctypes.data, states.ctypes.data)
    if values.null_count:
        states *= values.is_valid().to_numpy(False)  # a null's state becomes 0, which is BLANK
    for place in np.flatnonzero(states == text.DOUBTFUL):
        result[place] = _exact_key(values[place].as_py(), place)
    return result, states != text.BLANK


def _float_keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    floats = values.to_numpy(False)
    whole = (np.abs(floats) < exact_limit(floats.dtype)) & (floats == np.trunc(floats))
    result = np.where(whole, floats, 0).astype(np.int64)
    present = ~np.isnan(floats)
    for place in np.flatnonzero(present & ~whole):
        result[place] = _exact_key(floats[place], place)
    return result, present


def keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each value's key, and whether it has one."""
    if pa.types.is_integer(values.type):
        return values.fill_null(0).to_numpy().astype(np.int64), values.is_valid().to_numpy(False)
    if _is_text(values):
        return _text_keys(values)
    return _float_keys(values)


def _tidied(values: pa.Array) -> pa.Array:
    """Text in lower case, with nulls for what is missing, and numbers as Arrow reads them."""
    values = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    values = pc.if_else(pc.is_in(values, pa.array(["", *text.MISSING], values.type)), None, values)
    for old, new in (("^true$", "1"), ("^false$", "0"), ("^\u2212", "-")):
        values = pc.replace_substring_regex(values, old, new)
    # "1,234" could mean either of two numbers. It keeps its comma, so that `numbers` refuses it.
    ambiguous = pc.match_substring_regex(values, _THOUSANDS)
    return pc.if_else(ambiguous, values, with_points(values))


def with_points(values: pa.Array) -> pa.Array:
    """Decimal commas turned into decimal points."""
    return pc.replace_substring_regex(values, _DECIMAL_COMMA, r"\1.\2")


def numbers(values: pa.Array) -> np.ndarray:
    """Finite float64, with NaN for what is missing."""
    try:
        result = values.cast(pa.float64(), safe=False).to_numpy(False)
    except pa.ArrowInvalid:
        tidy = _tidied(values)
        place = pc.index(pc.match_substring_regex(tidy, _NUMBER), False).as_py()
        if place >= 0:
            cell = values[place].as_py()
            doubt = "; its comma could be a decimal point or a separator" if "," in cell else ""
            raise CellError(place, f"{cell!r:.60} is not a number{doubt}") from None
        result = tidy.cast(pa.float64()).to_numpy(False)
    too_large = np.abs(result) > np.finfo(np.float32).max
    if too_large.any():
        place = too_large.argmax()
        raise CellError(place, f"{values[place].as_py()!r:.60} is not a finite float32")
    return result


def looks_dense(values: pa.Array) -> bool:
    """Whether these are numbers other than whole ones, or are true and false."""
    if not _is_text(values):
        cells = values.to_numpy(False)
        if cells.dtype.kind != "f":
            return False
        finite = cells[np.isfinite(cells)]
        return bool((finite != np.trunc(finite)).any())
    distinct = values.unique()
    words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct))
    tidy = with_points(_tidied(distinct)).drop_null()
    booleans = pc.sum(pc.is_in(words, pa.array(["true", "false"], words.type))).as_py()
    if len(tidy) > 0 and booleans == len(tidy):
        return True
    numeric = tidy.filter(pc.match_substring_regex(tidy, _NUMBER))
    # A few words among numbers are damage, which `numbers` reports. Exponents alone are hex ids.
    pointed = numeric.filter(pc.match_substring_regex(numeric, r"\.|e-")).cast(pa.float64())
    mostly_numbers = 2 * len(numeric) > len(tidy)
    return mostly_numbers and looks_dense(pointed)
