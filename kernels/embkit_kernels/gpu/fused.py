"""Reducing and updating in one call. On a GPU the sums still pass through memory."""

import torch
from torch import Tensor

from ..layout import Ids, RowUpdate
from ..workspace import Workspace
from .gradients import reduce_gradients
from .optim import update as update_rows


def reduce_and_update(
    ids: Ids,
    rows: Tensor,
    upstream: Tensor,
    update: RowUpdate,
    out_rows: Tensor | None,
    scratch: Workspace,
) -> int:
    # The reduction trusts an entry of row -1 to hold zeros already. `sums` is uninitialised, so
    # give every entry row 0, and it will clear all the spare ones.
    distinct = (torch.empty_like(rows) if out_rows is None else out_rows).zero_()
    sums = scratch.take("summed gradients", torch.float32, rows.shape[0], upstream.shape[2])
    count = reduce_gradients(ids, rows, upstream, distinct, sums, scratch)
    update_rows(update, distinct[:count], sums[:count])
    return count
