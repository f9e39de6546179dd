"""DeepFM and DLRM, against their papers' formulas written out pair by pair."""

import itertools
import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from tests.cli.test_cli import embkit
from tests.training.helpers import batch_of


def vectors_of(model, batch):
    return [model.bag.table(slot).get(batch.sparse[slot][0]) for slot in "ab"]


def dot_products(vectors):
    return [(left * right).sum(1) for left, right in itertools.combinations(vectors, 2)]


@pytest.mark.parametrize(("num_labels", "num_dense"), [(1, 1), (2, 0)])
def test_deepfm(num_labels, num_dense):
    batch = batch_of(9, num_labels)
    batch = batch._replace(dense=batch.dense if num_dense else None)
    shape = {"num_dense": num_dense, "num_labels": num_labels}
    model = ek.models.DeepFM(["a", "b"], 4 - num_labels, init=1.0, **shape)
    found = model(batch)
    rows = vectors_of(model, batch) + [batch.dense * row for row in model.dense_rows]
    vectors = [row[:, num_labels:] for row in rows]
    linear = sum(row[:, :num_labels] for row in rows)
    expected = linear + sum(dot_products(vectors))[:, None] + model.tower(torch.cat(vectors, 1))
    assert_close(found, expected.squeeze(1))


@pytest.mark.parametrize("num_dense", [0, 1])
def test_dlrm(num_dense):
    batch = batch_of(9)
    batch = batch._replace(dense=batch.dense if num_dense else None)
    model = ek.models.DLRM(["a", "b"], 4, num_dense=num_dense, init=1.0)
    found = model(batch)
    bottom = [model.bottom(batch.dense).relu()] if num_dense else []
    products = torch.stack(dot_products(bottom + vectors_of(model, batch)), dim=1)
    assert_close(found, model.top(torch.cat([*bottom, products], dim=1))[:, 0])


@pytest.mark.parametrize(
    ("name", "dim", "rule"), [("DCNv2", 4, "Adagrad"), ("deepfm", 3, "Adam"), ("DLRM", 4, "Adam")]
)
def test_the_command_trains_resumes_and_scores_each(name, dim, rule, tmp_path):
    log = "y,a,b\n" + "".join(f"{int(i % 4 == 1)},{i % 4},{i % 3}\n" for i in range(1200))
    first = ["--label", "y", "--model", name, "--dim", dim, "--lr", 0.02, "--out", tmp_path]
    for flags in (first, ["--resume", tmp_path, "--delta"]):
        embkit("train", "-", "--batch-size", 16, "--holdout", 0, *flags, input=log)
    assert "AUC 1.0000" in embkit("score", tmp_path, "-", input=log).stderr
    assert f"optimisers: ['{rule}', 'Adam']" in embkit("inspect", tmp_path).output


@pytest.mark.skipif("EMBKIT_SAMPLES" not in os.environ, reason="needs a sample of Criteo's log")
def test_each_is_as_good_as_dcnv2_on_real_clicks():
    data = ek.read(Path(os.environ["EMBKIT_SAMPLES"], "criteo_10k.tsv"), format="criteo")
    train, valid, test = data.split(0.8, 0.1, rescale=True)

    def auc(kind, seed):
        torch.manual_seed(seed)
        model = kind(train.slots, num_dense=13)
        ek.fit(model, train, valid=valid, epochs=10, patience=2, progress=False)
        return ek.evaluate(model, test)["auc"]

    kinds = (ek.models.DCNv2, ek.models.DeepFM, ek.models.DLRM)
    baseline, *others = (sum(auc(kind, seed) for seed in range(3)) / 3 for kind in kinds)
    assert min(others) > baseline - 0.01
