"""Streams and events, and who may touch which memory when.

Work is really done at once. What is simulated is its order: every stream, and the host, has a
*clock* that says how far it knows each stream to have got. An access is a fault unless its clock
covers the last conflicting one, whether or not a real race would have been lost.
"""

import contextlib
import threading
from typing import ClassVar

LATE = 3  # An event says that it is not done to this many queries.
HOST, PINNED, DEVICE = "host", "pinned", "device"


class DeviceError(AssertionError):
    pass


def merge(clock, other):
    for stream, time in other.items():
        clock[stream] = max(clock.get(stream, 0), time)


def covers(clock, other):
    return all(clock.get(stream, 0) >= time for stream, time in other.items())


class Gpu(threading.local):
    """The simulated device. The class holds what all threads share."""

    stream = None  # This thread's current one, if that is not the default.
    streams: ClassVar = []
    host_clock: ClassVar = {}
    capture = None
    operations: ClassVar = []  # The name of every launch, operator and copy.
    stalls: ClassVar = []

    def start_afresh(self):
        """The device stays, since cached tensors and streams outlive a test."""
        self.synchronize()
        self.operations.clear()
        self.stalls.clear()

    def current_stream(self, device=None):
        return self.stream or self.default_stream

    @contextlib.contextmanager
    def on_stream(self, stream):
        before = self.stream
        self.stream = stream or before
        try:
            yield
        finally:
            self.stream = before

    def is_capturing(self):
        return self.capture is not None and self.current_stream() is self.capture.stream

    def refuse_in_capture(self, what):
        if self.capture is not None:
            raise DeviceError(f"{what} is not permitted during a capture")

    def stall(self, what, clock=None):
        self.refuse_in_capture(what)
        self.stalls.append(what)
        merge(self.host_clock, self.current_stream().clock if clock is None else clock)

    def synchronize(self, device=None):
        for stream in self.streams:
            merge(self.host_clock, stream.clock)
        self.stall("synchronize")

    def enqueue(self, name, reads, writes):
        """Note a piece of work on the current stream, and the `Memory` that it touches."""
        stream = self.current_stream()
        merge(stream.clock, self.host_clock)
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        for memory in [*reads, *writes]:
            memory.check(name, stream.clock, memory in writes)
        for memory in [*reads, *writes]:
            memory.used[stream] = stream.clock[stream]
        for memory in writes:
            memory.written = {stream: stream.clock[stream]}


gpu = Gpu()


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = {}
        self.freed = []  # The last uses of memory that this stream is free to hand out again.
        Gpu.streams.append(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        merge(self.clock, event.clock)

    def wait_stream(self, other):
        merge(self.clock, other.clock)

    def synchronize(self):
        gpu.stall("Stream.synchronize", self.clock)


Gpu.default_stream = Stream()


class Event:
    def __init__(self, **_):
        self.clock = {}
        self._queries = 0

    def record(self, stream=None):
        self.clock = dict((stream or gpu.current_stream()).clock)

    def wait(self, stream=None):
        (stream or gpu.current_stream()).wait_event(self)

    def query(self):
        gpu.refuse_in_capture("Event.query")
        self._queries += 1
        if self._queries > LATE:
            merge(gpu.host_clock, self.clock)
        return covers(gpu.host_clock, self.clock)

    def synchronize(self):
        gpu.refuse_in_capture("Event.synchronize")
        if not covers(gpu.host_clock, self.clock):
            gpu.stall("Event.synchronize", self.clock)


class Memory:
    """One allocation on the device or in pinned memory. It lives as long as its storage."""

    def __init__(self, place):
        self.place = place
        self.written = {}
        self.used = {}
        self.recorded = set()  # The streams named to `record_stream`.
        self.graph = gpu.capture if gpu.is_capturing() else None
        self._home = gpu.current_stream()
        if place == DEVICE:
            self._check_reuse()

    def _check_reuse(self):
        """torch's allocator gives a stream its freed memory again at once."""
        freed, self._home.freed = self._home.freed, []
        merge(self._home.clock, gpu.host_clock)
        if not all(covers(self._home.clock, uses) for uses in freed):
            raise DeviceError("memory that another stream may still use was freed and given out")

    def check(self, name, clock, writing):
        if not covers(clock, self.used if writing else self.written):
            verb = "writes" if writing else "reads"
            raise DeviceError(f"{name} {verb} {self.place} memory before earlier work on it ends")

    def __del__(self):
        if self.place == DEVICE:
            uses = {each: time for each, time in self.used.items() if each not in self.recorded}
            self._home.freed.append(uses)


def memory_of(tensor):
    """None for ordinary host memory."""
    if tensor.is_sparse or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor():
        return None
    return getattr(tensor.untyped_storage(), "simulated", None)


def place_of(tensor):
    memory = memory_of(tensor)
    return memory.place if memory else HOST


def put(tensor, place):
    """Say that a new tensor lies there."""
    if place != HOST and not tensor.is_meta and not tensor.is_sparse and not memory_of(tensor):
        tensor.untyped_storage().simulated = Memory(place)
    return tensor


def touch_on_host(name, tensor, writing):
    if memory := memory_of(tensor):
        memory.check(name, gpu.host_clock, writing)
