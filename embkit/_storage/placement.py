"""Changing where a store's rows lie: on which device, in which tier, under which numbers."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from embkit_kernels import backend_for

from .._base.guards import uninterrupted
from .store import Store
from .tier import Pass, Tier


def _renumbered(store: Store, change: Callable[[], Any]) -> None:
    """Make a change that moves rows, and carry what is pending over it, by key."""
    index = store.index
    held = store.merged()
    names = [[index.names_of(rows) for rows, _ in sums] for _, *sums in held]

    def found(keys: Tensor, table_ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ids, order = index.mixed_ids(keys[table_ids >= 0], table_ids[table_ids >= 0])
        return index.find(ids), values[table_ids >= 0].to(index.device)[order]

    def carry() -> None:
        for (group, *sums), own in zip(held, names, strict=True):
            pairs = zip(own, sums, strict=True)
            carried.append((group, *(found(*name, values) for name, (_, values) in pairs)))

    # A change may fail after it has moved rows, and old row numbers must never outlive that.
    carried: list[Any] = []
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(store.regroup, [group.table_ids for group in store.pending], carried)
        afterwards.callback(carry)
        afterwards.callback(store.set_seeds, store.seeds)
        change()


@uninterrupted
def move(store: Store, device: torch.device, dtype: torch.dtype) -> None:
    """Follow `.to()`. A tiered store's rows stay where they are."""
    index = store.index
    place = store.index.device if store.tier else device
    if (device, dtype) != (store.device, store.vectors.dtype):
        index.need_whole()
        backend_for(device)
    if (place, dtype) != (index.device, store.vectors.dtype):
        changes = store.changes if dtype == store.vectors.dtype else None  # every vector may round
        _renumbered(store, lambda: index.move(place, {store.vectors: dtype}, index.folder))
        store.changes = changes
        if store.admission:
            store.admission.move(place)
    store.tier = store.tier and store.tier._replace(device=device)


@uninterrupted
def compact(store: Store) -> None:
    _renumbered(store, store.index.compact)
    if store.admission:
        store.admission.compact()


@uninterrupted
def offload(store: Store, tier: Tier) -> None:
    _renumbered(store, lambda: store.index.move(torch.device("cpu"), {}, tier.folder))
    store.tier = tier


@uninterrupted
def begin_pass(store: Store, rows: Tensor) -> None:
    def begin() -> None:
        awaited = torch.cat([rows[:0], *store.awaited()]).unique()
        current = Pass(store.index, store.device)
        try:
            current.stage(rows)
            current.stage(awaited[awaited >= 0])
        except BaseException:
            current.end(changed=False)
            raise

    _renumbered(store, begin)


@uninterrupted
def end_pass(store: Store, version: int) -> None:
    """`version` is the store's from before the pass."""
    if (current := store.index.active_pass) is not None:
        _renumbered(store, lambda: current.end(changed=store.version != version))
