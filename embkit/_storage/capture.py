"""Capturing a store's step in a CUDA graph: who may, and the room that it needs.

`graphs.py` says how the replays are kept safe.
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from embkit_kernels.capture import capture_id, is_capturing
from embkit_kernels.layout import LEARNS, MAX_ROWS

from .graphs import CapturedStep, Lease
from .optimizer_state import OptimizerState
from .store import Store


def _is_capturable(store: Store) -> bool:
    return any(state.clock for state in store.optimizer_states)


def reserve(store: Store, num_keys: int) -> None:
    """Make room for that many keys, and for all that a replayed step may then add."""
    index = store.index
    graphs = index.graphs
    num_keys = max(num_keys, graphs.reserved)
    capturable = _is_capturable(store)
    # A graph from before may take larger steps than the last eager one.
    step_ids = max(graphs.last_step_ids, graphs.lease.most_step_ids if graphs.lease else 0)
    index.make_room(min(num_keys + step_ids * capturable, MAX_ROWS))
    graphs.reserved = num_keys
    graphs.step_ids = 0  # Lookups that only filled the table are no part of a step.
    if capturable:
        graphs.renew(index.device)


def _obstacle(store: Store) -> str | None:
    """What makes this store's step need the host."""
    if store.shards is not None:
        return "sharding"
    if store.tier is not None:
        return "tiering"
    if store.initializer.is_users:
        return "an init function"
    return next((each.needs_host for each in store.features if each.needs_host), None)


def _lease_for_capture(store: Store) -> Lease:
    refusal = "this step cannot be captured in a CUDA graph"
    if obstacle := _obstacle(store):
        raise RuntimeError(f"{refusal}: {obstacle} needs the host at every step")
    if not _is_capturable(store):
        raise RuntimeError(f"{refusal}: give the table a built-in optimiser with capturable=True")
    if not store.index.graphs.reserved:
        raise RuntimeError(f"{refusal}: a graph cannot grow a table, so call reserve(num_keys)")
    if store.index.graphs.lease is None or not store.index.graphs.last_step_ids:
        raise RuntimeError(f"{refusal} yet: warm up with an eager step")
    if store.pending.with_gradients():
        raise RuntimeError(f"{refusal}: gradients are pending from before. Call zero_grad() first")
    return store.index.graphs.lease


def _begin_step(first: Store) -> None:
    """Record the test that starts a step. The stores of one optimiser pass or fail it together."""
    others = [store for state in first.optimizer_states if state.clock for store in state.stores]
    leases = {store: _lease_for_capture(store) for store in (first, *others)}
    tests = [store.index.raw.size <= lease.limits for store, lease in leases.items()]
    passed = functools.reduce(torch.logical_and, tests)
    leases[first].passes.add_(passed)
    for store, lease in leases.items():
        index = store.index
        clocks = [state.clock for state in store.optimizer_states]
        lease.kept += [*index.lasting_tensors(), *store.pending.buffers(), *clocks]
        lease.columns += index.columns
        index.graphs.watched = list(dict.fromkeys([*index.graphs.watched, lease, leases[first]]))
        index.graphs.step_ids = 0
        discard = functools.partial(store.pending.discard, frozenset(range(len(store.names))))
        index.graphs.step = CapturedStep(capture_id(index.device), passed, lease.fallback, discard)


def _check_same_capture(store: Store) -> None:
    """The table could change between the replays of two graphs, after the step's one test."""
    step = store.index.graphs.step
    if step is not None and step.capture_id != capture_id(store.device):
        raise RuntimeError(
            "this step cannot be captured in a CUDA graph: it began in another. "
            "Its lookups, backward() and step() must be in the same capture"
        )


def before_lookup(store: Store, num_ids: int) -> None:
    """Called for every training lookup."""
    graphs = store.index.graphs
    if is_capturing(store.device):
        _check_same_capture(store)
        if graphs.step is None:
            _begin_step(store)
        if graphs.reserved + graphs.step_ids + num_ids > store.index.room:
            graphs.abandon_step()
            raise RuntimeError(
                "this step cannot be captured in a CUDA graph yet: reserve() has left no room for "
                "so many ids. Warm up with an eager step on batches of the same shape"
            )
        assert graphs.lease is not None
        graphs.lease.most_step_ids = max(graphs.lease.most_step_ids, graphs.step_ids + num_ids)
    graphs.step_ids += num_ids


def before_step(states: Mapping[Store, OptimizerState]) -> None:
    for store, state in states.items():
        if not is_capturing(store.device):
            store.index.catch_up()
        elif state.clock is None:
            refuse_step(states, "its optimiser must be a built-in one with capturable=True")
        elif store.index.graphs.step is None and store.pending.with_gradients(state.table_ids):
            refuse_step(states, "its lookup and backward() must be in the same capture")
        else:
            _check_same_capture(store)


def refuse_step(states: Mapping[Store, OptimizerState], reason: str) -> None:
    for store in states:
        store.index.graphs.abandon_step()
    raise RuntimeError(f"this step cannot be captured in a CUDA graph: {reason}")


def settings_changed(store: Store, name: str) -> None:
    """End the graphs that were captured with an optimiser's former setting."""
    graphs = store.index.graphs
    if graphs.lease in graphs.watched:
        graphs.revoke(f"the optimiser's {name} was replaced, which a replay cannot follow")


def keep_alive(store: Store, tensor: Tensor) -> None:
    """For a tensor of the user's that the step being captured reads."""
    if store.index.graphs.lease is not None:
        store.index.graphs.lease.kept.append(tensor)


def is_taken(store: Store) -> Tensor | bool:
    """Whether the step that is running counts. Of a replayed one, only the device knows."""
    step = store.index.graphs.step
    return True if step is None else step.passed[LEARNS]


def after_step(store: Store) -> None:
    graphs = store.index.graphs
    if graphs.step is not None:
        if not store.pending.with_gradients():  # Or else another optimiser has yet to step.
            graphs.step = None
            graphs.step_ids = 0
        return
    graphs.last_step_ids = graphs.step_ids or graphs.last_step_ids
    graphs.step_ids = 0
    if graphs.reserved and not is_capturing(store.device) and _is_capturable(store):
        reserve(store, graphs.reserved)
