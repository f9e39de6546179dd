"""Sharing a table between threads: any number may read it at once, or one may change it.

Kernels run without the GIL on raw addresses, so a change under one of them could crash the process.
A lock is held for one call only, and never from a lookup to its backward, which a GPU's autograd
runs on another thread.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, ParamSpec, TypeVar

from .guards import uninterrupted

P = ParamSpec("P")
R = TypeVar("R")

_NOBODY = 0
_LOST = -1  # The writer was a thread that a fork left behind.


class TableLock:
    """A reentrant readers-writer lock, on which a waiting writer goes before later readers.

    A reader only adds itself to a set, which the GIL makes atomic. That takes a fraction of the
    time of a lock built on conditions. The methods take a function, as Ctrl-C can interrupt a
    context manager's exit, which would leave the lock held.

    A reader must not go on to write: two that did would wait for each other. See `held_still`.

    Attributes:
        reading_writes: makes readers take turns too. In a pass, a lookup may fetch rows.
    """

    def __init__(self) -> None:
        self.reading_writes = False
        self._readers: set[int] = set()
        self._writer = _NOBODY
        self._turn = threading.RLock()
        self._reader_left = threading.Event()
        _LOCKS.add(self)

    def __reduce__(self) -> Any:
        return TableLock, ()

    def read(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a function while no other thread writes."""
        thread = get_ident()
        readers = self._readers
        if thread in readers or thread == self._writer:
            return function(*args, **kwargs)
        try:
            # Each side announces itself before it looks for the other, so they cannot both miss.
            readers.add(thread)
            if self._writer:
                self._wait_for_writer(thread)
            if not self.reading_writes:
                return function(*args, **kwargs)
        finally:
            readers.discard(thread)
            if self._writer:
                self._reader_left.set()
        return self.write(function, *args, **kwargs)

    def write(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a function while no other thread reads or writes."""
        thread = get_ident()
        if thread == self._writer:
            return function(*args, **kwargs)
        with self._turn:
            try:
                self._become_writer(thread)
                return function(*args, **kwargs)
            finally:
                if self._writer == thread:
                    self._writer = _NOBODY

    def _become_writer(self, thread: int) -> None:
        """For the thread whose turn it is."""
        if self._writer == _LOST:
            raise _half_changed()
        self._writer = thread
        while self._readers and self._readers - {thread}:
            self._reader_left.wait(0.1)  # An interrupted reader may leave without a word.
            self._reader_left.clear()

    def _wait_for_writer(self, thread: int) -> None:
        self._readers.discard(thread)
        self._reader_left.set()
        with self._turn:
            if self._writer == _LOST:
                raise _half_changed()
            self._readers.add(thread)

    def _forget_other_threads(self) -> None:
        thread = get_ident()
        self._readers &= {thread}
        self._reader_left = threading.Event()
        if self._writer != thread:
            self._turn = threading.RLock()
            self._writer = _LOST if self._writer else _NOBODY


def _half_changed() -> RuntimeError:
    return RuntimeError(
        "this process was forked while another thread was changing the table, so its copy may be "
        "half changed. Fork while the table is idle, or start processes with spawn"
    )


_LOCKS: weakref.WeakSet[TableLock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _LOCKS:
        lock._forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def reads(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function as a reader of its first argument's `_table_lock`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        return args[0]._table_lock.read(function, *args, **kwargs)

    return wrapper


def writes(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function as the writer of its first argument's `_table_lock`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        return args[0]._table_lock.write(function, *args, **kwargs)

    return wrapper


@uninterrupted
def _take_all(locks: list[TableLock], taken: list[TableLock], writing: bool) -> bool:
    """Take every lock's turn, or else none: whoever holds one may be waiting for another."""
    for lock in locks:
        if lock._writer == get_ident():
            continue
        if not lock._turn.acquire(timeout=0.1):
            _release_all(taken)
            return False
        taken.append(lock)
        if writing:
            lock._become_writer(get_ident())
        elif lock._writer == _LOST:
            raise _half_changed()
    return True


@uninterrupted
def _release_all(taken: list[TableLock]) -> None:
    while taken:
        lock = taken.pop()
        if lock._writer == get_ident():
            lock._writer = _NOBODY
        lock._turn.release()


class _Several:
    """Locks that are taken together. Nested calls would pass the recursion limit."""

    def __init__(self, locks: Iterable[TableLock]) -> None:
        self._locks = sorted(locks, key=id)

    def _holding(self, writing: bool, function: Callable[..., R], args: Any, kwargs: Any) -> R:
        taken: list[TableLock] = []
        try:
            while not _take_all(self._locks, taken, writing):
                time.sleep(0.001)  # Let the other thread have those that were given back.
            return function(*args, **kwargs)
        finally:
            try:
                _release_all(taken)
            finally:  # Ctrl-C may have come just before that call could hold it back.
                if taken:
                    _release_all(taken)

    def read(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Holding a lock's turn keeps writers out, and lets readers in."""
        return self._holding(False, function, args, kwargs)

    def write(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._holding(True, function, args, kwargs)


def lock_of(stores: Iterable[Any]) -> TableLock | _Several:
    """One lock over all these stores."""
    locks = [store._table_lock for store in stores]
    return locks[0] if len(locks) == 1 else _Several(locks)


def held_still(stores: Iterable[Any]) -> Callable[..., Any]:
    """Calls a function while other threads may read these stores, but not write or hold them.

    Unlike a reader, that function may go on to write. It suits long work, such as a save.
    """
    return _Several(store._table_lock for store in stores).read
