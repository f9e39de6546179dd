"""Launching Numba kernels.

A kernel is a function `body(task, tasks, ...)` that does one task's share of the work. Tensors
arrive as addresses: that is several times cheaper than NumPy views, and spares the threads from
counting references on shared arrays.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .compiling import digest, helper, jit, while_compiling
from .threads import on_threads, pool

_MIN_WORK = 4096  # The number of ids for which waking another thread pays.
AHEAD = 96  # How many ids to prefetch ahead. Most are hot, and dozens of misses must be in flight.


def _every_task(tasks: int, arguments: tuple[Any, ...]) -> int:
    return on_threads(body, tasks, arguments)  # type: ignore[name-defined]  # noqa: F821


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
        self._ready: dict[tuple[int, bool], Callable[..., Any]] = {}  # By kind, and if on threads.

    def _version(self, kind: Any) -> tuple[Any, Any]:
        # Numba watches only a kernel's own file. With the digest in its name, a change to a
        # helper elsewhere cannot leave stale machine code behind.
        name = f"{self._body.__name__}_{digest(Path(self._body.__code__.co_filename))}"
        name += "".join(each.__name__ for each in self._helpers.values())
        # Each kind has cache files of its own. Two processes that add different kinds to one
        # cache index at the same moment can each be handed the other's machine code.
        if self._has_kind:
            name += f"_{kind.dtype.names[0]}_{kind.itemsize}"
        serial = jit(self._body, name, self._body.__globals__ | self._helpers)
        return serial, jit(_every_task, f"{name}_parallel", {**globals(), "body": serial})

    def __call__(self, tasks: int, *arguments: Any) -> Any:
        kind = id(arguments[0]) if self._has_kind else 0  # Kinds are made once, and never freed.
        function = self._ready.get((kind, tasks > 1))
        if function is None:
            return self._first_call(kind, tasks, arguments)
        if tasks == 1:
            return function(0, 1, *arguments)
        return self._on_threads(function, tasks, arguments)

    def _on_threads(self, function: Any, tasks: int, arguments: tuple[Any, ...]) -> None:
        with pool.launching():
            if not function(tasks, arguments):
                raise MemoryError(f"a thread of {self._body.__name__} ran out of memory")

    def _first_call(self, kind: int, tasks: int, arguments: tuple[Any, ...]) -> Any:
        if kind not in self._versions:
            self._versions.setdefault(kind, self._version(arguments[0]))
        function = self._versions[kind][tasks > 1]
        result = None
        with while_compiling():
            if tasks == 1:
                result = function(0, 1, *arguments)
            else:
                self._on_threads(function, tasks, arguments)
        if self._fixed_types:
            function = function.get_overload(function.signatures[0])
        self._ready[kind, tasks > 1] = function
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
