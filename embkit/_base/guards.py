"""Decorators for code that reaches kernels."""

import _signal as signal  # `signal` wraps this in enums, at 20 µs a guard
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a graph break under `torch.compile`, without importing the compiler."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Hold Ctrl-C back until a function returns: half an insert would corrupt a table."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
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
