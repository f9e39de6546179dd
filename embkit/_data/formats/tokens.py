"""Lines of tokens between spaces: libsvm, libffm, and Paddle's three formats."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cells import CellError, Chunk, numbers
from ..sources import Block

FORMATS = ("libsvm", "libffm", "slot:value", "value:slot", "multislot")
_SHAPES = {"libsvm": "id:weight", "libffm": "field:id:weight"}


def sniff(name: str, start: bytes, label: str | None) -> str | None:
    """The format of a file's first lines, or None if they are not tokens."""
    lines = [line.partition("#")[0].split() for line in start.decode().split("\n", 200)[:200]]
    lines = [line for line in lines if line]
    rest = next((line[1:] for line in lines[:3] if line[1:]), [])
    if not rest or not all(re.fullmatch(r"[^:,;]+(:[^:,;]+){1,2}", token) for token in rest):
        return None
    if ":" not in lines[0][0]:
        return "libffm" if rest[0].count(":") == 2 else "libsvm"
    sides = [all(label in [t.split(":")[side] for t in line] for line in lines) for side in (0, -1)]
    if sides.count(True) != 1:
        raise ValueError(
            f"{name} could be slot:value or value:slot text, and the label {label!r} does not "
            "tell which; give the format"
        )
    return "slot:value" if sides[0] else "value:slot"


def _lists(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)


def _pairs(
    tokens: pa.Array, rows: np.ndarray, size: int, format: str, where: Callable[[int], str]
) -> Chunk:
    shape = _SHAPES.get(format, format)
    columns = []
    if format in _SHAPES:  # the label comes first, unless the line has none
        is_label = (np.diff(rows, prepend=-1) > 0) & ~pc.match_substring(tokens, ":").to_numpy(
            False
        )
        columns = [
            ("label", _lists(tokens.filter(is_label), np.bincount(rows[is_label], minlength=size)))
        ]
        tokens = tokens.filter(~is_label)
        rows = rows[~is_label]
    pattern = "^" + ":".join(f"(?P<{part}>[^:]+)" for part in shape.split(":")) + "$"
    parsed = pc.extract_regex(tokens, pattern)
    if (place := pc.index(parsed.is_valid(), False).as_py()) >= 0:
        raise ValueError(f"{where(rows[place])}: {tokens[place].as_py()!r:.60} is not {shape}")
    parts = dict(zip(shape.split(":"), parsed.flatten(), strict=True))
    weights = None
    values = parts["id" if "id" in parts else "value"]
    if "weight" in parts:
        try:
            weights = numbers(parts["weight"])
            if np.isnan(weights).any():
                raise CellError(np.isnan(weights).argmax(), "a weight is missing")
        except CellError as error:
            raise ValueError(
                f"{where(rows[error.place])}, id {values[error.place]}: {error}"
            ) from None
    if format == "libsvm" and weights is not None:  # qid:3 is an id, not a weight
        is_query = pc.equal(values, "qid")
        parts["slot"], values = (
            pc.if_else(is_query, "qid", "features"),
            pc.if_else(is_query, parts["weight"], values),
        )
        weights = np.where(is_query.to_numpy(False), 1, weights)
    slots = parts["slot" if "slot" in parts else "field"].dictionary_encode()
    if len(slots.dictionary) > 4096:
        raise ValueError(
            f"{where(0)} onwards has {len(slots.dictionary):,} slots; is {format} the right format?"
        )
    codes = slots.indices.to_numpy()
    by_slot = dict[str, np.ndarray]()
    groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum())
    for slot, own in zip(slots.dictionary.to_pylist(), groups, strict=False):
        columns.append((slot, _lists(values.take(own), np.bincount(rows[own], minlength=size))))
        by_slot |= {} if weights is None else {slot: weights[own]}
    columns.sort(key=lambda column: (len(column[0]), column[0]))  # numbers in their order
    return Chunk(columns, size, where, by_slot, ragged=True)


def _multislot(
    tokens: pa.Array, rows: np.ndarray, size: int, names: Sequence[str], where: Callable[[int], str]
) -> Chunk:
    """Each slot is a count and then that many values. Id 0 is padding; see `read`."""
    ends = np.bincount(rows, minlength=size).cumsum()
    at = ends - np.bincount(rows, minlength=size)
    columns = []

    def refuse(wrong: np.ndarray, name: str, cause: str) -> None:
        if wrong.any():
            raise ValueError(f"{where(int(wrong.argmax()))}, column {name!r}: {cause}")

    for name in names:
        refuse(at >= ends, name, "the line ends before it")
        texts = tokens.take(at)
        refuse(
            ~pc.match_substring_regex(texts, r"^[0-9]{1,9}$").to_numpy(False),
            name,
            "its count is not a whole number",
        )
        counts = texts.cast(pa.int64()).to_numpy()
        refuse(at + counts >= ends, name, "the line ends before its last value")
        places = np.repeat(at + 1 - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        columns.append((name, _lists(tokens.take(places), counts)))
        at = at + counts + 1
    refuse(at < ends, names[-1], "the line goes on after this last column")
    return Chunk(columns, size, where, zero_is_padding=True)


def chunks(
    name: str, blocks: Iterator[Block], format: str, names: Sequence[str] | None
) -> Iterator[Chunk]:
    if format == "multislot" and not names:
        raise ValueError(
            f"{name} is MultiSlot text, which does not name its slots; give their names"
        )
    for data, first_line in blocks:
        lines = pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten()
        if format in _SHAPES and b"#" in data:
            lines = pc.replace_substring_regex(lines, "#.*", "")
        lines = pc.ascii_trim_whitespace(lines)
        used = np.flatnonzero(pc.binary_length(lines).to_numpy())
        split = pc.ascii_split_whitespace(lines.take(used))
        tokens = split.flatten()
        rows = pc.list_parent_indices(split).to_numpy()

        def where(row: int, lines: np.ndarray = used + first_line) -> str:
            return f"{name}, line {lines[row]}"

        if len(used) and format == "multislot":
            yield _multislot(tokens, rows, len(used), names or (), where)
        elif len(used):
            yield _pairs(tokens, rows, len(used), format, where)
