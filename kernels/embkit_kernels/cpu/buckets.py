"""The CPU's hash map from (table id, key) to row, in which a key is found with one cache miss.

A *bucket* is one cache line, and holds up to four keys beside their rows:

    | 4 keys, int64 | 4 tags, int16 | 4 rows + 1, int32 | 0, int32 | overflow, int32 |

A tag is the table id + 1, or 0 for a free place. The fixed 0 is a fifth row, which an absent key
reads as -1 with no branch. A key whose home bucket is full goes to the next
that is not, and adds one to the `overflow` of each that it passed. A search goes on only where that
count is not zero, so erasing leaves no tombstone. Meta's F14 map works the same way.

The top bits of a key's hash choose one of 64 *parts*, each an array of buckets of its own. The
*directory* holds each part's address and number of buckets. A thread that adds keys takes whole
parts, so it needs no atomics. Parts grow in *groups* of four, which threads rebuild side by side.
One group grows at a time, so no step pauses for the whole map.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import int16, int32, int64, uint8, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor

from ..layout import GOLDEN, MIX_1, MIX_2, Allocate, Index
from .compiling import helper
from .memory import (
    CACHE_LINE,
    NEAR,
    Pointer,
    address_of,
    pointer,
    prefetch,
    prefetch_near,
    prefetch_to_write,
    smaller,
    stack,
)
from .runtime import AHEAD, Kernel, task_range, tasks_for
from .simd import splat

CHUNK = 2048  # Ids go through a kernel's stages this many at a time.
# Loops prefetch for item `i + NEAR` unchecked. This keeps that read within the array, and
# prefetching a meaningless address does no harm.
PADDED_CHUNK = CHUNK + NEAR
_KEYS_AHEAD = 256
_KEYS_A_LINE = CACHE_LINE // 8
_ROUNDS = 12
_PAST_THE_END = -1  # The overflow count of an extra bucket that closes each part.
PLACES = 4
PARTS = 64
_PART_SHIFT = 58
_GROUP = 4
_TAGS, _ROWS, _OVERFLOW = 32, 40, 60  # Where these start in a bucket.

# A group grows by half when a part passes this load. The groups' sizes are staggered, so they grow
# at different times and the whole map stays near a load of 0.66, which is 24 bytes a key.
HIGH_LOAD = 0.8
GROWTH = 1.5
_MARGIN = 4  # Standard deviations, by which chance may give a part more than its share of keys.


class NewKeys(NamedTuple):
    """Distinct keys that are not in the map yet, as addresses."""

    length: int
    keys: int  # int64
    tags: int  # int16
    rows: int  # int32


@helper
def mix(value: int) -> int:
    bits = uint64(value)
    bits = (bits ^ (bits >> uint64(30))) * uint64(MIX_1)
    bits = (bits ^ (bits >> uint64(27))) * uint64(MIX_2)
    return bits ^ (bits >> uint64(31))


@helper
def hash_of(key: int, tag: int) -> int:
    return mix(key) + uint64(tag) * uint64(GOLDEN)


@helper
def part_of(hashed: int) -> int:
    return int64(hashed >> uint64(_PART_SHIFT))


@helper
def _part(directory: int, hashed: int) -> Pointer:
    """The address of a part's buckets, and their number."""
    return pointer(directory + 16 * part_of(hashed), int64)


@helper
def _home(part: Pointer, hashed: int) -> int:
    fraction = (hashed >> uint64(_PART_SHIFT - 32)) & uint64(0xFFFFFFFF)
    return part[0] + CACHE_LINE * int64(fraction * uint64(part[1]) >> uint64(32))


@helper
def _fetch_home(directory: int, hashed: int) -> int:
    home = _home(_part(directory, hashed), hashed)
    prefetch(home)
    return home


@helper
def _next(part: Pointer, bucket: int) -> int:
    bucket += CACHE_LINE
    return bucket if bucket < part[0] + CACHE_LINE * part[1] else part[0]


@intrinsic
def _place_of(typing: Any, bucket: Any, key: Any, tag: Any) -> Any:
    """The first place that has this key and tag, or else PLACES. All four are compared at once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def equal(offset: int, value: Any) -> Any:
            start = builder.add(args[0], args[0].type(offset))
            values = ir.VectorType(value.type, PLACES)
            stored = builder.load(builder.inttoptr(start, values.as_pointer()), align=8)
            return builder.icmp_unsigned("==", stored, splat(builder, value, PLACES))

        both = builder.and_(equal(0, args[1]), equal(_TAGS, builder.trunc(args[2], ir.IntType(16))))
        bits = builder.zext(builder.bitcast(both, ir.IntType(PLACES)), args[0].type)
        return builder.cttz(builder.or_(bits, bits.type(1 << PLACES)), ir.IntType(1)(1))

    return int64(int64, int64, int64), generate


@helper
def _row(bucket: int, place: int) -> int:
    return pointer(bucket + _ROWS, int32)[place] - 1


@helper
def _overflowed(bucket: int) -> bool:
    return pointer(bucket + _OVERFLOW, int32)[0] != 0


@helper
def _search(directory: int, key: int, tag: int) -> tuple[int, int]:
    """A key's bucket and place. The place is PLACES if the key is absent."""
    hashed = hash_of(key, tag)
    part = _part(directory, hashed)
    bucket = _home(part, hashed)
    left = part[1]  # In a tiny part, every bucket may have overflowed.
    while True:
        place = _place_of(bucket, key, tag)
        left -= 1
        if place < PLACES or not _overflowed(bucket) or not left:
            return bucket, place
        bucket = _next(part, bucket)


@helper
def find_chunk(directory: int, keys: Pointer, count: int, table_id: int, rows: Pointer) -> None:
    """Fill `rows` for up to CHUNK keys of one table, with -1 for an absent key."""
    tag = table_id + 1
    homes = stack(int64, PADDED_CHUNK)
    for i in range(count):  # Alone, this loop becomes SIMD instructions.
        homes[i] = hash_of(keys[i], tag)
    # No branch depends on what is found, since a mispredicted one costs more than a whole key.
    ahead = smaller(count, _KEYS_AHEAD)
    for i in range(ahead):
        homes[i] = _fetch_home(directory, uint64(homes[i]))
    for line in range(0, count - ahead, _KEYS_A_LINE):
        prefetch(address_of(keys) + 8 * (count + line))  # The next chunk most likely follows.
        for i in range(line, smaller(line + _KEYS_A_LINE, count - ahead)):
            homes[i + ahead] = _fetch_home(directory, uint64(homes[i + ahead]))
            prefetch_near(homes[i + NEAR])
            rows[i] = _row(homes[i], _place_of(homes[i], keys[i], tag))
    for i in range(count - ahead, count):
        prefetch_near(homes[i + NEAR])
        rows[i] = _row(homes[i], _place_of(homes[i], keys[i], tag))

    # A few keys lie beyond their home. Gather them, by a bit for each key that was not found.
    displaced = stack(int64, CHUNK)
    num_displaced = 0
    for start in range(0, count, 64):
        not_found = 0
        for j in range(smaller(64, count - start)):
            not_found |= int64(rows[start + j] < 0) << j
        while not_found:
            i = start + trailing_zeros(not_found)
            not_found &= not_found - 1
            prefetch(homes[i] + CACHE_LINE * _overflowed(homes[i]))
            displaced[num_displaced] = i
            num_displaced += _overflowed(homes[i])
    # Each round moves them on by one bucket, so that they wait for memory together.
    for _ in range(_ROUNDS):
        num_left = 0
        for j in range(num_displaced):
            i = displaced[j]
            bucket = homes[i] + CACHE_LINE
            if pointer(bucket + _OVERFLOW, int32)[0] == _PAST_THE_END:
                bucket = _part(directory, hash_of(keys[i], tag))[0]
            homes[i] = bucket
            rows[i] = _row(bucket, _place_of(bucket, keys[i], tag))
            goes_on = (rows[i] < 0) & _overflowed(bucket)
            prefetch(bucket + CACHE_LINE * goes_on)
            prefetch(bucket + 2 * CACHE_LINE * goes_on)
            displaced[num_left] = i
            num_left += goes_on
        num_displaced = num_left
    for j in range(num_displaced):
        bucket, place = _search(directory, keys[displaced[j]], tag)
        rows[displaced[j]] = _row(bucket, place)


@helper
def _write(bucket: int, place: int, key: int, tag: int, row: int) -> None:
    pointer(bucket, int64)[place] = key
    pointer(bucket + _TAGS, int16)[place] = tag
    pointer(bucket + _ROWS, int32)[place] = row + 1


@Kernel
def _add(task: int, tasks: int, directory: int, given: tuple) -> None:
    """Add absent keys. Every task reads them all, and picks out those of its own parts."""
    new = NewKeys(*given)
    keys = pointer(new.keys, int64)
    tags = pointer(new.tags, int16)
    rows = pointer(new.rows, int32)
    first_part, last_part = task_range(task, tasks, PARTS)
    hashes = stack(uint64, CHUNK)
    waiting = stack(int64, CHUNK)
    buckets = stack(int64, PADDED_CHUNK)
    nowhere = address_of(stack(int64, 8))  # `_write` stays within this, even at place PLACES.
    for start in range(0, new.length, CHUNK):
        size = smaller(CHUNK, new.length - start)
        for i in range(size):
            hashes[i] = hash_of(keys[start + i], tags[start + i])
        num_waiting = 0
        for i in range(size):
            waiting[num_waiting] = i
            num_waiting += (first_part <= part_of(hashes[i])) & (part_of(hashes[i]) < last_part)
        for j in range(num_waiting):
            buckets[j] = _fetch_home(directory, hashes[waiting[j]])

        # In each round, a key takes a free place, or else waits while its next bucket is fetched.
        # A branch on that would be unpredictable, so a key that must wait is written to `nowhere`.
        while num_waiting:
            num_left = 0
            for j in range(num_waiting):
                prefetch_to_write(buckets[j + NEAR])
                i = waiting[j]
                bucket = buckets[j]
                place = _place_of(bucket, 0, 0)  # A free place is all zeros.
                is_full = int64(place == PLACES)
                target = bucket + (nowhere - bucket) * is_full
                _write(target, place, keys[start + i], tags[start + i], rows[start + i])
                pointer(bucket + _OVERFLOW, int32)[0] += is_full
                prefetch_to_write(bucket + CACHE_LINE * is_full)
                buckets[num_left] = _next(_part(directory, hashes[i]), bucket)
                waiting[num_left] = i
                num_left += is_full
            num_waiting = num_left


@helper
def _rehash_part(old: int, num_old: int, part: Pointer, used: int) -> None:
    """Fill an empty part from its old buckets. `used` is a zeroed byte for each new bucket.

    Keys keep their order from one size to the next, so this reads and writes in sequence.
    """
    keys = stack(int64, CHUNK)
    tags = stack(int64, CHUNK)
    rows = stack(int64, CHUNK)
    hashes = stack(uint64, CHUNK)
    for start in range(0, num_old, CHUNK // PLACES):
        count = 0
        for number in range(start, smaller(start + CHUNK // PLACES, num_old)):
            bucket = old + CACHE_LINE * number
            for place in range(PLACES):
                keys[count] = pointer(bucket, int64)[place]
                tags[count] = pointer(bucket + _TAGS, int16)[place]
                rows[count] = _row(bucket, place)
                count += tags[count] != 0
        for i in range(count):
            hashes[i] = hash_of(keys[i], tags[i])
        for i in range(count):
            bucket = _home(part, hashes[i])
            places_used = pointer(used + (bucket - part[0]) // CACHE_LINE, uint8)
            while places_used[0] == PLACES:
                pointer(bucket + _OVERFLOW, int32)[0] += 1
                bucket = _next(part, bucket)
                places_used = pointer(used + (bucket - part[0]) // CACHE_LINE, uint8)
            _write(bucket, places_used[0], keys[i], tags[i], rows[i])
            places_used[0] += 1


@Kernel
def _rehash(task: int, tasks: int, old_parts: int, new_parts: int, used: int) -> None:
    """Fill a group's parts. It takes their old and new entries of the directory."""
    for member in range(*task_range(task, tasks, _GROUP)):
        old = pointer(old_parts + 16 * member, int64)
        new = pointer(new_parts + 16 * member, int64)
        _rehash_part(old[0], old[1], new, used + member * new[1])


@Kernel
def _count_by_part(task: int, tasks: int, keys: int, tags: int, count: int, out: int) -> None:
    for i in range(count):
        hashed = hash_of(pointer(keys, int64)[i], pointer(tags, int16)[i])
        pointer(out, int64)[part_of(hashed)] += 1


@Kernel
def _remove(
    task: int, tasks: int, directory: int, given: int, count: int, tag: int, outs: tuple
) -> None:
    keys = pointer(given, int64)
    rows = pointer(outs[0], int32)
    sizes = pointer(outs[1], int64)
    for i in range(count):
        if i + AHEAD < count:
            home = _fetch_home(directory, hash_of(keys[i + AHEAD], tag))
            # Many keys lie just past their home, and a search would stop to wait for that bucket.
            prefetch(home + CACHE_LINE)
        bucket, place = _search(directory, keys[i], tag)
        rows[i] = _row(bucket, place)
        if place == PLACES:
            continue
        pointer(bucket, int64)[place] = 0
        pointer(bucket + _TAGS, int16)[place] = 0
        hashed = hash_of(keys[i], tag)
        sizes[part_of(hashed)] -= 1
        part = _part(directory, hashed)
        passed = _home(part, hashed)
        while passed != bucket:
            pointer(passed + _OVERFLOW, int32)[0] -= 1
            passed = _next(part, passed)


def _buckets_for(num_keys: int, group: int) -> int:
    """The smallest of a group's own series of sizes at which a part holds that many keys."""
    least = max(num_keys / (PLACES * HIGH_LOAD), 1)
    offset = group * _GROUP / PARTS
    return math.ceil(GROWTH ** (math.ceil(math.log(least, GROWTH) - offset) + offset))


class Entries:
    """The parts, as `embkit_kernels.layout.Entries` describes them."""

    def __init__(self, device: torch.device, allocate: Allocate) -> None:
        self._allocate = allocate
        self._memory: list[list[Tensor]] = [[] for _ in range(PARTS // _GROUP)]
        self._directory = np.zeros((PARTS, 2), np.int64)
        self.directory = self._directory.ctypes.data
        self._sizes = np.zeros(PARTS, np.int64)
        self._limits = np.full(PARTS, -1)  # How many keys each part takes before it grows.
        self.room = 0

    @property
    def nbytes(self) -> int:
        return sum(buckets.nbytes for held in self._memory for buckets in held)

    def _fit(self, sizes: np.ndarray) -> None:
        """Grow the groups whose parts are too small for these numbers of keys, one at a time."""
        for part in (sizes > self._limits).nonzero()[0].tolist():
            if sizes[part] > self._limits[part]:  # Or else its group has just grown.
                group = part // _GROUP
                self._grow(group, _buckets_for(sizes.reshape(-1, _GROUP)[group].max(), group))

    def _grow(self, group: int, num_buckets: int) -> None:
        parts = slice(group * _GROUP, (group + 1) * _GROUP)
        part_bytes = CACHE_LINE * (num_buckets + 1)  # With the bucket that closes it.
        memory = self._allocate(_GROUP * part_bytes // 4, torch.int32, torch.device("cpu"))
        buckets = memory.view(_GROUP, -1)
        new_parts = np.array([(each.data_ptr(), num_buckets) for each in buckets])
        if num_keys := int(self._sizes[parts].sum()):
            used = np.zeros(_GROUP * num_buckets, np.uint8)
            old_parts = self._directory[parts].ctypes.data
            tasks = min(tasks_for(num_keys), _GROUP)
            _rehash(tasks, old_parts, new_parts.ctypes.data, used.ctypes.data)
        buckets[:, -1] = _PAST_THE_END  # The closing bucket's overflow count.
        # Hold both arrays while the directory changes, so that Ctrl-C cannot leave it dangling.
        self._memory[group].append(memory)
        self._directory[parts] = new_parts
        del self._memory[group][:-1]
        self._limits[parts] = num_buckets * PLACES * HIGH_LOAD
        least = max(int(self._limits.min()), 0)
        self.room = PARTS * int(least - _MARGIN * math.sqrt(least))

    def reserve(self, index: Index, num_keys: int, num_rows: int) -> None:
        # Which parts the keys will go to is not known, so give each its share and a margin.
        share = math.ceil(num_keys / PARTS)
        self._fit(np.full(PARTS, share + math.ceil(_MARGIN * math.sqrt(share))))

    def emptied(self, num_keys: int) -> "Entries":
        other = Entries(torch.device("cpu"), self._allocate)
        other._fit(self._sizes)
        return other

    def note_erased(self, count: int) -> None:
        """Erased keys leave nothing behind."""

    def drop_tombstones(self, index: Index, num_rows: int) -> None:
        """There are none."""

    def make_room(self, new: NewKeys) -> np.ndarray:
        """Grow for these keys, which need no rows yet. Gives the parts' new sizes, for `add`."""
        sizes = self._sizes.copy()
        _count_by_part(1, new.keys, new.tags, new.length, sizes.ctypes.data)
        self._fit(sizes)
        return sizes

    def add(self, new: NewKeys, sizes: np.ndarray) -> None:
        _add(min(tasks_for(new.length), PARTS), self.directory, tuple(new))
        self._sizes = sizes

    def remove(self, keys: Tensor, table_id: int, rows: Tensor) -> None:
        outs = (rows.data_ptr(), self._sizes.ctypes.data)
        _remove(1, self.directory, keys.data_ptr(), keys.shape[0], table_id + 1, outs)
