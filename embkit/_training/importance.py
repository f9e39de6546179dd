"""How much a model relies on each slot."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from .._base import checks as check
from .._base.batch import SparseBatch
from .._data.dataset import Dataset, generator
from .evaluation import evaluate


def slot_importance(
    model: nn.Module,
    data: Dataset,
    groups: Mapping[str, Sequence[str]] | None = None,
    *,
    seed: int | None = 0,
) -> dict[str, float]:
    """The AUC lost when each slot's bags are shuffled among the samples. The model is unchanged.

    With several labels it is their mean AUC, and for regression it is R².

    Args:
        model: as for `evaluate`.
        data: labelled samples that the model was not trained on.
        groups: named lists of slots to shuffle together. By default, each slot alone.
        seed: for the shuffle, which is the same for every group.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a Dataset, got {type(data).__name__}")
    scores = evaluate(model, data)
    metric = "auc" if "auc" in scores else "r2"
    if groups is None:
        groups = {slot: [slot] for slot in data.slots}
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups must be a dict of lists of slots, got {check.describe(groups)}")
    for name, slots in groups.items():
        for slot in check.names(f"groups[{name!r}]", slots):
            check.choice(f"each slot in groups[{name!r}]", slot, data.slots)
    permutation = torch.randperm(len(data), generator=generator(seed), device="cpu")
    original = data.to_batch()
    shuffled = data._samples.pack(permutation)
    lost = {}
    for name, slots in groups.items():
        bags = {}
        for slot in data.slots:
            source = shuffled if slot in slots else original
            bags[slot] = source.sparse[slot]
        sparse = SparseBatch.from_tensors(bags)
        sparse._notes = original.sparse._notes
        mixed = Dataset(original._replace(sparse=sparse))
        lost[name] = scores[metric] - evaluate(model, mixed)[metric]
    return lost
