"""Decorators for code that reaches kernels."""

import _signal as signal  # `signal` wraps this in enums, at 20 µs a guard
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .torch_internals import is_exporting, stand_in_maker

P = ParamSpec("P")
R = TypeVar("R")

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
            return torch.compiler.disable(checked, reason=_USE_FREEZE)(*args, **kwargs)
        if maker := stand_in_maker():  # As in `checked`, which would be one more call.
            raise _untraceable(maker)
        return function(*args, **kwargs)

    return wrapper


def _untraceable(maker: str) -> RuntimeError:
    return RuntimeError(
        f"this call runs kernels on its tensors' memory, so it cannot run under {maker}. "
        + _USE_FREEZE
    )


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Hold Ctrl-C back until a function returns: half an insert would corrupt a table."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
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
