"""Looks at the stacks of this process's threads for a short while. It installs no trace function and no
signal handler, so debuggers, coverage and Dynamo never meet it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Generator
from itertools import chain
from operator import sub
from typing import Any, NamedTuple

from ..recording.owners import CodeLocation
from .collector import CollectorWatch
from .frames import LazyAction, call, keep, run_at_once
from .thread_probe import clock_of, read_start

# A thread that wants the GIL asks for it only after the switch interval, 5 ms by default. By then a Python
# loop has ended, and the look would land on the next line that gives the GIL up, such as a sleep.
SWITCH_SECONDS = 5e-5
# Each release of the GIL starts that wait anew, so a look still favours the longer gaps between a GPU's
# launches. With less than this, the job's thread would ask for the GIL back in the middle of most looks.
PROMPT_SWITCH_SECONDS = 1e-5
# The switch interval during a look. A job that asked for the GIL back before this was set still gets it, and
# then runs Python unseen for as long. So it only just covers a look's usual work.
_TURN_SECONDS = 0.0005
_SHORTEST_PAUSE = 1e-4  # so that the job gets going again between two looks
_LATE_NS, _CROWDED = 1_000_000, 0.2
_KEPT_GIL_NS = 10_000_000  # a look is seldom this late for want of a core
_HAND_OVER_NS = 50_000  # for the job to give up the GIL, and to wake once it is free again
LEAST_DELAY_NS = 200_000  # even a job that goes on through a look may have needed our core
_CORE_FIELD = 36  # in a thread's `stat`, after its name
_own_intervals: list[float] = []  # the job's, while a burst has replaced it


def _restore_switch_interval() -> None:
    with contextlib.suppress(IndexError):
        interval, present = _own_intervals.pop(), sys.getswitchinterval()
        is_ours = present <= SWITCH_SECONDS * 1.01 or math.isclose(present, _TURN_SECONDS, rel_tol=0.01)
        if is_ours:  # or else the job has set another
            sys.setswitchinterval(interval + 1e-9)  # it is cut off to whole microseconds


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_switch_interval)


class Look(NamedTuple):
    """One look at the job: what was seen, and the time that it stands for."""

    seen: Any
    elapsed_ns: int  # since the last look
    # The nanoseconds that it stands for in the watched thread. The collector's come apart, under its name.
    parts: list[tuple[CodeLocation | None, int]]
    delay_ns: int  # how long the look before, with all the work on it, held the job up


class Alarm:
    """A sleep that another thread can cut short. Unlike an `Event`'s, it runs no Python code as it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def sleep_until(self, ns: int, was_rung: list[bool]) -> LazyAction:
        """Give an action that sleeps until then, however long after this call it begins."""
        left = map(sub, [ns / 1e9], call(time.perf_counter))
        return map(was_rung.append, map(self._lock.acquire, [True], map(max, [_SHORTEST_PAUSE], left)))

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is ringing already
            self._lock.release()


def looks(
    see: Callable[[LazyAction, int], Any],
    native_id: int,
    next_interval: Callable[[], float | None],
    alarm: Alarm,
    switch_seconds: Callable[[], float] = lambda: SWITCH_SECONDS,
) -> Generator[Look, None, None]:
    """Looks at the thread `native_id` until `next_interval` gives None.

    `see` is given the sleep before each look, and the time at which that should end. It runs the sleep at
    once with the actions that do the looking.
    The moments of the looks are drawn with no regard to the job. A call that keeps the GIL delays a look
    until it returns, and that look stands for all the moments that passed meanwhile. `switch_seconds`
    gives the switch interval for the next look, which is never made longer than the job's own.
    """
    jitter = random.Random()  # against falling in step with the job; the global generator is the job's
    collector, scale = CollectorWatch(time.perf_counter_ns), _Scale(native_id)
    own_interval = sys.getswitchinterval()
    lowers = own_interval > SWITCH_SECONDS * 1.01
    turn, delay = _Turn(own_interval if lowers else None), _Delay(native_id)
    try:
        if lowers:
            _own_intervals.append(own_interval)
        due, gap = time.perf_counter_ns(), 0
        while (interval := next_interval()) is not None:
            scale.step_aside()
            gap = gap or _gap(interval, jitter)
            if (now := time.perf_counter_ns()) > due + gap + _LATE_NS:
                # The job took the GIL back from the last look. This one must not come just as it let go,
                # nor stand for the time in which none could come.
                due = now
                scale.start_anew()
            was_rung: list[bool] = []
            times: list[int] = []
            sleep = chain(
                delay.read(), alarm.sleep_until(due + gap, was_rung), keep(times, time.perf_counter_ns)
            )
            switch = min(switch_seconds(), own_interval) if lowers else SWITCH_SECONDS
            seen = see(chain(turn.end(switch), sleep, turn.begin(), delay.read()), due + gap)
            woke, delay_ns = times[0], delay.take()
            if was_rung[0]:
                due, gap = woke, 0
                continue
            last, late = due, woke - due - gap
            due, gap = due + gap, _gap(interval, jitter)
            while due + gap <= woke:
                due, gap = due + gap, max(_gap(interval, jitter), (woke - due) // 100)
            parts: list[tuple[CodeLocation | None, int]] = [
                (span.what, span.end_ns - span.start_ns)
                for span in collector.take()
                if isinstance(span.what, CodeLocation)
            ]
            weight = scale.weigh(last, due, sum([ns for _, ns in parts]), late)
            yield Look(seen, due - last, [*parts, (None, weight)], delay_ns)
    finally:
        run_at_once(turn.end())
        collector.close()
        scale.close()
        if lowers:
            _restore_switch_interval()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _gap(interval: float, jitter: random.Random) -> int:
    return round(interval * (0.5 + jitter.random()) * 1e9)


class _Turn:
    """Keeps the GIL from a look until the next sleep, by a longer switch interval for that moment.

    Each hand-over of the GIL can cost the job its core, so one for each look must do.
    """

    def __init__(self, to_lower: float | None) -> None:
        """`to_lower` is the job's interval, if the first `end` is to replace it."""
        self._replaced = [] if to_lower is None else [to_lower]
        self._chosen = to_lower or SWITCH_SECONDS

    def begin(self) -> LazyAction:
        return chain(keep(self._replaced, sys.getswitchinterval), call(sys.setswitchinterval, _TURN_SECONDS))

    def end(self, switch_seconds: float = SWITCH_SECONDS) -> LazyAction:
        """Give an action that puts the interval back, or changes it if another is wanted from now on."""
        if not self._replaced:
            return iter(())
        interval = self._replaced.pop()
        if abs(interval - self._chosen) < 5e-7:  # or else the job has set one since
            interval = self._chosen = switch_seconds
        return call(sys.setswitchinterval, interval + 1e-9)


class _Delay:
    """Times how long the watched thread stands still while the sampler is awake."""

    def __init__(self, native_id: int) -> None:
        self._clock = clock_of(native_id)
        self._readings: list[int] = []  # as the sampler woke, and as it fell asleep

    def read(self) -> LazyAction:
        """Give an action that notes the time, and the thread's processor time or else 0."""
        worked = (int,) if self._clock is None else (time.clock_gettime_ns, self._clock)
        return chain(keep(self._readings, time.perf_counter_ns), keep(self._readings, *worked))

    def take(self) -> int:
        """Give the delay between the last two sleeps."""
        earlier, self._readings[:] = self._readings[:-2], self._readings[-2:]
        if len(earlier) < 4:
            return LEAST_DELAY_NS
        woke, worked_before, slept, worked = earlier
        return max(LEAST_DELAY_NS, slept - woke - (worked - worked_before) + _HAND_OVER_NS)


class _Scale:
    """Weighs each look by the time that it stands for.

    On a host with no idle core, the sampler tends to get its turn just when the watched thread goes to sleep.
    Linux tells how long that thread has wanted a core. So once looks come late, that time is kept for the
    looks that find it running, and the rest for those that find it asleep.
    """

    def __init__(self, native_id: int) -> None:
        self._files: list[int] = []
        self._lateness = 0.0  # the recent share of late looks
        self._busy_ns: int | None = None  # how long it had wanted a core when the last look was due
        self._owed = [0, 0]  # to the next look that finds it asleep, and running
        with contextlib.suppress(OSError):
            for name in ("stat", "schedstat"):
                self._files.append(os.open(f"/proc/self/task/{native_id}/{name}", os.O_RDONLY))
        self._cores = os.sched_getaffinity(0) if self._files else set()
        self._avoided = -1

    def step_aside(self) -> None:
        """Keep the sampler off the watched thread's core.

        Linux tends to wake the sampler on the watched thread's core, to wait there until that sleeps.
        """
        with contextlib.suppress(OSError, ValueError, IndexError):
            core = int(read_start(self._files[0]).rpartition(b")")[2].split()[_CORE_FIELD])
            if core != self._avoided and (others := self._cores - {core}):
                self._avoided = core
                # Of this thread alone. Unlike `os`, ctypes gives up the GIL while we wait for the new core.
                mask = sum(1 << other for other in others).to_bytes(max(others) // 64 * 8 + 8, "little")
                _libc().sched_setaffinity(0, len(mask), mask)

    def start_anew(self) -> None:
        self._busy_ns = None

    def weigh(self, last: int, due: int, collecting: int, late: int) -> int:
        """Give the time that a look stands for. `last` and `due` are when two looks were due."""
        self._lateness += ((late > _LATE_NS) - self._lateness) / 32
        before, self._busy_ns, is_running = self._busy_ns, None, True
        if self._lateness > _CROWDED and len(self._files) == 2:
            with contextlib.suppress(OSError, ValueError):
                # Without the GIL, so that a thread which waits only for that shows as running.
                state = os.pread(self._files[0], 128, 0).rpartition(b")")[2]
                is_running = state.startswith(b" R")
                if busy := sum(map(int, read_start(self._files[1]).split()[:2])):
                    # Or else a call that keeps the GIL would get the time by which it made the look late.
                    self._busy_ns = busy - (time.perf_counter_ns() - due)
        if before is None or self._busy_ns is None:
            return max(0, due - last - collecting)
        self._owed[0] += due - last - (self._busy_ns - before)
        self._owed[1] += self._busy_ns - before - collecting
        is_running |= late > _KEPT_GIL_NS
        weight = max(0, self._owed[is_running])
        self._owed[is_running] -= weight
        return weight

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
