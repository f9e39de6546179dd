"""Making a schema from the options, and from what `guess.py` makes of the first rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from .._base import checks as check
from . import guess
from .cells import Chunk, folded
from .columns import Columns, no_column
from .options import Options
from .schema import Schema


class _Sample:
    """The first rows, by column, however they were cut into chunks and files."""

    def __init__(self, chunks: Sequence[Chunk], options: Options) -> None:
        self.has_weights = any(chunk.weights for chunk in chunks)
        self.names: dict[str, None] = {}  # In order. A later file's other spellings are left out.
        self._chunks_with: dict[str, list[Columns]] = {}
        for chunk in chunks:
            columns = Columns(chunk, options.key_rule)
            names = [name.strip() for name, _ in chunk.columns]
            self.names |= {name: None for name in names if name not in self}
            for name in dict.fromkeys(map(folded, names)):
                self._chunks_with.setdefault(name, []).append(columns)

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._chunks_with

    def values(self, name: str, separator: str | None = None) -> list[pa.Array]:
        parts = []
        for columns in self._chunks_with[folded(name)]:
            with columns.values(name, separator) as (values, _):
                parts.append(values)
        return parts

    def first_values(self, name: str) -> pa.Array:
        """As text, the few that are enough for a warning."""
        parts = []
        wanted = guess.ENOUGH_FOR_A_WARNING
        for columns in self._chunks_with[folded(name)]:
            with columns.values(name) as (values, _):
                parts.append(values[:wanted].cast(pa.large_string()))
            wanted -= len(parts[-1])
            if not wanted:
                break
        return pa.concat_arrays(parts)

    def rows(self, name: str, separator: str | None) -> Iterator[np.ndarray | None]:
        """For each chunk, the row of each value, if a row may have several."""
        for columns in self._chunks_with[folded(name)]:
            with columns.values(name, separator) as (_, rows):
                yield rows


def _refuse_unnamed_columns(chunk: Chunk) -> None:
    """Only the first column may have values and no name, since it is then a row index."""
    for position, (name, column) in enumerate(chunk.columns):
        if position > 0 and not name.strip() and column.null_count < len(column):
            raise ValueError(f"{chunk.where(0)}: column {position + 1} has values but no name")


def _guessed_roles(sample: _Sample, options: Options) -> tuple[list[str], Sequence[str]]:
    """The sparse and the dense columns, when the user has not listed the sparse ones."""
    others = (options.label or "", *options.ignore, *(options.dense or ()))
    assigned = set(map(folded, others))
    list_names = {folded(name): name for name in options.lists}
    sparse = []
    dense = []
    for name in sample.names:
        if folded(name) in assigned:
            continue
        if folded(name) in list_names:
            sparse.append(list_names[folded(name)])
        elif guess.is_index(name):
            continue
        elif sample.has_weights:  # Only ids have weights.
            sparse.append(name)
        elif options.dense is None and guess.is_dense(sample.values(name), options.missing):
            dense.append(name)
        else:
            sparse.append(name)
            if doubt := guess.doubt_about_ids(name, sample.first_values(name)):
                options.doubts.append(doubt)
    return sparse, options.dense or dense


def infer_schema(chunks: Sequence[Chunk], options: Options) -> Schema:
    """The schema for these chunks. Roles that the user did not give come from the values."""
    sample = _Sample(chunks, options)
    sparse = options.sparse
    dense = options.dense or ()
    if sparse is None:
        for chunk in chunks:
            _refuse_unnamed_columns(chunk)
        sparse, dense = _guessed_roles(sample, options)

    # A column that is split is a slot, unless it is dense. The spelling in its role wins.
    spelling = {folded(name): name for name in (*sparse, *dense)}
    lists = {spelling.get(folded(name), name): sep for name, sep in options.lists.items()}
    sparse = (*sparse, *(name for name in lists if folded(name) not in spelling))
    for name in (*sparse, *dense, *options.ignore):
        if name not in sample:
            raise no_column(chunks[0], name, list(sample.names))
    if not sparse:
        raise ValueError(f"{chunks[0].where(0)}: no column holds ids; name some in sparse=")
    used = [name for name in (options.label, *sparse, *dense) if name]
    check.names("the columns in label, sparse and dense", used)

    decimal = options.decimal
    if decimal is None and chunks[0].delimiter:
        values = {name: sample.values(name, lists.get(name)) for name in dense}
        decimal = guess.decimal_mark(chunks[0], values)
        is_named = options.dense is not None
        for name in dense:
            doubt = guess.doubt_about_numbers(name, sample.first_values(name), decimal, is_named)
            if doubt:
                options.doubts.append(doubt)
    has_a_role = {"", *map(folded, used)}
    return Schema(
        label=options.label,
        sparse=sparse,
        dense={name: guess.dense_width(sample.rows(name, lists.get(name))) for name in dense},
        lists=lists,
        threshold=options.threshold,
        format=options.found_format,
        names=options.names,
        delimiter=chunks[0].delimiter,
        quoted=options.quoted,
        decimal=decimal,
        missing=options.missing,
        ignored=tuple(name for name in sample.names if folded(name) not in has_a_role),
        key_rule=options.key_rule,
    )
