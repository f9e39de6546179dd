"""A short training loop."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from .. import optim
from .._base import checks as check
from .._base.batch import Batch
from .._base.ranks import Ranks
from .._nn.bag import HashEmbeddingBag
from .._nn.module import ranks_of, remember_task, stores_in, tables_in
from .._nn.trainable import TrainableModule
from ..models._base import Model
from .batch_norm import lone_sample
from .batches import Data, Feed, device_of, labelled_feed
from .evaluation import scores_on
from .losses import Losses, mean_of
from .monitor import Monitor, Record
from .objective import Loss, Objective, check_num_labels, outputs_for
from .snapshots import snapshots
from .tiering import tiered_stores

_VALID_BATCH_SIZE = 8192


def _replicated(model: nn.Module, ranks: Ranks) -> nn.Module:
    """The model with its dense part under DDP, if it needs that."""
    wrapped = any(isinstance(child, DistributedDataParallel) for child in model.modules())
    if ranks.size == 1 or wrapped or not any(p.requires_grad for p in model.parameters()):
        return model
    return DistributedDataParallel(model, process_group=ranks.group)


def default_optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
    """What `fit` makes when given none: a fused `optim.Adagrad` for tables, and Adam for the rest.

    The tables of `models.DeepFM` and `models.DLRM` get `optim.Adam`, as Adagrad suits them ill.
    Pass them as `optimizers` to keep their state from one `fit` to the next, or to `save` it.
    """
    optimizers: list[torch.optim.Optimizer] = []
    if stores_in(model):
        needs_adam = any(isinstance(m, Model) and m._MULTIPLIES_VECTORS for m in model.modules())
        optimizers.append((optim.Adam if needs_adam else optim.Adagrad)(model, fused=True))
    if dense := [parameter for parameter in model.parameters() if parameter.requires_grad]:
        optimizers.append(torch.optim.Adam(dense, lr=1e-3))
    return optimizers


def _mean_loss(
    model: nn.Module, batch: Batch, objective: Objective, ranks: Ranks
) -> tuple[Tensor, Tensor | int]:
    total, weight = objective.total(outputs_for(model, batch), batch)
    if ranks.size > 1:  # DDP averages over ranks, so each divides by the mean of their weights.
        weight = ranks.all_reduce(total.new_zeros((), dtype=torch.float32) + weight) / ranks.size
    return mean_of(total, weight), weight


def _epoch(
    model: nn.Module,
    batches: Iterator[Batch],
    objective: Objective,
    optimizers: Sequence[torch.optim.Optimizer],
    batch_size: int,
) -> Iterator[tuple[Tensor, Tensor | int]]:
    """Take steps. Gives each one's loss, and the samples that it stands for."""
    ranks = ranks_of(model)
    bags = [m for m in model.modules() if isinstance(m, HashEmbeddingBag) and m._store.shards]
    # Only sharded bags look ahead. A tiered table's next batch may belong to the next pass.
    pairs: Iterable[tuple[Batch | None, Batch | None]] = zip(batches, itertools.repeat(None))
    if bags and not tiered_stores(model):
        pairs = itertools.pairwise(itertools.chain(batches, [None]))
    for batch, following in pairs:
        assert batch is not None
        for optimizer in optimizers:
            optimizer.zero_grad()
        is_left_over = batch_size > 1 and batch.sparse.batch_size == 1
        with lone_sample(model) if is_left_over else contextlib.nullcontext():
            loss, samples = _mean_loss(model, batch, objective, ranks)
            for bag in bags:
                if following and set(bag.slots) <= set(following.sparse.slots):
                    bag.prefetch(following.sparse)
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.detach(), samples


def _report_nan(step: int, is_validating: bool, history: Sequence[Record]) -> None:
    message = (
        f"the loss was NaN at step {step}, so fit has stopped. Lower the learning rate, or look "
        "for extreme values in the data"
    )
    if is_validating and not history:  # There is no epoch to go back to.
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _reset_counts(model: nn.Module) -> None:
    for table in tables_in(model):
        if isinstance(table, TrainableModule):
            table.reset_counts()


def _feeds(
    model: nn.Module, train: Data, valid: Data | None, batch_size: int, epochs: int, own_loss: bool
) -> tuple[Feed, Feed | None]:
    feeds = {"train": labelled_feed(model, "train", train, batch_size, any_labels=own_loss)}
    if valid is train and isinstance(train, Iterable):  # A loader may have only one iterator.
        feeds["valid"] = feeds["train"]
    elif valid is not None:
        feeds["valid"] = labelled_feed(model, "valid", valid, _VALID_BATCH_SIZE)
    for name, feed in feeds.items():
        check_num_labels(model, name, feed.example)
        if not feed.is_repeatable and (epochs > 1 or valid is train):
            raise ValueError(
                f"{name} is an iterator, which can be gone through only once, but fit needs it "
                f"again with epochs={epochs}; give a list, a Dataset or a DataLoader"
            )
    tasks = {name: feed.example.task for name, feed in feeds.items()}
    if len(set(tasks.values())) > 1:
        raise ValueError(f"train and valid must have the same task, got {tasks}")
    names = {name: feed.example.sparse._notes.get("label_names") for name, feed in feeds.items()}
    if len(set(names.values()) - {None}) > 1:
        raise ValueError(f"train and valid must have the same labels in one order, got {names}")
    return feeds["train"], feeds.get("valid")


def _check_hooks(**hooks: Any) -> None:
    for name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function, got {check.describe(hook)}")


def fit(
    model: nn.Module,
    train: Data,
    *,
    valid: Data | None = None,
    optimizers: Sequence[torch.optim.Optimizer] | None = None,
    epochs: int = 1,
    batch_size: int = 512,
    patience: int | None = None,
    reset_counts: bool = False,
    progress: bool = True,
    on_step: Callable[[int, Tensor], None] | None = None,
    loss: Loss | None = None,
    shuffle: bool = True,
    monitor: str | None = None,
    on_epoch: Callable[[int, Record], None] | None = None,
) -> list[Record]:
    """Train a model, on the mean of the samples' losses by their weights.

    With sharded tables, every rank calls this: with the same `Dataset`, of which it takes its
    share; with one from `shuffle_across_ranks`; or with batches of its own. The dense part runs
    under DDP, and `batch_size` is for one rank.

    A NaN loss ends training by the end of its epoch, with a warning that names the step. If that
    leaves `valid` no epoch to choose, it is a `ValueError`.

    Args:
        model: any module for which `model(batch)` gives logits, or values for regression, in the
            shape of the labels.
        train: a labelled `Dataset`; or any iterable of batches, which are taken as they come.
        valid: scored after each epoch. The model and `optimizers` end as they were after the epoch
            that was best by `monitor`.
        optimizers: by default `default_optimizers(model)`, made afresh at each call.
        epochs: the most passes over `train`.
        batch_size: samples a step, from a `Dataset`.
        patience: stop after this many epochs in a row without a better score on `valid`.
        reset_counts: zero the tables' counters before each epoch after the first. Otherwise a
            sample meets counters that hold its own label, which a model with `cvm` exploits.
        progress: whether to show a progress bar.
        on_step: called after each step with the number of steps so far and the loss.
        loss: `loss(outputs, labels)` gives each sample's loss; or their mean, if they have no
            weights. By default binary cross-entropy, or squared error for regression.
        shuffle: whether to reshuffle a `Dataset` for each epoch, from torch's generator.
        monitor: a metric of `evaluate`, such as "user_auc" or "logloss/click"; or "loss", if that
            is given. By default "auc", or "rmse" for regression. If `valid` has only one class,
            log loss takes its place.
        on_epoch: called after each epoch's validation, with the epoch and its record.

    Returns:
        For each epoch, `epoch` (from 1), the mean training `loss`, and `valid_auc` and so on.
    """
    epochs = check.integer("epochs", epochs, 1)
    check.choice("shuffle", shuffle, (False, True))
    _check_hooks(on_step=on_step, on_epoch=on_epoch)
    if patience is not None and check.integer("patience", patience, 1) and valid is None:
        raise ValueError("patience needs valid, the data that decides when to stop")
    if monitor is not None and valid is None:
        raise ValueError("monitor needs valid, the data that it is a metric of")
    feed, valid_feed = _feeds(model, train, valid, batch_size, epochs, loss is not None)
    ranks = ranks_of(model)
    device = device_of(model)
    objective = Objective(loss, feed.example)
    objective.try_out(feed.example, device)
    if valid_feed is not None:
        objective.try_out(valid_feed.example, device)
    chooser = Monitor(monitor, (valid_feed or feed).example, loss is not None)
    kept_optimizers = () if optimizers is None else optimizers
    if optimizers is None:
        optimizers = default_optimizers(model)
    if not isinstance(optimizers, Sequence) or not optimizers:
        raise TypeError(
            f"optimizers must be a list of one or more, got {type(optimizers).__name__}"
        )

    history: list[Record] = []
    taken = 0
    restore = None
    remember_task(model, feed.example.task)
    model.train()
    replica = _replicated(model, ranks)
    hidden = not progress or ranks.rank > 0
    bar = tqdm(desc="fit", total=feed.steps and epochs * feed.steps, disable=hidden)
    with bar, snapshots(model, kept_optimizers) as remember:
        for epoch in range(1, epochs + 1):
            if reset_counts and epoch > 1:
                _reset_counts(model)
            losses = Losses(device, first_step=taken + 1)
            with contextlib.closing(feed.batches(shuffle)) as batches:
                for step_loss, weight in _epoch(
                    replica, batches, objective, optimizers, batch_size
                ):
                    losses.add(step_loss, weight)
                    taken += 1
                    bar.update()
                    if on_step is not None:
                        on_step(taken, step_loss)
                    if losses.seen_nan and ranks.size == 1:  # Ranks can only stop together.
                        break

            mean_loss, nan_step = losses.result(ranks)
            record = {"epoch": epoch, "loss": mean_loss}
            if nan_step is not None:
                _report_nan(nan_step, valid is not None, history)
                history.append(dict.fromkeys(history[0] if history else (), math.nan) | record)
                break
            history.append(record)
            if valid_feed is not None:
                scores = scores_on(model, valid_feed, None if loss is None else objective)
                record |= {f"valid_{name}": value for name, value in scores.items()}
            shown = {key: record.get(key, math.nan) for key in ("loss", chooser.key)}
            bar.set_postfix({key: value for key, value in shown.items() if math.isfinite(value)})
            if on_epoch is not None:
                on_epoch(epoch, record)
                if not model.training:  # In eval mode, the next epoch would insert no key.
                    model.train()
            if valid_feed is None:
                continue

            if epoch == 1:
                chooser.warn_if_undefined(record)
            best = chooser.best(history)
            if best is record:
                restore = None  # The old copy goes first, so that there are never two.
                restore = remember() if epoch < epochs else None
            elif patience is not None and epoch - best["epoch"] >= patience:
                break
        if restore is not None:
            restore()
    return history
