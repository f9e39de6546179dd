"""The traffic of a sharded lookup: distinct keys go to their owners, and their rows come back.

    counts -> keys -> rows (and counters) ... gradients (and counts)

Each of those is one all-to-all for all slots. They use one layout, with an entry for each key:

    | asked of other ranks | this rank's own | asked by other ranks |

The first two parts are what this rank looks up, and the last two what it serves, so its own keys
are never copied. Each part is ordered by rank, then by table. An owner therefore sees what it
serves as a lookup with one bag for each source and table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from embkit_kernels.layout import SUM, Ids

from .._storage.column import Column
from .._storage.index import KeyIndex, Slots
from .._storage.store import Store


class Spread(NamedTuple):
    """Values on their way to rows: each id's row gets what `upstream` has for its bag."""

    slots: Slots
    ids: Ids
    rows: Tensor
    upstream: Tensor

    def planned(self, index: KeyIndex, table_ids: frozenset[int]) -> tuple[Ids, Tensor, Tensor]:
        """The arguments of a sum by row, over these tables alone."""
        return self.ids._replace(plan=index.plan(self.slots, table_ids)), self.rows, self.upstream


class Exchange:
    """One lookup's routing. Making one stalls a GPU once, and starts sending the keys."""

    def __init__(self, store: Store, slots: Slots, ids: Ids, samples: int) -> None:
        assert store.shards is not None
        self.store = store
        self.shards = store.shards
        shards = store.shards
        index = store.index
        keys = ids.keys
        me = store.shards.rank
        self.lap("dense")
        self._places = torch.empty_like(keys, dtype=torch.int32)
        distinct = index.scratch.take("routed", torch.int64, keys.shape[0])
        counts = keys.new_empty(shards.size, index.num_tables)
        ids = ids._replace(plan=index.plan(slots, store.table_ids))
        partition = shards.partition(index.device)
        index.kernels.route(ids, partition, me, self._places, distinct, counts, index.scratch)
        header = pad(torch.cat([counts[:me], counts[-1:], counts[me:-1]]), (2, 0))
        header[:, 0] = samples
        if shards.limit is not None:
            header[:, 1] = (shards.outside(keys) & (self._places >= 0)).sum()
        self.lap("routing")

        arrived = shards.transpose(header)
        sizes = [header[:, 2:].sum(1), arrived[:, 2:].sum(1), arrived[:, 0], arrived[:, 1]]
        self._asked, self._served, all_samples, wrong = torch.stack(sizes).tolist()
        if any(wrong):
            raise ValueError(
                f"keys holds ids outside 0 to {(shards.limit or 0) - 1}, "
                f"on ranks {[rank for rank, count in enumerate(wrong) if count]}"
            )
        own = self._asked[me]
        self._asked[me] = 0
        self._served[me] = 0
        self._own = range(sum(self._asked), sum(self._asked) + own)
        self._size = self._own.stop + sum(self._served)
        self.samples = sum(all_samples)
        self._slots = (
            tuple((table_id, 0, SUM) for table_id in range(index.num_tables)) * shards.size
        )
        bags = torch.cat([arrived[me : me + 1], arrived[:me], arrived[me + 1 :]])[:, 2:]
        self._offsets = pad(bags.reshape(-1).cumsum(0), (1, 0))
        self._keys = keys.new_empty(self._size, 2 if store.admission else 1)
        self._keys[: self._own.stop, 0] = distinct[: self._own.stop]
        if store.admission:  # each key takes its occurrences along
            repeats = self._places.new_zeros(self._own.stop, 1)
            index.kernels.tally(Column.over(repeats).blocks, self._places, None)
            self._keys[: self._own.stop, 1:] = repeats
        self._wait = self._start_to_owners(self._keys)
        self.lap("exchange")

    def lap(self, stage: str) -> None:
        if self.shards.lap is not None:
            self.shards.lap(stage)

    def _start_to_owners(self, values: Tensor) -> Callable[[], Any]:
        asked = values[: self._own.start]
        served = values[self._own.stop :]
        return self.shards.start_all_to_all(asked, self._asked, served, self._served)

    def _buffer(self, name: str, dtype: torch.dtype, width: int) -> Tensor:
        return self.store.index.scratch.take(name, dtype, self._size, width)

    def pull(
        self, learning: frozenset[int], columns: list[Column], keep: bool
    ) -> tuple[Tensor, list[Column]]:
        """Copy these columns for the lookup's distinct keys. Gives each id's place in the copies.

        Unless they are kept, the next exchange overwrites them.
        """
        self.lap("dense")
        store = self.store
        index = self.store.index
        own = self._own
        self._wait()
        self.lap("exchange")
        plan = index.plan(self._slots, learning)
        ids = Ids(self._keys[own.start :, 0].contiguous(), plan, index.num_tables, self._offsets)
        repeats = self._keys[own.start :, 1].int() if store.admission else None
        self.rows = store.admit(ids, repeats) if learning else index.find(ids)
        places = self._places
        pulled = []
        del self._keys, self._wait, self._places  # an output may keep this object alive
        for name, column in zip(("vectors", "counts"), columns, strict=False):
            values = self._buffer(name, column.dtype, column.width)
            asked, mine, served = values.tensor_split((own.start, own.stop))
            index.kernels.read_rows(column.blocks, self.rows[len(own) :], served)
            self.lap("lookup")
            arrived = self.shards.start_all_to_all(served, self._served, asked, self._asked)
            self.lap("exchange")
            index.kernels.read_rows(column.blocks, self.rows[: len(own)], mine)
            self.lap("lookup")
            arrived()
            pulled.append(Column.over(values[: own.stop].clone() if keep else values[: own.stop]))
            self.lap("exchange")
        return places, pulled

    def push(self, name: str, spread: Spread, learning: frozenset[int], scale: float) -> Spread:
        """Sum by distinct key, and send the sums to their owners. Gives those that came here."""
        index = self.store.index
        own = self._own
        ids, places, upstream = spread.planned(index, learning)
        sums = self._buffer(name, upstream.dtype, upstream.shape[2])
        index.kernels.scatter_gradients(
            ids, places, upstream, scale, sums[: own.stop], index.scratch
        )
        self.lap("lookup")
        self._start_to_owners(sums)()
        self.lap("exchange")
        each = torch.arange(self.rows.shape[0], dtype=torch.int32, device=index.device)
        ids = Ids(self.rows, ids.plan, index.num_tables, self._offsets, places=each)
        return Spread(self._slots, ids, self.rows, sums[own.start :].unsqueeze(0))
