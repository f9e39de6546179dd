"""A pooled lookup in a store, and its place in the autograd graph."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels.layout import HEAD_WIDTHS, MAX_ROWS, SUM, Cvm, Ids, TableRows

from .._base import checks as check
from .._base.constants import constant
from .._base.guards import eager
from .._base.ranks import in_a_group
from .._distributed.exchange import Exchange, Spread
from .._storage.column import Column
from .._storage.index import Slots
from .._storage.store import Store
from .cvm import masked


class Route(NamedTuple):
    """Where a lookup's slots go: see `Slots`. `tables` are those that it reads."""

    slots: Slots
    columns: int
    table_ids: frozenset[int]
    cvm: Cvm | None = None
    thresholds: tuple[float, ...] = ()


class Feedback(NamedTuple):
    """What a training lookup sends to the table, beyond the gradient."""

    events: Tensor | None  # float64 [B, counters]
    samples: int
    mask: Tensor | None = None  # bool [B]; False samples send nothing


class _Call(NamedTuple):
    """`rows` index `columns`: the store's vectors and counters, or copies from their owners."""

    store: Store
    route: Route
    ids: Ids
    rows: Tensor | None
    columns: list[Column]
    exchange: Exchange | None
    learning: frozenset[int]
    generation: int
    version: int

    def pool(self) -> Tensor:
        index = self.store.index
        ids = self.ids
        how = self.route.cvm
        vectors = self.columns[0].blocks
        width = vectors.width if how is None else how.positions * how.block_width(vectors.width)
        out = ids.keys.new_empty((ids.batch_size, self.route.columns, width), dtype=torch.float32)
        if how is None:
            index.kernels.pool(index.raw, vectors, ids, self.rows, out)
        else:
            rows = index.find(ids) if self.rows is None else self.rows
            source = TableRows(vectors, self.columns[1].blocks, rows)
            thresholds = constant(self.route.thresholds, out.dtype, out.device)
            index.kernels.cvm_pool(source, ids, how, thresholds, out)
        return out


def _remember(ctx: Any, call: _Call) -> None:
    # Saved tensors are freed after backward, and autograd notices if one was changed in place.
    ids = call.ids
    ctx.save_for_backward(call.rows, ids.offsets, ids.weights, ids.places)
    ctx.call = call._replace(rows=None, ids=Ids(ids.plan, ids.plan, ids.num_tables))


def _recall(ctx: Any) -> tuple[_Call, Ids, Tensor]:
    call = ctx.call
    (rows, offsets, weights, places) = ctx.saved_tensors
    if call.generation != call.store.index.generation:
        raise RuntimeError(
            "this backward() is stale: keys were erased, or the table was loaded, moved, "
            "compacted or staged, after its lookup. Run the forward pass again"
        )
    # Backward kernels read rows, not keys, and take only the count from the first field.
    return call, Ids(rows, call.ids.plan, call.ids.num_tables, offsets, weights, None, places), rows


def _without_heads(route: Route, upstream: Tensor) -> tuple[Slots, Tensor]:
    """The gradient of the values alone, with an output column for each kept position."""
    if (how := route.cvm) is None:
        return route.slots, upstream
    blocks = upstream.unflatten(2, (how.positions, upstream.shape[2] // how.positions))
    slots = tuple((table_id, column * how.positions, SUM) for table_id, column, _ in route.slots)
    values = blocks.flatten(1, 2)[..., HEAD_WIDTHS[how.head] :]
    return slots, torch.nn.functional.pad(values, (how.skip, 0)) if how.skip else values


class _Pool(torch.autograd.Function):
    """Backward adds to the store's pending gradients and counts."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: _Call, feedback: Feedback) -> Tensor:
        out = call.pool()
        _remember(ctx, call)
        ctx.feedback = feedback
        eviction = call.store.eviction
        if eviction and call.rows is not None:
            ctx.hold = eviction.hold(call.exchange.rows if call.exchange else call.rows)
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        (call, ids, rows) = _recall(ctx)
        (events, samples, mask) = ctx.feedback
        ctx.feedback = Feedback(None, samples, mask)  # a second backward does not count again
        store = call.store
        exchange = call.exchange
        counts = None
        overflow = None
        slots, upstream = _without_heads(call.route, upstream.detach())
        placed = rows if ids.places is None else torch.where(ids.places >= 0, rows, -1)
        gradients = Spread(slots, ids, placed, masked(upstream, mask))
        if events is not None:
            # Counting is the gradient of a sum, where each sample's gradient is its events.
            counted = Ids(rows, ids.plan, ids.num_tables, ids.offsets)
            slots = tuple((table_id, 0, SUM) for table_id, *_ in slots)
            counts = Spread(slots, counted, rows, masked(events, mask).unsqueeze(1))
        if exchange is not None:
            exchange.lap("dense")
            overflow = gradients.upstream.sum().mul_(0).view(1)
            summed = exchange.shards.start_all_reduce(overflow)
            samples = exchange.samples
            scale = 1.0 if store.averages else 1 / exchange.shards.size
            gradients = exchange.push("vectors", gradients, call.learning, scale)
            counts = counts and exchange.push("counts", counts, call.learning, 1.0)
            summed()

        for group in store.pending:
            if table_ids := group.table_ids & call.learning:
                store.add_gradients(group, *gradients.planned(store.index, table_ids), overflow)
                if counts is not None:
                    group.counts.add(*counts.planned(store.index, table_ids))
                    group.count_samples(samples)
        if exchange is not None:
            exchange.lap("lookup")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.hold = None
        return None, None, None


class _Weigh(torch.autograd.Function):
    """The weights' gradient. As a node of its own, asking for it leaves the table alone."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, weights: Tensor, call: _Call) -> Tensor:
        _remember(ctx, call)
        ctx.mark_dirty(pooled)
        return pooled

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        call, ids, rows = _recall(ctx)
        store = call.store
        upstream = check.plain(upstream)
        if call.exchange is None and call.version != store.version:
            raise RuntimeError(
                "the gradient of the weights needs the vectors as they were at the lookup, "
                "but step() or set() has changed them. Call backward() first"
            )
        out = torch.zeros_like(rows, dtype=torch.float32)
        store.index.kernels.weight_gradients(call.columns[0].blocks, ids, rows, upstream, out)
        return upstream, out, None


def _warn_of_misuse(store: Store, learning: frozenset[int]) -> None:
    for group in store.pending:
        waiting = group.table_ids & learning and group
        if waiting and not any(
            group.table_ids <= table_ids for table_ids in store.optimizers.values()
        ):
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


def lookup(
    store: Store,
    route: Route,
    training: bool,
    keys: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    feedback: Feedback,
    exchange: Exchange | None = None,
) -> Tensor:
    """Pool checked tensors into `[B, route.columns, width]`. `exchange` is theirs, if begun."""
    if keys.shape[0] > MAX_ROWS:
        raise ValueError(f"keys holds {keys.shape[0]:,} ids; a lookup takes at most {MAX_ROWS:,}")
    index = store.index
    recording = torch.is_grad_enabled()
    learning = route.table_ids - store.fixed if training and recording else frozenset()
    weighing = recording and weights is not None and weights.requires_grad
    if learning or weighing:  # autograd cannot save what was made in inference mode
        offsets, weights = (
            t.clone() if t is not None and t.is_inference() else t for t in (offsets, weights)
        )
    ids = Ids(keys, index.plan(route.slots, learning), index.num_tables, offsets, weights, mask)
    if learning:
        _warn_of_misuse(store, learning)
    columns = [store.vectors] if route.cvm is None else [store.vectors, store.columns["counts"]]
    rows: Tensor | None
    if store.shards is None:
        apart = weighing or index.active_pass is not None  # otherwise pooling finds the rows itself
        rows = store.admit(ids) if learning else index.find(ids) if apart else None
    else:
        exchange = exchange or Exchange(store, route.slots, ids, feedback.samples)
        rows, columns = exchange.pull(learning, columns, keep=weighing)
    if learning and route.cvm is not None and route.cvm.positions > 1:
        ids = ids._replace(places=torch.full_like(keys, -1, dtype=torch.int32))
    call = _Call(
        store, route, ids, rows, columns, exchange, learning, index.generation, store.version
    )
    out = _Pool.apply(store.anchor, call, feedback) if learning else call.pool()
    if weighing:
        out = _Weigh.apply(out, weights, call)
    if exchange is not None:
        exchange.lap("lookup")
    return out if store.out_dtype == torch.float32 else out.to(store.out_dtype)
