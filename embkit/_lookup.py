"""A pooled lookup in a store, and its place in the autograd graph."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels.layout import HEAD_WIDTHS, MAX_ROWS, SUM, Cvm, Ids, TableRows

from . import _checks as check
from ._constants import constant
from ._cvm import masked
from ._guards import eager
from ._storage.index import Slots
from ._storage.store import Store


class Route(NamedTuple):
    """Where a lookup's slots go: see `Slots`. `spaces` are those that it reads."""

    slots: Slots
    columns: int
    spaces: frozenset[int]
    cvm: Cvm | None = None
    thresholds: tuple[float, ...] = ()


class Feedback(NamedTuple):
    """What a training lookup sends to the table, beyond the gradient."""

    events: Tensor | None  # float64 [B, counters]
    samples: int
    mask: Tensor | None = None  # bool [B]; False samples send nothing


class _Call(NamedTuple):
    store: Store
    route: Route
    ids: Ids
    rows: Tensor | None
    learning: frozenset[int]
    epoch: int
    version: int

    def pool(self) -> Tensor:
        store, ids, how, kernels = self.store, self.ids, self.route.cvm, self.store.index.kernels
        width = store.dim if how is None else how.positions * how.block_width(store.dim)
        out = ids.keys.new_empty((ids.batch_size, self.route.columns, width), dtype=torch.float32)
        if how is None:
            kernels.pool(store.index.raw, store.vectors.blocks, ids, self.rows, out)
        else:
            rows = store.index.find(ids) if self.rows is None else self.rows
            source = TableRows(store.vectors.blocks, store.columns["counts"].blocks, rows)
            kernels.cvm_pool(
                source, ids, how, constant(self.route.thresholds, out.dtype, out.device), out
            )
        return out


def _remember(ctx: Any, call: _Call) -> None:
    # Saved tensors are freed after backward, and autograd notices if one was changed in place.
    ids = call.ids
    ctx.save_for_backward(call.rows, ids.offsets, ids.weights, ids.places)
    ctx.call = call._replace(rows=None, ids=Ids(ids.plan, ids.plan, ids.num_spaces))


def _recall(ctx: Any) -> tuple[_Call, Ids, Tensor]:
    call, (rows, offsets, weights, places) = ctx.call, ctx.saved_tensors
    if call.epoch != call.store.index.epoch:
        raise RuntimeError(
            "this backward() is stale: keys were erased, or the table was loaded or moved, "
            "after its lookup. Run the forward pass again"
        )
    # Backward kernels read rows, not keys, and take only the count from the first field.
    return call, Ids(rows, call.ids.plan, call.ids.num_spaces, offsets, weights, None, places), rows


def _without_heads(route: Route, upstream: Tensor) -> tuple[Slots, Tensor]:
    """The gradient of the values alone, with an output column for each kept position."""
    if (how := route.cvm) is None:
        return route.slots, upstream
    blocks = upstream.unflatten(2, (how.positions, upstream.shape[2] // how.positions)).flatten(
        1, 2
    )
    slots = tuple((space, column * how.positions, SUM) for space, column, _ in route.slots)
    values = blocks[..., HEAD_WIDTHS[how.head] :]
    return slots, torch.nn.functional.pad(values, (how.skip, 0)) if how.skip else values


class _Pool(torch.autograd.Function):
    """Backward adds to the store's pending gradients and counts."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: _Call, feedback: Feedback) -> Tensor:
        out = call.pool()
        _remember(ctx, call)
        ctx.feedback = feedback
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        (call, ids, rows), (events, samples, mask) = _recall(ctx), ctx.feedback
        ctx.feedback = Feedback(None, samples, mask)  # a second backward does not count again
        slots, upstream = _without_heads(call.route, upstream.detach())
        placed = rows if ids.places is None else torch.where(ids.places >= 0, rows, -1)
        store, upstream = call.store, masked(upstream, mask)
        for group in store.pending:
            if not (spaces := group.spaces & call.learning):
                continue
            store.add_gradients(
                group, ids._replace(plan=store.index.plan(slots, spaces)), placed, upstream
            )
            if events is not None:
                # Counting is the gradient of a sum, where each sample's gradient is its events.
                plan = store.index.plan(tuple((space, 0, SUM) for space, *_ in slots), spaces)
                counted = Ids(rows, plan, ids.num_spaces, ids.offsets)
                group.counts.add(counted, rows, masked(events, mask).unsqueeze(1))
                group.count_samples(samples)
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
        store, upstream = call.store, check.plain(upstream)
        if call.version != store.version:
            raise RuntimeError(
                "the gradient of the weights needs the vectors as they were at the lookup, "
                "but step() or set() has changed them. Call backward() first"
            )
        out = torch.zeros_like(rows, dtype=torch.float32)
        store.index.kernels.weight_gradients(store.vectors.blocks, ids, rows, upstream, out)
        return upstream, out, None


def _warn_of_misuse(store: Store, learning: frozenset[int]) -> None:
    for group in store.pending:
        waiting = group.spaces & learning and group
        if waiting and not any(group.spaces <= spaces for spaces in store.optimizers.values()):
            warnings.warn(
                "gradients are piling up in an embkit table that has no optimiser, as "
                "model.parameters() leaves its rows out. Add one, such as "
                "embkit.optim.Adagrad(model), or call requires_grad_(False) on the table",
                stacklevel=7,
            )
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and torch.distributed.get_world_size() > 1:
        warnings.warn(
            "an unsharded embkit table is training on several ranks. DDP does not synchronise its "
            "rows, so the ranks will drift apart. Train it in one process, or call "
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
) -> Tensor:
    """Pool checked tensors into `[B, route.columns, width]`."""
    if keys.shape[0] > MAX_ROWS:
        raise ValueError(f"keys holds {keys.shape[0]:,} ids; a lookup takes at most {MAX_ROWS:,}")
    index, recording = store.index, torch.is_grad_enabled()
    learning = route.spaces - store.fixed if training and recording else frozenset()
    weighing = recording and weights is not None and weights.requires_grad
    if learning or weighing:  # autograd cannot save what was made in inference mode
        offsets, weights = (
            t.clone() if t is not None and t.is_inference() else t for t in (offsets, weights)
        )
    ids = Ids(keys, index.plan(route.slots, learning), index.num_spaces, offsets, weights, mask)
    if learning:
        _warn_of_misuse(store, learning)
    rows = store.insert(ids) if learning else index.find(ids) if weighing else None
    if learning and route.cvm is not None and route.cvm.positions > 1:
        ids = ids._replace(places=torch.full_like(keys, -1, dtype=torch.int32))
    call = _Call(store, route, ids, rows, learning, index.epoch, store.version)
    out = _Pool.apply(store.anchor, call, feedback) if learning else call.pool()
    if weighing:
        out = _Weigh.apply(out, weights, call)
    return out if store.out_dtype == torch.float32 else out.to(store.out_dtype)
