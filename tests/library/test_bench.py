import csv
import dataclasses
import sys

import pytest
import torch
from typer.testing import CliRunner

import embkit as ek
from embkit._cli import app
from embkit.bench._contenders import Embkit
from embkit.bench._workloads import WORKLOADS

TOY = {"batch_size": 9, "slots": 2, "ids_per_slot": 50, "dim": 16}


@pytest.mark.parametrize("workload", ["ragged", "new-ids", "sequence", "cvm"])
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
    assert [row["workload"] for row in rows] == ["large"] * 4 + ["small"] * 4 + ["copy"]
    assert all(row["hardware"] and row["torch"] == torch.__version__ for row in rows)


def test_the_reading_benchmark_runs():
    from embkit.bench._reading import reading

    assert [record["contender"] for record in reading(1, samples=500)] == [
        "embkit",
        "pyarrow",
        "embkit",
        "step on it",
    ]
