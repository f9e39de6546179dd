"""Compiling, caching and launching Numba kernels.

A kernel is a function `body(task, tasks, ...)` that does one task's share of the work. Tensors
arrive as addresses: that is several times cheaper than NumPy views, and spares the threads from
counting references on shared arrays.
"""

import functools
import hashlib
import logging
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core import event
from torch import Tensor

from .threads import on_threads, pool

# Wrappers for C callers are never used, and would take a good part of the time to compile.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_MIN_WORK = 4096  # The number of ids for which waking another thread pays.
AHEAD = 96  # How many ids to prefetch ahead. Most are hot, and dozens of misses must be in flight.


def helper(function: Callable[..., Any]) -> Any:
    """Compiles a function that only kernels call. It takes every signed integer as int64."""
    compiled = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    choose_version = compiled.get_call_template

    def widened(kind: Any) -> Any:
        return numba.int64 if isinstance(kind, numba.types.Integer) and kind.signed else kind

    # Numba would compile it again for each width of integer, and even for each constant.
    compiled.get_call_template = lambda kinds, named: choose_version([*map(widened, kinds)], named)
    return compiled


@functools.cache
def _digest(path: Path) -> str:
    """Changes when this file does, or any file of ours that it imports."""
    source = path.read_text()
    imports = re.findall(r"^from (\.+)(\w*) import (\w*)", source, re.MULTILINE)
    for dots, module, name in imports:
        source += _digest(path.parents[len(dots) - 1] / f"{module or name}.py")
    return hashlib.sha256(source.encode()).hexdigest()[:10]


def _compile(function: Any, name: str, scope: dict[str, Any]) -> Any:
    copy = types.FunctionType(function.__code__, scope)
    copy.__qualname__ = name  # Numba files its cache under this.
    try:
        return numba.njit(copy, cache=True, **_OPTIONS)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
    _say_uncached()
    return numba.njit(copy, **_OPTIONS)


@functools.cache
def _say_uncached() -> None:
    logging.getLogger("embkit_kernels").warning(
        "embkit has no folder that it can write compiled kernels to, so every process compiles "
        "them again. To keep them, set NUMBA_CACHE_DIR to a writable folder"
    )


def _every_task(tasks: int, arguments: tuple[Any, ...]) -> int:
    return on_threads(body, tasks, arguments)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _say_compiling() -> None:
    logging.getLogger("embkit_kernels").info(
        "compiling kernels for this machine. That takes some seconds, and later runs reuse them"
    )


class _Announcer(event.Listener):
    """Numba tells this when it compiles, but not when it loads from its cache."""

    def on_start(self, _: Any) -> None:
        _say_compiling()

    def on_end(self, _: Any) -> None:
        pass


class Kernel:
    """Decorates a body. `kernel(tasks, *arguments)` runs the tasks, each on its own thread.

    With one task, it returns what the body does. `helpers` are compiled in under those names, so
    that one body can make several kernels.

    `fixed_types` promises that every call has the types of the first. Numba then need not work
    them out each time, which takes longer than a small lookup does.
    """

    def __init__(self, body: Callable[..., Any], fixed_types: bool = False, **helpers: Any) -> None:
        self._fixed_types = fixed_types
        self._body = body
        self._helpers = helpers
        self._has_kind = "kind" in body.__annotations__
        self._versions: dict[int, tuple[Any, Any]] = {}
        self._entry_points: dict[int, Callable[..., Any]] = {}

    def _version(self, kind: Any) -> tuple[Any, Any]:
        # Numba watches only a kernel's own file. With the digest in its name, a change to a
        # helper elsewhere cannot leave stale machine code behind.
        name = f"{self._body.__name__}_{_digest(Path(self._body.__code__.co_filename))}"
        name += "".join(each.__name__ for each in self._helpers.values())
        # Each kind has cache files of its own. Two processes that add different kinds to one
        # cache index at the same moment can each be handed the other's machine code.
        if self._has_kind:
            name += f"_{kind.dtype.names[0]}_{kind.itemsize}"
        serial = _compile(self._body, name, self._body.__globals__ | self._helpers)
        return serial, _compile(_every_task, f"{name}_parallel", {**globals(), "body": serial})

    def __call__(self, tasks: int, *arguments: Any) -> Any:
        key = id(arguments[0]) if self._has_kind else 0  # Kinds are made once, and never freed.
        if tasks == 1 and key in self._entry_points:
            return self._entry_points[key](0, 1, *arguments)
        if key not in self._versions:
            self._versions.setdefault(key, self._version(arguments[0]))
            with event.install_listener("numba:compile", _Announcer()):
                return self(tasks, *arguments)
        serial, parallel = self._versions[key]
        if tasks > 1:
            with pool.launching():
                if not parallel(tasks, arguments):
                    raise MemoryError(f"a thread of {self._body.__name__} ran out of memory")
            return None
        result = serial(0, 1, *arguments)
        if self._fixed_types:
            self._entry_points[key] = serial.get_overload(serial.signatures[0])
        return result


def hot_kernel(body: Callable[..., Any]) -> Kernel:
    """Decorates the body of a kernel that every step calls, always with the same types."""
    return Kernel(body, fixed_types=True)


def tasks_for(ids: int, width: int = 1) -> int:
    """How many threads to give that many ids, within torch's setting."""
    worthwhile = ids * (1 + width // 32) // _MIN_WORK
    if worthwhile < 2:
        return 1
    return min(worthwhile, torch.get_num_threads(), pool.most_threads)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@helper
def task_range(task: int, tasks: int, count: int) -> tuple[int, int]:
    """A task's part of `range(count)`."""
    return count * task // tasks, count * (task + 1) // tasks
