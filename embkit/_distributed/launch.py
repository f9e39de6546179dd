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

import cloudpickle
import torch

from .._base import checks as check
from .._base.guards import uninterrupted

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def cores() -> list[int]:
    """The CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _environment(rank: int, size: int, gpus: bool) -> dict[str, str]:
    own = {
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
    hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return {**os.environ, **hidden, **{name: str(value) for name, value in own.items()}}


def _relay(source: IO[bytes], target: IO[str]) -> None:
    """A notebook shows only what goes through this process's `sys.stdout`."""
    with open(
        source.fileno(), encoding="utf-8", errors="replace", newline="", closefd=False
    ) as text:
        for line in text:
            target.write(line)
            target.flush()


def _failure(folder: Path, ranks: list[subprocess.Popen[bytes]]) -> str | None:
    """Why the run has failed, if it has. The first rank to fail makes the others fail too."""

    def lost() -> list[int]:
        ended = (rank for rank, process in enumerate(ranks) if process.poll() is not None)
        return [rank for rank in ended if not any(folder.glob(f"{rank}.*"))]

    if not lost() and not any(folder.glob("*.error")):
        return None
    time.sleep(0.3)  # a dying process closes its sockets before it can be seen to have ended
    for rank in lost():
        code = ranks[rank].returncode
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
        return f"rank {rank} {how or f'exited with code {code} before it returned'}"
    _, rank, trace = min(pickle.loads(path.read_bytes()) for path in folder.glob("*.error"))
    return f"rank {rank} raised:\n\n{trace}"


@uninterrupted
def _stop(ranks: list[subprocess.Popen[bytes]], relays: list[threading.Thread]) -> None:
    for process in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
    for relay in relays:
        relay.join(2)
    for process in ranks:
        process.__exit__(None, None, None)


def launch(
    fn: Callable[..., Any], world_size: int, *args: Any, device: str | None = None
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
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {check.describe(fn)}")
    size = check.integer("world_size", world_size, 1)
    present = torch.cuda.device_count()
    check.choice("device", device, [None, "cpu", "cuda"])
    if device == "cuda" and present < size:
        raise ValueError(f"world_size is {size}, but this machine has {present} GPUs")
    gpus = device != "cpu" and present >= size
    try:
        job = cloudpickle.dumps((fn, args))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"fn and args must be picklable, to reach the ranks: {error}") from error

    with tempfile.TemporaryDirectory(prefix="embkit-") as name:
        folder = Path(name)
        ranks = list[subprocess.Popen[bytes]]()
        relays = list[threading.Thread]()
        (folder / "job").write_bytes(job)

        @uninterrupted
        def start(rank: int) -> None:
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.rank", name, "cuda" if gpus else "cpu"],
                env=_environment(rank, size, gpus),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            ranks.append(process)
            for pair in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                relays.append(threading.Thread(target=_relay, args=pair, daemon=True))
                relays[-1].start()

        try:
            for rank in range(size):
                start(rank)
            while len(list(folder.glob("*.result"))) < size:
                if (failure := _failure(folder, ranks)) is not None:
                    raise RuntimeError(failure)
                time.sleep(0.02)
            for process in ranks:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)  # for files to close, and exit handlers to run
        finally:
            _stop(ranks, relays)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]
