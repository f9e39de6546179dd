"""Tokens with colons in them: libsvm, libffm, and Paddle's slot:value and value:slot."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cells import CellError, Chunk
from ..numbers import numbers
from ..sources import Block
from .lines import Lines, list_column, tokenize

# The parts of a token in each format.
_SHAPES = {
    "libsvm": "id:weight",
    "libffm": "field:id:weight",
    "slot:value": "slot:value",
    "value:slot": "value:slot",
}
LABEL_FIRST = ("libsvm", "libffm")  # a line starts with a bare label, and may end in a comment
_MAX_SLOTS = 4096


def _take_labels(lines: Lines) -> tuple[pa.Array, Lines]:
    """The column of labels, and the lines without them. A line may have no label."""
    starts_line = np.diff(lines.rows, prepend=-1) > 0
    has_colon = pc.match_substring(lines.tokens, ":").to_numpy(False)
    is_label = starts_line & ~has_colon
    counts = np.bincount(lines.rows[is_label], minlength=lines.size)
    labels = list_column(lines.tokens.filter(is_label), counts)
    return labels, lines._replace(tokens=lines.tokens.filter(~is_label), rows=lines.rows[~is_label])


def _split_tokens(lines: Lines, shape: str) -> dict[str, pa.Array]:
    """Every token's parts, by their names in `shape`."""
    part_names = shape.split(":")
    split = pc.split_pattern(lines.tokens, ":")
    parts = split.flatten()
    is_bad = pc.list_value_length(split).to_numpy() != len(part_names)
    empty_parts = np.flatnonzero(pc.binary_length(parts).to_numpy() == 0)
    is_bad[np.searchsorted(split.offsets.to_numpy(), empty_parts, "right") - 1] = True
    if is_bad.any():
        bad = int(is_bad.argmax())
        token = lines.tokens[bad].as_py()
        raise ValueError(f"{lines.where(lines.rows[bad])}: {token!r:.60} is not {shape}")
    firsts = np.arange(0, len(parts), len(part_names))
    return {name: parts.take(firsts + place) for place, name in enumerate(part_names)}


def _weights(lines: Lines, parts: dict[str, pa.Array]) -> np.ndarray:
    try:
        weights = numbers(parts["weight"])
        if np.isnan(weights).any():
            raise CellError(np.isnan(weights).argmax(), "a weight is missing")
    except CellError as error:
        where = lines.where(lines.rows[error.place])
        raise ValueError(f"{where}, id {parts['id'][error.place]}: {error}") from None
    return weights


def _parse(lines: Lines, format: str) -> tuple[pa.Array, pa.Array, np.ndarray | None]:
    """Each token's slot, value and weight."""
    parts = _split_tokens(lines, _SHAPES[format])
    if format == "libffm":
        return parts["field"], parts["id"], _weights(lines, parts)
    if format == "libsvm":
        # All ids share one slot, except that "qid:3" is the query id 3, not an id with a weight.
        is_query = pc.equal(parts["id"], "qid")
        slots = pc.if_else(is_query, "qid", "features")
        values = pc.if_else(is_query, parts["weight"], parts["id"])
        weights = np.where(is_query.to_numpy(False), 1, _weights(lines, parts))
        return slots, values, weights
    return parts["slot"], parts["value"], None


def _chunk(lines: Lines, format: str, label: str | None) -> Chunk:
    """Group the tokens into one column of lists for each slot."""
    columns = []
    if format in LABEL_FIRST:
        labels, lines = _take_labels(lines)
        columns.append((label or "label", labels))
    slots, values, weights = _parse(lines, format)
    slots = slots.dictionary_encode()
    if len(slots.dictionary) > _MAX_SLOTS:
        raise ValueError(
            f"{lines.where(0)} onwards has {len(slots.dictionary):,} slots; "
            f"is {format} the right format?"
        )
    codes = slots.indices.to_numpy()
    tokens_by_slot = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum())
    slot_weights = {}
    for slot, indices in zip(slots.dictionary.to_pylist(), tokens_by_slot, strict=False):
        lengths = np.bincount(lines.rows[indices], minlength=lines.size)
        columns.append((slot, list_column(values.take(indices), lengths)))
        if weights is not None:
            slot_weights[slot] = weights[indices]
    # Shorter names first, so that numbered slots come in numerical order.
    columns.sort(key=lambda column: (len(column[0]), column[0]))
    return Chunk(columns, lines.size, lines.where, slot_weights, ragged=True)


def _has_labels(chunk: Chunk, label: str | None) -> bool:
    return any(name == label and len(column.flatten()) for name, column in chunk.columns)


def chunks(
    name: str, blocks: Iterator[Block], format: str, label: str | None, is_scored: bool
) -> Iterator[Chunk]:
    comments = format in LABEL_FIRST
    for block in blocks:
        chunk = _chunk(tokenize(name, block, comments), format, label)
        # A line that is to be scored is a sample even if it is blank, or predictions would shift.
        if is_scored and not _has_labels(chunk, label) and chunk.size < block.data.count(b"\n"):
            chunk = _chunk(tokenize(name, block, comments, keep_blank=True), format, label)
        yield chunk
