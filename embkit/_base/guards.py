"""Decorators for code that reaches kernels."""

import _signal as signal  # `signal` wraps this in enums, at 20 µs a guard
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .torch_internals import break_graph, is_exporting, stand_in_maker

P = ParamSpec("P")
R = TypeVar("R")

_NO_SHIELD = contextlib.nullcontext()
_USE_FREEZE = "To trace a table's lookups, use embkit.freeze(model)"


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function only on real tensors, as kernels need.

    Under `torch.compile` it is a graph break, without importing the compiler.
    """

    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if maker := stand_in_maker():
            raise _untraceable(maker)
        return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            if is_exporting():
                raise _untraceable("torch.export")
            break_graph(_USE_FREEZE)
            return torch.compiler.disable(checked)(*args, **kwargs)
        if maker := stand_in_maker():  # As in `checked`, which would be one more call.
            raise _untraceable(maker)
        return function(*args, **kwargs)

    return wrapper


def _untraceable(maker: str) -> RuntimeError:
    return RuntimeError(
        f"this call runs kernels on its tensors' memory, so it cannot run under {maker}. "
        + _USE_FREEZE
    )


class InterruptibleThread(threading.Thread):
    """A thread that can be given a KeyboardInterrupt, as Ctrl-C gives one to the main thread."""

    def __init__(self, target: Callable[[], Any]) -> None:
        super().__init__(target=target, daemon=True)
        self.shield = threading.RLock()  # `uninterrupted` holds this.

    def interrupt(self) -> None:
        with self.shield:
            if self.ident is not None and self.is_alive():
                error = ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), error)


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Hold Ctrl-C back until a function returns: half an insert would corrupt a table."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
            with getattr(threading.current_thread(), "shield", _NO_SHIELD):
                return function(*args, **kwargs)
        held: list[Any] = []
        signal.signal(signal.SIGINT, lambda *arrived: held.append(arrived))
        try:
            return function(*args, **kwargs)
        finally:
            signal.signal(signal.SIGINT, handler)
            if held:
                handler(*held[0])

    return wrapper
