"""Arrow columns of any type to plain values and keys. The result depends on values alone."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embkit_kernels.cpu import text

from .._base.keys import elements, exact_limit, key_of
from .._base.spelling import UTC_SUFFIX, spelt

MAX_BAG = 100_000
# Under rule 1, an id that is neither text nor a plain number has the key of whatever text Arrow
# casts it to, brackets stay on a list, and in a file of semicolons an id's comma becomes a point.
KEY_RULE = 2
NAME_THE_COLUMNS = "give its columns' names in names=, or give format='criteo' if it is such a log"
# A tuple needs a comma or nothing in it, since "(none)" is an id.
_BRACKETED = r"^\s*(?:\[([^\[\]]*)\]|\(((?:[^()]*,[^()]*)?)\))\s*$"


class Chunk(NamedTuple):
    """Some rows of a file."""

    columns: list[tuple[str, pa.Array]]
    size: int
    where: Callable[[int], str]  # a row's file and line
    weights: Mapping[str, np.ndarray] = {}  # for the values of list columns
    ragged: bool = False  # whether a column with nothing in it may be absent
    zero_is_padding: bool = False
    delimiter: str | None = None  # that of its file, if it is delimited text
    has_decimal_commas: bool = False  # whether 1,250 is likelier to be 1.25 than 1250


class Keys(NamedTuple):
    keys: np.ndarray
    present: np.ndarray  # whether each value has a key
    num_words: int  # the values that were not blank, but stood for a missing one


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


def is_text(column: pa.Array) -> bool:
    return pa.types.is_large_string(column.type)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def validity(values: pa.Array) -> np.ndarray:
    """Which values are not null. NumPy unpacks bits many times as fast as Arrow does."""
    if not values.null_count:
        return np.ones(len(values), bool)
    bits = np.unpackbits(np.frombuffer(values.buffers()[0], np.uint8), bitorder="little")
    return bits[values.offset : values.offset + len(values)].view(bool)


def text_bytes(values: pa.Array) -> np.ndarray:
    """All the bytes of some text. Those of a slice include its neighbours'."""
    return np.frombuffer(values.buffers()[2] or b"", np.uint8)


def _cast_to_text(column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type):
        expected = "expected ids or numbers, or lists of them"
        raise CellError(0, f"{expected}, got {column.type!s:.99}; leave it out with ignore=")
    try:
        result = column.cast(pa.large_string())
    except pa.ArrowException:
        raise CellError(0, f"expected ids or numbers, got {column.type} that is not text") from None
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring_regex(result, r"\.0+$", "")
    return result


def _spelt_instants(column: pa.Array) -> pa.Array:
    """As `spelt` has them. Most are distinct, so Python would be slow."""
    in_utc = column.cast(pa.timestamp(column.type.unit)).cast(pa.large_string())
    suffix = UTC_SUFFIX if column.type.tz else ""
    trimmed = pc.replace_substring_regex(in_utc, r"(\.\d*[1-9])0*$|\.0+$", r"\1")
    return pc.replace_substring_regex(trimmed, r"(\d)$", rf"\1{suffix}")


def _spelt(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):  # Arrow cannot find the distinct ones of these.
        values = elements(column)
        return pa.array([v if isinstance(v, str) else spelt(v) for v in values], pa.large_string())
    encoded = column.dictionary_encode()
    texts = pa.array(map(spelt, elements(encoded.dictionary)), pa.large_string())
    return texts.take(encoded.indices)


def _spelt_decimals(column: pa.Array) -> pa.Array:
    """As `spelt` has them. Arrow's text will do, unless either would write an exponent."""
    texts = column.cast(pa.large_string())
    is_tiny = pc.match_substring_regex(texts, r"E|^-?0\.0000").fill_null(False)
    texts = pc.replace_substring_regex(texts, r"(\.\d*[1-9])0*$|\.0+$", r"\1")
    return pc.replace_with_mask(texts, is_tiny, _spelt(column.filter(is_tiny)))


def plain(column: pa.Array, key_rule: int) -> pa.Array:
    """Scalars as integers, floats or large strings."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return plain(column.dictionary, key_rule).take(column.indices)
    if is_text(column) or is_number(kind):
        return column
    has_spelling = (
        pa.types.is_temporal(kind)
        or pa.types.is_decimal(kind)
        or pa.types.is_boolean(kind)
        or isinstance(column, pa.ExtensionArray)
    )
    if key_rule == 1 or not has_spelling:
        return _cast_to_text(column)
    try:
        if pa.types.is_timestamp(kind):
            return _spelt_instants(column)
        return _spelt_decimals(column) if pa.types.is_decimal(kind) else _spelt(column)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise CellError(0, f"expected ids or numbers, got {kind}: {error}") from None


def _without_brackets(column: pa.Array, separator: str) -> pa.Array:
    """Lists as Python prints them, `[1, 2]` or `['a', 'b']`, with only their separators left."""
    bracketed = pc.match_substring_regex(column, _BRACKETED)
    if not pc.any(bracketed).as_py():
        return column

    def refuse(pattern: str, cause: str) -> None:
        place = pc.index(pc.and_(bracketed, pc.match_substring_regex(inside, pattern)), True)
        if place.as_py() >= 0:
            raise CellError(place.as_py(), f"{column[place.as_py()].as_py()!r:.60} {cause}")

    inside = pc.replace_substring_regex(column, _BRACKETED, r"\1\2")
    inside = pc.replace_substring_regex(inside, r"\bnp\.\w+\(([^()]*)\)", r"\1")  # np.int64(7)
    refuse(r"\s\.\.\.[\s,]", "was cut short when it was written")
    mark = separator.strip() or " "
    if mark == ",":
        refuse(r"^\s*-?[\d.]+\s+-?\d|^'[^']*'\s+'", "is separated by spaces, not by commas")
    else:
        inside = pc.replace_substring_regex(inside, r"\s+", " ")  # NumPy pads and wraps.
        refuse(r"[\d'],\s", "is separated by commas, not by spaces")
    inside = pc.replace_substring_regex(inside, f"""'([^'{mark}]*)'|"([^"{mark}]*)\"""", r"\1\2")
    refuse(rf"""(^|{mark})\s*['"]""", "has an id that holds the separator; write it with another")
    return pc.if_else(bracketed, pc.utf8_trim_whitespace(inside), column)


def flattened(
    column: pa.Array, separator: str | None, key_rule: int
) -> tuple[pa.Array, np.ndarray | None]:
    """A column's values, and each one's row if there may be several to a row."""
    if not is_list(column):
        column = plain(column, key_rule)
        if separator is None or not is_text(column):
            return column, None
        if separator.strip(" ") in (",", "") and key_rule > 1:
            column = _without_brackets(column, separator)
        column = pc.split_pattern(pc.if_else(pc.equal(column, ""), None, column), separator)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if lengths.max(initial=0) > MAX_BAG:
        raise CellError(
            lengths.argmax(), f"{lengths.max():,} values are over the limit of {MAX_BAG:,}"
        )
    return plain(column.flatten(), key_rule), np.repeat(np.arange(len(column)), lengths)


def _exact_key(value: Any, place: SupportsInt) -> int:
    """The slow way, for the few values that the fast ways cannot settle."""
    try:
        return key_of(value) or 0
    except ValueError as error:
        raise CellError(place, str(error)) from None


def _text_keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    if text_bytes(values).max(initial=0) > 127:  # the kernel trims only ASCII spaces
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
        states *= validity(values)  # a null's state becomes 0, which is BLANK
    for place in np.flatnonzero(states == text.DOUBTFUL):
        result[place] = _exact_key(values[place].as_py(), place)
    return result, states


def _float_keys(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    floats = values.to_numpy(False)
    whole = (np.abs(floats) < exact_limit(floats.dtype)) & (floats == np.trunc(floats))
    result = np.where(whole, floats, 0).astype(np.int64)
    present = ~np.isnan(floats)
    for place in np.flatnonzero(present & ~whole):
        result[place] = _exact_key(floats[place], place)
    return result, present


def _keys_of_words(words: Sequence[str]) -> np.ndarray:
    found = []
    for word in words:
        with contextlib.suppress(ValueError):  # 1e+30 may mark a missing number, but is no id.
            found.append(key_of(word))
    return np.array(found, np.int64)


def keys(values: pa.Array, missing: Sequence[str] | None = None) -> Keys:
    """`missing` lists the values that stand for none. By default they are the usual words."""
    num_words = 0
    if pa.types.is_integer(values.type):
        result = values.fill_null(0).to_numpy().astype(np.int64)
        present = validity(values)
    elif is_text(values):
        result, states = _text_keys(values)
        present = states > (text.WORD if missing is None else text.BLANK)
        num_words = int(np.count_nonzero(states) - np.count_nonzero(present))
    else:
        result, present = _float_keys(values)
    if missing:
        listed = present & np.isin(result, _keys_of_words(missing))
        present = present & ~listed
        num_words = int(np.count_nonzero(listed))
    return Keys(result, present, num_words)
