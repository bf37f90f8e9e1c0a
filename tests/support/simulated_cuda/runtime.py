"""Devices, contexts, streams, events and graph capture, by the rules of CUDA 12 and torch's c10."""

import struct
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import cycle, repeat
from operator import attrgetter, ge, methodcaller
from typing import NamedTuple

import torch

from telemetry_callbacks._core import clock

GARBAGE = -77  # what memory holds until its kernel has run
DRIFT = 1 + 50e-6  # of the device's clock against the host's
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2
_POOL = 32


def now():
    return clock.current.now_ns()


class Point(NamedTuple):
    """A place in a stream. It is reached at `ns`, unless it lies behind a kernel that hangs."""

    ns: int = 0
    gate: threading.Event | None = None

    @property
    def is_hung(self):
        return self.gate is not None and not self.gate.is_set()

    @property
    def is_reached(self):
        return not self.is_hung and now() >= self.ns

    def after(self, other):
        return Point(max(self.ns, other.ns), self.gate if self.is_hung else other.gate)

    def precedes(self, other):
        return self.ns <= other.ns and (not self.is_hung or self.gate is other.gate)

    def wait(self):
        if self.gate is not None and not self.gate.wait(60):
            raise TimeoutError("the test never ended the hang")
        while (left := self.ns - now()) > 0:
            getattr(clock.current, "sleep", time.sleep)(left / 1e9)


class _PerThread(threading.local):
    def __init__(self):
        self.device = 0  # the runtime's current device
        self.target = None  # torch's, where setting the runtime's would have made a context
        self.streams = {}
        self.capture_mode = GLOBAL


class Runtime:
    def __init__(self, gpus):
        self.gpus = gpus
        self.contexts = set()
        self.reserved = Counter()
        self.syncs = Counter()  # by thread name
        self.events_made = self.events_recorded = 0
        self.early_reads = []  # operators that ran before their input existed
        self.sync_debug_mode = 0
        self.graph = None  # being captured
        self.thread = _PerThread()
        self.streams = {}
        self._failed = False
        self._handed_out = {priority: cycle(range(_POOL)) for priority in (0, -1)}

    # What a test does to the machine

    def fail(self):
        """A device-side assert: from now on every call raises."""
        self._failed = True

    def hang(self, device=None, *, every_stream=False):
        """Queue a kernel that ends when the returned gate is set. Streams may share a hardware queue."""
        gate, own = threading.Event(), self.current_stream(device)
        pools = [(own.device_index, priority, n) for priority in (0, -1) for n in range(_POOL)]
        for stream in [own, *(map(self._stream, pools) if every_stream else ())]:
            stream.end = Point(stream.here().ns, gate)
        return gate

    # Checks that every call makes

    def call(self, device=None):
        """Torch guards most calls with their device. The others use the thread's, and start it."""
        self.initialize()
        self.contexts.add(self.thread.device if device is None else device)
        if self._failed:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    def unsafe_call(self, device=None):
        self.call(device)
        graph, mode = self.graph, self.thread.capture_mode
        if graph is not None and mode != RELAXED:
            is_own = graph.thread == threading.get_ident()
            if graph.mode != RELAXED if is_own else graph.mode == mode == GLOBAL:
                graph.ruin()

    def block_until(self, point, device=None):
        self.unsafe_call(device)
        self.syncs[threading.current_thread().name] += 1
        point.wait()

    # Devices

    def initialize(self):
        torch.cuda._initialized = True

    def index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and index >= self.gpus:
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return self.current_device() if index is None else index

    def current_device(self):
        self.initialize()
        return self.thread.device if self.thread.target is None else self.thread.target

    def set_device(self, index):
        self.initialize()
        self.thread.device, self.thread.target = index, None
        self.contexts.add(index)

    def exchange_device(self, index):
        before = self.current_device()
        if index != self.thread.device or self.thread.target is not None:
            self.set_device(index)
        return before

    def maybe_exchange_device(self, index):
        before = self.current_device()
        if index in self.contexts:
            self.set_device(index)
        elif index != self.thread.device:
            self.thread.target = index
        return before

    def synchronize(self, device=None):
        index = self.index(device)
        if self.graph is not None:
            self.graph.ruin()
        end = Point()
        for stream in list(self.streams.values()):
            if stream.device_index == index:
                end = end.after(stream.end)
        self.block_until(end, index)

    # Streams

    def current_stream(self, device=None):
        index = self.index(device)
        return self.thread.streams.get(index) or self._stream((index, "default"))

    def set_stream(self, stream):
        if stream.device_index != self.current_device():
            self.set_device(stream.device_index)
        self.thread.streams[stream.device_index] = stream

    def pooled_stream(self, device=None, priority=0):
        index = self.index(device)
        self.call(index)
        return self._stream((index, priority, next(self._handed_out[priority])))

    def _stream(self, key):
        return self.streams.get(key) or self.streams.setdefault(key, Stream(self, key[0]))

    def is_capturing(self):
        if self.current_device() not in self.contexts:
            return False
        self.call(self.current_device())
        return self.current_stream().is_capturing

    def exchange_capture_mode(self, mode):
        before, self.thread.capture_mode = self.thread.capture_mode, mode
        return before


class Stream:
    """It waits for no other stream unless it is told to."""

    def __init__(self, runtime, index):
        self.runtime, self.device_index, self.device = runtime, index, torch.device("cuda", index)
        self.end = Point()
        self.query = self._native_query()

    @property
    def is_capturing(self):
        graph = self.runtime.graph
        return graph is not None and graph.stream is self

    def here(self):
        return self.end.after(Point(now()))

    def launch(self, seconds):
        self.runtime.call(self.device_index)
        if self.is_capturing:
            self.runtime.graph.kernels.append(lambda: self.runtime.current_stream().launch(seconds))
        else:
            here = self.here()
            self.end = Point(here.ns + round(seconds * 1e9), here.gate)

    def wait_event(self, event):
        self.end = self.end.after(event.point)

    def wait_stream(self, other):
        self.end = self.end.after(other.end)

    def _native_query(self):
        """Give a query that runs no Python while nothing is amiss, and so keeps the GIL as torch's does."""
        times = map(methodcaller("now_ns"), map(attrgetter("current"), repeat(clock)))
        plainly = partial(next, map(ge, times, map(attrgetter("end.ns"), repeat(self))))
        troubles = map(attrgetter("runtime.graph", "runtime._failed", "end.gate"), repeat(self))
        queries = map((plainly, self._checked_query).__getitem__, map(any, troubles))
        return partial(next, map(methodcaller("__call__"), queries))

    def _checked_query(self):
        self.runtime.unsafe_call(self.device_index)
        return self.end.is_reached

    def synchronize(self):
        if self.is_capturing:
            self.runtime.graph.ruin()
        if self.runtime.sync_debug_mode:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.runtime.block_until(self.end, self.device_index)


class Event:
    def __init__(self, runtime, enable_timing=False):
        runtime.events_made += 1
        self.runtime, self.is_timed = runtime, enable_timing
        self.point, self.device_index, self.captured_by = Point(), None, None

    def record(self, stream=None):
        stream = stream or self.runtime.current_stream()
        self.runtime.call(stream.device_index)
        if self.device_index not in (None, stream.device_index):
            raise RuntimeError("Event device does not match recording stream's device")
        self.runtime.events_recorded += 1
        self.point, self.device_index = stream.here(), stream.device_index
        self.captured_by = self.runtime.graph if stream.is_capturing else None

    def query(self):
        self.runtime.unsafe_call()
        if self.captured_by is not None:
            self.captured_by.ruin()
        return self.point.is_reached

    def synchronize(self):
        self.query()
        self.runtime.block_until(self.point)

    def elapsed_time(self, later):
        if not (self.is_timed and later.is_timed and self.device_index == later.device_index):
            raise ValueError("Both events must be timed, and on one device")
        if not (self.query() and later.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        milliseconds = (later.point.ns - self.point.ns) * DRIFT / 1e6
        return struct.unpack("f", struct.pack("f", milliseconds))[0]


class Graph:
    def __init__(self, runtime):
        self.runtime, self.kernels, self.is_ruined = runtime, [], False

    def capture_begin(self):
        """Only so that it can be patched, as torch's can."""

    @contextmanager
    def capture(self, stream=None, capture_error_mode="global"):
        runtime = self.runtime
        runtime.synchronize()
        self.stream, self.thread = stream or runtime.pooled_stream(), threading.get_ident()
        self.mode = ("global", "thread_local", "relaxed").index(capture_error_mode)
        with torch.cuda.stream(self.stream):
            self.capture_begin()
            runtime.graph = self
            try:
                yield
            finally:
                runtime.graph = None
        if self.is_ruined:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )

    def ruin(self):
        self.is_ruined = True
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")

    def replay(self):
        with torch.no_grad():
            for kernel in self.kernels:
                kernel()
