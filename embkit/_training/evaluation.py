"""Running a model without training it: for its scores, or for its predictions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base import checks as check
from .._data.dataset import Across, Dataset
from .batches import Data, Feed, IterableFeed, check_is_data, device_of, labelled_feed
from .losses import Losses, mean_of
from .objective import Loss, Objective, check_num_labels, outputs_for, predictions_of
from .scores import Scores


@contextlib.contextmanager
def _inference(model: nn.Module, feed: Feed, title: str, progress: bool) -> Iterator[Any]:
    """Gives the batches, while the model is in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    hidden = not progress or feed.ranks.rank > 0
    model.eval()
    try:
        with torch.no_grad(), contextlib.closing(feed.batches()) as batches:
            yield tqdm(batches, title, feed.steps, leave=False, disable=hidden)
    finally:
        for module, training in modes:  # Parents come first, so children have the last word.
            module.train(training)


def scores_on(
    model: nn.Module, feed: Feed, objective: Objective | None, progress: bool = False
) -> dict[str, float]:
    scores = Scores(feed.example)
    losses = Losses(device_of(model), first_step=1)
    with _inference(model, feed, "evaluate", progress) as batches:
        for batch in batches:
            outputs = outputs_for(model, batch)
            predictions = predictions_of(outputs, feed.example.task)
            scores.update(predictions, batch.labels, batch.sparse._notes)
            if objective is not None:
                total, weight = objective.total(outputs, batch)
                losses.add(mean_of(total, weight), weight)
    result = scores.compute(feed.ranks)
    if objective is not None:
        result["loss"], _ = losses.result(feed.ranks)
    return result


def evaluate(
    model: nn.Module,
    data: Data,
    *,
    batch_size: int = 8192,
    progress: bool = False,
    loss: Loss | None = None,
) -> dict[str, float]:
    """A model's metrics on labelled data, with its weights and users. The model is left as it was.

    They are those of `metrics.CTRMetrics`; or `rmse`, `mse`, `mae` and `r2` for regression. With
    several labels, `auc/click` is one label's, and `auc` the mean over those that have one.
    With sharded tables, ranks share the work as in `fit`, and all get the same result.

    Args:
        model, data, batch_size: as for `fit`.
        progress: whether to show a progress bar.
        loss: as for `fit`. If it is given, the result has its mean too, as `loss`.
    """
    feed = labelled_feed(model, "data", data, batch_size)
    check_num_labels(model, "data", feed.example)
    return scores_on(model, feed, None if loss is None else Objective(loss, feed.example), progress)


def predict(
    model: nn.Module, data: Data, *, batch_size: int = 8192, progress: bool = False
) -> Tensor:
    """Probabilities, or values for regression, in the data's order and on the CPU.

    The model is left as it was, and no key is inserted. With sharded tables this is collective,
    and each rank gets the predictions for all the data that it gave.

    Args:
        model: as for `fit`, or a frozen copy.
        data: a `Dataset`, a batch such as `Schema.encode` gives, or any iterable of batches.
        batch_size: samples at a time, from a `Dataset`.
        progress: whether to show a progress bar.
    """
    check_is_data("data", data)
    check.integer("batch_size", batch_size, 1)
    if isinstance(data, Across):
        raise ValueError("data is shuffled across ranks, so its predictions would have no order")
    if isinstance(data, Dataset):
        data = data.batches(batch_size) if data else data.to_batch()
    feed = IterableFeed(model, "data", data, labelled=False, checks_labels=False)
    if feed.is_empty:
        return torch.empty(0, device="cpu")
    parts = []
    with _inference(model, feed, "predict", progress) as batches:
        for batch in batches:
            outputs = check.floats("the model's output", model(batch._replace(labels=None)))
            size = batch.sparse.batch_size
            check.shaped("the model's output", outputs, (size, *outputs.shape[1:2]))
            parts.append(predictions_of(outputs.float(), batch.task).cpu())
    return torch.cat(parts)
