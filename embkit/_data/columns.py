"""Finding a chunk's columns by name, and saying where a bad value is."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from . import cells
from .cells import CellError, Chunk, folded


class Columns:
    """A chunk's columns by name, whatever their letter case."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self._named: dict[str, list[tuple[str, pa.Array]]] = {}
        for name, column in chunk.columns:
            self._named.setdefault(folded(name), []).append((name, column))

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._named

    def _find(self, name: str) -> pa.Array:
        chunk = self.chunk
        similar = self._named.get(folded(name), [])
        exact = [column for spelling, column in similar if spelling == name]
        found = exact or [column for _, column in similar]
        if len(found) == 1:
            return found[0]
        if not found and chunk.ragged:
            return pa.nulls(chunk.size, pa.list_(pa.int64()))
        names = str([spelling for spelling, _ in chunk.columns])[:300]
        problem = "more than one column" if found else "no column"
        raise ValueError(f"{chunk.where(0)}: there is {problem} {name!r} among {names}")

    @contextlib.contextmanager
    def values(
        self, name: str, separator: str | None = None
    ) -> Iterator[tuple[pa.Array, np.ndarray | None]]:
        """A column's values and their rows. An error in a value gets its file, line and column."""
        column = self._find(name)
        rows = None
        try:
            values, rows = cells.flattened(column, separator)
            yield values, rows
        except CellError as error:
            row = error.place if rows is None else int(rows[error.place])
            raise ValueError(f"{self.chunk.where(row)}, column {name!r}: {error}") from None

    def numbers(self, name: str, width: int) -> np.ndarray:
        """`[rows, width]`, with NaN for what is missing."""
        with self.values(name) as (values, rows):
            flat = cells.numbers(values)
            if rows is None and width == 1:
                return flat[:, None]
            if rows is None:
                counts = np.where(np.isnan(flat), 0, 1)
            else:
                counts = np.bincount(rows, minlength=self.chunk.size)
        wrong = (counts != 0) & (counts != width)
        if wrong.any():
            where = self.chunk.where(int(wrong.argmax()))
            count = counts[wrong.argmax()]
            raise ValueError(f"{where}, column {name!r}: it has {count} values; expected {width}")
        result = np.full((self.chunk.size, width), np.nan)
        result[counts > 0] = flat[: counts.sum()].reshape(-1, width)
        return result
