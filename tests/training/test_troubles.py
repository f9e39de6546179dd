"""Training that meets one class, a NaN or a lone sample says so, or copes."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embkit as ek
from embkit._training.losses import Losses


class Model(nn.Module):
    """Its logits turn NaN at the training step `fails_at`."""

    def __init__(self, fails_at=math.inf, norm=None):
        super().__init__()
        self.bag = ek.HashEmbeddingBag(["id"], 4)
        self.norm = norm or nn.Identity()
        self.layer = nn.Linear(4, 1)
        self.fails_at = fails_at
        self.steps = 0

    def forward(self, batch):
        self.steps += self.training
        logits = self.layer(self.norm(self.bag(batch.sparse)[:, 0]))[:, 0]
        return logits * math.nan if self.training and self.steps >= self.fails_at else logits


def samples(size, labels=None):
    ids = torch.arange(size) % 10
    labels = (ids % 2).float() if labels is None else torch.full((size,), labels)
    return ek.Dataset(ek.Batch(ek.SparseBatch.from_tensors({"id": ids}), None, labels))


def test_held_out_data_of_one_class_is_judged_by_log_loss():
    model = Model()
    valid = samples(20, labels=1.0)
    with pytest.warns(UserWarning, match="only one class.* log loss"):
        history = ek.fit(
            model, samples(200, labels=1.0), valid=valid, epochs=3, patience=1, progress=False
        )
    losses = [record["valid_logloss"] for record in history]
    assert losses[0] > losses[1] > losses[2]
    assert ek.evaluate(model, valid)["logloss"] == pytest.approx(losses[2])


def test_a_nan_loss_stops_training_and_names_its_step():
    model = Model(fails_at=70)
    with pytest.warns(RuntimeWarning, match="NaN at step 70,"):
        history = ek.fit(model, samples(600), epochs=5, batch_size=2, progress=False)
    assert len(history) == 1 and model.steps < 300


def test_a_nan_loss_goes_back_to_the_best_epoch():
    model = Model(fails_at=13)
    data = samples(100)
    with pytest.warns(RuntimeWarning, match="NaN at step 13,"):
        history = ek.fit(model, data, valid=data, epochs=5, batch_size=10, progress=False)
    assert [math.isnan(record["loss"]) for record in history] == [False, True]
    assert ek.evaluate(model, data)["logloss"] == pytest.approx(history[0]["valid_logloss"])


def test_a_nan_loss_with_no_epoch_to_choose_is_an_error():
    with pytest.raises(ValueError, match="NaN at step 3,"):
        ek.fit(Model(fails_at=3), samples(100), valid=samples(10), batch_size=10, progress=False)


def test_watching_for_a_nan_does_not_stall_a_gpu(simulation):
    losses = Losses(torch.device("cuda:0"), first_step=1)
    values = torch.ones(200, device="cuda:0").masked_fill(
        torch.arange(200, device="cuda:0") >= 150, math.nan
    )
    simulation.stalls.clear()
    for loss in values:
        losses.add(loss, 8)
    assert not simulation.stalls
    assert losses.result(ek._base.ranks.Ranks())[1] == 151


def test_batch_norm_takes_a_last_batch_of_one_sample():
    norm = nn.BatchNorm1d(4)
    means = []
    model = Model(norm=norm)
    ek.fit(
        model,
        samples(513),
        batch_size=512,
        progress=False,
        on_step=lambda *_: means.append(norm.running_mean.clone()),
    )
    assert model.steps == 2 and norm.training
    assert_close(means[1], means[0])  # One sample has no say in the statistics.
