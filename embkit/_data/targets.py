"""What a chunk's samples are trained and judged by: their labels, weights and users."""

from collections.abc import Sequence

import numpy as np

from .._base.notes import NO_USER
from . import cells
from .cells import Chunk
from .columns import Columns


def _refuse_first(
    wrong: np.ndarray, values: np.ndarray, chunk: Chunk, name: str, role: str, expected: str
) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        where = f"{chunk.where(row)}, column {name!r}"
        raise ValueError(f"{where}: the {role} is {found}; expected {expected}")


def numeric_labels(values: np.ndarray, chunk: Chunk, name: str) -> np.ndarray:
    _refuse_first(np.isnan(values), values, chunk, name, "label", "a number")
    return values


def binary_labels(
    values: np.ndarray, chunk: Chunk, name: str, is_signed: dict[str, bool]
) -> np.ndarray:
    """From 0 to 1.

    A column holds -1 and 1, or else values from 0 to 1. Its first that is not 1 tells which, and
    `is_signed` remembers that for later chunks.
    """
    if name not in is_signed and len(others := values[values != 1]):
        is_signed[name] = others[0] == -1
    if is_signed.get(name):
        is_right = np.abs(values) == 1
        expected = "-1 or 1"
    else:
        is_right = (values >= 0) & (values <= 1)
        expected = "0 or 1, or a probability"
    advice = "; give threshold= for ratings, or task='regression'"
    _refuse_first(~is_right, values, chunk, name, "label", expected + advice)
    return np.maximum(values, 0)


def sample_weights(values: np.ndarray, chunk: Chunk, name: str) -> np.ndarray:
    _refuse_first(~(values >= 0), values, chunk, name, "weight", "a number from 0 up")
    return values.astype(np.float32)


def users(columns: Columns, name: str, missing: Sequence[str] | None) -> np.ndarray:
    """Each sample's key in that column, or `NO_USER`."""
    chunk = columns.chunk
    with columns.values(name) as (values, rows):
        keys, is_present, _ = cells.keys(values, missing)
    if chunk.zero_is_padding:
        is_present = is_present & (keys != 0)
    rows = np.flatnonzero(is_present) if rows is None else rows[is_present]
    repeated = rows[1:][rows[1:] == rows[:-1]]
    if len(repeated):
        where = f"{chunk.where(int(repeated[0]))}, column {name!r}"
        raise ValueError(f"{where}: it has several ids; expected one user")
    result = np.full(chunk.size, NO_USER)
    result[rows] = keys[is_present]
    return result
