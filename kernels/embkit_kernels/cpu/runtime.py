"""Compiling, caching and launching Numba kernels.

A kernel is a function `body(task, tasks, ...)` that does one task's share of the work. Tensors
arrive as addresses: that is several times cheaper than NumPy views, and spares the threads from
counting references on shared arrays.
"""

import contextlib
import functools
import hashlib
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from torch import Tensor

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_MIN_WORK = 4096  # ids for which waking another thread pays
AHEAD = 96  # ids to prefetch ahead: most are hot, and dozens of misses must be in flight

helper = numba.njit(forceinline=True, **_OPTIONS)
"""Compiles a function that only kernels call."""


@functools.cache
def _source_digest() -> str:
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), here.parent / "layout.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:10]


def _compile(function: Any, name: str, scope: dict[str, Any], parallel: bool) -> Any:
    # Numba files its cache by name and watches one source file. With the digest in the name,
    # a change to a helper in another file cannot leave stale machine code behind.
    copy = types.FunctionType(function.__code__, scope)
    copy.__qualname__ = f"{name}_{_source_digest()}"
    return numba.njit(copy, cache=True, parallel=parallel, **_OPTIONS)


def _every_task(tasks: int, arguments: tuple[Any, ...]) -> None:
    boxed = [arguments]  # a parallel loop cannot capture nested tuples, but can a list of them
    for task in numba.prange(tasks):
        body(numba.int64(task), tasks, *boxed[0])  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _start_threads() -> contextlib.AbstractContextManager[Any]:
    """Start Numba's pool, and return what a parallel launch must hold."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:  # the two can share one OpenMP runtime
        torch.set_num_threads(threads)
    reentrant = numba.threading_layer() != "workqueue"
    return contextlib.nullcontext() if reentrant else threading.Lock()


class Kernel:
    """Decorates a body. `kernel(tasks, *arguments)` runs the tasks, each on its own thread."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body
        self._versions = dict[int, tuple[Any, Any]]()
        self._has_kind = "kind" in body.__annotations__

    def _version(self, kind: Any) -> tuple[Any, Any]:
        # Each kind has cache files of its own. Two processes that add different kinds to one
        # cache index at the same moment can each be handed the other's machine code.
        name = self._body.__name__
        if self._has_kind:
            name += f"_{kind.dtype.names[0]}_{kind.itemsize}"
        serial = _compile(self._body, name, self._body.__globals__, parallel=False)
        return serial, _compile(
            _every_task, f"{name}_parallel", {**globals(), "body": serial}, parallel=True
        )

    def __call__(self, tasks: int, *arguments: Any) -> Any:
        key = id(arguments[0]) if self._has_kind else 0  # kinds are made once, and never freed
        if (version := self._versions.get(key)) is None:
            version = self._versions.setdefault(key, self._version(arguments[0]))
        serial, parallel = version
        if tasks == 1:
            return serial(0, 1, *arguments)
        with _start_threads():
            before = numba.get_num_threads()
            if before == tasks:
                return parallel(tasks, arguments)
            numba.set_num_threads(tasks)
            try:
                return parallel(tasks, arguments)
            finally:
                numba.set_num_threads(before)


def tasks_for(ids: int, width: int = 1) -> int:
    """How many threads to give that many ids, within torch's setting."""
    worthwhile = ids * (1 + width // 32) // _MIN_WORK
    return max(1, min(worthwhile, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@helper
def task_range(task: int, tasks: int, count: int) -> tuple[int, int]:
    """A task's part of `range(count)`."""
    return count * task // tasks, count * (task + 1) // tasks
