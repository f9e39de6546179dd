"""Preparing the next batch on a GPU while the current stream is busy with this one."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .torch_internals import version_of

# For each tensor that was handed over: its version then, and the event after which it is ready.
_READY = WeakIdKeyDictionary()


@functools.cache
def _stream(purpose: str, device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _ready_event(tensor: Tensor) -> Any:
    version, event = _READY.get(tensor, (None, None))
    return event if event is not None and version == version_of(tensor) else None


class SideWork:
    """One piece of work on the device's side stream for that purpose. On a CPU it simply runs."""

    def __init__(self, purpose: str, device: torch.device) -> None:
        self._device = device
        self._stream = _stream(purpose, device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def running(self, *inputs: Tensor | None) -> Iterator[None]:
        """Around the work. It must be done with its device `inputs` before it ends."""
        if self._stream is None:
            yield
            return
        # What came from a side stream needs no wait for all that the current one has queued.
        for event in {_ready_event(each) for each in inputs if each is not None}:
            self._stream.wait_event(event or torch.cuda.current_stream(self._device).record_event())
        # A loader's thread starts on device 0, and would otherwise take memory there.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
            self._done = self._stream.record_event()

    def hand_over(self, *outputs: Tensor | None) -> None:
        """Let the current stream use what the work made. The host does not wait."""
        if self._stream is None:
            return
        current = torch.cuda.current_stream(self._device)
        current.wait_event(self._done)
        for tensor in outputs:
            if tensor is None:
                continue
            tensor.record_stream(current)  # Or the side stream could reuse its memory too soon.
            if not tensor.is_inference():
                _READY[tensor] = (version_of(tensor), self._done)
