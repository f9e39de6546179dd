"""How much a model relies on each slot."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._base import checks as check
from .._base.batch import SparseBatch
from .._data.dataset import Dataset, generator
from .loop import evaluate


def _slot(batch: SparseBatch, slot: str) -> Any:
    offsets = batch.offsets[batch.slots.index(slot) * batch.batch_size :][: batch.batch_size + 1]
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
    donors = torch.randperm(len(data), generator=generator(seed), device="cpu")
    whole = data._samples.pack(donors.sort().values)
    shuffled = data._samples.pack(donors).sparse
    lost = {}
    for name, slots in groups.items():
        sources = {s: _slot(shuffled if s in slots else whole.sparse, s) for s in data.slots}
        mixed = Dataset(whole._replace(sparse=SparseBatch.from_tensors(sources)))
        lost[name] = baseline - evaluate(model, mixed)["auc"]
    return lost
