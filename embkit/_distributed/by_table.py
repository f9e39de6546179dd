"""The traffic when each rank owns whole tables: ids go to their owner, which pools them.

    forward:   how many ids -> the ids and their bags' lengths -> pooled vectors
    backward:  their gradients

An owner joins what all ranks sent into one batch, and looks that up as a single process would.
Its own samples come last there, so the others' part of an output or a gradient travels as it lies.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from embkit_kernels.layout import Ids

from .._base.ranks import Ranks
from .._base.streams import SideWork
from .._storage.index import KeyIndex, Slots
from .._storage.partition import BY_TABLE, JoinedBatch, OwnerLookup, Shards


class TableShards(Shards):
    """Shards in which table t belongs to rank `table_owners[t]`."""

    def __init__(
        self, group: Any, table_owners: tuple[int, ...], wire_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(group, BY_TABLE, wire_dtype=wire_dtype)
        self.table_owners = table_owners

    def signature(self, table_id: int) -> list[int]:
        return [self.rank, self.size, self.rule, self.table_owners[table_id]]

    def owners(self, keys: Tensor, table_id: int) -> Tensor:
        return torch.full_like(keys, self.table_owners[table_id], dtype=torch.int32)

    def begin_lookup(
        self, index: KeyIndex, slots: Slots, ids: Ids, samples: int, count_repeats: bool
    ) -> "TableExchange":
        return TableExchange(self, slots, ids, samples)


def _others(ranks: Ranks) -> list[int]:
    return [rank for rank in range(ranks.size) if rank != ranks.rank]


def _sizes(ranks: Ranks, size_of: Callable[[int], int]) -> list[int]:
    """For an all-to-all in which a rank sends nothing to itself."""
    return [0 if rank == ranks.rank else size_of(rank) for rank in range(ranks.size)]


class _Dealing:
    """How values that lie slot after slot reach the slots' owners, and are joined there.

    Args:
        spans: for each owner, where each of its slots lies among this rank's values.
        arriving: for each source, how many values it has for each of this rank's slots.
    """

    def __init__(self, ranks: Ranks, spans: list[list[range]], arriving: list[list[int]]) -> None:
        self._ranks = ranks
        self._spans = spans
        self._arriving = arriving
        self._sent = _sizes(ranks, lambda rank: sum(map(len, spans[rank])))
        self._received = _sizes(ranks, lambda rank: sum(arriving[rank]))

    def _parts(self, values: Tensor, owners: list[int]) -> list[Tensor]:
        return [values[span.start : span.stop] for rank in owners for span in self._spans[rank]]

    def _outgoing(self, values: Tensor) -> Tensor:
        """Ranks own runs of tables, so what is to go often lies in one piece, and needs no copy."""
        spans = [span for rank in _others(self._ranks) for span in self._spans[rank]]
        if spans and all(one.stop == other.start for one, other in itertools.pairwise(spans)):
            return values[spans[0].start : spans[-1].stop]
        return torch.cat([values[:0], *self._parts(values, _others(self._ranks))])

    def start(self, values: Tensor) -> Callable[[], Tensor]:
        """Gives a function that waits for the joined values."""
        ranks = self._ranks
        incoming = values.new_empty(sum(self._received), *values.shape[1:])
        wait = ranks.start_all_to_all(self._outgoing(values), self._sent, incoming, self._received)

        def joined() -> Tensor:
            wait()
            messages = incoming.split(self._received)
            by_source = [messages[rank].split(self._arriving[rank]) for rank in _others(ranks)]
            own = self._parts(values, [ranks.rank])
            by_slot = zip(*by_source, own, strict=True) if own else ()
            return torch.cat([values[:0], *itertools.chain(*by_slot)])

        return joined

    def send_back(self, joined: Tensor, out: Tensor) -> None:
        """The reverse."""
        ranks = self._ranks
        sources = [*_others(ranks), ranks.rank]
        by_slot = zip(*(self._arriving[rank] for rank in sources), strict=True)
        sizes = list(itertools.chain(*by_slot))
        parts = joined.split(sizes) if sizes else ()
        by_source = [part for place in range(ranks.size) for part in parts[place :: ranks.size]]
        ordered = torch.cat([joined[:0], *by_source])
        num_abroad = sum(self._received)
        answers = ranks.all_to_all(ordered[:num_abroad], self._received, self._sent)
        answers = torch.cat([answers, ordered[num_abroad:]])
        targets = self._parts(out, sources)
        for target, answer in zip(targets, answers.split([*map(len, targets)]), strict=True):
            target.copy_(answer)


@functools.lru_cache(maxsize=256)
def _runs(columns: tuple[int, ...]) -> list[tuple[slice, slice]]:
    """Neighbouring columns are copied together. Gives their places in the output and the list."""
    runs = []
    for _, pairs in itertools.groupby(enumerate(columns), key=lambda pair: pair[1] - pair[0]):
        places, own = zip(*pairs, strict=True)
        runs.append((slice(own[0], own[-1] + 1), slice(places[0], places[-1] + 1)))
    return runs


class TableExchange(OwnerLookup):
    """Making one starts sending the ids. On a GPU that is done as for an `Exchange`."""

    def __init__(self, shards: TableShards, slots: Slots, ids: Ids, samples: int) -> None:
        self._shards = shards
        self._batch_size = ids.batch_size
        self._num_ids = ids.keys.shape[0]
        # Ranks' batches may have their slots in different orders, but output columns agree.
        by_column = sorted((slot[1], place) for place, slot in enumerate(slots) if slot[0] >= 0)
        self._slots = [slots[place] for _, place in by_column]
        self._columns: list[list[int]] = [[] for _ in range(shards.size)]
        for table_id, column, _ in self._slots:
            self._columns[shards.table_owners[table_id]].append(column)
        self._routing = SideWork("routing", ids.keys.device)
        with self._routing.running(ids.keys, ids.offsets):
            self._send_ids([place for _, place in by_column], ids, samples)

    def _slot_edges(self, ids: Ids) -> Tensor:
        """Where each slot's ids start, and where the last's end. A GPU's offsets are unchecked."""
        num_slots = ids.plan.shape[0]
        if ids.offsets is None or not self._batch_size:
            return torch.arange(num_slots + 1, device=ids.keys.device) * self._batch_size
        return ids.offsets[:: self._batch_size].clamp(0, self._num_ids).cummax(0).values

    def _send_ids(self, places: list[int], ids: Ids, samples: int) -> None:
        """`places` has each output column's slot in the batch."""
        shards = self._shards
        edges = self._slot_edges(ids).tolist()
        spans = [range(edges[place], edges[place + 1]) for place in places]
        learns = ids.weights is not None and ids.weights.requires_grad
        flags = [ids.mask is not None, ids.weights is not None, learns]
        header = ids.keys.new_tensor([samples, self._batch_size, *flags, *map(len, spans)])
        headers = shards.transpose(header.repeat(shards.size, 1)).tolist()
        all_samples, self._batch_sizes, *all_flags = zip(*(h[:5] for h in headers), strict=True)
        self.samples = sum(all_samples)
        self._has_mask, self._has_weights, self.weights_learn = map(any, all_flags)

        own = self._columns[shards.rank]
        self._by_id = _Dealing(
            shards,
            [[spans[column] for column in columns] for columns in self._columns],
            [[header[5 + column] for column in own] for header in headers],
        )
        self._keys = self._by_id.start(ids.keys)
        self._lengths = None
        if ids.offsets is not None:
            size = self._batch_size
            bags = [range(place * size, (place + 1) * size) for place in places]
            by_bag = _Dealing(
                shards,
                [[bags[column] for column in columns] for columns in self._columns],
                [[size] * len(own) for size in self._batch_sizes],
            )
            self._lengths = by_bag.start(ids.offsets.diff().int())

    def _joined_events(self, events: Tensor) -> Tensor:
        """Every rank that owns a slot needs all samples' events, once."""
        spans = [[range(self._batch_size)] if columns else [] for columns in self._columns]
        is_owner = bool(self._columns[self._shards.rank])
        arriving = [[size] * is_owner for size in self._batch_sizes]
        return _Dealing(self._shards, spans, arriving).start(events)()

    def join(self, ids: Ids, events: Tensor | None) -> JoinedBatch:
        with self._routing.running():
            keys = self._keys()
            offsets = pad(self._lengths().cumsum(0), (1, 0)) if self._lengths else None
        self._routing.hand_over(keys, offsets)
        del self._keys, self._lengths  # An output may keep this object alive for long.

        def joined(values: Tensor | None, others_have: bool, dtype: torch.dtype) -> Tensor | None:
            if values is None and others_have:
                values = torch.ones_like(ids.keys, dtype=dtype)
            return None if values is None else self._by_id.start(values.detach())()

        weights = joined(ids.weights, self._has_weights, torch.float32)
        mask = joined(ids.mask, self._has_mask, torch.bool)
        events = None if events is None else self._joined_events(events)
        # A rank that owns none of the slots looks up an empty batch, so that it takes the step too.
        columns = self._columns[self._shards.rank] or [0]
        owned = [self._slots[column] for column in columns]
        slots = tuple((table_id, place, how) for place, (table_id, _, how) in enumerate(owned))
        return JoinedBatch(slots, columns, keys, offsets, weights, mask, events)

    def _message_sizes(self, width: int) -> tuple[list[int], list[int]]:
        """The pooled values that this rank has for each other one, and that each has for it."""
        num_own = len(self._columns[self._shards.rank])
        served = _sizes(self._shards, lambda rank: self._batch_sizes[rank] * num_own * width)
        asked = _sizes(self._shards, lambda r: self._batch_size * len(self._columns[r]) * width)
        return served, asked

    def _blocks(self, rank: int, flat: Tensor, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """One owner's columns of this rank's `[B, columns, width]`, and their places in `flat`."""
        columns = tuple(self._columns[rank])
        part = flat.view(self._batch_size, len(columns), whole.shape[2])
        return [(whole[:, in_whole], part[:, in_part]) for in_whole, in_part in _runs(columns)]

    def deliver(self, pooled: Tensor) -> Tensor:
        shards = self._shards
        served, asked = self._message_sizes(pooled.shape[2])
        outgoing, own = pooled.view(-1).tensor_split([sum(served)])
        outgoing = shards.on_the_wire(outgoing)
        incoming = outgoing.new_empty(sum(asked))
        wait = shards.start_all_to_all(outgoing, served, incoming, asked)
        out = pooled.new_empty(self._batch_size, len(self._slots), pooled.shape[2])
        for target, source in self._blocks(shards.rank, own, out):  # While the rest travels.
            target.copy_(source)
        wait()
        messages = incoming.split(asked)
        for rank in _others(shards):
            for target, source in self._blocks(rank, messages[rank], out):
                target.copy_(source)
        return out

    def collect(self, upstream: Tensor, scale: float) -> Callable[[], tuple[Tensor, Tensor]]:
        shards = self._shards
        width = upstream.shape[2]
        served, asked = self._message_sizes(width)
        outgoing = upstream.new_empty(sum(asked), dtype=shards.wire_dtype or upstream.dtype)
        messages = outgoing.split(asked)
        for rank in _others(shards):
            for source, target in self._blocks(rank, messages[rank], upstream):
                torch.mul(source, scale, out=target)

        num_own = len(self._columns[shards.rank])
        size = sum(self._batch_sizes) if num_own else 0
        joined = upstream.new_empty(size, max(num_own, 1), width)
        incoming, own = joined.view(-1).tensor_split([sum(served)])
        wait = shards.start_transfer(outgoing, asked, incoming, served)
        for source, target in self._blocks(shards.rank, own, upstream):
            torch.mul(source, scale, out=target)
        overflow = shards.start_overflow_check(outgoing, own)

        def arrived() -> tuple[Tensor, Tensor]:
            wait()
            return joined, overflow()

        return arrived

    def send_back(self, by_id: Tensor) -> Tensor:
        out = by_id.new_zeros(self._num_ids)
        self._by_id.send_back(by_id, out)
        return out
