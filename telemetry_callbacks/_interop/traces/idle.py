"""Charges a device's idle time to what the host was doing meanwhile."""

from __future__ import annotations

import functools
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .frames import Function, running_functions
from .spans import Spans, Window, innermost, outermost, union
from .trace import HostThread, Trace, TracedDevice

INPUT, SYNC, OPERATOR, PYTHON, QUEUED, UNKNOWN = "input", "sync", "operator", "python", "queued", "unknown"
HOST_KINDS = (INPUT, SYNC, OPERATOR, PYTHON)

_FETCH = re.compile(r"enumerate\(Data(Loader|Pipe)\)|.*_dataloader_next$")
# An "async" copy to or from pageable memory waits for the queue too.
_SYNC = re.compile(r"(cu|cuda|hip)(\w*Synchronize|Memcpy|Free$)")
_JAX_SYNC = re.compile(r".*(block_until_ready|BlockHostUntilReady|\b_value$|np\.asarray\(jax\.Array\))")


class Activity(NamedTuple):
    """What the host was doing. `name` is an operator's or an annotation's, or empty."""

    kind: str
    name: str = ""


class IdleSpan(NamedTuple):
    start: float
    end: float
    activity: Activity
    function: Function | None


_IN_PYTHON, _WAS_QUEUED, _NOT_KNOWN = Activity(PYTHON), Activity(QUEUED), Activity(UNKNOWN)


class ThreadActivity:
    """What one thread did at each instant. Each view is made when it is first needed."""

    def __init__(self, thread: HostThread, window: Window) -> None:
        self._thread, self._window = thread, window

    @functools.cached_property
    def calls(self) -> Spans[Activity]:
        """The outermost waits for input, operators and calls of the driver."""
        thread = self._thread
        calls: Spans[str] = Spans()
        calls.extend(thread.operators)
        calls.extend(thread.runtime_calls)
        fetches = set(filter(_FETCH.match, {*thread.annotations.labels, *thread.operators.labels}))
        calls.extend(Spans(span for span in thread.annotations if span[2] in fetches))
        known = {name: Activity(INPUT if name in fetches else OPERATOR, name) for name in set(calls.labels)}
        return Spans((start, end, known[name]) for start, end, name in outermost(calls.in_order()))

    @functools.cached_property
    def annotations(self) -> Spans[str]:
        return Spans(innermost(self._thread.annotations.in_order()))

    @functools.cached_property
    def functions(self) -> Spans[Function]:
        return running_functions(self._thread.frames, self._window)

    def syncs(self, is_jax: bool) -> Iterator[tuple[float, float, Activity]]:
        """The calls that may wait for the device, each named after the operator that made it."""
        thread = self._thread
        places = [(thread.runtime_calls, _SYNC)]
        if is_jax:
            places += [(thread.operators, _JAX_SYNC), (thread.frames, _JAX_SYNC)]
        for spans, pattern in places:
            names = {name for name in set(spans.labels) if pattern.match(name[:200])}
            for start, end, name in spans if names else ():
                if name in names:
                    index = self.calls.index_at((start + end) / 2)
                    caller = name.rpartition(" ")[2] if index is None else self.calls.labels[index].name
                    yield start, end, Activity(SYNC, caller)


class HostActivity:
    """What the host did while any of a trace's devices was idle."""

    def __init__(self, trace: Trace, window: Window) -> None:
        self.threads = {name: ThreadActivity(thread, window) for name, thread in trace.threads.items()}
        self.main = None if trace.main_thread is None else self.threads[trace.main_thread]
        syncs = Spans(sync for thread in self.threads.values() for sync in thread.syncs(trace.is_jax))
        self._syncs = outermost(syncs.in_order())

    def idle_spans(self, device: TracedDevice, windows: Sequence[Window]) -> Iterator[IdleSpan]:
        """Every instant of `windows` in which the device has no work, once and in order."""
        work = device.work
        busy = union(zip(work.starts, work.ends, range(len(work)), strict=True))
        queued_since = _earliest_launch_from(device)
        for window_start, window_end in windows:
            for index in range(
                bisect_right(busy.starts, window_start), bisect_left(busy.ends, window_end) + 1
            ):
                drained = busy.ends[index - 1] if index else -math.inf
                start, end = max(drained, window_start), window_end
                launched_at, launcher = math.inf, None
                if index < len(busy):
                    end, following = min(end, busy.starts[index]), busy.labels[index]
                    launched_at, launcher = queued_since[following], device.launched_by[following]
                if start < end:
                    yield from self._gap(start, end, drained, launched_at, launcher)

    def _gap(
        self, start: float, end: float, drained: float, launched_at: float, launcher: str | None
    ) -> Iterator[IdleSpan]:
        host_end = max(start, min(end, launched_at))
        if host_end > start:
            sync, lead = self._sync_at(drained)
            for span in self._host_spans(start, host_end, launcher):
                # Without the sync, the host would have been ahead by the time that it waited there.
                covered = min(span.end, drained + lead)
                if sync is not None and span.activity.kind != INPUT and covered > span.start:
                    yield span._replace(end=covered, activity=sync)
                    span = span._replace(start=covered)
                if span.end > span.start:
                    yield span
        if end > host_end:
            yield IdleSpan(host_end, end, _WAS_QUEUED, None)

    def _sync_at(self, drained: float) -> tuple[Activity | None, float]:
        index = self._syncs.index_at(drained)
        return (
            (None, 0.0) if index is None else (self._syncs.labels[index], drained - self._syncs.starts[index])
        )

    def _host_spans(self, start: float, end: float, launcher: str | None) -> Iterator[IdleSpan]:
        """Follow the thread that launches the next work while it is in a call, and else the main thread."""
        main = self.main
        if main is None:
            yield IdleSpan(start, end, _NOT_KNOWN, None)
        elif launcher is None or self.threads[launcher] is main:
            yield from _spans_of(main, start, end)
        else:
            other = self.threads[launcher]
            for since, until, call in other.calls.pieces(start, end):
                if call is None:
                    yield from _spans_of(main, since, until)
                    continue
                for first, last, function in other.functions.pieces(since, until):
                    pieces = [(first, last, function)] if function else main.functions.pieces(first, last)
                    yield from (IdleSpan(begin, stop, call, caller) for begin, stop, caller in pieces)


def _spans_of(thread: ThreadActivity, start: float, end: float) -> Iterator[IdleSpan]:
    for since, until, function in thread.functions.pieces(start, end):
        for first, last, call in thread.calls.pieces(since, until):
            if call is not None:
                yield IdleSpan(first, last, call, function)
                continue
            for begin, stop, annotation in thread.annotations.pieces(first, last):
                yield IdleSpan(
                    begin, stop, Activity(PYTHON, annotation) if annotation else _IN_PYTHON, function
                )


def _earliest_launch_from(device: TracedDevice) -> Sequence[float]:
    """For each piece of work, since when the host can no longer have been holding it up.

    Work with no launch in the trace was queued before the next piece that has one, if it runs before it.
    """
    times = device.launched_at[:]
    earliest = math.inf
    for index in reversed(range(len(times))):
        if math.isnan(times[index]):
            times[index] = earliest
        else:
            earliest = times[index]
    return times
