"""The host's upper bound on a count that lives on the device."""

from collections import deque

import torch
from torch import Tensor

RUN_AHEAD = 4  # inserts that the host may have in flight when room is short


class Reading:
    """A copy of a device counter, taken in stream order without waiting."""

    def __init__(self, counter: Tensor) -> None:
        self._event = None
        if counter.is_cuda:
            self._copy = torch.empty(1, dtype=counter.dtype, device="cpu", pin_memory=True)
            self._copy.copy_(counter, non_blocking=True)
            self._event = torch.cuda.current_stream(counter.device).record_event()
        else:
            self._copy = counter.clone()

    def arrived(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> int:
        if self._event is not None:
            self._event.synchronize()
        return int(self._copy.numpy()[0])


class SizeBound:
    """The last size that arrived, plus every id sent to be inserted since."""

    def __init__(self, size: int = 0) -> None:
        self._known = size
        self._unconfirmed = 0
        self._in_flight: deque[tuple[Reading, int]] = deque()

    def record(self, counter: Tensor, at_most: int) -> None:
        """Note an insert, just launched, of at most that many new keys."""
        self._unconfirmed += at_most
        self._in_flight.append((Reading(counter), at_most))

    def get(self, wanted: float = float("inf")) -> int:
        """The bound. If it is above `wanted`, wait only for inserts that are well behind.

        The device then still has work queued, and the table never grows by more than
        RUN_AHEAD lookups' worth just because the host is ahead.
        """
        flying = self._in_flight
        while flying and (
            flying[0][0].arrived()
            or (len(flying) > RUN_AHEAD and self._known + self._unconfirmed > wanted)
        ):
            reading, at_most = flying[0]
            self._known = reading.wait()
            self._unconfirmed -= at_most
            flying.popleft()
        return self._known + self._unconfirmed
