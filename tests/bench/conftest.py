import itertools
import time

import pytest


class Clock:
    """Stands in for `time.perf_counter`, and moves only when told to."""

    def __init__(self):
        self.seconds = 100.0

    def __call__(self):
        return self.seconds

    def advance(self, milliseconds):
        self.seconds += milliseconds / 1000


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", fake := Clock())
    return fake


@pytest.fixture
def slowing_clock(monkeypatch):
    """Read at the start and end of each action, it says that they took 1, 2, 3... milliseconds."""
    readings = (reading for taken in itertools.count(1) for reading in (0, taken / 1000))
    monkeypatch.setattr(time, "perf_counter", lambda: next(readings))
