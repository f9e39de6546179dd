"""Making a schema from the options, and from what `guess.py` makes of the first rows."""

import itertools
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
    assigned = options.not_guessed() | set(map(folded, options.dense or ()))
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
        elif sample.has_weights or folded(name) == folded(options.user or ""):  # Both mean ids.
            sparse.append(name)
        elif options.dense is None and guess.is_dense(sample.values(name), options.missing):
            dense.append(name)
        else:
            sparse.append(name)
            if doubt := guess.doubt_about_ids(name, sample.first_values(name)):
                options.doubts.append(doubt)
    return sparse, options.dense or dense


def _slots_of_ids(sparse: Sequence[str], dense: Sequence[str], options: Options) -> list[str]:
    """A column that is split or crossed is a slot too, unless it is dense or bucketed."""
    bucketed = set(map(folded, options.buckets))
    slots = [name for name in sparse if folded(name) not in bucketed]
    numbers = set(map(folded, dense))
    crossed = list(itertools.chain(*options.cross))
    for name in (*options.lists, *crossed):
        if folded(name) not in {*numbers, *bucketed, *map(folded, slots)}:
            slots.append(name)
    for name in crossed:
        if folded(name) in numbers - bucketed:
            raise ValueError(f"cross has the dense column {name!r}; cut it with buckets= first")
    return slots


def _decimal_mark(
    sample: _Sample, first: Chunk, features: Sequence[str], lists: dict[str, str], options: Options
) -> str | None:
    """From the features that are numbers, and from labels and weights, which may be too."""
    if options.decimal is not None or not first.delimiter:
        return options.decimal
    others = [name for name in (*options.labels, options.sample_weight) if name and name in sample]
    values = {name: sample.values(name, lists.get(name)) for name in (*features, *others)}
    decimal = guess.decimal_mark(first, values)
    for name in features:
        is_named = options.dense is not None or folded(name) in options.not_guessed()
        if doubt := guess.doubt_about_numbers(name, sample.first_values(name), decimal, is_named):
            options.doubts.append(doubt)
    return decimal


def check_present(chunks: Sequence[Chunk], names: Sequence[str]) -> None:
    found = dict.fromkeys(name.strip() for chunk in chunks for name, _ in chunk.columns)
    present = set(map(folded, found))
    for name in names:
        if folded(name) not in present:
            raise no_column(chunks[0], name, list(found))


def infer_schema(chunks: Sequence[Chunk], options: Options) -> Schema:
    """The schema for these chunks. Roles that the user did not give come from the values."""
    sample = _Sample(chunks, options)
    sparse = options.sparse
    dense = options.dense or ()
    if sparse is None:
        for chunk in chunks:
            _refuse_unnamed_columns(chunk)
        sparse, dense = _guessed_roles(sample, options)

    sparse = _slots_of_ids(sparse, dense, options)
    others = [name for name in (options.sample_weight, options.user, *options.keep) if name]
    check_present(chunks, [*sparse, *dense, *options.buckets, *others, *options.ignore])

    # Options may differ in letter case. The spelling in a column's role wins.
    spelling = {folded(name): name for name in (*options.buckets, *sparse, *dense)}
    lists = {spelling[folded(name)]: separator for name, separator in options.lists.items()}
    buckets = {spelling[folded(name)]: value for name, value in options.buckets.items()}
    cross = tuple(tuple(spelling[folded(name)] for name in names) for names in options.cross)
    if not (sparse or dense or buckets):
        raise ValueError(
            f"{chunks[0].where(0)}: no column holds ids or numbers; name some in sparse= or dense="
        )
    used = [*options.labels, *sparse, *dense]
    if used:
        check.names("the columns in label, sparse and dense", used)

    numeric = [*dense, *(name for name in buckets if name not in dense)]
    decimal = _decimal_mark(sample, chunks[0], numeric, lists, options)
    has_a_role = {"", *map(folded, [*used, *buckets, *others])}
    schema = Schema(
        label=options.labels if len(options.labels) > 1 else options.first_label,
        sparse=tuple(sparse),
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
        task=options.task,
        sample_weight=options.sample_weight,
        user=options.user,
        keep=options.keep,
        buckets={name: () if isinstance(each, int) else each for name, each in buckets.items()},
        quantiles={name: each for name, each in buckets.items() if isinstance(each, int)},
        cross=cross,
    )
    if cross:
        check.names("the slots, crosses included,", schema.slots)
    return schema
