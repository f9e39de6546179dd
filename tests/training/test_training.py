import pytest

import embkit as ek


def test_fit_finds_the_planted_signal_and_restores_the_best_epoch(fast_device):
    train, valid = ek.datasets.synthetic(20_000, num_slots=6, ids_per_slot=5000).split(0.8)
    model = ek.models.DCNv2(train.slots, 8, num_dense=train.num_dense, device=fast_device)
    history = ek.fit(model, train, valid=valid, epochs=20, patience=2, progress=False)
    best = max(history, key=lambda epoch: epoch["valid_auc"])
    assert best["valid_auc"] > 0.72 and len(history) == best["epoch"] + 2
    keys = model.bag.num_keys()
    assert ek.evaluate(model, valid)["auc"] == pytest.approx(best["valid_auc"], abs=1e-6)
    assert model.training and model.bag.num_keys() == keys


def test_patience_needs_validation_data():
    data = ek.datasets.synthetic(8, num_slots=1, num_dense=0)
    model = ek.models.DCNv2(data.slots, 4)
    with pytest.raises(ValueError, match="patience needs valid"):
        ek.fit(model, data, patience=1)
    assert model.bag.num_keys() == 0


def test_unlabelled_validation_data_is_refused_before_training():
    data = ek.datasets.synthetic(8, num_slots=1, num_dense=0)
    model = ek.models.DCNv2(data.slots, 4)
    unlabelled = ek.Dataset(ek.Batch(next(data.batches(8)).sparse))
    with pytest.raises(ValueError, match="valid has no labels"):
        ek.fit(model, data, valid=unlabelled)
    assert model.bag.num_keys() == 0


def test_fit_can_recount_each_epoch():
    data = ek.datasets.synthetic(100, num_slots=1, num_dense=0)
    for reset, shows in [(False, 300), (True, 100)]:
        model = ek.models.DCNv2(data.slots, 4, cvm=ek.CVM())
        ek.fit(model, data, valid=None, epochs=3, reset_counts=reset, progress=False)
        ek.evaluate(model, data)
        assert model.state_dict()["bag.C1.counts"][:, 0].sum() == shows
