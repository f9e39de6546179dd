"""Splitting lines into tokens at their spaces, for the formats that are written that way."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..sources import Block


class Lines(NamedTuple):
    """The lines of a block that are not blank. Each is a row."""

    tokens: pa.Array
    rows: np.ndarray  # each token's row
    size: int
    where: Callable[[int], str]  # a row's file and line


def _where(name: str, line_numbers: np.ndarray, row: int) -> str:
    return f"{name}, line {line_numbers[row]}"


def tokenize(name: str, blocks: Iterator[Block], comments: bool = False) -> Iterator[Lines]:
    """Each block's tokens. With `comments`, a line ends at its first "#"."""
    for data, first_line in blocks:
        lines = pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten()
        if comments and b"#" in data:
            lines = pc.replace_substring_regex(lines, "#.*", "")
        lines = pc.ascii_trim_whitespace(lines)
        not_blank = np.flatnonzero(pc.binary_length(lines).to_numpy())
        if len(not_blank) == 0:
            continue
        split = pc.ascii_split_whitespace(lines.take(not_blank))
        rows = pc.list_parent_indices(split).to_numpy()
        where = partial(_where, name, not_blank + first_line)
        yield Lines(split.flatten(), rows, len(not_blank), where)


def list_column(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    """A column whose rows take that many of the values each."""
    return pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
