"""A lookup in tables that lie whole on their ranks. Each owner pools for the samples of all."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels.layout import Ids

from .._base.guards import eager
from .._base.torch_internals import backward_retains_graph
from .._storage.partition import Arrival, OwnerLookup
from .._storage.store import Store
from . import pooling
from .cvm import masked
from .pooling import Feedback, Lookup, OutputLayout


def _saved(ctx: Any) -> tuple[Lookup, Ids]:
    """The joined batch belongs to nobody else, so autograd need not watch it."""
    if ctx.found is None:
        raise RuntimeError("this lookup has had its backward(); give the first retain_graph=True")
    lookup, ids = ctx.found
    pooling.check_not_stale(lookup)
    if not backward_retains_graph():
        ctx.found = None
        ctx.hold = None
    return lookup, ids


class _Pool(torch.autograd.Function):
    """Its backward returns nothing, and adds to the owners' pending gradients and counts."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, remote: OwnerLookup, found: tuple[Any, ...], feedback: Feedback
    ) -> Tensor:
        lookup, ids, rows = found
        ctx.found = lookup, ids._replace(keys=rows, mask=None)
        ctx.remote = remote
        ctx.feedback = feedback
        ctx.hold = lookup.store.pending.hold(rows)
        return remote.deliver(
            pooling.pooled(lookup.store, lookup.layout, lookup.columns, ids, rows)
        )

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None, None]:
        lookup, ids = _saved(ctx)
        feedback = ctx.feedback
        ctx.feedback = feedback._replace(events=None)  # A second backward must not count again.
        upstream = masked(upstream.detach(), feedback.mask)
        arrived = ctx.remote.collect(upstream, pooling.share_of_a_rank(lookup.store))

        def gradients() -> Arrival:
            joined, overflow = arrived()
            unmasked = feedback._replace(mask=None)
            return *pooling.bag_gradients(lookup.layout, ids, joined, unmasked), overflow

        pooling.add_on_arrival(lookup, gradients, feedback.samples)
        return None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """Only the owners have the vectors, so they work this out, and send it back."""

    @staticmethod
    def forward(
        ctx: Any, pooled: Tensor, weights: Tensor, remote: OwnerLookup, found: tuple[Any, ...]
    ) -> Tensor:
        lookup, ids, rows = found
        ctx.found = lookup, ids._replace(keys=rows, mask=None)
        ctx.remote = remote
        ctx.mark_dirty(pooled)
        return pooled

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        lookup, ids = _saved(ctx)
        joined, _ = ctx.remote.collect(masked(upstream, None), 1.0)()
        by_id = lookup.store._table_lock.read(pooling.weight_gradients, lookup, ids, joined)
        return upstream, ctx.remote.send_back(by_id), None, None


def pool_at_owners(
    store: Store,
    layout: OutputLayout,
    learning: frozenset[int],
    own: Ids,
    feedback: Feedback,
    remote: OwnerLookup,
) -> Tensor:
    index = store.index
    events = feedback.events if learning else None
    batch = remote.join(own, None if events is None else masked(events, feedback.mask))
    thresholds = layout.thresholds and tuple(layout.thresholds[column] for column in batch.columns)
    layout = OutputLayout(batch.slots, len(batch.slots), layout.table_ids, layout.cvm, thresholds)
    plan = index.plan(batch.slots, learning)
    ids = Ids(batch.keys, plan, index.num_tables, batch.offsets, batch.weights, batch.mask)

    rows = pooling.served_rows(store, ids, learning)
    columns = pooling.columns_for(store, layout)
    lookup = Lookup(store, layout, columns, None, learning, index.generation, store.version)
    if learning:
        ids = pooling.with_places(layout, ids)
        feedback = Feedback(batch.events, remote.samples, feedback.mask)
        out = _Pool.apply(pooling.anchor(own.keys), remote, (lookup, ids, rows), feedback)
    else:
        out = remote.deliver(pooling.pooled(store, layout, columns, ids, rows))

    weights = own.weights
    if remote.weights_learn and (weights is None or not weights.requires_grad):
        # Another rank's weights learn, so this one must take part in their backward.
        weights = torch.ones_like(own.keys, dtype=torch.float32, requires_grad=True)
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        out = _WeightGradient.apply(out, weights, remote, (lookup, ids, rows))
    return out
