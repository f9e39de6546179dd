"""`read`: from files to a data set."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from .._base import checks as check
from .ahead import ahead
from .cells import Chunk
from .dataset import Dataset, Passes
from .formats import delimited, tables, tokens
from .samples import Samples
from .schema import Schema
from .sources import Source, expand

FORMATS = ("parquet", "csv", "tsv", "criteo", *tokens.FORMATS)
_CRITEO = ("label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
Given = dict[str, Any]


def _checked(
    label: str | None = None,
    sparse: Sequence[str] | None = None,
    dense: Sequence[str] | None = None,
    lists: Mapping[str, str] | None = None,
    threshold: float | None = None,
    scale: bool = True,
    like: Dataset | Schema | None = None,
    format: str | None = None,
    names: Sequence[str] | None = None,
) -> Given:
    check.choice("format", format, (None, *FORMATS))
    given = {
        "label": label,
        "sparse": sparse,
        "dense": dense,
        "lists": lists,
        "threshold": threshold,
    }
    if like is not None:
        like = getattr(like, "schema", like)
        if not isinstance(like, Schema):
            raise TypeError(
                f"like must be a Schema or a data set that has one, got {check.describe(like)}"
            )
        if clash := [name for name, value in given.items() if value is not None]:
            raise ValueError(f"like decides {clash}; leave them out")
        label = like.label
        sparse = like.sparse
        dense = list(like.dense)
        lists = like.lists
        names = names or like.names
    elif format == "criteo":
        label = label or "label"
        if sparse is None and dense is None:
            sparse = _CRITEO[14:]
            dense = _CRITEO[1:14]
    if label is not None:
        check.names("label", [label])
    if not isinstance(lists := lists or {}, Mapping) or not all(
        isinstance(s, str) and s for s in lists.values()
    ):
        raise TypeError(
            f"lists must be a dict from column to separator, got {check.describe(lists)}"
        )
    if threshold is not None:
        threshold = check.number("threshold", threshold, -math.inf)
    names = _CRITEO if format == "criteo" and not names else names
    roles = {"sparse": sparse, "dense": dense, "names": names}
    roles = {
        name: check.names(name, value) if value is not None and len(value) else value
        for name, value in roles.items()
    }
    others = {"label": label, "lists": dict(lists), "threshold": threshold, "scale": scale}
    return roles | others | {"like": like, "format": format}


def _file_chunks(file: Any, given: Given) -> Iterator[Chunk]:
    with contextlib.ExitStack() as stack:
        source = Source(file, stack)
        format = given["format"]
        like = given["like"]
        if format == "parquet" or source.start[:4] == b"PAR1":
            yield from tables.parquet_chunks(source)
            return
        blocks = source.blocks()
        first = next((block for block in blocks if block.data.strip()), None)
        if first is None:
            return
        blocks = itertools.chain([first], blocks)
        names = given["names"]
        label = given["label"]
        format = format or (like and like.format) or tokens.sniff(source.name, first.data, label)
        if format in tokens.FORMATS:
            if format in ("libsvm", "libffm") and not like:
                given["label"] = label or "label"
            given["found"] = format
            yield from tokens.chunks(source.name, blocks, format, names)
            return
        choices = [names, [name for name in names if name != label or not like]] if names else []
        wanted = names or [
            label or "",
            *(given["sparse"] or ()),
            *(given["dense"] or ()),
            *given["lists"],
        ]
        yield from delimited.chunks(
            source.name, blocks, list(filter(None, wanted)), choices, given["lists"]
        )


def _begin(
    name: str, chunks: Iterator[Chunk], given: Given, limit: float
) -> tuple[Schema, Iterator[Chunk]]:
    """The schema, from the first chunk; or from up to `limit` rows, where slots come and go."""
    seen: list[Chunk] = []
    for chunk in chunks:
        seen.append(chunk)
        if not chunk.ragged or given["like"] or sum(each.size for each in seen) >= limit:
            break
    if not seen:
        raise ValueError(f"{name} holds no samples")
    schema = given["like"] or Schema._choose(seen, given | {"format": given.get("found")})
    return schema, itertools.chain((seen.pop(0) for _ in range(len(seen))), chunks)


def _passes(
    schema: Schema, chunks: Iterator[Chunk], given: Given, limit: float
) -> Iterator[Samples]:
    """Samples whose dense values are still raw, in passes of `limit` or a chunk more."""
    parts: list[Samples] = []
    negatives = set[float]()
    labelled = None
    known = {delimited.folded(name) for name in (schema.label or "", *schema.sparse, *schema.dense)}
    for chunk in chunks:
        late = [name for name, _ in chunk.columns if delimited.folded(name) not in known]
        if late and chunk.ragged and given["sparse"] is None:
            raise ValueError(
                f"{chunk.where(0)} onwards has the new slots {late[:9]}; name all in sparse"
            )
        batch = schema._convert(chunk, negatives, bool(given["like"]) and not labelled)
        if labelled is False and batch.labels is not None:
            raise ValueError(
                f"{chunk.where(0)} onwards has labels, but the samples before have none"
            )
        labelled = batch.labels is not None
        parts.append(Samples.of(batch))
        if sum(part.size for part in parts) >= limit:
            parts[:] = [Samples.joined(parts)]
            yield parts.pop()
    if parts:
        parts[:] = [Samples.joined(parts)]
        yield parts.pop()


def _dataset(
    name: str, open_chunks: Callable[[], Iterator[Chunk]], given: Given, limit: float
) -> Dataset:
    schema, chunks = _begin(name, open_chunks(), given, limit)
    rest = _passes(schema, chunks, given, limit)
    held = [next(rest)]
    if given["scale"] and not given["like"] and held[0].dense is not None:
        schema = schema._scaled_to(held[0].dense)
    if limit == math.inf:
        schema._scale(held[0].dense)
        return Dataset._of(held[0], schema)

    def load() -> Iterator[Samples]:
        """The first time, go on from the pass that is already here."""
        first = (held.pop() for _ in range(len(held)))
        for samples in itertools.chain(
            first, rest if held else _passes(schema, open_chunks(), given, limit)
        ):
            schema._scale(samples.dense)
            yield samples
            del samples

    none = torch.empty(0, dtype=torch.int64, device="cpu")
    data = Passes._of(Samples.of(held[0].pack(none)), schema)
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
    given = _checked(label, sparse, dense, lists, threshold, scale, like, format, names)
    limit = math.inf if pass_size is None else check.integer("pass_size", pass_size, 1)
    files = expand(path)
    opened = itertools.count()
    name = str(getattr(path, "name", "<stream>") if hasattr(path, "read") else path)

    def open_chunks() -> Iterator[Chunk]:
        if next(opened) and not all(isinstance(file, Path) and file.is_file() for file in files):
            raise ValueError(f"{name} is a stream, which can be read in passes only once")
        return ahead(chunk for file in files for chunk in _file_chunks(file, given) if chunk.size)

    return _dataset(name, open_chunks, given, limit)


def read_table(table: Any, **options: Any) -> Dataset:
    if not isinstance(table, pa.Table | pa.RecordBatch):
        raise TypeError(f"table must be an Arrow table, got {type(table).__name__}")
    starts = range(0, len(table), tables.ROWS)
    chunks = (tables.chunk_of("the table", table.slice(at, tables.ROWS), at) for at in starts)
    return _dataset("the table", lambda: chunks, _checked(**options), math.inf)
