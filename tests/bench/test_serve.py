import itertools
import json
import time
import warnings
from typing import ClassVar

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app
from embkit.bench import _serve


@pytest.mark.parametrize(
    ("gpus", "threads", "iterations", "expected", "warned"),
    [
        (4, -1, 100, (4, 100), 0),
        (4, 3, 100, (4, 100), 1),
        (4, 10, 50, (8, 80), 2),
        (4, None, 100, (4, 100), 0),
        (0, None, 1, (1, 1), 0),
        (0, 3, 30, (3, 30), 0),
    ],
)
def test_threads_and_iterations_are_totals(gpus, threads, iterations, expected, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert _serve.plan(gpus, threads, iterations) == expected
    assert len(caught) == warned


class Counting(torch.nn.Module):
    calls: ClassVar = []

    def __init__(self, fails_at=0):
        super().__init__()
        self.bag, self.num_dense, self.fails_at = ek.HashEmbeddingBag(["a"], 2), 0, fails_at
        self.bag.table("a")(torch.arange(50))
        self.calls.clear()

    def forward(self, batch):
        self.calls.append(id(self))
        if len(self.calls) == self.fails_at:
            raise KeyError("planted")
        return self.bag(batch.sparse).sum((1, 2))


def test_requests_hold_known_ids_at_the_hit_rate():
    model = Counting()
    requests = _serve.requests_for(model, 8, 0.75)
    known = torch.cat([model.bag.table("a").contains(each.sparse.keys) for each in requests])
    assert known.float().mean() == pytest.approx(0.75, abs=0.06)


def test_threads_on_two_copies_count_what_they_served(fast_device, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    model = Counting()
    threads = torch.get_num_threads()
    requests = _serve.requests_for(model, 8, 0.75)
    report = _serve.serve_on([fast_device] * 2, model, requests, 4, 41, 3)
    assert len(model.calls) == 2 + 4 * 3 + 41 and len(set(model.calls)) == 2
    assert report["requests"] == sum(each["requests"] for each in report["devices"]) == 41
    assert report["samples_per_second"] == pytest.approx(8 * report["requests_per_second"])
    assert report["p50_ms"] <= report["p90_ms"] <= report["p99_ms"]
    assert len(_serve.lines(report)) == 7 and torch.get_num_threads() == threads


@pytest.fixture
def report(clock):
    """One call compiles, two warm up in 70 and 30 ms, and eleven take 1, 2, ... 11 ms."""
    costs = iter([900, 70, 30, *range(1, 12)])
    model = Counting()
    model.register_forward_hook(lambda *_: clock.advance(next(costs)))
    requests = _serve.requests_for(model, 8, 0.75)
    return ek.bench.serve(model, requests, devices=0, iterations=11, warmup=2)


def test_latency_leaves_out_compiling_and_warm_up(report):
    expected = {"p50_ms": 6, "p90_ms": 10, "p99_ms": 10.9}
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert report["warmup_ms"] == pytest.approx([30, 70])
    assert report["load_seconds"] == 0


def test_the_models_time_goes_to_inference(report):
    medians = {stage: figures["p50_ms"] for stage, figures in report["stages"].items()}
    assert medians == pytest.approx({"pre-processing": 0, "inference": 6, "post-processing": 0})


def test_throughput_is_over_the_timed_requests_alone(report):
    assert report["requests_per_second"] == pytest.approx(11 / 0.066)
    assert report["samples_per_second"] == pytest.approx(88 / 0.066)


def test_the_printed_table_has_the_reports_figures(report):
    printed = " ".join(_serve.lines(report)[1].split())
    assert printed == "all 1 11 0.00 30.00-70.00 166.7 1,333 6.000 10.000 10.900"


@pytest.mark.parametrize("fails_at", [3, 20])
def test_a_failing_worker_stops_the_rest(fails_at, monkeypatch):
    model = Counting(fails_at)
    monkeypatch.setattr("embkit._cli.bench.trained", lambda *_: (model, None))
    result = CliRunner().invoke(app, ["bench", "serve", "x", "-g", "0", "-t", "2", "-c", "900000"])
    assert result.exit_code == 1 and "planted" in result.output
    assert len(model.calls) < 900_000


def test_serve_prints_json():
    result = CliRunner().invoke(app, "bench serve -g 0 -t 2 -c 3 --json")
    assert json.loads(result.stdout)["requests"] == 20 and "20 iterations" in result.stderr
