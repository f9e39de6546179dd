"""Changing where a store's rows lie: on which device, in which tier, under which numbers."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from embkit_kernels import backend_for

from .._base.guards import uninterrupted
from .._base.locks import writes
from . import relocation
from .features.changes import Changes
from .index import KeyIndex
from .outputs import release_outputs
from .store import Store
from .sums import Entries
from .tier import Gathered, Pass, Tier


class _ByKey:
    """Pending entries, remembered by key while their rows move."""

    def __init__(self, index: KeyIndex, entries: Entries) -> None:
        rows, values = entries
        self._keys, self._table_ids = index.keys_of(rows[rows >= 0])
        self._values = values[rows >= 0]

    def entries(self, index: KeyIndex) -> Entries:
        ids, order = index.mixed_ids(self._keys, self._table_ids)
        return index.find(ids), self._values.to(index.device)[order]


@contextlib.contextmanager
def _renumbering(store: Store) -> Iterator[None]:
    """Around a change that moves rows: carry what is pending over it."""
    index = store.index
    pending = store.pending
    held = [
        (snapshot, _ByKey(index, snapshot.gradients), _ByKey(index, snapshot.counts))
        for snapshot in pending.snapshots()
    ]
    carried = []
    # A change may fail after it has moved rows, and old row numbers must never outlive that.
    try:
        yield
    finally:
        try:
            for snapshot, gradients, counts in held:
                moved = {"gradients": gradients.entries(index), "counts": counts.entries(index)}
                carried.append(snapshot._replace(**moved))  # type: ignore[arg-type]
        finally:
            pending.regroup([group.table_ids for group in pending.groups], carried)


@writes
@uninterrupted
def move(store: Store, device: torch.device, dtype: torch.dtype) -> None:
    """Follow `.to()`. A tiered store's rows stay where they are, and only its passes move."""
    index = store.index
    is_cast = dtype != store.vectors.dtype
    if is_cast or device != store.device:
        index.check_not_staged()
        backend_for(device)  # It refuses a device that has no kernels.
    target = index.device if store.tier else device
    if is_cast or target != index.device:
        with _renumbering(store):
            relocation.move(index, target, {store.vectors: dtype}, index.folder)
        for feature in store.features:
            feature.move(target)
    if is_cast and (changes := store.feature(Changes)):
        changes.forget_checkpoints()  # Every vector may have been rounded.
    if store.tier:
        store.tier = store.tier._replace(device=device)


@writes
@uninterrupted
def compact(store: Store) -> None:
    with _renumbering(store):
        relocation.compact(store.index)
    for feature in store.features:
        feature.compact()
    release_outputs()


@writes
@uninterrupted
def offload(store: Store, tier: Tier) -> None:
    """Move the rows to host memory or to files, from where passes will fetch them."""
    with _renumbering(store):
        relocation.move(store.index, torch.device("cpu"), {}, tier.folder)
    for feature in store.features:
        feature.move(store.index.device)
    store.tier = tier


@writes
@uninterrupted
def begin_pass(store: Store, bring: Callable[[Pass], None]) -> None:
    """`bring` stages the pass's rows. Those that have something pending come too."""
    awaited = torch.cat([store.index.raw.free[:0], *store.pending.awaited_rows()]).unique()
    with _renumbering(store):
        current = Pass(store.index, store.device, store.version)
        try:
            bring(current)
            current.stage(awaited[awaited >= 0])
        except BaseException:
            current.end(store.version)
            raise
        store._table_lock.reading_writes = True


@writes
@uninterrupted
def end_pass(store: Store) -> None:
    current = store.index.active_pass
    if current is not None:
        with _renumbering(store):
            current.end(store.version)
        store._table_lock.reading_writes = False


@writes
@uninterrupted
def next_pass(store: Store, gathered: list[Gathered]) -> None:
    """End this pass, and begin one with the rows that it has gathered."""
    previous = store.index.active_pass
    assert isinstance(previous, Pass)
    end_pass(store)
    begin_pass(store, lambda current: current.stage_gathered(gathered, previous))
