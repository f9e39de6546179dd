"""Running commands within limits, so that one that hangs says where and spares the others."""

import contextlib
import faulthandler
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

GRACE_SECONDS = 3  # for an aborted process to write its traceback


class Job(NamedTuple):
    """`python -m` with these arguments."""

    arguments: list[str]
    seconds: float
    good_codes: tuple[int, ...] = (0,)
    output_file: str | None = None  # Takes its standard output in place of the log.


class Outcome(NamedTuple):
    job: Job
    failure: str | None
    seconds: float
    output: str


def _become(job: Job, log: int, warm: bool) -> None:
    """In a forked child, turn into the job's command."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    if job.output_file:
        os.dup2(os.open(job.output_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 1)
    if not warm:
        os.execv(sys.executable, [sys.executable, "-m", *job.arguments])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(2)
    sys.argv = job.arguments
    runpy.run_module(job.arguments[0], run_name="__main__", alter_sys=True)


def _descendants(pid: int) -> list[int]:
    """Ranks have sessions of their own, so a signal to the job's process group would miss them."""
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # The process may have ended since.
            if f"\nPPid:\t{pid}\n" in status.read_text(errors="replace"):
                child = int(status.parent.name)
                found += [*_descendants(child), child]
    return found


class _Running:
    def __init__(self, job: Job, deadline: float, warm: bool) -> None:
        self.job = job
        self.started = time.monotonic()
        self.deadline = min(deadline, self.started + job.seconds)
        self.aborted = False
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - `outcome` closes it
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_become, args=(job, self.log.fileno(), warm))
        self.process.start()

    def outcome(self) -> Outcome:
        self.process.join()
        with self.log:
            self.log.seek(0)
            output = self.log.read().decode(errors="replace")
        failure = None
        if self.aborted:
            failure = "out of time"
        elif self.process.exitcode not in self.job.good_codes:
            failure = f"exit code {self.process.exitcode}"
        return Outcome(self.job, failure, time.monotonic() - self.started, output)


def _abort(late: Sequence[_Running]) -> None:
    """On SIGABRT, Python's faulthandler prints every thread's stack, even in the middle of C."""
    # Ranks go first, while the process that relays their output is still there to do so.
    ranks = [pid for each in late for pid in _descendants(each.process.pid)]
    for pid in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGABRT)
    if ranks:
        time.sleep(1)
    for each in late:
        each.aborted = True
        if each.process.is_alive():
            os.kill(each.process.pid, signal.SIGABRT)
    end = time.monotonic() + GRACE_SECONDS
    for each in late:
        each.process.join(max(0, end - time.monotonic()))
        each.process.kill()


def run_jobs(
    jobs: Sequence[Job], deadline: float, at_once: int = 1, warm: bool = False
) -> Iterator[Outcome]:
    """Each job's outcome as it ends. `deadline` is by `time.monotonic`.

    A job has a process of its own. If `warm`, that keeps what this process has imported.
    """
    waiting = list(jobs)
    running: list[_Running] = []
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                if time.monotonic() < deadline:
                    running.append(_Running(job, deadline, warm))
                else:
                    yield Outcome(job, "not started, for lack of time", 0, "")
            time.sleep(0.05)
            alive = [each for each in running if each.process.is_alive()]
            _abort([each for each in alive if time.monotonic() > each.deadline])
            for each in [each for each in running if not each.process.is_alive()]:
                running.remove(each)
                yield each.outcome()
    except (KeyboardInterrupt, SystemExit):
        _abort(running)
        yield from (each.outcome()._replace(failure="interrupted") for each in running)
        raise
