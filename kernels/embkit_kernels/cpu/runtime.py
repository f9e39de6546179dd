"""Launching Numba kernels.

A kernel is a function `body(task, tasks, ...)` that does one task's share of the work. Tensors
arrive as addresses: that is several times cheaper than NumPy views, and spares the threads from
counting references on shared arrays.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numba import int64, types
from torch import Tensor

from .compiling import Version, compiled, digest, helper, type_of
from .memory import fetch_and_add, pointer
from .threads import on_threads, pool

_MIN_WORK = 2048  # The number of ids for which waking another thread pays.
AHEAD = 96  # How many ids to prefetch ahead. Most are hot, and dozens of misses must be in flight.


def _every_task(team_size: int, body_address: int, tasks: int, arguments: tuple[Any, ...]) -> int:
    return on_threads(team_size, body, body_address, tasks, arguments)  # type: ignore[name-defined]  # noqa: F821


class Kernel:
    """Decorates a body. `kernel(tasks, *arguments)` runs the tasks, each on its own thread.

    With one task, it returns what the body does. `helpers` are compiled in under those names, so
    that one body can make several kernels.

    A body is compiled once for each `kind`, and every later call must have the types of the first.
    Working them out each time would take longer than a small lookup does.
    """

    def __init__(self, body: Callable[..., Any], **helpers: Any) -> None:
        self._body = body
        self._helpers = helpers
        self._has_kind = "kind" in body.__annotations__
        self._serial: dict[int, Version] = {}  # Both are by kind.
        self._parallel: dict[int, Version] = {}

    def __call__(self, tasks: int, *arguments: Any) -> Any:
        kind = id(arguments[0]) if self._has_kind else 0  # Kinds are made once, and never freed.
        serial = self._serial.get(kind) or self._compile_serial(kind, arguments)
        if tasks == 1:
            return serial.call(0, 1, *arguments)
        with pool.launching():
            parallel = self._parallel.get(kind) or self._compile_parallel(kind, arguments)
            if not parallel.call(pool.team_size(tasks), serial.address, tasks, arguments):
                raise MemoryError(f"a thread of {self._body.__name__} ran out of memory")
        return None

    def _name(self, kind: Any) -> str:
        # Numba watches only a kernel's own file. With the digest in its name, a change to a
        # helper elsewhere cannot leave stale machine code behind.
        name = f"{self._body.__name__}_{digest(Path(self._body.__code__.co_filename))}"
        name += "".join(each.__name__ for each in self._helpers.values())
        # Each kind has cache files of its own. Two processes that add different kinds to one
        # cache index at the same moment can each be handed the other's machine code.
        if self._has_kind:
            name += f"_{kind.dtype.names[0]}_{kind.itemsize}"
        return name

    def _compile_serial(self, kind: int, arguments: tuple[Any, ...]) -> Version:
        scope = self._body.__globals__ | self._helpers
        signature = (int64, int64, *map(type_of, arguments))
        version = compiled(self._body, self._name(arguments[0]), scope, signature)
        return self._serial.setdefault(kind, version)  # Another thread may have been quicker.

    def _compile_parallel(self, kind: int, arguments: tuple[Any, ...]) -> Version:
        name = f"{self._name(arguments[0])}_parallel"
        body = self._serial[kind].dispatcher
        # The body's own types, as nothing checks a call by address.
        body_arguments = types.BaseTuple.from_types(body.signatures[0][2:])
        scope = globals() | {"body": body}
        version = compiled(_every_task, name, scope, (int64, int64, int64, body_arguments))
        return self._parallel.setdefault(kind, version)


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


@helper
def item_at(turn: int, task: int, tasks: int, count: int) -> int:
    """Which of `count` items a task tries to `claim` at each of its `count` turns.

    It goes through its own `task_range`, and then backwards through the rest. So threads stay
    balanced, and yet a table mostly stays with the core whose cache holds its rows.
    """
    start, stop = task_range(task, tasks, count)
    return start + turn if start + turn < stop else (stop - 1 - turn) % count


@helper
def claim(flags: int, item: int) -> bool:
    """Whether this task is the first to ask for an item. `flags` has a zeroed int64 for each."""
    # Looking first spares an atomic write, for which a core must take the line from all others.
    return pointer(flags, int64)[item] == 0 and fetch_and_add(flags + 8 * item, 1) == 0
