"""Scoring a model on labelled data."""

import contextlib

import torch
from torch import nn
from tqdm.auto import tqdm

from .._data.dataset import Across, Dataset
from .._nn.module import ranks_of
from ..metrics import CTRMetrics
from .batches import batches_for, check_labelled, logits_and_labels, steps_in


def evaluate(
    model: nn.Module, data: Dataset, *, batch_size: int = 8192, progress: bool = False
) -> dict[str, float]:
    """`metrics.CTRMetrics` of a model on labelled data. The model is left as it was.

    With sharded tables, ranks share the work as in `fit`, and all get the same result.
    """
    check_labelled("data", data)
    ranks = ranks_of(model)
    metrics = CTRMetrics()
    steps = steps_in(data, batch_size, ranks)
    batches = batches_for(model, data, batch_size, False)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), contextlib.closing(batches):
            hidden = not progress or ranks.rank > 0
            for batch in tqdm(batches, "evaluate", steps, leave=False, disable=hidden):
                logits, labels = logits_and_labels(model, batch)
                metrics.update(logits.sigmoid(), labels)
    finally:
        for module, training in modes:  # Parents come first, so children have the last word.
            module.train(training)
    ranks = data.ranks if isinstance(data, Across) else ranks
    return (metrics.all_reduce(ranks.group) if ranks.size > 1 else metrics).compute()
