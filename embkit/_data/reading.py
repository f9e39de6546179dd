"""`read`: from files to a data set."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._base import checks as check
from .ahead import ahead
from .cells import Chunk
from .dataset import Dataset, Passes
from .formats import delimited, multislot, parquet, tokens
from .options import Options, check_options
from .pipeline import load_all, load_first_pass, unscaled_passes
from .samples import Samples
from .schema import Schema
from .sources import Block, Source, expand


def _delimited_chunks(name: str, blocks: Iterator[Block], options: Options) -> Iterator[Chunk]:
    if options.names:
        wanted = list(options.names)
        # A file that is read like another may lack the label's column.
        without_label = [column for column in wanted if column != options.label]
        layouts = [wanted, without_label] if options.like else [wanted]
    else:
        roles = [options.label, *(options.sparse or ()), *(options.dense or ()), *options.lists]
        wanted = [column for column in roles if column]
        layouts = []
    return delimited.chunks(name, blocks, wanted, layouts, options.lists)


def _file_chunks(file: Any, options: Options) -> Iterator[Chunk]:
    """Open a file, find its format, and read it. What the format decides goes into `options`."""
    with contextlib.ExitStack() as stack:
        source = Source(file, stack)
        if options.format == "parquet" or source.start.startswith(parquet.MAGIC):
            yield from parquet.chunks(source)
            return
        blocks = source.blocks()
        first = next((block for block in blocks if block.data.strip()), None)
        if first is None:
            return
        blocks = itertools.chain([first], blocks)

        format = options.format
        if not format and options.like:
            format = options.like.format
        if not format:
            format = tokens.sniff(source.name, first.data, options.label)

        if format == "multislot":
            options.found_format = format
            yield from multislot.chunks(source.name, blocks, options.names)
        elif format in tokens.FORMATS:
            options.found_format = format
            if format in tokens.LABEL_FIRST and not options.like:
                options.label = options.label or "label"
            yield from tokens.chunks(source.name, blocks, format)
        else:
            yield from _delimited_chunks(source.name, blocks, options)


def _read_in_passes(
    name: str, open_chunks: Callable[[], Iterator[Chunk]], options: Options, pass_size: int
) -> Dataset:
    schema, first, later = load_first_pass(name, open_chunks(), options, pass_size)
    unused = [first]

    def passes() -> Iterator[Samples]:
        if unused:  # the first epoch goes on from the pass that is already in memory
            yield unused.pop()
            yield from later
        else:
            yield from unscaled_passes(schema, open_chunks(), options, pass_size)

    def load() -> Iterator[Samples]:
        for samples in passes():
            schema._scale(samples.dense)
            yield samples
            del samples  # or it would stay in memory while the next pass loads

    data = Passes._of(first.emptied(), schema)
    data._load = load
    return data


def read(
    path: Any,
    *,
    label: str | None = None,
    sparse: Sequence[str] | None = None,
    dense: Sequence[str] | None = None,
    lists: Mapping[str, str] | None = None,
    format: str | None = None,
    like: Dataset | Schema | None = None,
    names: Sequence[str] | None = None,
    threshold: float | None = None,
    scale: bool = True,
    pass_size: int | None = None,
) -> Dataset:
    """Read a click log. Whatever is damaged or ambiguous raises, naming the file, line and column.

    Args:
        path: a file, folder or glob, a list of them, or an open stream. Text may be gzipped.
        label: the column of 0/1, -1/1 or true/false.
        sparse: the columns of ids. Without it, columns get their roles from their values: whole
            numbers and text are ids, and other numbers are dense.
        dense: the columns of numbers.
        lists: text columns to split into several ids, such as `{"genres": "|"}`.
        format: "criteo" and "multislot" must be named. "parquet", "csv", "tsv", "libsvm", "libffm",
            "slot:value" and "value:slot" are recognised. In MultiSlot text, id 0 is padding.
        like: a data set or schema to take roles and scaling from. The label may then be absent.
        names: the columns' names, for a file without a header.
        threshold: makes the label whether its column reaches this, as for ratings.
        scale: whether to compress and standardise dense values; see `Schema`.
        pass_size: hold only two passes of about this many samples at a time. Roles and scaling
            come from the first. Such data has no `len()` and no `split()`.
    """
    options = check_options(label, sparse, dense, lists, threshold, scale, like, format, names)
    if pass_size is not None:
        pass_size = check.integer("pass_size", pass_size, 1)
    files = expand(path)
    is_stream = hasattr(path, "read")
    name = str(getattr(path, "name", "<stream>") if is_stream else path)
    opened_before = False

    def open_chunks() -> Iterator[Chunk]:
        nonlocal opened_before
        if opened_before and not all(isinstance(file, Path) and file.is_file() for file in files):
            raise ValueError(f"{name} is a stream, which can be read in passes only once")
        opened_before = True
        return ahead(chunk for file in files for chunk in _file_chunks(file, options) if chunk.size)

    if pass_size is not None:
        return _read_in_passes(name, open_chunks, options, pass_size)
    samples, schema = load_all(name, open_chunks(), options)
    return Dataset._of(samples, schema)
