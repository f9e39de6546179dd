"""A pooled lookup in a store, and its place in the autograd graph."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embkit_kernels.capture import is_capturing
from embkit_kernels.layout import HEAD_WIDTHS, MAX_ROWS, SUM, Cvm, Ids, TableRows

from .._base import checks as check
from .._base.constants import constant
from .._base.guards import eager
from .._base.ranks import in_a_group
from .._base.saved_tensors import check_form, form_of
from .._base.torch_internals import backward_retains_graph, direct_apply, is_in_backward
from .._storage import capture
from .._storage.column import Column
from .._storage.index import Slots
from .._storage.partition import RemoteLookup
from .._storage.pending import BagGradients
from .._storage.store import Store
from .cvm import masked
from .recomputation import check_repeatable

_NO_TABLES: frozenset[int] = frozenset()


class OutputLayout(NamedTuple):
    """Which table each slot of a batch reads, and where and how its bags are pooled."""

    slots: Slots
    num_columns: int
    table_ids: frozenset[int]  # Those that are read.
    cvm: Cvm | None = None
    thresholds: tuple[float, ...] = ()  # For the filter of `cvm`, by output column.


class Feedback(NamedTuple):
    """What a training lookup sends to the table, beyond the gradient."""

    events: Tensor | None  # float64 [B, counters]: what each sample adds to its keys' counters
    samples: int
    mask: Tensor | None = None  # bool [B]: samples that are False send nothing


class _Lookup(NamedTuple):
    """What a backward needs to know of its lookup, apart from the ids and their rows."""

    store: Store
    layout: OutputLayout
    columns: list[Column]  # Vectors, and counts for `cvm`. If sharded, copies from their owners.
    remote: RemoteLookup | None
    learning: frozenset[int]  # The tables that are to get gradients.
    generation: int
    version: int


def _pooled(
    store: Store, layout: OutputLayout, columns: list[Column], ids: Ids, rows: Tensor | None
) -> Tensor:
    """Pool these rows of `columns`. If `rows` is None, pooling finds them as it goes."""
    index = store.index
    vectors = columns[0].blocks
    cvm = layout.cvm
    width = vectors.width if cvm is None else cvm.positions * cvm.block_width(vectors.width)
    out = ids.keys.new_empty(ids.batch_size, layout.num_columns, width, dtype=torch.float32)
    if cvm is None:
        index.kernels.pool(index.raw, vectors, ids, rows, out)
    else:
        source = TableRows(vectors, columns[1].blocks, index.find(ids) if rows is None else rows)
        thresholds = constant(layout.thresholds, out.dtype, out.device)
        index.kernels.cvm_pool(source, ids, cvm, thresholds, out)
    return out


def _save(ctx: Any, lookup: _Lookup, ids: Ids, rows: Tensor) -> None:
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


def _check_not_stale(lookup: _Lookup) -> None:
    if lookup.generation != lookup.store.index.generation:
        raise RuntimeError(
            "this backward() is stale: keys were erased, or the table was loaded, moved, "
            "compacted or staged, after its lookup. Run the forward pass again"
        )


def _without_cvm_heads(layout: OutputLayout, upstream: Tensor) -> tuple[Slots, Tensor]:
    """The gradient of the vectors alone, with an output column for each kept position."""
    cvm = layout.cvm
    if cvm is None:
        return layout.slots, upstream
    slots = tuple((table_id, column * cvm.positions, SUM) for table_id, column, _ in layout.slots)
    blocks = upstream.unflatten(2, (cvm.positions, upstream.shape[2] // cvm.positions))
    values = blocks.flatten(1, 2)[..., HEAD_WIDTHS[cvm.head] :]
    if cvm.skip:  # The output left out these leading values, so their gradient is zero.
        values = torch.nn.functional.pad(values, (cvm.skip, 0))
    return slots, values


def _bag_gradients(
    layout: OutputLayout, ids: Ids, rows: Tensor, upstream: Tensor, feedback: Feedback
) -> tuple[BagGradients, BagGradients | None]:
    """The gradients of a backward, and its counts if there are any."""
    slots, upstream = _without_cvm_heads(layout, upstream)
    # With kept positions, an id that got none had no effect on the output.
    pooled_rows = rows if ids.places is None else torch.where(ids.places >= 0, rows, -1)
    gradients = BagGradients(slots, ids, pooled_rows, masked(upstream, feedback.mask))
    if feedback.events is None:
        return gradients, None
    # Counting is the backward of a plain sum, in which each sample's gradient is its events.
    counts = BagGradients(
        tuple((table_id, 0, SUM) for table_id, _, _ in slots),
        Ids(rows, ids.plan, ids.num_tables, ids.offsets),
        rows,
        masked(feedback.events, feedback.mask).unsqueeze(1),
    )
    return gradients, counts


def _add_pending(ctx: Any, ids: Ids, upstream: Tensor) -> None:
    lookup = ctx.lookup
    _check_not_stale(lookup)
    rows = ids.keys
    store = lookup.store
    if upstream.requires_grad:
        upstream = upstream.detach()
    gradients, counts = _bag_gradients(lookup.layout, ids, rows, upstream, ctx.feedback)
    samples = ctx.feedback.samples
    if counts is not None:  # A second backward through the same graph must not count again.
        ctx.feedback = ctx.feedback._replace(events=None)

    overflow = None
    if lookup.remote is not None:
        # Ranks' gradients are averaged as DDP's are, unless a mean is to be taken later.
        scale = 1.0 if store.options.mean_gradients else 1 / store.ranks.size
        gradients, counts, overflow = lookup.remote.push(gradients, counts, scale)
        samples = lookup.remote.samples

    for group in store.pending.groups:
        table_ids = group.table_ids & lookup.learning
        if not table_ids:
            continue
        own = gradients.of_tables(store.index, table_ids)
        # Gradients from other ranks lie in memory that the next lookup will reuse.
        if group.table_ids <= store.pending.fused and lookup.remote is None:
            group.keep_unsummed(*own)
        else:
            group.add_gradients(*own, overflow)
            for feature in store.features:
                feature.mask_untrained(*group.gradients.entries())
        if counts is not None:
            group.add_counts(*counts.of_tables(store.index, table_ids), samples)


class _Pool(torch.autograd.Function):
    """Its backward returns nothing, and adds to the store's pending gradients and counts."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, lookup: _Lookup, found: tuple[Ids, Tensor], feedback: Feedback
    ) -> Tensor:
        ids, rows = found
        store = lookup.store
        out = _pooled(store, lookup.layout, lookup.columns, ids, rows)
        _save(ctx, lookup, ids, rows)
        ctx.feedback = feedback
        if store.options.evict:
            served_rows = lookup.remote.served_rows if lookup.remote else rows
            assert served_rows is not None
            ctx.hold = store.pending.hold(served_rows)
        return out

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None, None]:
        # Getting the saved tensors may repeat other tables' lookups, so it comes before the lock.
        ids = _saved(ctx)
        ctx.lookup.store._table_lock.write(_add_pending, ctx, ids, upstream)
        _release(ctx)
        return None, None, None, None


_apply_pool = direct_apply(_Pool)


def _weight_gradients(lookup: _Lookup, ids: Ids, upstream: Tensor) -> Tensor:
    _check_not_stale(lookup)
    store = lookup.store
    # A sharded lookup has its own copies of the vectors.
    if lookup.remote is None and lookup.version != store.version:
        raise RuntimeError(
            "the gradient of the weights needs the vectors as they were at the lookup, "
            "but step() or set() has changed them. Call backward() first"
        )
    rows = ids.keys
    out = torch.zeros_like(rows, dtype=torch.float32)
    store.index.kernels.weight_gradients(lookup.columns[0].blocks, ids, rows, upstream, out)
    return out


class _WeightGradient(torch.autograd.Function):
    """The gradient of the ids' weights. As a node of its own, it can run without the table's."""

    @staticmethod
    def forward(
        ctx: Any, pooled: Tensor, weights: Tensor, lookup: _Lookup, found: tuple[Ids, Tensor]
    ) -> Tensor:
        _save(ctx, lookup, *found)
        ctx.mark_dirty(pooled)
        return pooled

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ids = _saved(ctx)
        upstream = check.plain(upstream)
        out = ctx.lookup.store._table_lock.read(_weight_gradients, ctx.lookup, ids, upstream)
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


with torch.inference_mode(False):
    _HOST_ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    # While this is held, autograd need not make the anchor a new node for every lookup.
    _HOST_ANCHOR_NODE = torch.autograd.graph.get_gradient_edge(_HOST_ANCHOR)


def _anchor(keys: Tensor) -> Tensor:
    """An input that needs a gradient. Autograd records nothing without one, and rows are no input.

    `backward()` ends by waiting for the streams of the graph's leaves, and for no others. A leaf
    has the stream that was current when it joined a graph, so a GPU's lookup needs a new one.
    """
    if keys.is_cpu:
        return _HOST_ANCHOR
    return keys.new_empty(0, dtype=torch.float32, requires_grad=True)


def _savable(tensor: Tensor | None) -> Tensor | None:
    """Autograd cannot save a tensor that was made in inference mode."""
    return tensor.clone() if tensor is not None and tensor.is_inference() else tensor


def begin_remote(store: Store, slots: Slots, ids: Ids, samples: int) -> RemoteLookup:
    assert store.shards is not None
    count_repeats = store.options.admit is not None
    return store.shards.begin_lookup(store.index, slots, ids, samples, count_repeats)


def _serve(store: Store, remote: RemoteLookup, learning: frozenset[int]) -> Tensor:
    """The rows of the keys that this rank owns, by an ordinary lookup."""
    ids, repeats = remote.served_ids(learning)
    if not learning:
        return store.index.find(ids)
    if is_in_backward():
        check_repeatable(store, ids)
    if not callable(store.options.init):
        return store.training_rows(ids, repeats)
    # A user's function may fail on one rank alone, which would leave the others waiting.
    with store.ranks.raise_together():
        return store.training_rows(ids, repeats)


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
    remote: RemoteLookup | None = None,
) -> Tensor:
    """Pool checked tensors into `[B, columns, width]`. `remote` is theirs, if prefetched."""
    if keys.numel() > MAX_ROWS:
        raise ValueError(f"keys holds {keys.shape[0]:,} ids; a lookup takes at most {MAX_ROWS:,}")
    is_learning = training and torch.is_grad_enabled()
    learning = layout.table_ids & store.trainable if is_learning else _NO_TABLES
    if learning:
        _warn_of_misuse(store, learning)
    # A sharded lookup uses the store's workspaces, even if it learns nothing.
    lock = store._table_lock
    run = lock.write if learning or store.shards is not None else lock.read
    return run(_look_up, store, layout, learning, keys, offsets, weights, mask, feedback, remote)


def _look_up(
    store: Store,
    layout: OutputLayout,
    learning: frozenset[int],
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    feedback: Feedback,
    remote: RemoteLookup | None,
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
    columns = [store.vectors] if layout.cvm is None else [store.vectors, store.columns["counts"]]
    rows: Tensor | None = None
    if store.shards is not None:
        remote = remote or begin_remote(store, layout.slots, ids, feedback.samples)
        rows, columns = remote.pull(_serve(store, remote, learning), columns, keep=weights_learn)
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
        lookup = _Lookup(store, layout, columns, remote, learning, index.generation, store.version)
    if learning:
        if layout.cvm is not None and layout.cvm.positions > 1:
            ids = ids._replace(places=torch.full_like(keys, -1, dtype=torch.int32))
        out = _apply_pool(_anchor(keys), lookup, (ids, rows), feedback)
    else:
        out = _pooled(store, layout, columns, ids, rows)
    if weights_learn:
        out = _WeightGradient.apply(out, weights, lookup, (ids, rows))
    return out if store.out_dtype is torch.float32 else out.to(store.out_dtype)
