"""Weights, several labels, regression and a user's loss, against plain loops and scikit-learn."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import embkit as ek
from tests.training.helpers import assert_same_state, batch_of, plain_optimizers, small_model

KINDS = [(1, "binary"), (2, "binary"), (1, "regression"), (3, "regression")]


def fit(model, data, **options):
    return ek.fit(model, data, optimizers=plain_optimizers(model), progress=False, **options)


@pytest.mark.parametrize(("num_labels", "task"), KINDS)
def test_a_weight_stands_for_that_many_copies(num_labels, task, fast_device):
    batch = batch_of(40, num_labels, task)
    weights = torch.arange(40) % 3
    weighted = ek.Dataset(batch.annotated(sample_weight=weights))
    copies = ek.Dataset(batch)[torch.arange(40).repeat_interleave(weights)]
    counters = ["show", "click", "conversion"][: 1 + num_labels * (task == "binary")]
    models = [small_model(num_labels, counters=counters, device=fast_device) for _ in range(2)]
    histories = [
        fit(model, data, valid=data, epochs=3)
        for model, data in zip(models, [weighted, copies], strict=True)
    ]
    assert_same_state(*models, atol=1e-5, rtol=1e-4)
    for found, expected in zip(*histories, strict=True):
        assert (found.pop("valid_samples"), expected.pop("valid_samples")) == (40, 39)
        assert found == pytest.approx(expected, rel=1e-4)


def test_a_batch_that_weighs_nothing_moves_nothing():
    model = small_model()
    before = [each.clone() for each in model.parameters()]
    batch = batch_of(8)
    fit(model, batch.annotated(sample_weight=torch.zeros(8)))
    assert_close(list(model.parameters()), before)


@pytest.mark.parametrize(
    ("num_labels", "task", "given", "reference"),
    [
        (2, "binary", None, functional.binary_cross_entropy_with_logits),
        (1, "regression", None, functional.mse_loss),
        (2, "regression", torch.nn.L1Loss(), functional.l1_loss),
        (2, "regression", torch.nn.HuberLoss(reduction="none"), functional.huber_loss),
    ],
)
def test_fit_in_order_is_the_plain_loop(num_labels, task, given, reference):
    data = ek.Dataset(batch_of(50, num_labels, task))
    model = small_model(num_labels)
    fit(model, data, loss=given, shuffle=False, batch_size=16)
    expected = small_model(num_labels)
    optimizers = plain_optimizers(expected)
    for start in range(0, 50, 16):
        batch = data[start : start + 16].to_batch()
        reference(expected(batch), batch.labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, expected)
    whole = data.to_batch()
    mean = reference(expected.eval()(whole), whole.labels).item()
    assert ek.evaluate(model, data, loss=given or reference, batch_size=7)["loss"] == pytest.approx(
        mean
    )


def trained_and_weighted(num_labels, task):
    weights = torch.rand(300) * 3
    batch = batch_of(300, num_labels, task).annotated(sample_weight=weights)
    model = small_model(num_labels)
    fit(model, ek.Dataset(batch), batch_size=32)
    scores = ek.evaluate(model, ek.Dataset(batch), batch_size=64)
    with torch.no_grad():
        outputs = model.eval()(batch).double()
    return scores, outputs, batch


def test_each_labels_metrics_are_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    scores, logits, batch = trained_and_weighted(2, "binary")
    weights = batch.sample_weight.numpy()
    for place in range(2):
        truth = batch.labels[:, place].numpy()
        found = logits[:, place].sigmoid().numpy()
        by_user = [
            metrics.roc_auc_score(truth[own], found[own], sample_weight=weights[own])
            for own in (batch.user.numpy() == user for user in range(6))
        ]
        expected = {
            "auc": metrics.roc_auc_score(truth, found, sample_weight=weights),
            "logloss": metrics.log_loss(truth, found, sample_weight=weights),
            "user_auc": np.mean(by_user),
        }
        assert {name: scores[f"{name}/{place}"] for name in expected} == pytest.approx(
            expected, abs=1e-4
        )
    assert scores["auc"] == pytest.approx((scores["auc/0"] + scores["auc/1"]) / 2)


def test_regression_metrics_are_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    scores, values, batch = trained_and_weighted(1, "regression")
    references = {
        "mse": metrics.mean_squared_error,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    for name, reference in references.items():
        expected = reference(batch.labels, values, sample_weight=batch.sample_weight)
        assert scores[name] == pytest.approx(expected, rel=1e-5)


def test_a_soft_label_is_part_of_a_click_and_part_of_a_miss():
    metrics = pytest.importorskip("sklearn.metrics")
    found, soft = torch.rand(2, 200).double()
    ours = ek.metrics.CTRMetrics()
    ours.update(found, soft)
    split = {"sample_weight": torch.cat([soft, 1 - soft])}
    truth = [1] * 200 + [0] * 200
    scores = ours.compute()
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(truth, found.repeat(2), **split))
    assert scores["logloss"] == pytest.approx(metrics.log_loss(truth, found.repeat(2), **split))


def test_samples_with_no_user_are_left_out_of_per_user_auc():
    rows = [(1, "a", 0.9), (0, "a", 0.1), (1, None, 0.1), (0, None, 0.9)]
    frame = dict(zip(["y", "user", "x"], zip(*rows, strict=True), strict=True))
    table = pytest.importorskip("pyarrow").table(frame)
    data = ek.Dataset.from_arrow(table, label="y", user="user")

    class Feature(torch.nn.Module):
        def forward(self, batch):
            return batch.dense[:, 0]

    scores = ek.evaluate(Feature(), data)
    assert (scores["user_auc"], scores["auc"]) == (1, 0.5)


def test_importance_follows_the_task():
    data = ek.Dataset(batch_of(400, task="regression"))
    model = small_model()
    ek.fit(model, data, epochs=5, batch_size=16, progress=False)
    lost = ek.slot_importance(model, data)
    assert lost["a"] > 0.5 > 0.1 > abs(lost["b"])


def test_a_model_of_dense_features_alone_trains_and_is_saved(tmp_path):
    dense = torch.randn(400, 2)
    data = ek.Dataset(ek.Batch(None, dense, (dense[:, 0] > 0).float()))
    model = ek.models.DCNv2(data.slots, num_dense=2)
    ek.fit(model, data, epochs=3, batch_size=16, progress=False)
    ek.save_model(tmp_path, model, data)
    assert ek.evaluate(ek.load_model(tmp_path)[0], data)["auc"] > 0.95
