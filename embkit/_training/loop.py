"""A short training loop."""

import contextlib
import copy
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from .. import optim
from .._base import checks as check
from .._base.batch import Batch
from .._base.ranks import Ranks
from .._checkpoint.loading import load
from .._checkpoint.saving import save
from .._data.dataset import Dataset
from .._nn.bag import HashEmbeddingBag
from .._nn.module import dense_only, ranks_of, stores_in, tables_in
from .._nn.trainable import TrainableModule
from .batches import batches_for, check_labelled, device_of, logits_and_labels, steps_in
from .evaluation import evaluate


def _replicated(model: nn.Module, ranks: Ranks) -> nn.Module:
    """The model with its dense part under DDP, if it needs that."""
    wrapped = any(isinstance(child, DistributedDataParallel) for child in model.modules())
    if ranks.size == 1 or wrapped or not any(p.requires_grad for p in model.parameters()):
        return model
    return DistributedDataParallel(model, process_group=ranks.group)


def _default_optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
    optimizers: list[torch.optim.Optimizer] = (
        [optim.Adagrad(model, fused=True)] if stores_in(model) else []
    )
    if dense := [parameter for parameter in model.parameters() if parameter.requires_grad]:
        optimizers.append(torch.optim.Adam(dense, lr=1e-3))
    return optimizers


def _epoch(
    model: nn.Module, batches: Iterator[Batch], optimizers: Sequence[torch.optim.Optimizer]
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
        logits, labels = logits_and_labels(model, batch)
        samples: Tensor | int = len(labels)
        if ranks.size > 1:  # DDP averages over ranks, so each divides by the mean batch size.
            samples = ranks.all_reduce(labels.new_full((), len(labels))) / ranks.size
        loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum") / samples
        for bag in bags:
            if following and set(bag.slots) <= set(following.sparse.slots):
                bag.prefetch(following.sparse)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.detach(), samples


@contextlib.contextmanager
def _snapshots(model: nn.Module) -> Iterator[Callable[[], Callable[[], Any]]]:
    """Gives a function that remembers the model, and returns one that restores it."""

    def in_memory() -> Callable[[], Any]:
        state = model.state_dict()  # its tables are copies already
        with dense_only():
            state.update(copy.deepcopy(model.state_dict()))
        return lambda: model.load_state_dict(state)

    def on_disk() -> Callable[[], Any]:
        save(folder, model)
        return lambda: load(folder, model)

    folders = [store.tier.folder for store in stores_in(model) if store.tier and store.tier.folder]
    if not folders:
        yield in_memory
        return
    with tempfile.TemporaryDirectory(dir=folders[0], prefix="embkit-") as folder:
        yield on_disk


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

    Args:
        model: any module for which `model(batch)` gives logits `[B]`.
        train: labelled samples.
        valid: scored after each epoch. The model ends as it was after the epoch with the best AUC.
        optimizers: by default a fused `optim.Adagrad` for tables, and torch's Adam for the rest.
        epochs: the most passes over `train`.
        batch_size: samples a step.
        patience: stop after this many epochs in a row without a better AUC on `valid`.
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
    if optimizers is None:
        optimizers = _default_optimizers(model)
    if not isinstance(optimizers, Sequence) or not optimizers:
        raise TypeError(
            f"optimizers must be a list of one or more, got {type(optimizers).__name__}"
        )

    history: list[dict[str, float]] = []
    best_epoch = 0
    best_auc = -math.inf
    restore = None
    model.train()
    replica = _replicated(model, ranks)
    hidden = not progress or ranks.rank > 0
    bar = tqdm(desc="fit", total=steps and epochs * steps, disable=hidden)
    with bar, _snapshots(model) as remember:
        for epoch in range(1, epochs + 1):
            if reset_counts and epoch > 1:
                _reset_counts(model)
            totals = torch.zeros(2, dtype=torch.float64, device=device)
            with contextlib.closing(batches_for(model, train, batch_size, True)) as batches:
                for loss, samples in _epoch(replica, batches, optimizers):
                    totals[0] += loss * samples
                    totals[1] += samples
                    taken += 1
                    bar.update()
                    if on_step is not None:
                        on_step(taken, loss)

            total, seen = ranks.all_reduce(totals)
            record = {"epoch": epoch, "loss": float(total / seen)}
            if valid is not None:
                record |= {f"valid_{name}": value for name, value in evaluate(model, valid).items()}
            history.append(record)
            bar.set_postfix({key: record[key] for key in ("loss", "valid_auc") if key in record})
            if record.get("valid_auc", math.nan) > best_auc:
                best_epoch = epoch
                best_auc = record["valid_auc"]
                restore = remember() if epoch < epochs else None
            elif patience is not None and epoch - best_epoch >= patience:
                break
        if restore is not None:
            restore()
    return history
