"""The traffic when tables are split by key: distinct keys go to their owners, and rows come back.

    forward:   how many keys -> the keys -> their rows (and counters)
    backward:  their gradients (and counts)

Each of those is one all-to-all for all slots. They use one layout, with an entry for each key:

    | asked of other ranks | this rank's own | asked by other ranks |

The first two parts are what this rank looks up, and the last two what it serves, so its own keys
are never copied. Each part is ordered by rank, then by table. An owner therefore sees what it
serves as a lookup with one bag for each source and table.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from embkit_kernels.layout import SUM, Ids

from .._base.streams import SideWork
from .._storage.column import Column
from .._storage.index import KeyIndex, Slots
from .._storage.partition import Arrival, RemoteLookup, Shards
from .._storage.pending import BagGradients


class AllToAllShards(Shards):
    """Shards whose lookups are an `Exchange`."""

    def begin_lookup(
        self, index: KeyIndex, slots: Slots, ids: Ids, samples: int, count_repeats: bool
    ) -> "Exchange":
        return Exchange(self, index, slots, ids, samples, count_repeats)


class Exchange(RemoteLookup):
    """Making one starts sending the keys.

    On a GPU that is done on a side stream, which the host waits for once. For a batch from
    `Dataset.batches`, that stream need not wait for the work that the current one has queued.
    """

    def __init__(
        self,
        shards: Shards,
        index: KeyIndex,
        slots: Slots,
        ids: Ids,
        samples: int,
        count_repeats: bool,
    ) -> None:
        self._shards = shards
        self._index = index
        self._routing = SideWork("routing", index.device)
        with self._routing.running(ids.keys, ids.offsets, ids.mask):
            self._route(slots, ids, samples, count_repeats)

    def _route(self, slots: Slots, ids: Ids, samples: int, count_repeats: bool) -> None:
        shards = self._shards
        index = self._index
        keys = ids.keys

        # List the distinct keys by owner, and note each id's place in that list.
        self._places = torch.empty_like(keys, dtype=torch.int32)
        distinct = index.scratch.take("routed", torch.int64, keys.shape[0])
        counts = keys.new_empty(shards.size, index.num_tables)
        ids = ids._replace(plan=index.plan(slots, frozenset(range(index.num_tables))))
        partition = shards.partition(index.device)
        index.kernels.route(
            ids, partition, shards.rank, self._places, distinct, counts, index.scratch
        )
        self._agree_on_sizes(keys, counts, samples)

        # Admission counts occurrences, so each distinct key must take its own along.
        looked_up = self._own.stop
        self._keys = keys.new_empty(self._size, 2 if count_repeats else 1)
        self._keys[:looked_up, 0] = distinct[:looked_up]
        if count_repeats:
            repeats = self._places.new_zeros(looked_up, 1)
            index.kernels.tally(Column.over(repeats).blocks, self._places, None)
            self._keys[:looked_up, 1:] = repeats
        self._wait_for_keys = shards.start_all_to_all(
            self._keys[: self._own.start], self._asked, self._keys[looked_up:], self._served
        )

    def _agree_on_sizes(self, keys: Tensor, counts: Tensor, samples: int) -> None:
        """Tell each rank how many keys of each table to expect, and work out the layout."""
        shards = self._shards
        me = shards.rank
        # The kernel put this rank's own counts last. Two more numbers go in front of each row.
        header = pad(torch.cat([counts[:me], counts[-1:], counts[me:-1]]), (2, 0))
        header[:, 0] = samples
        if shards.limit is not None:
            header[:, 1] = (shards.outside(keys) & (self._places >= 0)).sum()
        arrived = shards.transpose(header)

        sizes = [header[:, 2:].sum(1), arrived[:, 2:].sum(1), arrived[:, 0], arrived[:, 1]]
        self._asked, self._served, all_samples, out_of_range = torch.stack(sizes).tolist()
        if shards.limit is not None and any(out_of_range):
            raise ValueError(
                f"keys holds ids outside 0 to {shards.limit - 1}, "
                f"on ranks {[rank for rank, count in enumerate(out_of_range) if count]}"
            )
        self.samples = sum(all_samples)
        num_own = self._asked[me]
        self._asked[me] = self._served[me] = 0
        self._own = range(sum(self._asked), sum(self._asked) + num_own)
        self._size = self._own.stop + sum(self._served)

        bag_sizes = torch.cat([arrived[me : me + 1], arrived[:me], arrived[me + 1 :]])[:, 2:]
        self._served_offsets = pad(bag_sizes.reshape(-1).cumsum(0), (1, 0))
        one_source = tuple((table_id, 0, SUM) for table_id in range(self._index.num_tables))
        self._served_slots = one_source * shards.size

    def served_ids(self, learning: frozenset[int]) -> tuple[Ids, Tensor | None]:
        self._routing.hand_over(self._keys, self._places, self._served_offsets)
        self._wait_for_keys()
        self._learning = learning
        served = self._keys[self._own.start :]
        del self._keys, self._wait_for_keys  # An output may keep this object alive for long.
        plan = self._index.plan(self._served_slots, learning)
        ids = Ids(served[:, 0].contiguous(), plan, self._index.num_tables, self._served_offsets)
        return ids, served[:, 1].int() if served.shape[1] > 1 else None

    def pull(self, rows: Tensor, columns: list[Column], keep: bool) -> tuple[Tensor, list[Column]]:
        self.served_rows = rows
        index = self._index
        own = self._own
        pulled = []
        for name, column in zip(("vectors", "counts"), columns, strict=False):
            values = index.scratch.take(name, column.dtype, self._size, column.width)
            asked, mine, served = values.tensor_split((own.start, own.stop))
            index.kernels.read_rows(column.blocks, rows[len(own) :], served)
            outgoing = self._shards.on_the_wire(served) if name == "vectors" else served
            wait = self._shards.start_transfer(outgoing, self._served, asked, self._asked)
            index.kernels.read_rows(column.blocks, rows[: len(own)], mine)  # While those travel.
            wait()
            looked_up = values[: own.stop]
            pulled.append(Column.over(looked_up.clone() if keep else looked_up))
        places = self._places
        del self._places
        return places, pulled

    def push(
        self, gradients: BagGradients, counts: BagGradients | None, scale: float
    ) -> Callable[[], Arrival]:
        shards = self._shards
        own = self._own
        sums = self._sums(gradients, scale)
        outgoing = shards.on_the_wire(sums[: own.start])
        waits = [shards.start_transfer(outgoing, self._asked, sums[own.stop :], self._served)]
        overflow = shards.start_overflow_check(outgoing, sums[own.start : own.stop])
        events = None
        if counts is not None:
            events = self._sums(counts, 1.0)
            asked, _, served = events.tensor_split((own.start, own.stop))
            waits.append(shards.start_all_to_all(asked, self._asked, served, self._served))

        def arrived() -> Arrival:
            for wait in waits:
                wait()
            served_counts = None if events is None else self._as_served(events)
            return self._as_served(sums), served_counts, overflow()

        return arrived

    def _sums(self, gradients: BagGradients, scale: float) -> Tensor:
        """By distinct key, with room after them for what other ranks will send."""
        index = self._index
        ids, places, upstream = gradients.of_tables(index, self._learning)
        sums = upstream.new_empty(self._size, upstream.shape[2])
        looked_up = sums[: self._own.stop]
        index.kernels.scatter_gradients(ids, places, upstream, scale, looked_up, index.scratch)
        return sums

    def _as_served(self, sums: Tensor) -> BagGradients:
        """Each served key has a gradient of its own, as if in an output column of its own."""
        index = self._index
        rows = self.served_rows
        plan = index.plan(self._served_slots, self._learning)
        columns = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
        ids = Ids(rows, plan, index.num_tables, self._served_offsets, places=columns)
        return BagGradients(self._served_slots, ids, rows, sums[self._own.start :].unsqueeze(0))
