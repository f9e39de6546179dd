"""From chunks of columns to `Samples`: settle the schema, convert each chunk, and join them."""

import itertools
import math
from collections.abc import Iterator

from .cells import Chunk, folded
from .options import Options
from .roles import infer_schema
from .samples import Samples
from .schema import Schema


def _settle_schema(
    name: str, chunks: Iterator[Chunk], options: Options, pass_size: float
) -> tuple[Schema, Iterator[Chunk]]:
    """The schema, and all the chunks again, including those that were read to find it."""
    seen: list[Chunk] = []
    for chunk in chunks:
        seen.append(chunk)
        # One chunk shows every column, except in formats where a slot may first appear late.
        if not chunk.ragged or options.like or sum(each.size for each in seen) >= pass_size:
            break
    if not seen:
        raise ValueError(f"{name} holds no samples")
    schema = options.like or infer_schema(seen, options)
    replayed = (seen.pop(0) for _ in range(len(seen)))  # popped, so each is freed once converted
    return schema, itertools.chain(replayed, chunks)


def _join_and_clear(parts: list[Samples]) -> Samples:
    """Join the parts and let go of them, so that a paused generator holds no samples."""
    joined = Samples.joined(parts)
    parts.clear()
    return joined


def unscaled_passes(
    schema: Schema, chunks: Iterator[Chunk], options: Options, pass_size: float
) -> Iterator[Samples]:
    """Samples whose dense values are still raw, in passes of `pass_size` or up to a chunk more."""
    parts: list[Samples] = []
    negative_labels: set[float] = set()
    labelled = None  # unknown until the first chunk
    known = schema._folded_names()
    for chunk in chunks:
        new_slots = [name for name, _ in chunk.columns if folded(name) not in known]
        if new_slots and chunk.ragged and options.sparse is None:
            raise ValueError(
                f"{chunk.where(0)} onwards has the new slots {new_slots[:9]}; name all in sparse"
            )
        optional_label = options.like is not None and not labelled
        batch = schema._convert(chunk, negative_labels, optional_label)
        if labelled is False and batch.labels is not None:
            raise ValueError(
                f"{chunk.where(0)} onwards has labels, but the samples before have none"
            )
        labelled = batch.labels is not None
        parts.append(Samples.of(batch))
        if sum(part.size for part in parts) >= pass_size:
            yield _join_and_clear(parts)
    if parts:
        yield _join_and_clear(parts)


def load_first_pass(
    name: str, chunks: Iterator[Chunk], options: Options, pass_size: float
) -> tuple[Schema, Samples, Iterator[Samples]]:
    """The schema that the first pass decides, that pass, and the later ones. None is scaled yet."""
    schema, chunks = _settle_schema(name, chunks, options, pass_size)
    passes = unscaled_passes(schema, chunks, options, pass_size)
    first = next(passes)
    if options.scale and options.like is None and first.dense is not None:
        schema = schema._scaled_to(first.dense)
    return schema, first, passes


def load_all(name: str, chunks: Iterator[Chunk], options: Options) -> tuple[Samples, Schema]:
    """All the samples at once, scaled, and their schema."""
    schema, samples, _ = load_first_pass(name, chunks, options, math.inf)
    schema._scale(samples.dense)
    return samples, schema
