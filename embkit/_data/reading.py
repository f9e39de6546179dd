"""`read`: from files to a data set."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from .._base import checks as check
from . import guess
from .ahead import ahead
from .cells import Chunk, folded
from .dataset import Dataset, Passes
from .formats import delimited, feather, jsonl, multislot, parquet, tokens
from .options import TOKEN_FORMATS, Options, check_options
from .paths import File, expand
from .pipeline import finished, load_first_pass, raw_passes
from .samples import Samples
from .schema import Progress, Schema
from .sources import Source

_FIRST_LINES = 200  # Those that the format is guessed from.


def _text_chunks(source: Source, options: Options) -> Iterator[Chunk]:
    blocks = source.blocks()
    first = next((block for block in blocks if block.data.strip()), None)
    if first is None:
        return
    blocks = itertools.chain([first], blocks)
    lines = [line.decode() for line in first.data.split(b"\n", _FIRST_LINES)[:-1]]
    format = options.format or guess.text_format(source.name, lines, options)
    options.found_format = options.found_format or format

    if format == "jsonl":
        yield from jsonl.chunks(source.name, blocks, options.column_filter())
    elif format == "multislot":
        yield from multislot.chunks(source.name, blocks, options.names)
    elif format in TOKEN_FORMATS:
        if format in tokens.LABEL_FIRST and not options.like:
            options.labels = options.labels or ("label",)
        label = options.first_label
        yield from tokens.chunks(source.name, blocks, format, label, bool(options.like))
    else:
        dialect = guess.dialect(source.name, lines, options)
        options.delimiter = options.delimiter or dialect.delimiter
        yield from delimited.chunks(source.name, blocks, dialect, options)


def _source_chunks(source: Source, options: Options) -> Iterator[Chunk]:
    """Find a file's format, and read it. What the first file decides goes into `options`."""
    format = guess.binary_format(source.name, source.start) or options.format
    if format not in ("parquet", "feather"):
        return _text_chunks(source, options)
    options.found_format = options.found_format or format
    if format == "feather":
        return feather.chunks(source)
    return parquet.chunks(source, options.column_filter(), options.pass_size)


def _file_chunks(file: File, options: Options) -> Iterator[Chunk]:
    with contextlib.ExitStack() as stack:
        for chunk in _source_chunks(Source(file.path, stack), options):
            if file.partition and not options.is_tokens:
                present = {folded(name) for name, _ in chunk.columns}
                for name, value in file.partition.items():
                    if folded(name) not in present:
                        cell = pa.scalar(value, pa.large_string())
                        chunk.columns.append((name, pa.repeat(cell, chunk.size)))
            if chunk.size:
                yield chunk


def _read_in_passes(
    name: str, open_chunks: Callable[[], Iterator[Chunk]], options: Options
) -> Dataset:
    progress = Progress(decimal=options.decimal)
    schema, first, later = load_first_pass(name, open_chunks(), options, progress)
    unused = [first]

    def passes() -> Iterator[Samples]:
        if unused:  # the first epoch goes on from the pass that is already in memory
            yield unused.pop()
            yield from later
        else:
            afresh = Progress(decimal=options.decimal)
            yield from raw_passes(schema, open_chunks(), options, afresh)

    data = Passes._of(finished(schema, first.emptied()), schema)
    data._load = lambda: map(functools.partial(finished, schema), passes())
    data._missing_words = dict(+progress.words)
    return data


def read(
    path: Any,
    *,
    label: str | Sequence[str] | None = None,
    sparse: Sequence[str] | None = None,
    dense: Sequence[str] | None = None,
    lists: Mapping[str, str] | None = None,
    ignore: Sequence[str] | None = None,
    missing: Sequence[str | float] | None = None,
    format: str | None = None,
    like: Dataset | Schema | None = None,
    names: Sequence[str] | None = None,
    decimal: str | None = None,
    quoted: bool | None = None,
    threshold: float | None = None,
    scale: bool = True,
    pass_size: int | None = None,
    key_rule: int | None = None,
    task: str | None = None,
    sample_weight: str | None = None,
    user: str | None = None,
    keep: Sequence[str] | None = None,
    buckets: Mapping[str, int | Sequence[float]] | None = None,
    cross: Sequence[Sequence[str]] | None = None,
    keep_ids: Sequence[str] | bool | None = None,
) -> Dataset:
    """Read a click log. Whatever is damaged or ambiguous raises, naming the file, line and column.

    Args:
        path: a file, folder or glob, a list of them, or an open stream. It may be compressed.
        label: the column of 0/1, -1/1, true/false or probabilities; or a list of such columns.
        sparse: the columns of ids. Without it, columns get their roles from their values: whole
            numbers and text are ids, and other numbers are dense.
        dense: the columns of numbers.
        lists: text columns to split into several values, such as `{"genres": "|"}`. They are ids,
            unless they are also in `dense`.
        ignore: columns to leave out.
        missing: the values that stand for none, beside a blank. By default `NA`, `null` and the
            like. With `[]`, Namibia's `NA` is an id.
        format: "criteo" and "multislot" must be named. "parquet", "feather", "csv", "tsv", "jsonl",
            "libsvm", "libffm", "slot:value" and "value:slot" are recognised. In MultiSlot text,
            id 0 is padding.
        like: a data set or schema to take roles, scaling and dialect from. The label may then be
            absent.
        names: the columns' names, for a file without a header.
        decimal: "." or ",". The other mark may then group thousands.
        quoted: False if `"` is an ordinary character in delimited text. True if quoted cells hold
            lines that look like rows.
        threshold: makes the label whether its column reaches this, as for ratings.
        scale: whether to compress and standardise dense values; see `Schema`.
        pass_size: hold only two passes of about this many samples at a time. Roles and scaling
            come from the first. Such data has no `len()` and no `split()`.
        key_rule: 1 for the first release's keys of booleans, times, decimals, bracketed lists and
            ids with commas. A schema keeps its own rule, so `like` needs none.
        task: "binary", the default; or "regression", for labels that are any number.
        sample_weight: the column that says how many samples each one stands for.
        user: the column of ids that per-user AUC groups by. It may be a slot too.
        keep: columns to carry along as they are, in `data.columns`, such as a time to split by.
            Like `sample_weight`, they are features only if also named as such.
        buckets: columns of numbers to cut into slots: `{"price": 32}` at quantiles, or
            `{"age": [18, 65]}` at those edges.
        cross: groups of slots to combine. `[("user", "genre")]` adds the slot `user*genre`.
        keep_ids: the slots whose raw ids to remember, for `schema.ids`; or True for all. With
            `like`, the new data's schema has the earlier ids too.
    """
    options = check_options(
        label=label,
        sparse=sparse,
        dense=dense,
        lists=lists,
        ignore=ignore,
        missing=missing,
        format=format,
        like=like,
        names=names,
        decimal=decimal,
        quoted=quoted,
        threshold=threshold,
        scale=scale,
        key_rule=key_rule,
        task=task,
        sample_weight=sample_weight,
        user=user,
        keep=keep,
        buckets=buckets,
        cross=cross,
        keep_ids=keep_ids,
    )
    if pass_size is not None:
        options.pass_size = check.integer("pass_size", pass_size, 1)
    files = expand(path)
    is_stream = hasattr(path, "read")
    name = str(getattr(path, "name", "<stream>") if is_stream else path)
    opened_before = False

    def open_chunks() -> Iterator[Chunk]:
        nonlocal opened_before
        are_files = (isinstance(file.path, Path) and file.path.is_file() for file in files)
        if opened_before and not all(are_files):
            raise ValueError(f"{name} is a stream, which can be read in passes only once")
        opened_before = True
        return ahead(chunk for file in files for chunk in _file_chunks(file, options))

    if pass_size is None:
        data = Dataset._of_chunks(name, open_chunks(), options)
    else:
        data = _read_in_passes(name, open_chunks, options)
    options.warn()
    return data
