"""An optimiser's step, from pending gradients to evicted keys."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from embkit_kernels.layout import StochasticRounding

from .._base.guards import uninterrupted
from .features.base import StepEnd
from .pending import Group
from .store import OptimizerState, Store
from .sums import Entries


class Step(NamedTuple):
    """One group's step, as a rule sees it. Rows are distinct, and on a GPU are padded with -1."""

    store: Store
    state: OptimizerState
    group: Group
    rows: Tensor
    gradients: Tensor  # float32 [n, dim]; a rule must not change them

    @property
    def number(self) -> int:
        """Counted from 1."""
        return self.state.steps + 1

    @property
    def rounding(self) -> StochasticRounding:
        return StochasticRounding(self.store.index.keys.blocks, self.state.steps)


Rule = Callable[[Step], Callable[[], None]]
"""Works a step out, or raises, while changing nothing. It returns the function that applies it."""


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
    # 1. Sum the gradients, and let whoever may refuse do so while nothing has changed.
    updates = []
    for store, state in states.items():
        for group in store.pending.with_gradients(state.table_ids):
            for feature in store.features:
                feature.check_step(group)
            step = Step(store, state, group, *summed_gradients(store, group, loss_scale))
            updates.append((step, rule(step)))

    for (store, _, group, rows, _), update in updates:
        # 2. Count. This comes before the update, since a rule may divide by this step's shows.
        if group.counts.count:
            counted_rows, counts = group.counts.merge()
            for feature in store.features:
                feature.counted(counted_rows, counts)
            store.mark_changed(counted_rows)

        # 3. Update the rows, and mark them as changed.
        update()
        store.mark_changed(rows)
        store.version += 1
        for feature in store.features:
            feature.stepped(rows, group.table_ids & store.trainable)
        group.clear()

    stepped = {step.state for step, _ in updates}
    for state in stepped:
        state.steps += 1

    # 4. Evict. A step that was skipped does this too, since its lookups inserted keys.
    # A user's function may raise here, but every other feature must still finish its step.
    errors = []
    for store, state in states.items():
        table_ids = state.table_ids if state in stepped else frozenset()
        for feature in store.features:
            try:
                victims = feature.end_step(StepEnd(table_ids, store.trainable, store.ranks))
                if victims is not None:
                    store.evict(victims)
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]
