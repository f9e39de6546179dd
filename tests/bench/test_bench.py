import csv
import dataclasses
import json
import sys
import warnings
from typing import ClassVar

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app
from embkit.bench import _serve
from embkit.bench._contenders import Embkit
from embkit.bench._memory import memory
from embkit.bench._model import dcnv2
from embkit.bench._workloads import WORKLOADS

TOY = {"batch_size": 9, "slots": 2, "ids_per_slot": 50, "dim": 16}


@pytest.mark.parametrize("workload", ["ragged", "new-ids", "sequence", "find", "cvm"])
def test_every_contender_gives_the_right_answer_or_is_absent(fast_device, workload):
    records = ek.bench.run(workload, device=fast_device, rounds=1, **TOY)
    assert len(records) == (8 if workload == "cvm" else 9)
    for record in records:
        if record["status"] == "ok":
            assert 0 < record["p20_ms"] <= record["median_ms"] <= record["p80_ms"]
        else:
            assert record["contender"] in ("fbgemm", "torchrec-mch") and "median_ms" not in record


class Halved(Embkit):
    def forward(self, batch):
        return super().forward(batch) / 2


class Idle(Embkit):
    def step(self):
        self.optimizer.zero_grad()


@pytest.mark.parametrize(("kind", "when"), [(Halved, "in its first"), (Idle, "after a step")])
def test_a_wrong_answer_is_not_timed(kind, when):
    with pytest.raises(ValueError, match=f"{kind.__name__} gave a wrong answer {when}"):
        ek.bench.run("small", ["embkit", kind], **TOY)


def test_the_command_reports_absent_peers_and_replaces_only_rerun_records(tmp_path, monkeypatch):
    for name in ("small", "large"):
        monkeypatch.setitem(WORKLOADS, name, dataclasses.replace(WORKLOADS[name], **TOY))
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    for name in ("small", "large", "small"):
        options = f"-w {name} -c embkit -c fbgemm --device cpu --rounds 1 --out".split()
        result = CliRunner().invoke(app, ["bench", *options, str(tmp_path)])
        assert result.exit_code == 0 and "absent" in result.output
    (path,) = tmp_path.iterdir()
    with path.open() as file:
        rows = list(csv.DictReader(file))
    assert [row["workload"] for row in rows] == ["large"] * 4 + ["small"] * 4 + ["ceiling"] * 3
    assert all(row["hardware"] and row["torch"] == torch.__version__ for row in rows)


def test_the_model_and_memory_benchmarks_run(fast_device):
    records = dcnv2(fast_device, 1, sizes=(4,))
    assert [record["contender"] for record in records] == ["embkit", "embkit-frozen"]
    assert all(record["table_share"] > 0 for record in records)
    growth, drift, reused, fresh = memory(fast_device, 40_000, **TOY)
    assert growth["peak_over_final"] >= 1 and drift["memory_growth"] > 0
    assert reused["allocated_bytes"] < fresh["allocated_bytes"]
    assert reused["held_bytes"] > fresh["held_bytes"] == 0


def test_the_reading_benchmark_runs():
    from embkit.bench._reading import reading

    assert [record["contender"] for record in reading(1, samples=500)] == [
        "embkit",
        "pyarrow",
        "embkit",
        "step on it",
    ]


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


def test_serving_counts_what_it_served(fast_device):
    model, threads = Counting(), torch.get_num_threads()
    requests = _serve.requests_for(model, 8, 0.75)
    known = torch.cat([model.bag.table("a").contains(each.sparse.keys) for each in requests])
    assert known.float().mean() == pytest.approx(0.75, abs=0.06)
    report = _serve.serve_on([fast_device] * 2, model, requests, 4, 41, 3)
    assert len(model.calls) == 2 + 4 * 3 + 41 and len(set(model.calls)) == 2
    assert report["requests"] == sum(each["requests"] for each in report["devices"]) == 41
    assert report["samples_per_second"] == pytest.approx(8 * report["requests_per_second"])
    assert report["p50_ms"] <= report["p90_ms"] <= report["p99_ms"]
    assert len(_serve.lines(report)) == 7 and torch.get_num_threads() == threads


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


def test_scale_counts_the_bytes_sent():
    """With one id a slot, a rank sends a header, its keys and gradients, and the other's rows."""
    toy = TOY | {"ids_per_slot": 1, "slots": 6, "batch_size": 8}
    records = ek.bench.scale("small", [2], device="cpu", rounds=1, **toy)
    ours = [record for record in records if record["contender"] == "embkit"]
    assert [(r["mode"], r["batch_size"]) for r in ours] == [
        ("strong", 4),
        ("weak", 8),
        ("table", 8),
    ]
    assert {record["sent_bytes"] for record in ours} == {8 * (6 + 2) + 3 * (8 + 64 + 64)}
    assert all(ours[0][f"{stage}_ms"] > 0 for stage in ("routing", "exchange", "lookup", "dense"))
