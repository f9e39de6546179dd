"""An optimiser's step, from pending gradients to evicted keys."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from embkit_kernels.layout import Number, RowUpdate, StochasticRounding

from .._base.guards import uninterrupted
from . import capture
from .features.base import StepEnd
from .group import Group
from .optimizer_state import OptimizerState
from .store import Store
from .sums import Entries


class Step(NamedTuple):
    """One group's step, as a rule sees it."""

    store: Store
    state: OptimizerState
    group: Group
    loss_scale: Tensor | None

    @property
    def number(self) -> Number:
        """Counted from 1. A capturable optimiser's is on the device."""
        return self.state.steps_for_kernel + 1

    @property
    def rounding(self) -> StochasticRounding:
        return StochasticRounding(self.store.index.keys.blocks, self.state.steps_for_kernel)

    def gradients(self) -> Entries:
        """Distinct rows, padded on a GPU, and their gradients. A rule must not change them."""
        return summed_gradients(self.store, self.group, self.loss_scale)


Apply = Callable[[], Tensor | None]
"""Updates the rows, and returns them. It may return None if the store has no features to tell."""

Rule = Callable[[Step], Apply]
"""Works a step out, or raises, while changing nothing. It returns the function that applies it."""


def kernel_update(step: Step, update: RowUpdate) -> Apply:
    """The rule of the built-in optimisers. It is fused whenever nobody has needed the sums."""
    store = step.store
    index = store.index

    if step.group.unsummed is not None and step.loss_scale is None:
        ids, rows, upstream = step.group.unsummed.checked()

        def fused() -> Tensor | None:
            out = torch.empty_like(rows) if store.features else None
            count = index.kernels.reduce_and_update(ids, rows, upstream, update, out, index.scratch)
            return None if out is None else out[:count]

        return fused

    rows, gradients = step.gradients()

    def unfused() -> Tensor:
        index.kernels.update(update, rows, gradients)
        return rows

    return unfused


def summed_gradients(store: Store, group: Group, loss_scale: Tensor | None = None) -> Entries:
    """One gradient for each distinct row, as the optimiser is to see it."""
    rows, gradients = group.summed_gradients()
    if loss_scale is not None:
        gradients = gradients / loss_scale.to(gradients.device)
    for feature in store.features:
        gradients = feature.rescaled(group, rows, gradients)
    return rows, gradients


@uninterrupted
def take_step(
    states: Mapping[Store, OptimizerState], rule: Rule, loss_scale: Tensor | None
) -> None:
    """Apply and clear what is pending for one optimiser's tables."""
    capture.before_step(states)

    # 1. Let whoever may refuse do so while nothing has changed. Here a rule sums the gradients,
    # unless it will do that as it updates.
    updates = []
    for store, state in states.items():
        for group in store.pending.with_gradients(state.table_ids):
            for feature in store.features:
                feature.check_step(group)
            step = Step(store, state, group, loss_scale)
            updates.append((step, rule(step)))

    for (store, _, group, _), apply in updates:
        # 2. Count. This comes before the update, since a rule may divide by this step's shows.
        if group.counts.count:
            counted_rows, counts = group.counts.merge()
            for feature in store.features:
                feature.counted(counted_rows, counts)
            store.mark_changed(counted_rows)
            group.counts.clear(suspect=False)  # If the update fails, a retry must not count again.

        # 3. Update the rows, and mark them as changed.
        rows = apply()
        store.version += 1
        if rows is not None:
            store.mark_changed(rows)
            for feature in store.features:
                feature.stepped(rows, group.table_ids & store.trainable)
        group.clear()

    stepped = {step.state: step.store for step, _ in updates}
    for state, store in stepped.items():
        state.count_step(capture.is_taken(store))

    # 4. Evict. A step that was skipped does this too, since its lookups inserted keys.
    # A user's function may raise here, but every other feature must still finish its step.
    errors = []
    for store, state in states.items():
        table_ids = state.table_ids if state in stepped else frozenset()
        for feature in store.features:
            try:
                victims = feature.end_step(StepEnd(table_ids, store.trainable, store.ranks))
                if victims:
                    store.evict_keys(victims)
            except Exception as error:
                errors.append(error)
    for store in states:
        capture.after_step(store)
    if errors:
        raise errors[0]
