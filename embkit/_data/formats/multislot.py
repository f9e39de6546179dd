"""Paddle's MultiSlot text: for each slot in turn, a count and then that many values.

With the slots `label` and `history`, the line "1 0 2 17 4" has label 0 and history [17, 4].
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cells import Chunk
from ..sources import Block
from .lines import Lines, list_column, tokenize


def _chunk(lines: Lines, names: Sequence[str]) -> Chunk:
    def refuse(wrong: np.ndarray, name: str, cause: str) -> None:
        if wrong.any():
            raise ValueError(f"{lines.where(int(wrong.argmax()))}, column {name!r}: {cause}")

    # All lines advance together, a slot at a time. Each has a cursor at its next count.
    line_lengths = np.bincount(lines.rows, minlength=lines.size)
    ends = line_lengths.cumsum()
    cursors = ends - line_lengths
    columns = []
    for name in names:
        refuse(cursors >= ends, name, "the line ends before it")
        count_texts = lines.tokens.take(cursors)
        is_count = pc.match_substring_regex(count_texts, r"^[0-9]{1,9}$").to_numpy(False)
        refuse(~is_count, name, "its count is not a whole number")
        counts = count_texts.cast(pa.int64()).to_numpy()
        refuse(cursors + counts >= ends, name, "the line ends before its last value")
        bag_starts = counts.cumsum() - counts
        token_indices = np.repeat(cursors + 1 - bag_starts, counts) + np.arange(counts.sum())
        columns.append((name, list_column(lines.tokens.take(token_indices), counts)))
        cursors = cursors + counts + 1
    refuse(cursors < ends, names[-1], "the line goes on after this last column")
    return Chunk(columns, lines.size, lines.where, zero_is_padding=True)


def chunks(name: str, blocks: Iterator[Block], names: Sequence[str] | None) -> Iterator[Chunk]:
    if not names:
        raise ValueError(
            f"{name} is MultiSlot text, which does not name its slots; give them in names="
        )
    for block in blocks:
        yield _chunk(tokenize(name, block), names)
