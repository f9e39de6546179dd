"""A short training loop."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from .. import optim
from .._base import checks as check
from .._base.batch import Batch
from .._base.ranks import Ranks
from .._data.dataset import Dataset
from .._nn.bag import HashEmbeddingBag
from .._nn.module import ranks_of, stores_in, tables_in
from .._nn.trainable import TrainableModule
from .batch_norm import lone_sample
from .batches import batches_for, check_labelled, device_of, logits_and_labels, steps_in
from .evaluation import evaluate
from .losses import Losses
from .snapshots import snapshots


def _replicated(model: nn.Module, ranks: Ranks) -> nn.Module:
    """The model with its dense part under DDP, if it needs that."""
    wrapped = any(isinstance(child, DistributedDataParallel) for child in model.modules())
    if ranks.size == 1 or wrapped or not any(p.requires_grad for p in model.parameters()):
        return model
    return DistributedDataParallel(model, process_group=ranks.group)


def default_optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
    """What `fit` makes when given none: a fused `optim.Adagrad` for tables, and Adam for the rest.

    Pass them as `optimizers` to keep their state from one `fit` to the next, or to `save` it.
    """
    optimizers: list[torch.optim.Optimizer] = (
        [optim.Adagrad(model, fused=True)] if stores_in(model) else []
    )
    if dense := [parameter for parameter in model.parameters() if parameter.requires_grad]:
        optimizers.append(torch.optim.Adam(dense, lr=1e-3))
    return optimizers


def _loss(model: nn.Module, batch: Batch, ranks: Ranks) -> tuple[Tensor, Tensor | int]:
    logits, labels = logits_and_labels(model, batch)
    samples: Tensor | int = len(labels)
    if ranks.size > 1:  # DDP averages over ranks, so each divides by the mean batch size.
        samples = ranks.all_reduce(labels.new_full((), len(labels))) / ranks.size
    return binary_cross_entropy_with_logits(logits, labels, reduction="sum") / samples, samples


def _epoch(
    model: nn.Module,
    batches: Iterator[Batch],
    optimizers: Sequence[torch.optim.Optimizer],
    batch_size: int,
) -> Iterator[tuple[Tensor, Tensor | int]]:
    """Take steps. Gives each one's loss, and the samples that it stands for."""
    ranks = ranks_of(model)
    bags = [m for m in model.modules() if isinstance(m, HashEmbeddingBag) and m._store.shards]
    # Only sharded bags look ahead. A tiered table's next batch may belong to the next pass.
    pairs: Iterable[tuple[Batch | None, Batch | None]] = zip(batches, itertools.repeat(None))
    if bags:
        pairs = itertools.pairwise(itertools.chain(batches, [None]))
    for batch, following in pairs:
        assert batch is not None
        for optimizer in optimizers:
            optimizer.zero_grad()
        is_left_over = batch_size > 1 and batch.sparse.batch_size == 1
        with lone_sample(model) if is_left_over else contextlib.nullcontext():
            loss, samples = _loss(model, batch, ranks)
            for bag in bags:
                if following and set(bag.slots) <= set(following.sparse.slots):
                    bag.prefetch(following.sparse)
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.detach(), samples


def best_record(history: Sequence[dict[str, float]]) -> dict[str, float]:
    """The record of the epoch that `fit` with `valid` ends at. Of equals, it is the first."""
    # A NaN never wins a comparison, so an epoch that diverged is passed over.
    if math.isnan(history[0]["valid_auc"]):
        return min(history, key=lambda record: record["valid_logloss"])
    return max(history, key=lambda record: record["valid_auc"])


def _report_nan(step: int, valid: Dataset | None, history: Sequence[dict[str, float]]) -> None:
    message = (
        f"the loss was NaN at step {step}, so fit has stopped. Lower the learning rate, or look "
        "for extreme values in the data"
    )
    if valid is not None and not history:  # There is no epoch to go back to.
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _reset_counts(model: nn.Module) -> None:
    for table in tables_in(model):
        if isinstance(table, TrainableModule):
            table.reset_counts()


def fit(
    model: nn.Module,
    train: Dataset,
    *,
    valid: Dataset | None = None,
    optimizers: Sequence[torch.optim.Optimizer] | None = None,
    epochs: int = 1,
    batch_size: int = 512,
    patience: int | None = None,
    reset_counts: bool = False,
    progress: bool = True,
    on_step: Callable[[int, Tensor], None] | None = None,
) -> list[dict[str, float]]:
    """Train with binary cross-entropy, reshuffling each epoch from torch's generator.

    With sharded tables, every rank calls this with the same data and takes its share, or with data
    from `shuffle_across_ranks`. The dense part runs under DDP, and `batch_size` is for one rank.

    A NaN loss ends training by the end of its epoch, with a warning that names the step. If that
    leaves `valid` no epoch to choose, it is a `ValueError`.

    Args:
        model: any module for which `model(batch)` gives logits `[B]`.
        train: labelled samples.
        valid: scored after each epoch. The model and `optimizers` end as they were after the epoch
            with the best AUC; or with the best log loss, if `valid` has only one class.
        optimizers: by default `default_optimizers(model)`, made afresh at each call.
        epochs: the most passes over `train`.
        batch_size: samples a step.
        patience: stop after this many epochs in a row without a better score on `valid`.
        reset_counts: zero the tables' counters before each epoch after the first. Otherwise a
            sample meets counters that hold its own label, which a model with `cvm` exploits.
        progress: whether to show a progress bar.
        on_step: called after each step with the number of steps so far and the loss.

    Returns:
        For each epoch, `epoch` (from 1), the mean training `loss`, and `valid_auc` and so on.
    """
    check_labelled("train", train)
    if valid is not None:
        check_labelled("valid", valid)
    if patience is not None and check.integer("patience", patience, 1) and valid is None:
        raise ValueError("patience needs valid, the data that decides when to stop")
    ranks = ranks_of(model)
    steps = steps_in(train, batch_size, ranks)
    taken = 0
    epochs = check.integer("epochs", epochs, 1)
    device = device_of(model)
    kept_optimizers = () if optimizers is None else optimizers
    if optimizers is None:
        optimizers = default_optimizers(model)
    if not isinstance(optimizers, Sequence) or not optimizers:
        raise TypeError(
            f"optimizers must be a list of one or more, got {type(optimizers).__name__}"
        )

    history: list[dict[str, float]] = []
    restore = None
    model.train()
    replica = _replicated(model, ranks)
    hidden = not progress or ranks.rank > 0
    bar = tqdm(desc="fit", total=steps and epochs * steps, disable=hidden)
    with bar, snapshots(model, kept_optimizers) as remember:
        for epoch in range(1, epochs + 1):
            if reset_counts and epoch > 1:
                _reset_counts(model)
            losses = Losses(device, first_step=taken + 1)
            with contextlib.closing(batches_for(model, train, batch_size, True)) as batches:
                for loss, samples in _epoch(replica, batches, optimizers, batch_size):
                    losses.add(loss, samples)
                    taken += 1
                    bar.update()
                    if on_step is not None:
                        on_step(taken, loss)
                    if losses.seen_nan and ranks.size == 1:  # Ranks can only stop together.
                        break

            mean_loss, nan_step = losses.result(ranks)
            record = {"epoch": epoch, "loss": mean_loss}
            if nan_step is not None:
                _report_nan(nan_step, valid, history)
                history.append(dict.fromkeys(history[0] if history else (), math.nan) | record)
                break
            history.append(record)
            if valid is not None:
                record |= {f"valid_{name}": value for name, value in evaluate(model, valid).items()}
            shown = (
                key for key in ("loss", "valid_auc") if math.isfinite(record.get(key, math.nan))
            )
            bar.set_postfix({key: record[key] for key in shown})
            if valid is None:
                continue

            if epoch == 1 and math.isnan(record["valid_auc"]):
                message = "valid has only one class, so it has no AUC. fit chooses by log loss"
                warnings.warn(message, stacklevel=2)
            best = best_record(history)
            if best is record:
                restore = None  # The old copy goes first, so that there are never two.
                restore = remember() if epoch < epochs else None
            elif patience is not None and epoch - best["epoch"] >= patience:
                break
        if restore is not None:
            restore()
    return history
