"""Chunks of ids that reach over several slots.

Finding a key and reading its row each wait for memory, but the ids of a chunk all wait together.
In a small batch a slot has only a few, so a chunk takes in the slots that follow it.
Each slot's part of a chunk is a *span*:

    slot        user | item item | tag tag tag        table_ids   4  0  7
    position      0  |   1    2  |  3   4   5         bounds      0  1  3  6
"""

from typing import NamedTuple

from ..layout import TABLE_ID
from .buckets import CHUNK
from .compiling import helper
from .ids import RawIds, bag_start, planned
from .memory import Pointer, shifted

_MOST_SPANS = 128
MOST_BOUNDS = _MOST_SPANS + 1
SPANS_ROOM = _MOST_SPANS + MOST_BOUNDS  # How many int64s the two arrays of `Spans` take together.


class Spans(NamedTuple):
    """A chunk's ids by table. Span j is those from `bounds[j]` up to `bounds[j + 1]`."""

    length: int
    table_ids: Pointer
    bounds: Pointer


@helper
def num_ids(spans: Spans) -> int:
    return spans.bounds[spans.length]


@helper
def one_span(table_id: int, count: int, room: Pointer) -> Spans:
    """So many ids of one table. The result lives in `room`, which has SPANS_ROOM values."""
    spans = Spans(1, room, shifted(room, _MOST_SPANS))
    spans.table_ids[0] = table_id
    spans.bounds[0] = 0
    spans.bounds[1] = count
    return spans


@helper
def spans_from(ids: RawIds, slot: int, start: int, stop: int, limit: int, room: Pointer) -> Spans:
    """A slot's ids from `start` to `stop`, and as many whole slots after them as fit in a chunk.

    Those must end by the position `limit`.
    """
    length, table_ids, bounds = one_span(planned(ids, slot)[TABLE_ID], stop - start, room)
    while length < _MOST_SPANS and slot + length < ids.slots:
        later = slot + length
        table_id = planned(ids, later)[TABLE_ID]
        begin = bag_start(ids, later * ids.batch_size)
        end = bag_start(ids, (later + 1) * ids.batch_size)
        follows = begin == start + bounds[length] and end >= begin  # Offsets may be bad.
        fits = end <= limit and end - start <= CHUNK
        if table_id < 0 or not (follows and fits):
            break
        table_ids[length] = table_id
        length += 1
        bounds[length] = end - start
    return Spans(length, table_ids, bounds)
