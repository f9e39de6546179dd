"""Where a step's time goes, found by wrapping the library's functions from outside."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch


class StageTimer:
    """Gives each moment to the innermost wrapped call that is running, or else to `rest`."""

    def __init__(self, device: torch.device, rest: str) -> None:
        self.seconds = {rest: 0.0}
        self._device = device
        self._running = [rest]
        self._last = time.perf_counter()

    def settle(self) -> None:
        """Charge the time so far to the running stage. A GPU must first finish its work."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        stage = self._running[-1]
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._last
        self._last = now

    def wrapped(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.settle()
            self._running.append(stage)
            try:
                return function(*args, **kwargs)
            finally:
                self.settle()
                self._running.pop()

        return timed

    @contextlib.contextmanager
    def watching(self, stage: str, owner: Any, name: str) -> Iterator[None]:
        with mock.patch.object(owner, name, self.wrapped(stage, getattr(owner, name))):
            yield

    @contextlib.contextmanager
    def watching_transfer(self, stage: str, owner: Any, name: str) -> Iterator[None]:
        """For a function that starts a transfer, and returns one that waits for its end."""
        start = self.wrapped(stage, getattr(owner, name))
        with mock.patch.object(owner, name, lambda *args: self.wrapped(stage, start(*args))):
            yield
