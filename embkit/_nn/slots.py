"""How a bag's slots map to its tables, whether it trains or is frozen."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from embkit_kernels.layout import MEAN, SQRTN, SUM

from .._base import checks as check
from .._base.batch import SparseBatch
from .._storage.index import Slots
from .cvm import CVM
from .module import TableModule

_POOLINGS = {"sum": SUM, "mean": MEAN, "sqrtn": SQRTN}


def check_slot(name: str, slot: Any, slots: Collection[str]) -> None:
    """As `check.choice`, but without going through a set or dict of thousands."""
    if not (isinstance(slot, str) and slot in slots):
        check.choice(name, slot, slots)


def table_names(slots: tuple[str, ...], shared: Any) -> dict[str, str]:
    """Each slot's table, following `shared` to its end."""
    if not isinstance(shared, Mapping):
        raise TypeError(f"shared must be a dict from slot to slot, got {check.describe(shared)}")
    known = dict.fromkeys(slots)
    for name in (*shared, *shared.values()):
        check_slot("each name in shared", name, known)
    tables = {slot: slot for slot in slots if shared.get(slot, slot) == slot}
    for slot in slots:
        chain: dict[str, None] = {}
        while slot not in tables:
            if slot in chain:
                raise ValueError(f"shared goes in a circle: {[*chain, slot]}")
            chain[slot] = None
            slot = shared[slot]
        tables |= dict.fromkeys(chain, tables[slot])
    return {slot: tables[slot] for slot in slots}


def poolings_of(slots: tuple[str, ...], pooling: Any) -> dict[str, str]:
    poolings = dict.fromkeys(slots, "sum")
    given = pooling if isinstance(pooling, Mapping) else dict.fromkeys(slots, pooling)
    for slot, name in given.items():
        check_slot("each slot in pooling", slot, poolings)
        check.choice("pooling", name, _POOLINGS)
    return poolings | dict(given)


class Slotted(TableModule):
    """A module that takes a `SparseBatch`."""

    _table_id_of: dict[str, int]
    _pooling: dict[str, str]
    _cvm: CVM | None = None

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(self._table_id_of)

    @property
    def width(self) -> int:
        """The output's last size: `dim`, unless `cvm` changes it."""
        if self._cvm is None:
            return self.dim
        how, _ = self._cvm._resolve(len(self.slots), self.dim)
        return how.positions * how.block_width(self.dim)

    def _tensors(self, batch: SparseBatch) -> tuple[Tensor, Tensor, Tensor | None]:
        check_batch(batch)
        if batch.weights is not None and self._cvm is not None:
            raise ValueError("the batch has weights, which pooling with cvm does not take")
        return batch._tensors(self.device)

    def _destinations(self, slots: tuple[str, ...]) -> Slots:
        """Where each of a batch's slots goes."""
        _check_slots(slots, self.slots)
        mine = {
            slot: (table_id, column, _POOLINGS[self._pooling[slot]])
            for column, (slot, table_id) in enumerate(self._table_id_of.items())
        }
        return tuple(mine.get(slot, (-1, 0, SUM)) for slot in slots)

    def _look_up(self, slot: str, keys: Tensor, mask: Tensor, labels: Any) -> Tensor:
        """One slot's vectors, unpooled. Nothing is counted if `labels` is None."""
        raise NotImplementedError

    def sequence(
        self,
        batch: SparseBatch,
        slot: str,
        max_len: int,
        *,
        count: bool = False,
        clicks: Tensor | None = None,
        conversions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The last `max_len` ids of a slot's bags, unpooled, unweighted and in order.

        Returns vectors `[B, max_len, dim]` with zero padding at the end, and a boolean mask
        `[B, max_len]` that is True where there is an id. As pooling has usually counted these ids
        already, they are counted only if `clicks` or `count` is given.
        """
        check_slot("slot", slot, self._table_id_of)
        max_len = check.integer("max_len", max_len, 1)
        check_batch(batch, [slot])
        keys, offsets, _ = batch._tensors(self.device)
        first = batch.slots.index(slot) * batch.batch_size
        size = batch.batch_size
        ends = offsets[first + 1 : first + size + 1, None]
        starts = torch.maximum(offsets[first : first + size, None], ends - max_len)
        positions = starts + torch.arange(max_len, device=self.device)
        mask = positions < ends
        # Masked positions may lie past the last key, or there may be no key, so add a dummy.
        chosen = torch.nn.functional.pad(keys, (0, 1))[positions.clamp(0, keys.shape[0])]
        counting = count or clicks is not None or conversions is not None
        labels = (clicks, conversions, batch._notes.get("sample_weight")) if counting else None
        return self._look_up(slot, chosen, mask, labels), mask

    def extra_repr(self) -> str:
        return f"slots={list(self.slots)}, dim={self.dim}, dtype={self.dtype}"


def _check_slots(slots: tuple[str, ...], needed: Sequence[str]) -> None:
    present = set(slots)
    if missing := [slot for slot in needed if slot not in present]:
        raise ValueError(f"batch lacks the slots {missing}; it has {list(slots)}")


def check_batch(batch: Any, needed: Sequence[str] = ()) -> None:
    if not isinstance(batch, SparseBatch):
        raise TypeError(f"batch must be a SparseBatch, got {type(batch).__name__}")
    if needed:
        _check_slots(batch.slots, needed)
