"""Arrow columns to numbers, as people write them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embkit_kernels.cpu import text

from .cells import CellError, is_text

POINT, COMMA = ".,"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
EITHER_MARK = "could be a decimal mark or group thousands; give decimal='.' or decimal=','"
# By decimal mark, a number that has it after groups of thousands.
BOTH_MARKS = {
    POINT: r"^[+-]?[1-9]\d{0,2}(,\d{3})+\.\d+$",
    COMMA: r"^[+-]?[1-9]\d{0,2}(\.\d{3})+,\d+$",
}
# By decimal mark, a number whose thousands are grouped by the other mark.
THOUSANDS = {
    POINT: r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$",
    COMMA: r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$",
}
_OTHER_MARK = {POINT: COMMA, COMMA: POINT}


def tidied(values: pa.Array, missing: Sequence[str] | None) -> pa.Array:
    """Trimmed text in lower case, with nulls for what is missing."""
    values = pc.utf8_lower(pc.utf8_trim_whitespace(values))
    # The usual words count even if the user lists others, since none of them is a number.
    words = ["", *text.MISSING, *(word.strip().lower() for word in missing or ())]
    values = pc.if_else(pc.is_in(values, pa.array(words, values.type)), None, values)
    return pc.replace_substring_regex(values, "^\u2212", "-")


def with_commas_as_points(values: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(values, r"^([+-]?\d+),(\d+(?:[eE][+-]?\d+)?)$", r"\1.\2")


def with_points(values: pa.Array, decimal: str | None) -> pa.Array:
    """Decimal commas as points. If the decimal mark is known, thousands lose their marks too."""
    if decimal is not None:
        ungrouped = pc.replace_substring(values, _OTHER_MARK[decimal], "")
        values = pc.if_else(pc.match_substring_regex(values, THOUSANDS[decimal]), ungrouped, values)
    return with_commas_as_points(values)


def has_clear_mark(values: pa.Array, mark: str) -> pa.Array:
    """Which numbers have this mark where it cannot group thousands."""
    has_mark = pc.match_substring_regex(values, rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$")
    return pc.and_not(has_mark, pc.match_substring_regex(values, THOUSANDS[_OTHER_MARK[mark]]))


def _refuse_first(wrong: pa.Array, values: pa.Array, cause: str) -> None:
    place = pc.index(wrong, True).as_py()
    if place >= 0:
        raise CellError(place, f"{values[place].as_py()!r:.60} {cause}")


def _refuse_doubtful_marks(
    tidy: pa.Array, values: pa.Array, decimal: str | None, has_decimal_commas: bool
) -> None:
    """A mark before three digits has two readings. Its neighbours must not point to the other."""

    def shows(mark: str) -> bool:
        return bool(pc.any(has_clear_mark(tidy, mark)).as_py())

    def refuse(mark: str, cause: str) -> None:
        _refuse_first(pc.match_substring_regex(tidy, THOUSANDS[_OTHER_MARK[mark]]), values, cause)

    if decimal is not None:
        other = _OTHER_MARK[decimal]
        if shows(other):
            refuse(other, f"is among numbers with the decimal mark {other!r}, so it {EITHER_MARK}")
    elif pc.any(pc.match_substring(tidy, COMMA)).as_py():
        if not has_decimal_commas or shows(POINT):
            refuse(COMMA, f"is ambiguous: its comma {EITHER_MARK}")
        refuse(POINT, f"is among decimal commas, so its point {EITHER_MARK}")


def _truths_as_digits(tidy: pa.Array) -> pa.Array:
    # Among other numbers, a lone letter is damage.
    is_flags = pc.all(pc.match_substring_regex(tidy, "^(true|t|yes|y|false|f|no|n|0|1)$")).as_py()
    tidy = pc.replace_substring_regex(tidy, "^(true|t|yes|y)$" if is_flags else "^true$", "1")
    return pc.replace_substring_regex(tidy, "^(false|f|no|n)$" if is_flags else "^false$", "0")


def _parsed(
    values: pa.Array, missing: Sequence[str] | None, decimal: str | None, has_decimal_commas: bool
) -> pa.Array:
    """The slow way, for text that Arrow does not simply read."""
    tidy = tidied(values, missing)
    _refuse_doubtful_marks(tidy, values, decimal, has_decimal_commas)
    tidy = _truths_as_digits(with_points(tidy, decimal))
    is_wrong = pc.invert(pc.match_substring_regex(tidy, NUMBER))
    _refuse_first(is_wrong, values, "is not a number. If it stands for none, list it in missing=")
    return tidy.cast(pa.float64())


def numbers(
    values: pa.Array,
    missing: Sequence[str] | None = None,
    decimal: str | None = None,
    has_decimal_commas: bool = False,
) -> np.ndarray:
    """Finite float64, with NaN for what is missing. The last argument is as in `Chunk`."""
    try:
        if decimal == COMMA and is_text(values):
            raise pa.ArrowInvalid  # Arrow would read 1.250 as one and a quarter.
        result = values.cast(pa.float64(), safe=False).to_numpy(False)
    except pa.ArrowInvalid:
        result = _parsed(values, missing, decimal, has_decimal_commas).to_numpy(False)
    if missing:  # Such as -999, which may be stored as a number.
        words = pa.array(missing, pa.large_string())
        markers = words.filter(pc.match_substring_regex(words, NUMBER)).cast(pa.float64())
        result = np.where(np.isin(result, markers.to_numpy()), np.nan, result)
    limit = np.finfo(np.float32).max
    too_large = (result > limit) | (result < -limit)
    if too_large.any():
        place = too_large.argmax()
        raise CellError(place, f"{values[place].as_py()!r:.60} is not a finite float32")
    return result
