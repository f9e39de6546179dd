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


def _joined(parts):
    return None if parts[0] is None else torch.cat(parts).tolist()


def contents(data):
    """The bags, dense features and labels, from one pass over the data."""
    sparse, features, targets = zip(*data.batches(1000), strict=True)
    samples = [sample for batch in sparse for sample in bags_of(batch)]
    return samples, _joined(features), _joined(targets)


def bags(data):
    """The keys, by sample and then by slot."""
    return contents(data)[0]


def slot(data, name):
    """One slot's bag in each sample."""
    place = data.slots.index(name)
    return [sample[place] for sample in bags(data)]


def dense(data):
    return contents(data)[1]


def labels(data):
    return contents(data)[2]
