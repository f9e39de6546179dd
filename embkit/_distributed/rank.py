"""One rank of `launch`. It leaves `<rank>.result` or `<rank>.error` in the run's folder."""

import contextlib
import datetime
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import distributed

from .._base.ranks import start_group
from . import jobs
from .launch import cores


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # nothing is ever written, so this returns when the parent has gone
    os.killpg(0, signal.SIGKILL)


def _report(folder: Path, name: str, value: Any) -> None:
    """Write a file for the parent. It gets its name last, so the parent never reads half of it."""
    staged = folder / f"staged-{os.getpid()}"
    staged.write_bytes(cloudpickle.dumps(value))
    staged.replace(folder / name)


def _schedule(policy: str) -> None:
    """Set this thread's policy, where the system has it. New threads inherit it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, getattr(os, policy), os.sched_param(0))


def _pin_to_cores(rank: int, size: int) -> None:
    """Give this rank its own share of the cores, if there is at least one for each."""
    available = cores()
    per_rank = len(available) // size
    if per_rank and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, available[rank * per_rank : (rank + 1) * per_rank])


def _join_group(folder: Path, device: str, rank: int, size: int) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    _schedule("SCHED_BATCH")  # or, on a shared core, Gloo's threads keep preempting each other
    start_group(
        "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
        store=distributed.FileStore(str(folder / "store"), size),
        rank=rank,
        world_size=size,
    )
    _schedule("SCHED_OTHER")


def main(folder: Path, device: str, timeout: str | None = None) -> None:
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    # Standard input is a pipe from the parent. A thread watches it, and the job gets an empty one.
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _pin_to_cores(rank, size)
    try:
        _join_group(folder, device, rank, size)
        fn, args = jobs.unpacked((folder / "job").read_bytes())
        distributed.all_reduce(torch.zeros(1))  # no rank leaves while others are still connecting
        if timeout is not None:  # Only from here, since ranks take unequal times to start.
            assert distributed.group.WORLD is not None
            distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=float(timeout)))
        _report(folder, f"{rank}.result", fn(*args))
    except BaseException:
        _report(folder, f"{rank}.error", (time.time(), rank, traceback.format_exc()))
        os._exit(1)
    # Leaving ends a collective that another rank waits in by mistake. First let slow ones finish.
    deadline = time.monotonic() + 5
    while len(list(folder.glob("*.result"))) < size and time.monotonic() < deadline:
        time.sleep(0.02)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
