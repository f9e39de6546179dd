"""The parts of a lookup and of its backward, wherever its rows lie."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import HEAD_WIDTHS, SUM, Cvm, Ids, TableRows

from .._base.constants import constant
from .._base.torch_internals import after_backward, is_in_backward
from .._storage.column import Column
from .._storage.index import Slots
from .._storage.outputs import new_output
from .._storage.partition import Arrival, RemoteLookup
from .._storage.pending import BagGradients
from .._storage.store import Store
from .cvm import masked
from .recomputation import check_repeatable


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


class Lookup(NamedTuple):
    """What a backward needs to know of its lookup, apart from the ids and their rows."""

    store: Store
    layout: OutputLayout
    columns: list[Column]  # Vectors, and counts for `cvm`. If sharded, copies from their owners.
    remote: RemoteLookup | None
    learning: frozenset[int]  # The tables that are to get gradients.
    generation: int
    version: int


def pooled(
    store: Store, layout: OutputLayout, columns: list[Column], ids: Ids, rows: Tensor | None
) -> Tensor:
    """Pool these rows of `columns`. If `rows` is None, pooling finds them as it goes."""
    index = store.index
    vectors = columns[0].blocks
    cvm = layout.cvm
    width = vectors.width if cvm is None else cvm.positions * cvm.block_width(vectors.width)
    out = new_output(ids.keys, (ids.batch_size, layout.num_columns, width))
    if cvm is None:
        index.kernels.pool(index.raw, vectors, ids, rows, out)
    else:
        source = TableRows(vectors, columns[1].blocks, index.find(ids) if rows is None else rows)
        thresholds = constant(layout.thresholds, out.dtype, out.device)
        index.kernels.cvm_pool(source, ids, cvm, thresholds, out)
    return out


def columns_for(store: Store, layout: OutputLayout) -> list[Column]:
    return [store.vectors] if layout.cvm is None else [store.vectors, store.columns["counts"]]


def with_places(layout: OutputLayout, ids: Ids) -> Ids:
    """Where `cvm` keeps positions, pooling notes which one each id got, for the backward."""
    if layout.cvm is None or layout.cvm.positions == 1:
        return ids
    return ids._replace(places=torch.full_like(ids.keys, -1, dtype=torch.int32))


def served_rows(
    store: Store, ids: Ids, learning: frozenset[int], repeats: Tensor | None = None
) -> Tensor:
    """The rows of keys that this rank owns, by an ordinary lookup."""
    if not learning:
        return store.index.find(ids)
    if is_in_backward():
        check_repeatable(store, ids)
    if not callable(store.options.init):
        return store.training_rows(ids, repeats)
    # A user's function may fail on one rank alone, which would leave the others waiting.
    with store.ranks.raise_together():
        return store.training_rows(ids, repeats)


def check_not_stale(lookup: Lookup) -> None:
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


def bag_gradients(
    layout: OutputLayout, ids: Ids, upstream: Tensor, feedback: Feedback
) -> tuple[BagGradients, BagGradients | None]:
    """The gradients of a backward, and any counts. Its ids have their rows in place of keys."""
    rows = ids.keys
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


def add_pending(lookup: Lookup, arrival: Arrival, samples: int, *, from_autograd: bool) -> None:
    """Hand one backward's gradients and counts to the groups that are to step them.

    Autograd's gradient may have an alias, which rules out a fused step. One that came from other
    ranks is in a buffer of ours. Gloo's thread may hold that a little longer, but never changes it.
    """
    store = lookup.store
    gradients, counts, overflow = arrival
    for group in store.pending.groups:
        table_ids = group.table_ids & lookup.learning
        if not table_ids:
            continue
        own = gradients.of_tables(store.index, table_ids)
        if group.table_ids <= store.pending.fused:
            group.keep_unsummed(*own, overflow)
            if from_autograd:
                after_backward(group.sum_if_aliased)
        else:
            group.add_gradients(*own, overflow)
            for feature in store.features:
                feature.mask_untrained(*group.gradients.entries())
        if counts is not None:
            group.add_counts(*counts.of_tables(store.index, table_ids), samples)


def share_of_a_rank(store: Store) -> float:
    """Ranks' gradients are averaged as DDP's are, unless a mean is to be taken later."""
    return 1.0 if store.options.mean_gradients else 1 / store.ranks.size


def add_on_arrival(lookup: Lookup, arrived: Callable[[], Arrival], samples: int) -> None:
    """Gradients for other ranks travel while the rest of `backward()` runs, DDP's part included."""

    def add() -> None:
        arrival = arrived()
        check_not_stale(lookup)
        add_pending(lookup, arrival, samples, from_autograd=False)

    after_backward(lambda: lookup.store._table_lock.write(add))


def weight_gradients(lookup: Lookup, ids: Ids, upstream: Tensor) -> Tensor:
    check_not_stale(lookup)
    store = lookup.store
    # A lookup that was split by key has its own copies of the vectors.
    if lookup.remote is None and lookup.version != store.version:
        raise RuntimeError(
            "the gradient of the weights needs the vectors as they were at the lookup, "
            "but step() or set() has changed them. Call backward() first"
        )
    rows = ids.keys
    out = torch.zeros_like(rows, dtype=torch.float32)
    store.index.kernels.weight_gradients(lookup.columns[0].blocks, ids, rows, upstream, out)
    return out


with torch.inference_mode(False):
    _HOST_ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    # While this is held, autograd need not make the anchor a new node for every lookup.
    _HOST_ANCHOR_NODE = torch.autograd.graph.get_gradient_edge(_HOST_ANCHOR)


def anchor(keys: Tensor) -> Tensor:
    """An input that needs a gradient. Autograd records nothing without one, and rows are no input.

    `backward()` ends by waiting for the streams of the graph's leaves, and for no others. A leaf
    has the stream that was current when it joined a graph, so a GPU's lookup needs a new one.
    """
    if keys.is_cpu:
        return _HOST_ANCHOR
    return keys.new_empty(0, dtype=torch.float32, requires_grad=True)
