"""How much a model relies on each slot."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._base import checks as check
from .._base.batch import SparseBatch
from .._data.dataset import Dataset, generator
from .loop import evaluate


def _bags(batch: SparseBatch, slot: str) -> Any:
    """One slot's keys, offsets and weights, as `SparseBatch.from_tensors` takes them."""
    first_bag = batch.slots.index(slot) * batch.batch_size
    offsets = batch.offsets[first_bag : first_bag + batch.batch_size + 1]
    span = slice(offsets[0], offsets[-1])
    weights = None if batch.weights is None else batch.weights[span]
    return batch.keys[span], offsets[:-1] - offsets[0], weights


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
    permutation = torch.randperm(len(data), generator=generator(seed), device="cpu")
    original = data._samples.pack(torch.arange(len(data), device="cpu"))
    shuffled = data._samples.pack(permutation)
    auc_lost = {}
    for name, slots in groups.items():
        bags = {}
        for slot in data.slots:
            source = shuffled if slot in slots else original
            bags[slot] = _bags(source.sparse, slot)
        mixed = Dataset(original._replace(sparse=SparseBatch.from_tensors(bags)))
        auc_lost[name] = baseline - evaluate(model, mixed)["auc"]
    return auc_lost
