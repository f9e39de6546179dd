"""A frozen store with some rows changed, which shares all the others with the old one."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import MAX_ROWS, STORED, Frozen, Patch

from .index import find_rows
from .patch import BUFFERS, Entries, build_patch, changed_entries, entries_of, patch_in
from .store import Fields, FrozenStore

# A patch is rebuilt at every refresh, and hides rows that still take memory. So once it has this
# share of the table's keys, it is folded in. A few thousand keys cost next to nothing.
_LARGEST_SHARE = 1 / 32
_NEVER_FOLDED = 4096


class Change(NamedTuple):
    """What has become of one table, on the host."""

    keys: Tensor  # All that were written or erased, each once.
    rows: Fields  # Those of them that are left, converted for the store.


def _new_entries(store: FrozenStore, table_id: int, change: Change) -> tuple[Entries, int]:
    """A change's entries, and how many keys the table has after it."""
    rows = store.frequent(change.rows)
    keys = change.keys.to(store.keys.device)
    num_before = int((store.find(keys, table_id) >= 0).sum())
    # A key needs to be marked as gone only if the patch would otherwise let an old row show.
    is_behind = find_rows(store.raw._replace(patch=None), keys, table_id).cpu() >= 0
    gone = change.keys[is_behind & ~torch.isin(change.keys, rows["keys"])]
    entries = changed_entries(rows["keys"], *store.laid_out(rows), gone)
    return entries, store.size(table_id) - num_before + len(rows["keys"])


def _kept_entries(patch: Patch, table_id: int, change: Change) -> Entries:
    alone = Frozen(patch.keys, patch.pilots, patch.directory, patch.vectors, 0)
    outdated = find_rows(alone, change.keys, table_id)
    return entries_of(patch, table_id, without=outdated[outdated >= 0])


def refreshed(store: FrozenStore, changes: Mapping[int, Change]) -> FrozenStore:
    """A new store, which shares the old one's rows unless it is time to fold the changes in."""
    result = store.sharing_rows()
    if not any(len(change.keys) for change in changes.values()):
        return result
    old = patch_in(dict(store.named_buffers(remove_duplicate=False)))
    old = old and Patch(*(tensor.cpu() for tensor in old))
    no_rows = store.no_rows()
    tables = []
    sizes = []
    for table_id in range(len(store.names)):
        change = changes.get(table_id, Change(no_rows["keys"], no_rows))
        entries, size = _new_entries(store, table_id, change)
        tables.append([entries, _kept_entries(old, table_id, change)] if old else [entries])
        sizes.append(size)
    patch = build_patch(tables)
    if len(store.keys) + len(patch.keys) > MAX_ROWS:
        raise ValueError(f"a frozen table and its changes hold at most {MAX_ROWS:,} rows")
    buffers = dict(zip(BUFFERS, patch, strict=True)) | {"sizes": patch.keys.new_tensor(sizes)}
    result.adopt({name: each.to(store.keys.device) for name, each in buffers.items()})

    limit = max(_NEVER_FOLDED, int(store.directory[:, STORED].sum()) * _LARGEST_SHARE)
    if int(patch.directory[:, STORED].sum()) > limit:
        result.adopt(result.replaced({}))
    return result
