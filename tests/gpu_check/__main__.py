"""Runs the tests and benchmarks on a GPU, in stages. Start it through tests/gpu_check.sh."""

import argparse
import gc
import importlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.gpu_check.jobs import Outcome, run_jobs
from tests.gpu_check.stages import STAGES, Setting

STAGE_SECONDS = 570  # Ten minutes, less the time to start, and to abort whatever hangs.
MOST_TEST_PROCESSES = 12  # Each takes about a gigabyte of the card before it runs a test.


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tests/gpu_check.sh",
        description="Tests and benchmarks on a GPU. Results go to $OUT or data/results.",
        epilog="\n".join(f"{name:<10}{stage.__doc__}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", help="from the list below; by default, all")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU, at tiny sizes")
    parser.add_argument("--seconds", type=float, help="a limit for all the stages together")
    options = parser.parse_intermixed_args()
    for name in options.stages:
        if name not in STAGES:
            parser.error(f"there is no stage {name!r}; expected {', '.join(STAGES)}")
    return options


def _count_gpus() -> int:
    """In another process, so that this one holds none of the card."""
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code]))


def _prepare_dry_run() -> None:
    """Starting up would be most of its time, so that is done once, for every job to inherit."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
    for peer in ("fbgemm_gpu", "torchrec"):  # They are slow to import, and will show as absent.
        sys.modules[peer] = None
    for name in ("embkit.bench", "embkit._cli", "torch._dynamo", "pytest"):
        importlib.import_module(name)
    importlib.import_module("numba").njit(lambda: 0)()  # Its first call loads its compiler.
    gc.freeze()  # Or each job's collections would walk through all of that.


def _report(outcome: Outcome, log: Path) -> None:
    """The log gets all that a job printed. Of tests that passed, the terminal gets the totals."""
    verdict = f"FAILED ({outcome.failure})" if outcome.failure else "ok"
    heading = f"== {verdict}, {outcome.seconds:.0f} s: {shlex.join(outcome.job.arguments)}"
    with log.open("a") as file:
        print(heading, outcome.output, sep="\n", file=file)
    passed_tests = outcome.job.arguments[0] == "pytest" and not outcome.failure
    shown = outcome.output.splitlines()[-1 if passed_tests else -60 :]
    print(heading, *shown, sep="\n", flush=True)


def _run_stage(name: str, setting: Setting, deadline: float) -> list[Outcome]:
    """Gives the outcomes that were failures."""
    log = setting.out / f"gpu-{name}.txt"
    log.write_text("")
    at_once = 1  # A benchmark must have the card to itself.
    threads = {}
    if name == "tests":  # Most of their time goes to compiling kernels, on one core each.
        at_once = min(MOST_TEST_PROCESSES, os.cpu_count() or 1)
        threads = {"OMP_NUM_THREADS": "2"}
    failures = []
    with mock.patch.dict(os.environ, threads):
        for outcome in run_jobs(STAGES[name](setting), deadline, at_once, warm=setting.dry):
            _report(outcome, log)
            if outcome.failure:
                failures.append(outcome)
    return failures


def main() -> None:
    options = _options()
    end = time.monotonic() + (options.seconds or float("inf"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # Jobs are then aborted too.
    if options.dry_run:
        _prepare_dry_run()
        gpus = 0
        out = Path(os.environ.get("OUT") or tempfile.mkdtemp(prefix="embkit-dry-run-"))
    else:
        gpus = _count_gpus()
        if not gpus:
            sys.exit("no CUDA device; --dry-run rehearses on the CPU")
        out = Path(os.environ.get("OUT") or "data/results")
    out.mkdir(parents=True, exist_ok=True)

    failures = []
    for name in options.stages or STAGES:
        deadline = min(end, time.monotonic() + STAGE_SECONDS)
        failures += _run_stage(name, Setting(out, gpus), deadline)
    for outcome in failures:
        print(f"FAILED ({outcome.failure}): {shlex.join(outcome.job.arguments)}")
    print(f"{len(failures)} commands failed. Results are in {out}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
