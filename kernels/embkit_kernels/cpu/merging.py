"""A fused step for the tables that have several runs: slots that share one, or a slot that was cut.

A row may then have a sum in each run. Threads divide the table's rows into *pieces* by a hash, so
they never meet on one. Each adds its rows' later sums to their first, and updates those rows.
"""

from numba import int32, int64, uint32, uint64

from ..layout import LEARNS, NOISE_1, TABLE_ID
from .compiling import helper
from .ids import RawIds, planned
from .memory import (
    Pointer,
    fetch_and_add,
    larger,
    pointer,
    prefetch,
    prefetch_span,
    prefetch_span_to_write,
    smaller,
)
from .numbering import empty_map, first_cell, map_bits, map_bytes, number_of
from .optim import report_rows, update_rows
from .runs import FIRST_SUM, NEXT_RUN, NUM_ROWS, NUM_SUMS, SLOT, START, TABLE, Runs, record_of
from .runtime import Kernel
from .simd import Kind, float_bytes, load, store

# A run's FIRST_SUM is its place among the sums that await merging, or else one of these.
SKIPPED = -1  # Its table takes no part in this step.
ALONE = -2  # It is its table's only run, so there is nothing to merge.
# The fields of a table's record.
_NUM_RUNS, _FIRST_RUN, _TO_MERGE = range(3)
TABLE_BYTES = 24
_AHEAD = 32


@helper
def _table(tables: int, table_id: int) -> Pointer:
    return pointer(tables + TABLE_BYTES * table_id, int64)


@Kernel
def plan_merges(task: int, tasks: int, lookup: tuple, where: tuple, tables: int) -> tuple:
    """Fill in each table's record, and each run's FIRST_SUM and NEXT_RUN.

    Gives the most sums of a run that is ALONE, all the sums to merge, and the most of one table.
    """
    ids = RawIds(*lookup)
    runs = Runs(*where)
    empty_map(tables, TABLE_BYTES * ids.num_tables)
    for run in range(runs.num_runs - 1, -1, -1):
        record = record_of(runs, run)
        plan = planned(ids, record[SLOT])
        record[FIRST_SUM] = SKIPPED
        if record[TABLE] >= 0 and plan[TABLE_ID] >= 0 and plan[LEARNS]:
            table = _table(tables, record[TABLE])
            record[FIRST_SUM] = ALONE
            record[NEXT_RUN] = table[_FIRST_RUN] if table[_NUM_RUNS] else -1
            table[_FIRST_RUN] = run
            table[_NUM_RUNS] += 1

    most_alone = all_merged = most_merged = 0
    for run in range(runs.num_runs):
        record = record_of(runs, run)
        if record[FIRST_SUM] == SKIPPED:
            continue
        table = _table(tables, record[TABLE])
        if table[_NUM_RUNS] == 1:
            most_alone = larger(most_alone, record[NUM_ROWS])
            continue
        record[FIRST_SUM] = all_merged
        all_merged += record[NUM_ROWS]
        table[_TO_MERGE] += record[NUM_ROWS]
        most_merged = larger(most_merged, table[_TO_MERGE])
    return most_alone, all_merged, most_merged


@helper
def _list_piece(runs: Runs, run: int, piece: int, pieces: int, lists: tuple) -> int:
    """List the rows and places of a piece's sums, from its table's first `run` on. Counts them."""
    listed_rows, places = lists
    count = 0
    while run >= 0:
        record = record_of(runs, run)
        rows = pointer(runs.rows + 4 * record[START], int32)
        first_sum = record[FIRST_SUM]
        for number in range(record[NUM_SUMS]):
            row = rows[number]
            listed_rows[count] = row
            places[count] = first_sum + number
            # Blocks of 16 rows stay together, since they may share a line of optimiser state.
            hashed = uint64(uint32((row >> 4) * NOISE_1))
            count += (row >= 0) & (int64(hashed * uint64(pieces) >> uint64(32)) == piece)
        run = record[NEXT_RUN]
    return count


def bytes_to_merge(num_sums: int) -> int:
    """One task's scratch memory for a table with so many sums: four lists, and a map."""
    return 16 * num_sums + map_bytes(num_sums, 4)


@helper
def _merge_piece(kind: Kind, runs: Runs, which: tuple, sums: int, memory: int, room: int) -> int:
    """Leave the distinct rows in the first list of `memory`, and their places in the second."""
    distinct = pointer(memory, int32)
    firsts = pointer(memory + 4 * room, int32)
    rows = pointer(memory + 8 * room, int32)
    places = pointer(memory + 12 * room, int32)
    first_run, piece, pieces = which
    count = _list_piece(runs, first_run, piece, pieces, (rows, places))

    # Note each row's first sum, and list the later ones, each with that first one as its target.
    # There are never more of those than have been read, so they can overwrite what was read.
    later = places
    targets = rows
    bits = map_bits(count, 4)
    cells = empty_map(memory + 16 * room, 4 << bits)
    num_distinct = num_later = 0
    for j in range(count):
        prefetch(cells + 4 * first_cell(rows[smaller(j + _AHEAD, count - 1)], bits))
        number = number_of(rows[j], pointer(cells, int32), bits, distinct, num_distinct)
        # Whether the row is new is unpredictable. So both lists are written, and one moves on.
        firsts[num_distinct] = places[j]
        later[num_later] = places[j]
        targets[num_later] = firsts[number]
        num_later += number != num_distinct
        num_distinct += number == num_distinct

    size = float_bytes(kind)
    for j in range(num_later):
        ahead = smaller(j + _AHEAD, num_later - 1)
        prefetch_span(sums + later[ahead] * size, size)
        prefetch_span_to_write(sums + targets[ahead] * size, size)
        target = sums + targets[j] * size
        store(kind, target, load(kind, target) + load(kind, sums + later[j] * size))
    return num_distinct


@Kernel
def merge_and_update(
    task: int,
    tasks: int,
    kind: Kind,
    where: tuple,
    plan: tuple,
    update: tuple,
    work: tuple,
    outs: tuple,
) -> None:
    runs = Runs(*where)
    tables, num_tables, all_merged, most_merged = plan
    sums, memory, bytes_a_task, counter = work
    memory += task * bytes_a_task
    # Every task counts through the pieces in the same order. It draws a place in that order from
    # a shared counter, walks on to that piece, does it, and draws another.
    reached = -1
    claimed = fetch_and_add(counter, 1)
    for table_id in range(num_tables):
        table = _table(tables, table_id)
        # A piece for each thread's worth of the sums, rounded up.
        pieces = -(-table[_TO_MERGE] * tasks // all_merged)
        for piece in range(pieces):
            reached += 1
            if reached == claimed:
                which = (table[_FIRST_RUN], piece, pieces)
                count = _merge_piece(kind, runs, which, sums, memory, most_merged)
                places = memory + 4 * most_merged
                update_rows(kind, update, pointer(memory, int32), (0, count), (sums, places), False)
                report_rows(memory, count, outs)
                claimed = fetch_and_add(counter, 1)
