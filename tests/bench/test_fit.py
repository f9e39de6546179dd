import functools

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app
from embkit.bench import _fit

CPU = torch.device("cpu")


@pytest.fixture
def small_data(monkeypatch):
    """Few slots and ids, so that a short run learns them."""
    small = functools.partial(ek.datasets.synthetic, num_slots=3, ids_per_slot=30)
    monkeypatch.setattr(ek.datasets, "synthetic", small)
    return small


def test_contenders_alternate_after_an_untimed_run(fast_device, small_data, slowing_clock):
    records = _fit.fitting(fast_device, 3, samples=3000, epochs=2, batch_size=128)
    assert [(r["contender"], r["median_ms"]) for r in records] == [
        ("embkit", 4),
        ("nn.EmbeddingBag", 5),
        ("dense part alone", 6),
    ]
    ours, theirs, no_table = (record["valid_auc"] for record in records)
    assert ours == pytest.approx(theirs, abs=0.03) and ours > no_table + 0.05


@pytest.mark.parametrize(
    ("name", "optimizer"), [("embkit", ek.optim.Adagrad), ("nn.EmbeddingBag", torch.optim.Adagrad)]
)
def test_a_contender_that_does_not_learn_is_not_recorded(name, optimizer, small_data, monkeypatch):
    monkeypatch.setattr(ek.datasets, "synthetic", functools.partial(small_data, num_dense=1))
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    monkeypatch.setattr(optimizer, "step", lambda self: None)
    with pytest.raises(ValueError, match=f"^{name} did not learn"):
        _fit.fitting(CPU, 1, samples=3000, epochs=2, batch_size=128)


def test_row_numbers_stand_for_ids_one_to_one(small_data):
    data = small_data(500)
    numbered, num_rows = _fit._numbered(data, CPU)
    keys = next(data.batches(500)).sparse.keys.tolist()
    rows = numbered.rows.T.flatten().tolist()
    assert len(set(zip(keys, rows, strict=True))) == len(set(keys)) == num_rows
    assert set(rows) == set(range(num_rows))


def test_the_plain_loop_ends_with_its_best_epoch(small_data, monkeypatch):
    run = _fit._Contest(small_data(500), 3, 128, CPU).torch_bag()
    model = run.args[0]
    aucs = iter([0.6, 0.8, 0.7])
    tables = []

    def auc(logits, labels):
        tables.append(model.bag.bag.weight.detach().clone())
        return next(aucs)

    monkeypatch.setattr(_fit, "_auc", auc)
    with torch.sparse.check_sparse_tensor_invariants(False):
        assert run() == 0.8
    assert [torch.equal(model.bag.bag.weight, table) for table in tables] == [False, True, False]


def test_the_plain_auc_counts_pairs():
    logits = torch.tensor([0.3, -1.0, 2.0, 0.1, 0.5])
    assert _fit._auc(logits, torch.tensor([1.0, 0, 1, 0, 0])) == pytest.approx(5 / 6)


def test_the_command_saves_the_records(small_data, monkeypatch, tmp_path):
    short = functools.partial(_fit.fitting, samples=3000, batch_size=128)
    monkeypatch.setattr(_fit, "fitting", short)
    options = ["-w", "fit", "--rounds", "1", "--device", "cpu", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, ["bench", *options], catch_exceptions=False)
    assert "dense part alone" in result.output
    assert "fit,B=128,nn.EmbeddingBag,ok" in next(tmp_path.iterdir()).read_text()
