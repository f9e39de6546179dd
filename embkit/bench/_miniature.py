"""A workload that is small enough for Triton's interpreter, and still moves as many bytes an id.

Traffic depends on how many of a batch's ids are distinct, and on how thinly they are spread over
the table. So the batch and the table shrink together, and the skew is chosen anew.
"""

import dataclasses

import numpy as np
import torch

from ._workloads import Sample, Workload, shrunk

_STEEPEST_SKEW = 8.0
_DRAWS = 64


def expected_distinct(spec: Workload) -> float:
    """How many distinct ids a batch has on average, over all slots."""
    draws = spec._mean_ids / spec.slots
    if spec.skew == 0:
        return spec.slots * spec.ids_per_slot * (1 - (1 - 1 / spec.ids_per_slot) ** draws)
    weights = np.arange(1, spec.ids_per_slot + 1, dtype=np.float64) ** -spec.skew
    never_drawn = (1 - weights / weights.sum()) ** draws
    return spec.slots * float((1 - never_drawn).sum())


def distinct_share(spec: Workload) -> float:
    return expected_distinct(spec) / spec._mean_ids


def _with_share(spec: Workload, share: float) -> Workload:
    """Bisect for the skew. The steeper it is, the fewer ids are distinct."""
    low = 0.0
    high = _STEEPEST_SKEW
    for _ in range(30):
        spec = dataclasses.replace(spec, skew=(low + high) / 2)
        if distinct_share(spec) > share:
            low = spec.skew
        else:
            high = spec.skew
    return spec


def miniature(spec: Workload, size: int) -> Workload:
    """Halved until its table's keys and a batch's ids together number at most `size`."""
    keys = spec.slots * spec.ids_per_slot
    factor = 1
    while (keys + spec._mean_ids) / factor > size and 2 * factor <= spec.batch_size:
        factor *= 2
    small = shrunk(spec, factor)
    if factor == 1 or spec.skew == 0:  # Uniform ids keep their share by themselves.
        return small
    return _with_share(small, distinct_share(spec))


def count_distinct(sample: Sample) -> int:
    return len(sample.batch.keys.unique())


def two_samples(spec: Workload) -> tuple[Sample, Sample]:
    """A batch to warm up on, and one to count.

    The first is the longest of several, so that no buffer has to grow after it. The second is the
    nearest to the average in ids and in distinct ids, since scaling would magnify any luck.
    """
    random = np.random.default_rng(0)
    samples = [spec._sample(random, torch.device("cpu")) for _ in range(_DRAWS)]
    samples.sort(key=lambda sample: len(sample.rows))
    longest = samples.pop()
    distinct = expected_distinct(spec)

    def oddness(sample: Sample) -> float:
        in_length = abs(len(sample.rows) / spec._mean_ids - 1)
        return in_length + abs(count_distinct(sample) / distinct - 1)

    return longest, min(samples, key=oddness)
