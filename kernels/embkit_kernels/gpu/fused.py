"""The backward pass of pooling and the optimiser's update, with no gradient written out.

A program takes a tile of distinct rows, sums their gradients in registers, and updates them.
Bytes moved: one upstream row an id, and each distinct row and its state once each way.
"""

import triton.language as tl
from torch import Tensor

from ..layout import Ids, RowUpdate
from ..workspace import Workspace
from .gradients import sum_groups, summing_arguments
from .grouping import NUM_GROUPS, group_by_row
from .optim import apply_rule, load_vectors, update_arguments, update_options
from .runtime import kernel, launch, striding


@kernel("steps")
def _sum_and_update_kernel(
    totals: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    upstream: tl.tensor,
    piece_sums: tl.tensor,
    out_rows: tl.tensor,
    vectors: tl.tensor,
    first_state: tl.tensor,
    second_state: tl.tensor,
    stored_keys: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    initial: tl.tensor,
    rate1: tl.tensor,
    rate2: tl.tensor,
    steps: tl.tensor,
    ON_DEVICE: tl.constexpr,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    inputs = (firsts, counts, terms, factors, upstream, piece_sums)
    state = (first_state, second_state, stored_keys)
    settings = (lr, weight_decay, eps, initial, rate1, rate2, steps)
    column = tl.arange(0, COLUMNS)[None, :]
    num_groups = tl.load(totals + NUM_GROUPS)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < num_groups:
        group = first + tl.arange(0, ROWS)
        live = group < num_groups
        row = tl.load(rows + group, mask=live, other=-1)
        loaded = load_vectors(vectors, row, column, WIDTH, DTYPE)
        gradient = sum_groups(inputs, group, live, column, WIDTH)
        apply_rule(state, settings, row, column, loaded, gradient, ON_DEVICE, RULE, WIDTH, DTYPE)
        if out_rows is not None:
            tl.store(out_rows + group, row, mask=live)
        first += tl.num_programs(0) * ROWS


def reduce_and_update(
    ids: Ids,
    rows: Tensor,
    upstream: Tensor,
    update: RowUpdate,
    out_rows: Tensor | None,
    scratch: Workspace,
) -> int:
    length = rows.shape[0]
    if not length:
        return 0
    groups = group_by_row(ids, rows, upstream, scratch)
    if out_rows is not None:
        out_rows.fill_(-1)
    options = update_options(update)
    launch(
        _sum_and_update_kernel,
        (striding(length, options["ROWS"]),),
        *summing_arguments(groups, upstream, scratch),
        out_rows,
        *update_arguments(update),
        **options,
    )
    return length
