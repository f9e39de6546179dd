"""What the reader's tests share."""

import io

import torch
import xxhash

import embkit as ek
from tests.reference import bags_of


def hashed(text):
    """The key of some text, from the xxhash package alone."""
    return int.from_bytes(xxhash.xxh64_digest(text.encode()), "big", signed=True)


def read(text, **options):
    return ek.read(io.BytesIO(text.encode() if isinstance(text, str) else text), **options)


def bags(data):
    """The keys, by sample and then by slot."""
    return [sample for batch in data.batches(1000) for sample in bags_of(batch.sparse)]


def slot(data, name):
    """One slot's bag in each sample."""
    place = data.slots.index(name)
    return [sample[place] for sample in bags(data)]


def _joined(parts):
    return None if parts[0] is None else torch.cat(parts).tolist()


def dense(data):
    return _joined([batch.dense for batch in data.batches(1000)])


def labels(data):
    return _joined([batch.labels for batch in data.batches(1000)])


def contents(data):
    return bags(data), dense(data), labels(data)
