"""Finding a chunk's columns by name, and saying where a bad value is."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import cells
from .cells import CellError, Chunk, folded
from .numbers import numbers


def _words_among(values: pa.Array, is_missing: np.ndarray) -> int:
    """How many of the missing values were not simply empty."""
    if np.count_nonzero(is_missing) == values.null_count:
        return 0
    written = values.filter(is_missing)
    if cells.is_text(written):
        return pc.sum(pc.not_equal(pc.utf8_trim_whitespace(written), "")).as_py() or 0
    return pc.sum(pc.invert(pc.is_nan(written))).as_py() or 0


def no_column(chunk: Chunk, name: str, names: list[str]) -> ValueError:
    hint = f". If the file has no header, {cells.NAME_THE_COLUMNS}" if chunk.delimiter else ""
    return ValueError(f"{chunk.where(0)}: there is no column {name!r} among {names!s:.300}{hint}")


class Columns:
    """A chunk's columns by name, whatever their letter case."""

    def __init__(self, chunk: Chunk, key_rule: int) -> None:
        self.chunk = chunk
        self._key_rule = key_rule
        self._named: dict[str, list[tuple[str, pa.Array]]] = {}
        for name, column in chunk.columns:
            self._named.setdefault(folded(name), []).append((name, column))

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._named

    def may_hold(self, name: str) -> bool:
        """Whether the column is here, or is one that this chunk's format leaves out when empty."""
        return name in self or self.chunk.ragged

    def raw(self, name: str) -> pa.Array:
        chunk = self.chunk
        similar = self._named.get(folded(name), [])
        exact = [column for spelling, column in similar if spelling == name]
        found = exact or [column for _, column in similar]
        if len(found) == 1:
            return found[0]
        if not found and chunk.ragged:
            return pa.nulls(chunk.size, pa.list_(pa.int64()))
        names = [spelling for spelling, _ in chunk.columns]
        if not found:
            raise no_column(chunk, name, names)
        problem = f"there is more than one column {name!r}"
        raise ValueError(f"{chunk.where(0)}: {problem} among {names!s:.300}")

    @contextlib.contextmanager
    def values(
        self, name: str, separator: str | None = None
    ) -> Iterator[tuple[pa.Array, np.ndarray | None]]:
        """A column's values and their rows. An error in a value gets its file, line and column."""
        column = self.raw(name)
        rows = None
        try:
            values, rows = cells.flattened(column, separator, self._key_rule)
            yield values, rows
        except CellError as error:
            row = error.place if rows is None else int(rows[error.place])
            raise ValueError(f"{self.chunk.where(row)}, column {name!r}: {error}") from None

    def numbers(
        self,
        name: str,
        width: int,
        separator: str | None,
        missing: Sequence[str] | None,
        decimal: str | None,
    ) -> tuple[np.ndarray, int]:
        """`[rows, width]`, with NaN for what is missing; and how many words stood for that."""
        with self.values(name, separator) as (values, rows):
            flat = numbers(values, missing, decimal, self.chunk.has_decimal_commas)
            num_words = _words_among(values, np.isnan(flat))
            if rows is None and width == 1:
                return flat[:, None], num_words
        if rows is None:
            rows = np.arange(len(flat))
        counts = np.bincount(rows, minlength=self.chunk.size)
        is_alone_and_missing = (counts[rows] == 1) & np.isnan(flat)  # It stands for a whole vector.
        counts[rows[is_alone_and_missing]] = 0
        wrong = (counts != 0) & (counts != width)
        if wrong.any():
            where = self.chunk.where(int(wrong.argmax()))
            count = counts[wrong.argmax()]
            raise ValueError(f"{where}, column {name!r}: it has {count} values; expected {width}")
        result = np.full((self.chunk.size, width), np.nan)
        result[counts > 0] = flat[~is_alone_and_missing].reshape(-1, width)
        return result, num_words
