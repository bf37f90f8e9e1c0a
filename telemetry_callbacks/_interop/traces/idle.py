"""Charges a device's idle time to what the host was doing meanwhile."""

from __future__ import annotations

import functools
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .frames import Function, running_functions
from .spans import Cover, Spans, TraceWindow, innermost, outermost, union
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


IdleSpan = tuple[float, float, Activity, Function | None]

_IN_PYTHON, _WAS_QUEUED, _NOT_KNOWN = Activity(PYTHON), Activity(QUEUED), Activity(UNKNOWN)


class ThreadViews:
    """What one thread did at each instant. Each view is made when it is first needed."""

    def __init__(self, thread: HostThread, window: TraceWindow) -> None:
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
        outer = outermost(calls.in_order())
        return Spans(zip(outer.starts, outer.ends, map(known.__getitem__, outer.labels), strict=True))

    @functools.cached_property
    def functions(self) -> Spans[Function]:
        return running_functions(self._thread.frames, self._window)

    def spans(self, start: float, end: float) -> list[IdleSpan]:
        """Cut the time from `start` to `end` wherever the call, the annotation or the function changes."""
        (call_ends, calls), (note_ends, notes), (function_ends, functions) = self._covers
        call, note = bisect_right(call_ends, start), bisect_right(note_ends, start)
        function = bisect_right(function_ends, start)
        spans: list[IdleSpan] = []
        while True:
            stop = min(call_ends[call], note_ends[note], function_ends[function], end)
            spans.append((start, stop, calls[call] or notes[note] or _IN_PYTHON, functions[function]))
            if stop == end:
                return spans
            start = stop
            while call_ends[call] <= start:
                call += 1
            while note_ends[note] <= start:
                note += 1
            while function_ends[function] <= start:
                function += 1

    @functools.cached_property
    def _covers(self) -> tuple[Cover[Activity], Cover[Activity], Cover[Function]]:
        annotations = innermost(self._thread.annotations.in_order())
        in_python = Spans((start, end, Activity(PYTHON, name)) for start, end, name in annotations)
        return self.calls.cover(), in_python.cover(), self.functions.cover()

    def syncs(self, is_jax: bool) -> Iterator[tuple[float, float, Activity]]:
        """The calls that may wait for the device, each named after the operator that made it."""
        thread = self._thread
        places = [(thread.runtime_calls, _SYNC)]
        if is_jax:
            places += [(thread.operators, _JAX_SYNC), (thread.frames, _JAX_SYNC)]
        for spans, pattern in places:
            names = {name for name in set(spans.labels) if pattern.match(name[:200])}
            for start, end, name in spans.where(map(names.__contains__, spans.labels)) if names else ():
                index = self.calls.index_at((start + end) / 2)
                caller = name.rpartition(" ")[2] if index is None else self.calls.labels[index].name
                yield start, end, Activity(SYNC, caller)


class HostActivity:
    """What the host did while any of a trace's devices was idle."""

    def __init__(self, trace: Trace, window: TraceWindow) -> None:
        self.threads = {name: ThreadViews(thread, window) for name, thread in trace.threads.items()}
        self.main = None if trace.main_thread is None else self.threads[trace.main_thread]
        syncs = Spans(sync for thread in self.threads.values() for sync in thread.syncs(trace.is_jax))
        self._syncs = outermost(syncs.in_order())

    def idle_spans(self, device: TracedDevice, windows: Sequence[TraceWindow]) -> Iterator[IdleSpan]:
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
                host_end = min(end, launched_at)
                if start < host_end:
                    spans = self._host_spans(start, host_end, launcher)
                    sync = self._syncs.index_at(drained)
                    yield from spans if sync is None else self._after_sync(spans, sync, drained)
                    start = host_end
                if start < end:
                    yield start, end, _WAS_QUEUED, None

    def _after_sync(self, spans: list[IdleSpan], sync: int, drained: float) -> Iterator[IdleSpan]:
        """Charge the first of an idle stretch to the sync that emptied the device's queue.

        Without the sync, the host would have been ahead by the time that it waited there.
        """
        until = drained + (drained - self._syncs.starts[sync])
        for start, end, activity, function in spans:
            if activity.kind != INPUT and start < until:
                yield start, min(end, until), self._syncs.labels[sync], function
                start = until
            if start < end:
                yield start, end, activity, function

    def _host_spans(self, start: float, end: float, launcher: str | None) -> list[IdleSpan]:
        """Follow the thread that launches the next work while it is in a call, and else the main thread."""
        main = self.main
        if main is None:
            return [(start, end, _NOT_KNOWN, None)]
        if launcher is None or self.threads[launcher] is main:
            return main.spans(start, end)
        spans = []
        for since, until, call, function in self.threads[launcher].spans(start, end):
            for first, last, activity, caller in main.spans(since, until):
                is_in_call = call.kind == OPERATOR
                spans.append(
                    (first, last, call, function or caller) if is_in_call else (first, last, activity, caller)
                )
        return spans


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
