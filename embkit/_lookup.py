"""A pooled lookup in a store, and its place in the autograd graph."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels.layout import MAX_ROWS, Ids

from ._storage.index import Slots
from ._storage.store import Store


class Route(NamedTuple):
    """Where a lookup's slots go: see `Slots`. `spaces` are those that it reads."""

    slots: Slots
    columns: int
    spaces: frozenset[int]


class _Call(NamedTuple):
    store: Store
    route: Route
    ids: Ids
    rows: Tensor | None
    learning: frozenset[int]
    epoch: int
    version: int

    def pool(self) -> Tensor:
        store, ids = self.store, self.ids
        shape = (ids.batch_size, self.route.columns, store.dim)
        out = ids.keys.new_empty(shape, dtype=torch.float32)
        store.index.kernels.pool(store.index.raw, store.vectors.blocks, ids, self.rows, out)
        return out


def _remember(ctx: Any, call: _Call) -> None:
    # Saved tensors are freed after backward, and autograd notices if one was changed in place.
    ids = call.ids
    ctx.save_for_backward(call.rows, ids.offsets, ids.weights)
    ctx.call = call._replace(rows=None, ids=Ids(ids.plan, ids.plan, ids.num_spaces))


def _recall(ctx: Any) -> tuple[_Call, Ids, Tensor]:
    call, (rows, offsets, weights) = ctx.call, ctx.saved_tensors
    if call.epoch != call.store.index.epoch:
        raise RuntimeError(
            "this backward() is stale: keys were erased, or the table was loaded or moved, "
            "after its lookup. Run the forward pass again"
        )
    # Backward kernels read rows, not keys, and take only the count from the first field.
    return call, Ids(rows, call.ids.plan, call.ids.num_spaces, offsets, weights), rows


class _Pool(torch.autograd.Function):
    """Backward adds to the store's pending gradients."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: _Call) -> Tensor:
        _remember(ctx, call)
        return call.pool()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None]:
        call, ids, rows = _recall(ctx)
        upstream = upstream.detach().contiguous()
        for group in call.store.pending:
            if spaces := group.spaces & call.learning:
                plan = call.store.index.plan(call.route.slots, spaces)
                group.add(ids._replace(plan=plan), rows, upstream)
        return None, None


class _Weigh(torch.autograd.Function):
    """The weights' gradient. As a node of its own, asking for it leaves the table alone."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, weights: Tensor, call: _Call) -> Tensor:
        _remember(ctx, call)
        ctx.mark_dirty(pooled)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        call, ids, rows = _recall(ctx)
        store, upstream = call.store, upstream.contiguous()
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
                stacklevel=6,
            )
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and torch.distributed.get_world_size() > 1:
        warnings.warn(
            "an unsharded embkit table is training on several ranks. DDP does not synchronise its "
            "rows, so the ranks will drift apart. Train it in one process, or call "
            "requires_grad_(False) on the table",
            stacklevel=6,
        )


def lookup(
    store: Store,
    route: Route,
    training: bool,
    keys: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Pool checked tensors into `[B, route.columns, dim]`."""
    if keys.shape[0] > MAX_ROWS:
        raise ValueError(f"keys holds {keys.shape[0]:,} ids; a lookup takes at most {MAX_ROWS:,}")
    index, recording = store.index, torch.is_grad_enabled()
    learning = route.spaces - store.fixed if training and recording else frozenset()
    weighing = recording and weights is not None and weights.requires_grad
    ids = Ids(keys, index.plan(route.slots, learning), index.num_spaces, offsets, weights, mask)
    if learning:
        _warn_of_misuse(store, learning)
    rows = store.insert(ids) if learning else index.find(ids) if weighing else None
    call = _Call(store, route, ids, rows, learning, index.epoch, store.version)
    out = _Pool.apply(store.anchor, call) if learning else call.pool()
    if weighing:
        out = _Weigh.apply(out, weights, call)
    return out if store.out_dtype == torch.float32 else out.to(store.out_dtype)
