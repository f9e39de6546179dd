"""From chunks of columns to `Samples`: settle the schema, convert each chunk, and join them."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from .cells import Chunk, folded
from .columns import Columns
from .guess import rows_for_roles
from .kept import kept_columns
from .options import Options
from .raw_ids import RawIds
from .roles import check_present, infer_schema
from .samples import Samples
from .schema import Progress, Schema

_LEAST_BYTES = 4 << 20  # So that a small pass does not decide from a few rows.
_DERIVED_AT_ONCE = 1 << 15  # samples


def _first_rows(chunks: list[Chunk], count: float) -> list[Chunk]:
    last = chunks[-1]
    size = int(last.size - max(sum(chunk.size for chunk in chunks) - count, 0))
    columns = [(name, column[:size]) for name, column in last.columns]
    return [*chunks[:-1], last._replace(columns=columns, size=size)]


def _ready_for_ids(schema: Schema, wanted: tuple[str, ...] | bool | None) -> Schema:
    """With a record of ids of its own, so that reading `like` a schema leaves that one alone."""
    slots = {folded(slot): slot for slot in schema.sparse}
    if wanted is None:
        wanted = schema.keep_ids
    elif isinstance(wanted, bool):
        wanted = schema.sparse if wanted else ()
    if unknown := [name for name in wanted if folded(name) not in slots]:
        raise ValueError(
            f"keep_ids has {unknown}, but the columns of ids are {list(schema.sparse)}"
        )
    if not wanted and not schema.keep_ids:
        return schema
    kept = tuple(slots[folded(name)] for name in wanted)
    return dataclasses.replace(schema, keep_ids=kept, _ids=RawIds(schema._ids.tables()))


def _settle_schema(
    name: str, chunks: Iterator[Chunk], options: Options
) -> tuple[Schema, Iterator[Chunk]]:
    """The schema, and all the chunks again, including those that were read to find it."""
    seen: list[Chunk] = []
    num_rows = 0
    num_bytes = 0
    for chunk in chunks:
        seen.append(chunk)
        num_rows += chunk.size
        num_bytes += sum(column.get_total_buffer_size() for _, column in chunk.columns)
        fills_a_pass = num_rows >= options.pass_size and num_bytes >= _LEAST_BYTES
        if options.like or fills_a_pass or num_rows >= rows_for_roles(seen[0]):
            break
    if not seen:
        raise ValueError(f"{name} holds no samples")
    schema = options.like or infer_schema(_first_rows(seen, rows_for_roles(seen[0])), options)
    if options.keep != schema.keep:  # These were asked for beside `like`, so they must be there.
        check_present(seen, options.keep)
        schema = dataclasses.replace(schema, keep=options.keep)
    schema = _ready_for_ids(schema, options.keep_ids)
    replayed = (seen.pop(0) for _ in range(len(seen)))  # popped, so each is freed once converted
    return schema, itertools.chain(replayed, chunks)


def _join_and_clear(parts: list[Samples]) -> Samples:
    """Join the parts and let go of them, so that a paused generator holds no samples."""
    joined = Samples.joined(parts)
    parts.clear()
    return joined


def _note_missing_weights(columns: Columns, name: str, options: Options) -> None:
    """A test set may well have none, where its training set was downsampled."""
    doubt = f"some labelled samples have no column {name!r}, so each of them has weight 1"
    if options.like is None:
        raise ValueError(f"{columns.chunk.where(0)} onwards has no column {name!r} for its weights")
    if doubt not in options.doubts:
        options.doubts.append(doubt)


def raw_passes(
    schema: Schema, chunks: Iterator[Chunk], options: Options, progress: Progress
) -> Iterator[Samples]:
    """Samples that are not yet `finished`, in passes that run over by up to a chunk."""
    parts: list[Samples] = []
    labelled = None  # unknown until the first chunk
    known = schema._folded_names() | set(map(folded, (*schema.ignored, *schema.keep)))
    for chunk in chunks:
        new_slots = [name for name, _ in chunk.columns if folded(name) not in known]
        if new_slots and chunk.ragged and options.sparse is None:
            raise ValueError(
                f"{chunk.where(0)} onwards has the new slots {new_slots[:9]}; name all in sparse="
            )
        optional_label = options.like is not None and not labelled
        columns = Columns(chunk, schema.key_rule)
        batch = schema._convert(columns, progress, optional_label)
        if labelled is False and batch.labels is not None:
            raise ValueError(
                f"{chunk.where(0)} onwards has labels, but the samples before have none"
            )
        labelled = batch.labels is not None
        if labelled and schema.sample_weight and batch.sample_weight is None:
            _note_missing_weights(columns, schema.sample_weight, options)
        bucket_values = schema._bucket_values(columns, progress)
        kept = kept_columns(columns, [name for name in schema.keep if columns.may_hold(name)])
        parts.append(Samples.of(batch)._replace(bucket_values=bucket_values, columns=kept))
        if sum(part.size for part in parts) >= options.pass_size:
            yield _join_and_clear(parts)
    if parts:
        yield _join_and_clear(parts)


def load_first_pass(
    name: str, chunks: Iterator[Chunk], options: Options, progress: Progress
) -> tuple[Schema, Samples, Iterator[Samples]]:
    """The schema that the first pass decides, that pass, and the later ones. All are raw."""
    schema, chunks = _settle_schema(name, chunks, options)
    passes = raw_passes(schema, chunks, options, progress)
    first = next(passes)
    if options.scale and options.like is None and first.dense is not None:
        schema = schema._scaled_to(first.dense)
    if options.like is None:
        schema = schema._with_edges_of(first.bucket_values)
    return schema, first, passes


def with_derived_slots(schema: Schema, samples: Samples) -> Samples:
    """The samples with this schema's buckets and crosses, in place of any that they had."""
    if not schema.buckets and not schema.cross:
        return samples
    parts = []
    for chosen in torch.arange(samples.size, device="cpu").split(_DERIVED_AT_ONCE):
        values = None if samples.bucket_values is None else samples.bucket_values[chosen]
        parts.append(Samples.of(schema._with_derived_slots(samples.pack(chosen), values)))
    joined = _join_and_clear(parts)
    return joined._replace(bucket_values=samples.bucket_values, columns=samples.columns)


def finished(schema: Schema, raw: Samples) -> Samples:
    """What needs the first pass's statistics: scaled dense values, buckets and crosses."""
    return with_derived_slots(schema, raw._replace(dense=schema._scaled(raw.dense)))
