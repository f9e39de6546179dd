"""Listing the work that some code would give a GPU, while it runs in Triton's interpreter.

Everything is watched from outside. Every tensor is taken to be on the device.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from .._base.torch_internals import TorchDispatchMode
from .._frozen import operator as frozen_operator
from .._storage.size import Reading
from ._operators import cost_of, name_of

SECTOR = 32  # A GPU moves memory in aligned pieces of this many bytes.


@dataclasses.dataclass
class Work:
    """One Triton launch, or one call into torch.

    Attributes:
        kind: "triton" or "torch".
        operations: how many launches, copies and fills it puts in the device's queue.
        loaded, stored: in bytes.
        atomics: one for each lane that makes an atomic access.
        stalls: whether the host waits for the device.
    """

    kind: str
    name: str
    operations: int = 1
    loaded: int = 0
    stored: int = 0
    atomics: int = 0
    stalls: bool = False


class _Accesses:
    """The sectors that one launch touches."""

    def __init__(self) -> None:
        self.loaded: set[int] = set()
        self.stored: set[int] = set()
        self.atomics = 0

    def load(self, pointers: Any, mask: Any) -> None:
        self.loaded.update(_sectors(pointers, mask))

    def store(self, pointers: Any, mask: Any) -> None:
        self.stored.update(_sectors(pointers, mask))

    def atomic(self, pointers: Any, mask: Any = None) -> None:
        sectors = _sectors(pointers, mask)
        self.loaded.update(sectors)
        self.stored.update(sectors)
        self.atomics += len(sectors)


def _sectors(pointers: Any, mask: Any) -> list[int]:
    """The sector of each lane that is not masked off."""
    addresses = pointers.data
    if mask is not None:
        addresses = addresses[np.broadcast_to(mask.data, addresses.shape).astype(bool)]
    return (addresses.ravel() // SECTOR).tolist()


class _Counter(TorchDispatchMode):
    """Sees torch's operators by itself. Its other methods stand in for functions that it cannot."""

    def __init__(self) -> None:
        super().__init__()
        self.work: list[Work] = []
        self.accesses = _Accesses()
        self._paused = False
        self._on_host: list[Tensor] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        cost = None if self._paused else cost_of(operator, args, kwargs, result)
        if cost is not None:
            self.work.append(Work("torch", name_of(operator), **cost._asdict()))
        return result

    def unseen(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        was_paused = self._paused
        self._paused = True
        try:
            return original(*args, **kwargs)
        finally:
            self._paused = was_paused

    def launch(self, original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        self.accesses = _Accesses()
        # The interpreter copies its arguments with torch, which a real launch does not.
        result = self.unseen(original, kernel, *args, **kwargs)
        loaded = SECTOR * len(self.accesses.loaded)
        stored = SECTOR * len(self.accesses.stored)
        self.work.append(Work("triton", kernel.__name__, 1, loaded, stored, self.accesses.atomics))
        return result

    def download(self, original: Callable[..., Any], tensor: Tensor, **kwargs: Any) -> Any:
        """A copy to the host. Reading that copy afterwards costs nothing more."""
        result = self.unseen(original, tensor, **kwargs)
        if self._paused or any(tensor is each for each in self._on_host):
            return result
        self.work.append(Work("torch", original.__name__, loaded=tensor.nbytes, stalls=True))
        if isinstance(result, Tensor):
            result = result.detach()  # On a CPU it was the same object, which stays on the device.
            self._on_host.append(result)
        return result

    def upload(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A tensor made from Python's values. torch waits until they have reached the device."""
        result = self.unseen(original, *args, **kwargs)
        if not self._paused:
            self.work.append(Work("torch", original.__name__, stored=result.nbytes, stalls=True))
        return result


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """A patch under which `wrapper` is called instead, with the original as its first argument."""
    original = getattr(owner, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return mock.patch.object(owner, name, patched)


def _before(owner: Any, name: str, hook: Callable[..., None]) -> Any:
    """A patch under which `hook` first sees a method's arguments."""

    def wrapper(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
        hook(*args)
        return original(instance, *args, **kwargs)

    return _around(owner, name, wrapper)


@contextlib.contextmanager
def counted() -> Iterator[list[Work]]:
    """A list that fills with the work done inside the block, in order."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    counter = _Counter()
    accesses: dict[str, Callable[..., None]] = {
        "create_masked_load": lambda at, mask, *_: counter.accesses.load(at, mask),
        "create_masked_store": lambda at, value, mask, *_: counter.accesses.store(at, mask),
        "create_atomic_rmw": lambda op, at, value, mask, *_: counter.accesses.atomic(at, mask),
        "create_atomic_cas": lambda at, *_: counter.accesses.atomic(at),
    }
    patches = [
        _around(InterpretedFunction, "run", counter.launch),
        *(_before(InterpreterBuilder, name, hook) for name, hook in accesses.items()),
        # On a CPU these reach no operator.
        *(_around(Tensor, name, counter.download) for name in ("cpu", "numpy", "tolist")),
        _around(torch, "tensor", counter.upload),
        _around(Tensor, "new_tensor", counter.upload),
        # This reads a copy that has already arrived in host memory. Making the copy is counted.
        _around(Reading, "wait", counter.unseen),
        # Some inputs are checked only on the CPU, where reading them is free.
        mock.patch.object(Tensor, "is_cpu", False),
        # A frozen lookup would take the counter for a tracer, and hide inside one operator.
        mock.patch.object(frozen_operator, "is_dispatch_intercepted", lambda: False),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        with counter:
            yield counter.work
