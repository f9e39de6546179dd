"""A pooled lookup in a store, and its place in the autograd graph."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels.capture import is_capturing
from embkit_kernels.layout import MAX_ROWS, Ids

from .._base import checks as check
from .._base.guards import eager
from .._base.ranks import in_a_group
from .._base.saved_tensors import check_form, form_of
from .._base.torch_internals import (
    backward_retains_graph,
    direct_apply,
    is_in_backward,
    is_transforming,
)
from .._storage import capture
from .._storage.index import Slots
from .._storage.partition import OwnerLookup, Remote
from .._storage.store import Store
from .at_owners import pool_at_owners
from .pooling import (
    Feedback,
    Lookup,
    OutputLayout,
    add_on_arrival,
    add_pending,
    anchor,
    bag_gradients,
    check_not_stale,
    columns_for,
    pooled,
    served_rows,
    share_of_a_rank,
    weight_gradients,
    with_places,
)
from .recomputation import check_repeatable

_NO_TABLES: frozenset[int] = frozenset()


def _save(ctx: Any, lookup: Lookup, ids: Ids, rows: Tensor) -> None:
    ctx.lookup = lookup
    # Autograd notices if the batch's tensors are changed in place.
    ctx.save_for_backward(ids.offsets, ids.weights)
    ctx.forms = form_of(ids.offsets), form_of(ids.weights)
    # Kernels trust these, so they stay where no hook on saved tensors can alter them.
    ctx.found = rows, ids.plan, ids.places


def _saved(ctx: Any) -> Ids:
    """Backward kernels need only the number of keys, so the rows stand in for them."""
    offsets, weights = ctx.saved_tensors
    check_form("offsets", offsets, ctx.forms[0])
    check_form("weights", weights, ctx.forms[1])
    rows, plan, places = ctx.found
    return Ids(rows, plan, ctx.lookup.store.index.num_tables, offsets, weights, None, places)


def _release(ctx: Any) -> None:
    """After a backward, free what autograd would have freed had it been saved there."""
    if not backward_retains_graph():
        ctx.found = None
        ctx.hold = None


def _backward(ctx: Any, ids: Ids, upstream: Tensor) -> None:
    lookup = ctx.lookup
    check_not_stale(lookup)
    if upstream.requires_grad:
        upstream = upstream.detach()
    gradients, counts = bag_gradients(lookup.layout, ids, upstream, ctx.feedback)
    if counts is not None:  # A second backward through the same graph must not count again.
        ctx.feedback = ctx.feedback._replace(events=None)
    if lookup.remote is None:
        add_pending(lookup, (gradients, counts, None), ctx.feedback.samples, from_autograd=True)
    else:
        arrived = lookup.remote.push(gradients, counts, share_of_a_rank(lookup.store))
        add_on_arrival(lookup, arrived, lookup.remote.samples)


class _Pool(torch.autograd.Function):
    """Its backward returns nothing, and adds to the store's pending gradients and counts."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, lookup: Lookup, found: tuple[Ids, Tensor], feedback: Feedback
    ) -> Tensor:
        ids, rows = found
        store = lookup.store
        out = pooled(store, lookup.layout, lookup.columns, ids, rows)
        _save(ctx, lookup, ids, rows)
        ctx.feedback = feedback
        if store.options.evict:
            ctx.hold = store.pending.hold(lookup.remote.served_rows if lookup.remote else rows)
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None, None]:
        # Getting the saved tensors may repeat other tables' lookups, so it comes before the lock.
        ids = _saved(ctx)
        ctx.lookup.store._table_lock.write(_backward, ctx, ids, upstream)
        _release(ctx)
        return None, None, None, None


_apply_pool = direct_apply(_Pool)


class _WeightGradient(torch.autograd.Function):
    """The gradient of the ids' weights. As a node of its own, it can run without the table's."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, weights: Tensor, lookup: Lookup, found: tuple[Ids, Tensor]
    ) -> Tensor:
        _save(ctx, lookup, *found)
        ctx.mark_dirty(out)
        return out

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ids = _saved(ctx)
        upstream = check.plain(upstream)
        out = ctx.lookup.store._table_lock.read(weight_gradients, ctx.lookup, ids, upstream)
        _release(ctx)
        return upstream, out, None, None


def _warn_of_misuse(store: Store, learning: frozenset[int]) -> None:
    for group in store.pending.groups:
        if not (group.has_gradients and group.table_ids & learning):
            continue
        if not any(group.table_ids <= state.table_ids for state in store.optimizer_states):
            warnings.warn(
                "gradients are piling up in an embkit table that has no optimiser, as "
                "model.parameters() leaves its rows out. Add one, such as "
                "embkit.optim.Adagrad(model), or call requires_grad_(False) on the table",
                stacklevel=7,
            )
    if not store.ranks.joined and in_a_group() and torch.distributed.get_world_size() > 1:
        warnings.warn(
            "an unsharded embkit table is training on several ranks. DDP does not synchronise its "
            "rows, so the ranks will drift apart. Call embkit.shard(model), or "
            "requires_grad_(False) on the table",
            stacklevel=7,
        )


def _savable(tensor: Tensor | None) -> Tensor | None:
    """Autograd cannot save a tensor that was made in inference mode."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def begin_remote(store: Store, slots: Slots, ids: Ids, samples: int) -> Remote:
    assert store.shards is not None
    count_repeats = store.options.admit is not None
    return store.shards.begin_lookup(store.index, slots, ids, samples, count_repeats)


def look_up(
    store: Store,
    layout: OutputLayout,
    training: bool,
    keys: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    feedback: Feedback,
    remote: Remote | None = None,
) -> Tensor:
    """Pool checked tensors into `[B, columns, width]`. `remote` is theirs, if prefetched."""
    if keys.numel() > MAX_ROWS:
        raise ValueError(f"keys holds {keys.shape[0]:,} ids; a lookup takes at most {MAX_ROWS:,}")
    is_learning = training and torch.is_grad_enabled()
    learning = layout.table_ids & store.trainable if is_learning else _NO_TABLES
    if learning:
        if is_transforming():
            raise RuntimeError(
                "a training lookup cannot run under torch.vmap. Look up outside the mapped "
                "function, and pass it the vectors"
            )
        _warn_of_misuse(store, learning)
    # A sharded lookup uses the store's workspaces, even if it learns nothing.
    lock = store._table_lock
    run = lock.write if learning or store.shards is not None else lock.read
    out = run(_look_up, store, layout, learning, keys, offsets, weights, mask, feedback, remote)
    return out if store.out_dtype is torch.float32 else out.to(store.out_dtype)


def _look_up(
    store: Store,
    layout: OutputLayout,
    learning: frozenset[int],
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    feedback: Feedback,
    remote: Remote | None,
) -> Tensor:
    index = store.index
    weights_learn = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    if learning:
        capture.before_lookup(store, keys.numel())
    if learning or weights_learn:
        offsets = _savable(offsets)
        weights = _savable(weights)
    ids = Ids(keys, index.plan(layout.slots, learning), index.num_tables, offsets, weights, mask)

    # Turn keys into rows.
    columns = columns_for(store, layout)
    rows: Tensor | None = None
    if store.shards is not None:
        remote = remote or begin_remote(store, layout.slots, ids, feedback.samples)
        if isinstance(remote, OwnerLookup):
            return pool_at_owners(store, layout, learning, ids, feedback, remote)
        served, repeats = remote.served_ids(learning)
        rows = served_rows(store, served, learning, repeats)
        rows, columns = remote.pull(rows, columns, keep=weights_learn)
    elif learning:
        if is_in_backward():
            check_repeatable(store, ids)
        rows = store.training_rows(ids)
    elif weights_learn or index.active_pass is not None:
        rows = index.find(ids)
    elif keys.is_cuda and is_capturing(index.device):
        rows = index.find(ids)  # This is where a replay is kept from memory that has moved.

    # Pool them.
    if learning or weights_learn:
        assert not isinstance(remote, OwnerLookup)
        lookup = Lookup(store, layout, columns, remote, learning, index.generation, store.version)
    if learning:
        ids = with_places(layout, ids)
        out = _apply_pool(anchor(keys), lookup, (ids, rows), feedback)
    else:
        out = pooled(store, layout, columns, ids, rows)
    if weights_learn:
        out = _WeightGradient.apply(out, weights, lookup, (ids, rows))
    return out
