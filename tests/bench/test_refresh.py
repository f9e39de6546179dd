"""The refresh benchmark, on a table whose changes fold in after a few deltas."""

import pytest
import torch

import embkit as ek
from embkit.bench import _refresh

CPU = torch.device("cpu")
SMALL = ek.bench.Workload("toy", batch_size=64, slots=2, ids_per_slot=5000, dim=4)


@pytest.fixture(autouse=True)
def _two_refreshes(monkeypatch):
    monkeypatch.setattr(_refresh, "REFRESHES", 2)
    monkeypatch.setattr(_refresh, "LATER_DELTA_ROWS", 2000)


def test_the_fold_is_reported_apart_from_the_refreshes_before_it(slowing_clock):
    records = {(r["mode"], r["contender"]): r for r in _refresh.refreshing(SMALL, CPU, 1)}
    assert records["update", "refresh"]["max_ms"] == 4
    assert records["update", "embkit"]["median_ms"] == 6
    assert records["update", "folding"]["max_ms"] == records["update", "later"]["max_ms"] + 1
    assert records["update", "folding"]["calls"] == 1
    assert records["uniform", "load_frozen"]["calls"] == 12


def test_a_refresh_that_does_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(_refresh, "refresh", lambda frozen, path: frozen)
    with pytest.raises(RuntimeError, match="the refresh table does not answer"):
        _refresh.refreshing(SMALL, CPU, 1)
