"""Tells whether the training thread is in Python, in an operator, or asleep, without a profiler.

A look keeps the GIL for a moment, and watches. A thread that is running Python, or an operator of a few
microseconds, stops at once to wait for the GIL. One that is in a long operator goes on using its core.
Linux tells both: a thread's processor time, and the system call that it is blocked in.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
import time
from itertools import chain, cycle, islice, repeat, starmap, takewhile
from operator import itemgetter, sub
from typing import Literal, NamedTuple

from .frames import LazyAction, keep

LONG_OPERATOR_NS = 150_000
# A look first watches without sleeping, since on a crowded host it would wake late, and it has the GIL.
_WATCH_NS = 200_000
# A thread that has not moved by then may need our core, so the look sleeps after all.
_NAP_MICROSECONDS = (80, 160, 320)
_FUTEX_CALLS = {"x86_64": b"202", "aarch64": b"98", "ppc64le": b"221"}
_TIMEOUT_FIELD = 4
_SET_TIMER_SLACK = 29  # for prctl

# "waiting": for a lock with a time limit, as the GIL is. "joining": for other threads, with no limit.
ThreadActivity = Literal["running", "waiting", "joining", "asleep", "starved"]


class ThreadReading(NamedTuple):
    """What a thread was doing at one look, and the processor time that it used meanwhile."""

    activity: ThreadActivity
    worked_ns: int  # how long it went on without the GIL


@functools.cache
def _c_library() -> ctypes.PyDLL:
    """Load the C library so that its calls keep the GIL, unlike those of `os` and `time`."""
    library = ctypes.PyDLL(None)
    library.pread.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
    return library


def clock_of(native_id: int) -> int | None:
    """Give the clock of a thread's processor time, or None where there is none."""
    if sys.platform != "linux":
        return None
    clock = (~native_id << 3) | 6  # the kernel's name for it, which needs no live pthread
    try:
        time.clock_gettime_ns(clock)
    except OSError:
        return None
    return clock


def count_sleeps() -> int:
    """Count the times that the calling thread has gone to sleep."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def read_start(file: int) -> bytes:
    """The first kilobyte of an open file in /proc, read without giving up the GIL. Empty after an error."""
    text = ctypes.create_string_buffer(1024)
    _c_library().pread(file, text, len(text) - 1, 0)
    return text.value


class ThreadProbe:
    """Watches one thread from the thread that opened it."""

    def __init__(self, file: int, clock: int) -> None:
        self._file, self._clock = file, clock
        self._text = ctypes.create_string_buffer(256)
        self._times: list[int] = []
        library = _c_library()
        self._nap, self._read = library.usleep, library.pread
        library.prctl(_SET_TIMER_SLACK, 1000, 0, 0, 0)  # of this thread alone, whose naps are that short

    @classmethod
    def open(cls, native_id: int, resources: contextlib.ExitStack) -> ThreadProbe | None:
        """Open a probe on a thread, or give None where the system does not tell what a thread is doing."""
        if (clock := clock_of(native_id)) is None or platform.machine() not in _FUTEX_CALLS:
            return None
        try:
            file = os.open(f"/proc/self/task/{native_id}/syscall", os.O_RDONLY)
            resources.callback(os.close, file)
            os.pread(file, 1, 0)
        except OSError:
            return None
        return cls(file, clock)

    def actions(self) -> tuple[LazyAction, LazyAction]:
        """Give one action for the start of a look, and one for its end, by when no frame may be held."""
        times = self._times = []
        clock = starmap(time.clock_gettime_ns, repeat((self._clock,)))
        worked = map(sub, clock, cycle(islice(times, 1)))
        reads = starmap(self._read, repeat((self._file, self._text, len(self._text) - 1, 0)))
        span: list[int] = []
        now = starmap(time.perf_counter_ns, repeat(()))
        spins = takewhile(_WATCH_NS.__gt__, map(sub, now, cycle(islice(span, 1))))
        pauses = chain(spins, map(self._nap, _NAP_MICROSECONDS))
        polls = zip(pauses, reads, map(itemgetter(0), repeat(self._text)))  # noqa: B905
        still_running = takewhile(b"r".__eq__, map(itemgetter(2), polls))
        watching = zip(still_running, takewhile(LONG_OPERATOR_NS.__gt__, worked))  # noqa: B905
        start, end = (keep(times, time.clock_gettime_ns, self._clock) for _ in range(2))
        return start, chain(keep(span, time.perf_counter_ns), watching, end)

    def reading(self) -> ThreadReading:
        """What the latest actions saw."""
        worked = self._times[1] - self._times[0]
        fields = self._text.value.partition(b"\n")[0].split()
        if not fields or fields[0] in (b"running", b"-1"):
            return ThreadReading("running" if worked >= LONG_OPERATOR_NS else "starved", worked)
        if fields[0] != _FUTEX_CALLS[platform.machine()]:
            return ThreadReading("asleep", worked)
        return ThreadReading("joining" if fields[_TIMEOUT_FIELD] == b"0x0" else "waiting", worked)
