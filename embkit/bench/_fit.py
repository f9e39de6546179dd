"""A whole training run: `fit` beside a plain PyTorch loop that does the same job."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from .. import datasets, models, optim
from .._base.batch import Batch
from .._data.dataset import Dataset
from .._training.loop import fit
from ._contenders import LR
from ._records import Record, environment
from ._run import summary, timed

DIM = 16
DENSE_ALONE = "dense part alone"
_VALID_BATCH_SIZE = 8192  # as in `evaluate`
_LEAST_AUC = 0.6  # guessing has 0.5


class _Numbered(NamedTuple):
    """Samples as a plain loop holds them: on the device, with row numbers for ids."""

    rows: Tensor  # [samples, slots]
    dense: Tensor
    labels: Tensor

    def batch(self, chosen: Tensor) -> Batch:
        parts: list[Any] = [part.index_select(0, chosen) for part in self]
        return Batch(*parts)


def _numbered(data: Dataset, device: torch.device) -> tuple[_Numbered, int]:
    """Samples of one id a slot, and how many rows their table needs."""
    sparse, dense, labels = next(data.batches(len(data), device=device))
    assert dense is not None and labels is not None
    columns = []
    num_rows = 0
    for keys in sparse.keys.view(len(data.slots), -1):
        distinct, rows = keys.unique(return_inverse=True)
        columns.append(rows + num_rows)
        num_rows += len(distinct)
    return _Numbered(torch.stack(columns, 1), dense, labels), num_rows


class _TorchTable(nn.Module):
    """One `nn.EmbeddingBag` for all slots, with sparse gradients."""

    def __init__(self, num_rows: int, device: torch.device) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(num_rows, DIM, mode="sum", sparse=True, device=device)
        nn.init.uniform_(self.bag.weight, -0.01, 0.01)  # as embkit's rows start

    def forward(self, rows: Tensor) -> Tensor:
        return self.bag(rows.view(-1, 1)).view(*rows.shape, DIM)


class _NoTable(nn.Module):
    """Fixed vectors that cost nothing to look up. The dense part still computes their gradient."""

    def __init__(self, most_samples: int, num_slots: int, device: torch.device) -> None:
        super().__init__()
        self.vectors = 0.01 * torch.randn(most_samples, num_slots, DIM, device=device)

    def forward(self, rows: Tensor) -> Tensor:
        return self.vectors[: len(rows)].requires_grad_()


def _auc(logits: Tensor, labels: Tensor) -> float:
    """The share of pairs of a click and another sample in which the click is ranked higher."""
    clicks = labels[logits.argsort()].double()
    others_below = (1 - clicks).cumsum(0)
    return float((clicks * others_below).sum() / (clicks.sum() * others_below[-1]))


def _plain_loop(
    model: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    train: _Numbered,
    valid: _Numbered,
    epochs: int,
    batch_size: int,
) -> float:
    """Train, and end with the state of the best epoch. Gives its validation AUC."""
    device = train.rows.device
    best_auc = -math.inf
    best_state = None
    for epoch in range(1, epochs + 1):
        model.train()
        for chosen in torch.randperm(len(train.rows), device=device).split(batch_size):
            batch = train.batch(chosen)
            assert batch.labels is not None
            binary_cross_entropy_with_logits(model(batch), batch.labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            parts = torch.arange(len(valid.rows), device=device).split(_VALID_BATCH_SIZE)
            logits = torch.cat([model(valid.batch(chosen)) for chosen in parts])
        auc = _auc(logits, valid.labels)
        if auc > best_auc:
            best_auc = auc
            best_state = copy.deepcopy(model.state_dict()) if epoch < epochs else None
    if best_state is not None:
        model.load_state_dict(best_state)
    return best_auc


class _Contest:
    """One job, and the contenders at it. Each sets up afresh, and returns the run to be timed."""

    def __init__(self, data: Dataset, epochs: int, batch_size: int, device: torch.device) -> None:
        self.epochs = epochs
        self.batch_size = batch_size
        self.device = device
        self.train, self.valid = data.split(0.9)
        numbered, self.num_rows = _numbered(data, device)
        self.numbered_train = _Numbered(*(part[: len(self.train)] for part in numbered))
        self.numbered_valid = _Numbered(*(part[len(self.train) :] for part in numbered))

    def _model(self) -> tuple[Any, torch.optim.Optimizer]:
        """DCNv2 and the optimiser of its dense part, the same for every contender."""
        torch.manual_seed(0)
        data = self.train
        model = models.DCNv2(data.slots, DIM, num_dense=data.num_dense, device=self.device)
        return model, torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)

    def _plain(
        self, model: nn.Module, optimizers: list[torch.optim.Optimizer]
    ) -> Callable[[], float]:
        data = self.numbered_train, self.numbered_valid
        return partial(_plain_loop, model, optimizers, *data, self.epochs, self.batch_size)

    def embkit(self) -> Callable[[], float]:
        model, adam = self._model()
        optimizers = [optim.Adagrad(model, LR, fused=True), adam]

        def run() -> float:
            history = fit(
                model,
                self.train,
                valid=self.valid,
                optimizers=optimizers,
                epochs=self.epochs,
                batch_size=self.batch_size,
                progress=False,
            )
            return max(epoch["valid_auc"] for epoch in history)

        return run

    def torch_bag(self) -> Callable[[], float]:
        model, adam = self._model()
        model.bag = _TorchTable(self.num_rows, self.device)
        return self._plain(model, [torch.optim.Adagrad(model.bag.parameters(), LR), adam])

    def dense_alone(self) -> Callable[[], float]:
        model, adam = self._model()
        most_samples = max(self.batch_size, _VALID_BATCH_SIZE)
        model.bag = _NoTable(most_samples, len(self.train.slots), self.device)
        return self._plain(model, [adam])


def fitting(
    device: torch.device, rounds: int, samples: int = 50_000, epochs: int = 3, batch_size: int = 512
) -> list[Record]:
    """Whole runs of DCNv2 on Criteo-shaped data, of which a tenth is for validation.

    Building a model is not timed, so `nn.EmbeddingBag` has its rows for free, while embkit inserts
    its own as it trains. `valid_auc` is that of the best epoch.
    """
    contest = _Contest(datasets.synthetic(samples), epochs, batch_size, device)
    contenders = {
        "embkit": contest.embkit,
        "nn.EmbeddingBag": contest.torch_bag,
        DENSE_ALONE: contest.dense_alone,
    }
    aucs = {}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.sparse.check_sparse_tensor_invariants(False):
        for name, set_up in contenders.items():  # also the warm-up, which compiles kernels
            aucs[name] = set_up()()
            if name != DENSE_ALONE and not aucs[name] >= _LEAST_AUC:
                raise ValueError(
                    f"{name} did not learn: its validation AUC is {aucs[name]:.3f}; "
                    f"expected at least {_LEAST_AUC}"
                )
        for _ in range(rounds):
            for name, set_up in contenders.items():
                times[name].append(timed(set_up(), device))
    job = {"batch_size": batch_size, "samples": samples, "epochs": epochs}
    return [
        {"workload": "fit", "mode": f"B={batch_size}", "contender": name, "status": "ok"}
        | summary(times[name])
        | {"valid_auc": round(aucs[name], 4)}
        | job
        | environment(device)
        for name in contenders
    ]
