"""`lazy=False`: a step that moves every stored row, as torch's dense optimisers do."""

import torch
from torch import Tensor

from embkit_kernels.layout import RowUpdate

from .._storage.step import Apply, Step

_VALUES_AT_ONCE = 1 << 20
NOT_TIERED = "lazy=False moves every row at every step, which a tiered table cannot do"


def update_every_row(step: Step, update: RowUpdate) -> Apply:
    """Rows with no gradient get one of zeros. This stalls a GPU."""
    store = step.store
    index = store.index
    rows, gradients = step.gradients()
    is_done = torch.zeros(index.top + 1, dtype=torch.bool, device=index.device)
    is_done[rows] = True  # Row -1 marks the extra last place.
    is_moving = is_done.new_zeros(index.num_tables)
    is_moving[sorted(step.group.table_ids & store.trainable)] = True
    size = max(1, _VALUES_AT_ONCE // store.dim)
    zeros = gradients.new_zeros(min(size, index.top), store.dim)

    def apply() -> Tensor:
        index.kernels.update(update, rows, gradients)
        for used, table_ids in index.used_rows():
            for chunk in used[is_moving[table_ids] & ~is_done[used]].split(size):
                others = chunk.clone()  # A copy is aligned, as kernels expect.
                index.kernels.update(update, others, zeros[: len(others)])
                store.mark_changed(others)
        return rows  # Eviction goes by lookups, so features hear of these alone as stepped.

    return apply
