"""Adding each id's gradient to the sum that has its number, for one run of a fused step.

`upstream` is the address of the output's gradient, and its number of columns.
"""

from typing import Any

from numba import int32, int64

from ..layout import COLUMN, POOLING
from .buckets import CHUNK
from .compiling import helper
from .ids import RawIds, at_most_one_each, bag_of, bag_scale, bag_start, planned, weight
from .memory import (
    Pointer,
    keep_branch,
    larger,
    pointer,
    prefetch_span,
    prefetch_span_to_write,
    prefetch_to_write,
    smaller,
    stack,
)
from .runs import SLOT, START, STOP
from .simd import Kind, float_bytes, load, masked, store

_GRADIENTS_AHEAD = 80
_SUMS_AHEAD = 24  # At most `runs.READ_PAST`.


@helper
def _add(kind: Kind, sums: int, number: int, num_started: int, gradient: Any) -> int:
    """Add to a sum, and give how many sums have now been started.

    Keys are numbered by first occurrence, so the next unused number marks a sum's first term.
    That spares zeroing the sums beforehand.
    """
    is_new = int64(number == num_started)
    target = sums + number * float_bytes(kind)
    so_far = masked(load(kind, target), int32(is_new - 1))  # A new sum starts at zero.
    store(kind, target, so_far + gradient)
    return num_started + is_new


@helper
def _sum_single_ids(
    kind: Kind, ids: RawIds, bags: tuple, numbers: Pointer, gradients: tuple, sums: int
) -> int:
    """`sum_run` for bags of one id at most. Listing the full ones first spares a branch a bag."""
    first_bag, num_bags = bags
    source, stride = gradients
    size = float_bytes(kind)
    sources = stack(int64, CHUNK)
    num_started = 0
    for start in range(first_bag, first_bag + num_bags, CHUNK):
        first_id = bag_start(ids, start)
        count = 0
        # Every bag lists its gradient, but only a full one moves `count` on, and so stays listed.
        for bag in range(start, smaller(start + CHUNK, first_bag + num_bags)):
            sources[count] = source
            source += stride
            count = pointer(ids.offsets, int64)[bag + 1] - first_id if ids.offsets else count + 1
        for j in range(smaller(_GRADIENTS_AHEAD, count)):
            prefetch_span(sources[j], size)
        for j in range(count):
            prefetch_span(sources[smaller(j + _GRADIENTS_AHEAD, count - 1)], size)
            # Sums start in order. If they are merged, another thread read them in the last step.
            prefetch_span_to_write(sums + (num_started + _SUMS_AHEAD) * size, size)
            gradient = load(kind, sources[j])
            num_started = _add(kind, sums, numbers[first_id + j], num_started, gradient)
    return num_started


@helper
def sum_run(
    kind: Kind, ids: RawIds, record: Pointer, numbers: Pointer, upstream: tuple, sums: int
) -> int:
    """Fill a run's sums, and count them. Bad offsets may leave its last ids in no bag."""
    size = float_bytes(kind)
    plan = planned(ids, record[SLOT])
    i = int64(record[START])
    stop = record[STOP]
    first_bag = record[SLOT] * ids.batch_size
    last_bag = first_bag + ids.batch_size
    bag = bag_of(ids, i, first_bag, last_bag)
    stride = upstream[1] * size
    source = upstream[0] + (bag - first_bag) * stride + plan[COLUMN] * size
    is_plain = not (ids.weights or ids.places)
    num_bags = smaller(bag_of(ids, stop - 1, bag, last_bag) + 1, last_bag) - bag
    if is_plain and at_most_one_each(ids, bag, num_bags, i, stop):
        return _sum_single_ids(kind, ids, (bag, num_bags), numbers, (source, stride), sums)

    num_started = 0
    pooling = plan[POOLING]
    bag_end = bag_start(ids, bag)
    while i < stop and bag < last_bag:
        bag_begin = bag_end
        bag_end = bag_start(ids, bag + 1)
        end = smaller(bag_end, stop)
        prefetch_span(source + _GRADIENTS_AHEAD * stride, size)
        scale = bag_scale(pooling, bag_end - bag_begin)
        gradient = load(kind, source) * scale
        while is_plain and i < end:
            # Past the run's end this reads other numbers, which do for a prefetch.
            prefetch_to_write(sums + int64(numbers[i + _SUMS_AHEAD]) * size)
            num_started = _add(kind, sums, numbers[i], num_started, gradient)
            i += 1
            keep_branch()
        while i < end:
            prefetch_to_write(sums + int64(numbers[i + _SUMS_AHEAD]) * size)
            place = larger(pointer(ids.places, int32)[i], 0) if ids.places else 0
            own = load(kind, source + place * size) * (scale * weight(ids, i))
            num_started = _add(kind, sums, numbers[i], num_started, own)
            i += 1
        bag += 1
        source += stride
    return num_started


@helper
def sum_pair(
    kind: Kind, ids: RawIds, records: tuple, numbers: Pointer, upstream: tuple, sums: tuple
) -> tuple[int, int]:
    """`sum_run` for two whole slots, if the batch has no weights and one id a bag.

    Their gradients usually lie side by side, and memory gives two such lines nearly as fast as one.
    With one id a bag, every pooling's scale is 1.
    """
    left, right = records
    size = float_bytes(kind)
    stride = upstream[1] * size
    left_source = upstream[0] + planned(ids, left[SLOT])[COLUMN] * size
    right_source = upstream[0] + planned(ids, right[SLOT])[COLUMN] * size
    left_start = left[START]
    right_start = right[START]
    left_started = right_started = 0
    for sample in range(ids.batch_size):
        prefetch_span(left_source + (sample + _GRADIENTS_AHEAD) * stride, size)
        prefetch_span(right_source + (sample + _GRADIENTS_AHEAD) * stride, size)
        gradient = load(kind, left_source + sample * stride)
        left_started = _add(kind, sums[0], numbers[left_start + sample], left_started, gradient)
        gradient = load(kind, right_source + sample * stride)
        right_started = _add(kind, sums[1], numbers[right_start + sample], right_started, gradient)
    return left_started, right_started
