"""tests/gpu_check.sh, rehearsed on the CPU."""

import csv
import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from embkit.bench._workloads import WORKLOADS
from tests.gpu_check import memory, stages
from tests.gpu_check.jobs import Job, run_jobs

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")


def script(out, *arguments):
    settings = os.environ | {"OUT": str(out), "PYTHON": sys.executable}
    command = ["bash", ROOT / "tests/gpu_check.sh", *arguments]
    return subprocess.run(command, env=settings, capture_output=True, text=True)


@pytest.mark.slow
def test_the_dry_run_goes_through_every_stage(tmp_path):
    done = script(tmp_path, "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr
    logs = {name: (tmp_path / f"gpu-{name}.txt").read_text() for name in stages.STAGES}
    assert "one at a time" in logs["memory"]
    assert "in all" in logs["kernels"]
    assert "1 passed" in logs["tests"] and "1 passed" in logs["nccl"]
    assert json.loads((tmp_path / "gpu-serve.json").read_text())["hardware"]

    (path,) = tmp_path.glob("*.csv")
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if row["contender"] == "embkit"]
    assert {row["device"] for row in rows} == {"cpu"}
    names = ["small", "sequence", "find", "ragged", "large", "cvm", "dcnv2"]
    timed = {f"{name}/2048" for name in names}
    assert {row["workload"] for row in rows if row["back_to_back_ms"]} == timed
    assert {row["workload"] for row in rows if row["one_at_a_time"]} == {"sequence/2048"}
    assert {row["workload"] for row in rows if row["ranks"]} == {"ragged/2048-x1"}


@pytest.mark.slow
def test_only_named_stages_run_and_a_job_that_gets_no_time_fails(tmp_path):
    done = script(tmp_path, "--dry-run", "headline", "--seconds", "1e-9")
    assert done.returncode == 1 and "3 commands failed" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-headline.txt"]


def test_an_unknown_stage_is_refused(tmp_path):
    done = script(tmp_path, "headline", "nothing")
    assert done.returncode == 2 and "no stage 'nothing'" in done.stderr


def test_a_real_run_covers_every_test_file_at_full_size(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    jobs = [job for stage in stages.STAGES.values() for job in stage(stages.Setting(tmp_path, 1))]
    commands = [" ".join(job.arguments) for job in jobs]
    assert not [command for command in commands if "--shrink" in command or " cpu" in command]
    assert any("scale" in each and "cuda" in each and "--ranks 1" in each for each in commands)
    tested = {Path(job.arguments[1]) for job in jobs if job.arguments[2:4] == ["-k", "cuda"]}
    assert all({path, path.parent} & tested for path in Path("tests").rglob("test_*.py"))


def test_sequence_would_not_fit_with_all_its_contenders_alive(monkeypatch):
    monkeypatch.setattr(stages, "ONE_AT_A_TIME", set())
    with pytest.raises(SystemExit, match=r"more than 80 GB: sequence$"):
        memory.main()


def test_nor_would_a_table_of_twice_its_width(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "sequence", dataclasses.replace(WORKLOADS["sequence"], dim=256))
    with pytest.raises(SystemExit, match=r"more than 80 GB: sequence$"):
        memory.main()


HANGING = """
import subprocess, sys, time
from pathlib import Path

def stuck_rank():
    Path("ready").touch()
    time.sleep(600)

def stuck_job():
    subprocess.Popen([sys.executable, "-m", "hanging", "rank"], start_new_session=True)
    time.sleep(600)

stuck_rank() if sys.argv[1:] else stuck_job()
"""


def test_a_job_that_hangs_leaves_tracebacks_and_spares_the_next(monkeypatch, tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING)
    (tmp_path / "failing.py").write_text("print('said'); raise SystemExit(5)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONFAULTHANDLER", "1")
    # The clock jumps past the limit once the hang has begun, however long that takes.
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1000 * Path("ready").exists())
    jobs = [Job(["hanging"], 500), Job(["failing"], 500), Job(["failing"], 500, (0, 5))]
    hung, failed, excused = run_jobs(jobs, float("inf"))
    assert hung.failure == "out of time"
    assert "in stuck_job" in hung.output and "in stuck_rank" in hung.output
    assert (failed.failure, failed.output, excused.failure) == ("exit code 5", "said\n", None)
