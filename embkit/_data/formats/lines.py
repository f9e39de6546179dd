"""Splitting lines into tokens at their spaces, for the formats that are written that way."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..sources import Block


class Lines(NamedTuple):
    """The lines of a block that are rows."""

    tokens: pa.Array
    rows: np.ndarray  # each token's row
    size: int
    where: Callable[[int], str]  # a row's file and line


def _where(name: str, line_numbers: np.ndarray, row: int) -> str:
    return f"{name}, line {line_numbers[row]}"


def tokenize(name: str, block: Block, comments: bool = False, keep_blank: bool = False) -> Lines:
    """With `comments`, a line ends at its first "#". One that is only a comment is never a row."""
    data, first_line = block
    lines = pc.split_pattern(pa.array([data[:-1]], pa.large_string()), "\n").flatten()
    lines = pc.ascii_trim_whitespace(lines)
    is_blank = pc.binary_length(lines).to_numpy() == 0
    if comments and b"#" in data:
        lines = pc.replace_substring_regex(lines, r"\s*#.*", "")
    has_tokens = pc.binary_length(lines).to_numpy() > 0
    is_row = has_tokens | (is_blank & keep_blank)
    split = pc.ascii_split_whitespace(lines.filter(has_tokens))
    rows = np.flatnonzero(has_tokens[is_row])[pc.list_parent_indices(split).to_numpy()]
    where = partial(_where, name, np.flatnonzero(is_row) + first_line)
    return Lines(split.flatten(), rows, int(is_row.sum()), where)


def list_column(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    """A column whose rows take that many of the values each."""
    return pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
