"""One rank of `launch`. It leaves `<rank>.result` or `<rank>.error` in the run's folder."""

import contextlib
import os
import pickle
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

from .launch import cores


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # nothing is ever written, so this returns when the parent has gone
    os.killpg(0, signal.SIGKILL)


def _leave(folder: Path, name: str, value: Any) -> None:
    (staged := folder / f"staged-{os.getpid()}").write_bytes(cloudpickle.dumps(value))
    staged.replace(folder / name)


def _schedule(policy: str) -> None:
    """Set this thread's policy, where the system has it. New threads inherit it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, getattr(os, policy), os.sched_param(0))


def main(folder: Path, device: str) -> None:
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    shared = cores()
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if hasattr(os, "sched_setaffinity") and (each := len(shared) // size):
        os.sched_setaffinity(0, shared[rank * each : (rank + 1) * each])
    try:
        if device == "cuda":
            torch.cuda.set_device(rank)
        _schedule("SCHED_BATCH")  # or, on a shared core, Gloo's threads keep preempting each other
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
            store=distributed.FileStore(str(folder / "store"), size),
            rank=rank,
            world_size=size,
        )
        _schedule("SCHED_OTHER")
        fn, args = pickle.loads((folder / "job").read_bytes())
        distributed.all_reduce(torch.zeros(1))  # no rank leaves while others are still connecting
        _leave(folder, f"{rank}.result", fn(*args))
    except BaseException:
        _leave(folder, f"{rank}.error", (time.time(), rank, traceback.format_exc()))
        os._exit(1)
    # Leaving ends a collective that another rank waits in by mistake. First let slow ones finish.
    deadline = time.monotonic() + 5
    while len(list(folder.glob("*.result"))) < size and time.monotonic() < deadline:
        time.sleep(0.02)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
