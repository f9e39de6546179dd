"""`fit` with held-out data ends at its best epoch, with model and optimisers alike."""

import copy

import pytest
import torch
from torch.testing import assert_close

import embkit as ek
from embkit._training import loop

BEST = 2


@pytest.fixture
def data(monkeypatch):
    """Ten steps an epoch. The scores are scripted, so that the second epoch is the best."""
    scores = iter([0.6, 0.9, 0.7, 0.8, 0.5, 0.6])
    monkeypatch.setattr(loop, "scores_on", lambda *_: {"auc": next(scores), "logloss": 0.5})
    return ek.datasets.synthetic(400, num_slots=2, num_dense=1, ids_per_slot=50).split(0.8)


def trained(train, valid, epochs, scratch=None):
    torch.manual_seed(0)
    model = ek.models.DCNv2(train.slots, 4, num_dense=1)
    if scratch:
        ek.tier(model, scratch=scratch, pass_size=100)
    optimizers = [ek.optim.Adam(model, 0.01), torch.optim.Adam(model.parameters())]
    options = {"epochs": epochs, "batch_size": 32, "progress": False}
    ek.fit(model, train, valid=valid, optimizers=optimizers, **options)
    return model, optimizers


def state_of(model, optimizers):
    of_tables, of_dense = (each.state_dict() for each in optimizers)
    return copy.deepcopy([model.state_dict(), of_tables["modules"], of_dense["state"]])


@pytest.mark.parametrize("on_disk", [False, True])
def test_everything_is_as_if_training_had_ended_there(data, tmp_path, on_disk):
    scratch = tmp_path if on_disk else None
    restored = state_of(*trained(*data, epochs=6, scratch=scratch))
    ended = state_of(*trained(data[0], None, epochs=BEST, scratch=scratch))
    assert restored[1][0]["steps"] == restored[2][0]["step"] == 10 * BEST
    assert_close(restored, ended, rtol=0, atol=0)


def test_a_checkpoint_holds_the_pair_of_one_epoch(data, tmp_path):
    model, optimizers = trained(*data, epochs=6)
    ek.save(tmp_path, model, *optimizers)
    other, its_optimizers = trained(data[0], None, epochs=1)
    ek.load(tmp_path, other, *its_optimizers)
    ended = state_of(*trained(data[0], None, epochs=BEST))
    assert_close(state_of(other, its_optimizers), ended, rtol=0, atol=0)


def test_kept_default_optimisers_make_two_calls_equal_one(data):
    train, _ = data
    results = []
    for calls, keep in [([2], False), ([1, 1], True), ([1, 1], False)]:
        torch.manual_seed(0)
        model = ek.models.DCNv2(train.slots, 4, num_dense=1)
        optimizers = ek.default_optimizers(model) if keep else None
        for epochs in calls:
            ek.fit(model, train, optimizers=optimizers, epochs=epochs, progress=False)
        results.append(model.state_dict()["bag.C1.vectors"])
    at_once, kept, afresh = results
    assert torch.equal(kept, at_once)
    assert not torch.allclose(afresh, at_once)
