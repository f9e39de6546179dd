"""How much a model relies on each slot."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from . import _checks as check
from ._dataset import Dataset, generator
from ._training import evaluate


def slot_importance(
    model: nn.Module,
    data: Dataset,
    groups: Mapping[str, Sequence[str]] | None = None,
    *,
    seed: int | None = 0,
) -> dict[str, float]:
    """The AUC lost when each slot's bags are shuffled among the samples. The model is unchanged.

    Args:
        model: as for `evaluate`.
        data: labelled samples that the model was not trained on.
        groups: named lists of slots to shuffle together. By default, each slot alone.
        seed: for the shuffle, which is the same for every group.
    """
    baseline = evaluate(model, data)["auc"]
    if groups is None:
        groups = {slot: [slot] for slot in data.slots}
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups must be a dict of lists of slots, got {check.describe(groups)}")
    for name, slots in groups.items():
        for slot in check.names(f"groups[{name!r}]", slots):
            check.choice(f"each slot in groups[{name!r}]", slot, data.slots)
    own = torch.arange(len(data), device="cpu")
    donors = torch.randperm(len(data), generator=generator(seed), device="cpu")
    lost = {}
    for name, slots in groups.items():
        sources = torch.stack([donors if slot in slots else own for slot in data.slots])
        lost[name] = baseline - evaluate(model, Dataset(data._take(own, sources)))["auc"]
    return lost
