"""Starting ranks on this machine, from a notebook or a script."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from .._base import checks as check
from .._base.guards import uninterrupted
from . import jobs

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def cores() -> list[int]:
    """The CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _environment(rank: int, size: int, use_gpus: bool) -> dict[str, str]:
    settings = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "OMP_NUM_THREADS": max(1, len(cores()) // size),
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "PYTHONUNBUFFERED": 1,
        "PYTHONIOENCODING": "utf-8:replace",
    }
    hidden = {} if use_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return {**os.environ, **hidden, **{name: str(value) for name, value in settings.items()}}


def _relay(source: IO[bytes], target: IO[str]) -> None:
    """A notebook shows only what goes through this process's `sys.stdout`."""
    with open(
        source.fileno(), encoding="utf-8", errors="replace", newline="", closefd=False
    ) as text:
        for line in text:
            target.write(line)
            target.flush()


def _failure(folder: Path, processes: list[subprocess.Popen[bytes]]) -> str | None:
    """Why the run has failed, if it has. The first rank to fail makes the others fail too."""

    def dead_ranks() -> list[int]:
        """Those that ended and left neither a result nor an error."""
        ended = (rank for rank, process in enumerate(processes) if process.poll() is not None)
        return [rank for rank in ended if not any(folder.glob(f"{rank}.*"))]

    if not dead_ranks() and not any(folder.glob("*.error")):
        return None
    time.sleep(0.3)  # a dying process closes its sockets before it can be seen to have ended
    dead = dead_ranks()
    if dead:
        code = processes[dead[0]].returncode
        if code < 0:
            return f"rank {dead[0]} was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"rank {dead[0]} exited with code {code} before it returned"
    # Each error starts with its time, and the earliest is the cause of the rest.
    _, rank, trace = min(pickle.loads(path.read_bytes()) for path in folder.glob("*.error"))
    return f"rank {rank} raised:\n\n{trace}"


def _wait(folder: Path, processes: list[subprocess.Popen[bytes]]) -> None:
    """Return once every rank has left its result, or raise once one has failed."""
    while len(list(folder.glob("*.result"))) < len(processes):
        failure = _failure(folder, processes)
        if failure is not None:
            raise RuntimeError(failure)
        time.sleep(0.02)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)  # for files to close, and exit handlers to run


@uninterrupted
def _stop(processes: list[subprocess.Popen[bytes]], relays: list[threading.Thread]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
    for relay in relays:
        relay.join(2)
    for process in processes:
        process.__exit__(None, None, None)  # closes its pipes and waits for it


def launch(
    fn: Callable[..., Any],
    world_size: int,
    *args: Any,
    device: str | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Run `fn(*args)` on that many ranks, and return their results in rank order.

    Each rank is a new process, with the process group ready on loopback and its own share of the
    CPU cores. If one raises or dies, the others are stopped, and a RuntimeError carries its
    traceback. An interrupt stops them all, and so does the end of this process.

    Args:
        fn: any function, even one from a notebook's cell. It and `args` are copied to each rank.
        world_size: how many ranks.
        device: "cuda" gives each rank a GPU as its current device, and NCCL. "cpu" hides the
            GPUs, and uses Gloo. By default, GPUs if there are enough.
        timeout: the seconds that a rank waits for the others in a collective call, before it
            raises. By default torch's: 30 minutes for Gloo, and 10 for NCCL.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {check.describe(fn)}")
    size = check.integer("world_size", world_size, 1)
    num_gpus = torch.cuda.device_count()
    check.choice("device", device, [None, "cpu", "cuda"])
    if device == "cuda" and num_gpus < size:
        raise ValueError(f"world_size is {size}, but this machine has {num_gpus} GPUs")
    if timeout is not None:
        check.number("timeout", timeout, 0.001, 1e9)
    use_gpus = device != "cpu" and num_gpus >= size
    try:
        job = jobs.packed(fn, args)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"fn and args must be picklable, to reach the ranks: {error}") from error

    with tempfile.TemporaryDirectory(prefix="embkit-") as name:
        folder = Path(name)
        processes: list[subprocess.Popen[bytes]] = []
        relays: list[threading.Thread] = []
        (folder / "job").write_bytes(job)
        command = [sys.executable, "-m", f"{__package__}.rank", name, "cuda" if use_gpus else "cpu"]
        command += [] if timeout is None else [str(float(timeout))]

        @uninterrupted
        def start(rank: int) -> None:
            process = subprocess.Popen(
                command,
                env=_environment(rank, size, use_gpus),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            processes.append(process)
            for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                relay = threading.Thread(target=_relay, args=(source, target), daemon=True)
                relays.append(relay)
                relay.start()

        try:
            for rank in range(size):
                start(rank)
            _wait(folder, processes)
        finally:
            _stop(processes, relays)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]
