"""What `fit`, `evaluate` and `predict` take as data, and the options that `fit` checks first."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import embkit as ek
from tests.training.helpers import assert_same_state, batch_of, small_model

DATA = ek.Dataset(batch_of(100).annotated(sample_weight=torch.arange(100) % 4))
BATCHES = [DATA[start : start + 32].to_batch() for start in range(0, 100, 32)]


def loader(**options):
    return DataLoader(DATA, 32, collate_fn=ek.Dataset.to_batch, **options)


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: BATCHES,
        lambda: loader(num_workers=2),
        lambda: loader(num_workers=2, persistent_workers=True),
    ],
)
def test_any_iterable_trains_as_the_data_set_does(make):
    options = {"epochs": 2, "progress": False}
    model, expected = small_model(), small_model()
    data = make()
    history = ek.fit(model, data, valid=data, **options)
    wanted = ek.fit(expected, DATA, valid=DATA, batch_size=32, shuffle=False, **options)
    assert_same_state(model, expected)
    assert history == [pytest.approx(record) for record in wanted]


def test_a_tiered_model_takes_an_iterator():
    model, expected = ek.tier(small_model(), pass_size=40), small_model()
    ek.fit(model, iter(BATCHES), progress=False)
    ek.fit(expected, BATCHES, progress=False)
    assert_close(ek.predict(model, DATA), ek.predict(expected, DATA))


def test_data_that_runs_dry_is_noticed():
    class Once:
        batches = iter(BATCHES)

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match="train gave no batches"):
        ek.fit(small_model(), Once(), epochs=2, progress=False)


RATINGS = BATCHES[0]._replace(labels=torch.full((32,), 4))
NO_USERS = ek.Batch(
    ek.SparseBatch.from_lists({"a": [1], "b": [2]}), torch.ones(1, 1), torch.ones(1)
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": iter(BATCHES), "epochs": 2}, "train is an iterator"),
        ({"valid": iter(BATCHES), "epochs": 2}, "valid is an iterator"),
        ({"train": "log.csv"}, "train must be a Dataset or an iterable"),
        ({"train": []}, "train has no batches"),
        ({"valid": [(1, 2)]}, "batch 0 of valid must be a Batch"),
        ({"valid": [BATCHES[0]._replace(labels=None)]}, "batch 0 of valid has no labels"),
        ({"train": RATINGS}, "holds 4.*regression"),
        ({"valid": RATINGS.annotated(task="regression")}, "same task"),
        ({"valid": batch_of(4, 2)}, "valid has 2 labels.*num_labels=1"),
        ({"monitor": "auc"}, "monitor needs valid"),
        ({"valid": DATA, "monitor": "acu"}, "monitor must be one of.*'acu'"),
        ({"valid": DATA, "monitor": "copc"}, "monitor must be one of"),
        ({"valid": NO_USERS, "monitor": "user_auc"}, "valid has no users"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": torch.nn.BCEWithLogitsLoss()}, "reduction='none'"),
        ({"on_epoch": 3}, "on_epoch must be a function"),
        ({"shuffle": "no"}, "shuffle must be"),
    ],
)
def test_a_bad_option_is_refused_before_training(options, message):
    model = small_model()
    with pytest.raises((TypeError, ValueError), match=message):
        ek.fit(model, **{"train": DATA} | options, progress=False)
    assert model.bag.num_keys() == 0


@pytest.mark.parametrize(("monitor", "best"), [("user_auc/1", max), ("valid_logloss", min)])
def test_the_monitored_metric_picks_the_epoch(monitor, best):
    model = small_model(2)
    valid = ek.Dataset(batch_of(60, 2, seed=5))
    seen = {}

    def on_epoch(epoch, record):
        seen[epoch] = (dict(record), ek.predict(model, valid))
        model.eval()

    options = {"epochs": 8, "batch_size": 4, "monitor": monitor, "on_epoch": on_epoch}
    misleading = batch_of(40, 2)._replace(labels=torch.randint(2, (40, 2)))
    history = ek.fit(model, ek.Dataset(misleading), valid=valid, progress=False, **options)
    key = "valid_" + monitor.removeprefix("valid_")
    chosen = best(history, key=lambda record: record[key])["epoch"]
    assert [record for record, _ in seen.values()] == history and chosen < 8
    assert_close(ek.predict(model, valid), seen[chosen][1])
    assert model.training


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_predict_keeps_the_order_and_leaves_the_model(task, fast_device):
    batch = batch_of(50, 2, task)
    model = small_model(2, device=fast_device)
    ek.fit(model, ek.Dataset(batch)[:3], progress=False)
    keys = model.bag.num_keys()
    data = ek.Dataset(batch._replace(labels=None))
    found = [ek.predict(model, each, batch_size=7) for each in (data, batch, data.batches(9))]
    assert model.training and model.bag.num_keys() == keys
    outputs = ek.freeze(model)(batch.to(fast_device)).cpu()
    assert_close(found, [outputs.sigmoid() if task == "binary" else outputs] * 3)
    assert ek.predict(model, data[:0]).shape == (0, 2)
