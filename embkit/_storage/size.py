"""The host's upper bound on the number of keys, a count that lives on the device.

Reading the count would stall: the host would wait until the GPU had caught up. So the host asks
for a copy after each insert, and until that arrives it assumes that every id was new.
"""

import math
from collections import deque

import torch
from torch import Tensor

RUN_AHEAD = 4  # How many inserts the host may have in flight when room is short.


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

    def get(self, wanted: float = math.inf) -> int:
        """The bound. If it is above `wanted`, wait for the inserts that are well behind.

        The device then still has work queued, and the table never grows by more than
        RUN_AHEAD lookups' worth just because the host is ahead.
        """
        while self._in_flight:
            reading, at_most = self._in_flight[0]
            too_loose = self._known + self._unconfirmed > wanted
            worth_waiting = too_loose and len(self._in_flight) > RUN_AHEAD
            if not (reading.arrived() or worth_waiting):
                break
            self._known = reading.wait()
            self._unconfirmed -= at_most
            self._in_flight.popleft()
        return self._known + self._unconfirmed
