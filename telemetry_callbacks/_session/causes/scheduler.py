"""Runs all bursts of sampling on one thread, keeps them apart from traces, and counts what they cost."""

from __future__ import annotations

import abc
import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from ..._core.guard import Guard
from ..recording.events import State
from ..recording.owners import CodeLocation
from ..recording.timeline import Timeline
from .frames import LazyAction, Stack, StackReading, has_gil, keep, run_at_once
from .sampler import LEAST_DELAY_NS, SWITCH_SECONDS, Alarm, Look, looks

_STOP_SECONDS = 0.2
_FIRST_REST, _LONGEST_REST = 40.0, 900.0
BUDGET = 0.0003  # of the job's time, for the bursts that no problem has called for
# In any stretch of time, looks delay the job by this much at most, and that share of the stretch. A slowdown
# is a second and 4%, so no burst can be the cause of one.
ALLOWANCE_NS, _STEADY_SHARE = 500_000_000, 0.01
_RECENT_LOOKS = 8


def rest_after(bursts: int) -> float:
    """The seconds from the end of a kind's latest burst to the start of its next."""
    return min(_FIRST_REST * 2.0 ** min(bursts - 1, 10), _LONGEST_REST)


class Moment(NamedTuple):
    """What the job was doing at one look."""

    now_ns: int
    step: int
    state: State
    part: str | None  # of the step, such as a rollout, which has a timer and a finding of its own
    hook: CodeLocation | None  # another callback's, which is timed already
    stacks: dict[int, Stack]
    threads: list[int]  # all that had frames


class Burst(abc.ABC):
    """A series of looks with one purpose. Its methods run on the scheduler's thread."""

    def __init__(self, interval: float) -> None:
        self.interval = interval  # the seconds that it wants between two looks
        self.most_share = 1.0  # of the job's time that its looks may take; where they are slow, it gets fewer
        self.switch_seconds = SWITCH_SECONDS  # how long its looks may wait before they ask for the GIL
        self.has_started = self.is_over = False
        self.ended_ns: int | None = None  # from then on, another thread may read its results

    @abc.abstractmethod
    def open(self, resources: contextlib.ExitStack) -> None:
        """Prepare for looking, before the first look and again after a pause.

        `resources` is closed after the last look.
        """

    @abc.abstractmethod
    def other_threads(self) -> Iterable[int]:
        """Give the threads whose stacks it needs beside the training thread's."""

    def actions(self, interval: float, due_ns: int) -> tuple[list[LazyAction], list[LazyAction]]:
        """Give what the look at `due_ns` does before and after it reads stacks.

        Looks come each `interval` seconds.
        """
        return [], []

    @abc.abstractmethod
    def keep(self, look: Look) -> None:
        """Takes a look, whose `seen` is a `Moment`. It sets `is_over` once it has had enough."""


class BurstScheduler:
    """Runs bursts of sampling on one thread, and counts their cost.

    Bursts that overlap share their looks. Any thread may call its public methods.
    """

    def __init__(self, timeline: Timeline, may_sample: bool, guard: Guard) -> None:
        self.may_sample = may_sample and has_gil()
        self.cost_ns = 0  # an upper estimate of the time that looks have taken from the job
        self._timeline, self._guard = timeline, guard
        self._began = time.monotonic()
        self._waiting: deque[Burst] = deque()
        self._is_paused = self._is_closed = False
        self._alarm = Alarm()
        self._threads: list[threading.Thread] = []
        self._turn = threading.Lock()  # held by the one thread that samples, which owns the rest
        self._running: dict[Burst, contextlib.ExitStack] = {}
        self._interval = 0.0
        self._look_ns = LEAST_DELAY_NS  # the mean delay from a recent look
        self._debt_ns = self._debt_at_ns = 0  # the delay beyond the steady share, as of then

    @property
    def is_within_budget(self) -> bool:
        """Whether the job can afford a burst that no problem has called for."""
        return self.cost_ns <= BUDGET * (time.monotonic() - self._began) * 1e9

    def start(self, burst: Burst) -> None:
        """Start a burst. A second call for the same one does nothing."""
        if not burst.has_started and not burst.is_over:
            burst.has_started = True
            self._waiting.append(burst)
            self._start_thread()

    def cancel(self, burst: Burst) -> None:
        burst.is_over = True
        self._alarm.ring()

    def pause(self) -> None:
        """Takes no look until `resume`, as while a profiler runs. Bursts go on afterwards."""
        self._is_paused = True
        self._alarm.ring()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def resume(self) -> None:
        self._is_paused = False
        if self._waiting or self._running:
            self._start_thread()

    def close(self) -> None:
        self._is_closed = True
        self.pause()

    def _start_thread(self) -> None:
        """Start a sampling thread.

        If one is sampling already, that takes the new burst, and this one only waits for it to end.
        """
        if not self._is_paused and not self._is_closed:
            with self._guard.outside("Starting a burst"):
                thread = threading.Thread(target=self._run, name="telemetry-burst", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            self._alarm.ring()

    # On the sampling thread

    def _run(self) -> None:
        with self._turn, self._guard("Sampling"):
            native_id = self._timeline.native_id
            moments = looks(self._see, native_id, self._next_interval, self._alarm, self._switch_seconds)
            try:
                with contextlib.closing(moments):
                    self._hand_out(moments)
            finally:
                for burst in list(self._running):
                    burst.is_over |= not self._is_paused  # after a fault
                    self._put_away(burst)

    def _hand_out(self, moments: Iterable[Look]) -> None:
        for look in moments:
            for burst in self._running:
                if not burst.is_over:
                    burst.keep(look)
            self._count_delay(look.delay_ns)

    def _count_delay(self, ns: int) -> None:
        now = time.monotonic_ns()
        self.cost_ns += ns
        self._look_ns += (ns - self._look_ns) // _RECENT_LOOKS
        repaid = round(_STEADY_SHARE * (now - self._debt_at_ns))
        self._debt_ns, self._debt_at_ns = max(0, self._debt_ns - repaid) + ns, now

    def _switch_seconds(self) -> float:
        return min(burst.switch_seconds for burst in self._running)

    def _next_interval(self) -> float | None:
        if self._is_paused or self._is_closed:
            return None
        for burst in [burst for burst in self._running if burst.is_over]:
            self._put_away(burst)
        while self._waiting:
            burst = self._waiting.popleft()
            resources = self._running[burst] = contextlib.ExitStack()
            burst.open(resources)
        share = _STEADY_SHARE if self._debt_ns > ALLOWANCE_NS else 1.0
        self._interval = min(
            [max(each.interval, self._look_ns / 1e9 / min(share, each.most_share)) for each in self._running],
            default=0.0,
        )
        return self._interval or None

    def _put_away(self, burst: Burst) -> None:
        try:
            self._running[burst].close()
        finally:
            if burst.is_over or self._is_closed:
                burst.ended_ns = self._timeline.now_ns()
            else:
                self._waiting.append(burst)
            del self._running[burst]

    def _see(self, sleep: LazyAction, due_ns: int) -> Moment:
        timeline, threads = self._timeline, {self._timeline.thread}
        before: list[LazyAction] = []
        after: list[LazyAction] = []
        for burst in self._running:
            threads.update(burst.other_threads())
            first, last = burst.actions(self._interval, due_ns)
            before += first
            after += last
        reading = StackReading(threads - {threading.get_ident()})
        place: list[Any] = []
        actions = chain(
            sleep,
            *before,
            keep(place, timeline.now_ns),
            keep(place, getattr, timeline, "step"),
            keep(place, getattr, timeline, "part"),
            keep(place, timeline.hooks.copy),
            keep(place, itemgetter(-1), timeline.stack),
            map(place.append, map(itemgetter(0), map(itemgetter(-1), [timeline.stack]))),
            reading.action,
            *after,
        )
        try:
            run_at_once(actions)
        except RuntimeError:  # from a question to a device, which comes once the frames are dropped
            run_at_once(actions)
        now, step, part, hooks, level, state = place
        # A phase inside a hook, such as a save, is not the hook's time.
        hook = hooks[-1][0] if hooks and hooks[-1][1] is level else None
        return Moment(now, step, state, part, hook, reading.stacks, reading.threads)
