"""Sums of intervals whose ends a device may not have reached yet."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from ..._core.clock import Marker
from ..._core.guard import Guard

_SETTLE_EVERY = 32
# A device this far behind has hung. Older intervals then count as the host saw them.
_MAX_PENDING = 8192


class TimerSpan(NamedTuple):
    """One run of a timer, from start to stop.

    Each end is the later of the host's time and the device's, as if the device had been synced.
    """

    start_ns: int
    start_marker: Marker | None
    stop_ns: int
    stop_marker: Marker | None

    def ready(self) -> bool:
        return all(m is None or m.reached_ns() is not None for m in (self.stop_marker, self.start_marker))

    def wait(self) -> None:
        for marker in (self.stop_marker, self.start_marker):
            if marker is not None and marker.reached_ns() is None:
                marker.wait()

    def ns(self) -> int:
        return max(0, _later(self.stop_ns, self.stop_marker) - _later(self.start_ns, self.start_marker))


def _later(host_ns: int, marker: Marker | None) -> int:
    device_ns = None if marker is None else marker.reached_ns()
    return host_ns if device_ns is None else max(host_ns, device_ns)


class TallyReading:
    """A tally as it stood at one moment. Any thread may work it out later."""

    __slots__ = ("_parts",)

    def __init__(self, ns: int = 0, pending: tuple[TimerSpan, ...] = ()) -> None:
        self._parts = (ns, pending)

    def ready(self, guard: Guard) -> bool:
        with guard.outside("reading the device's clock"):
            return all(span.ready() for span in reversed(self._parts[1]))
        return True

    def ns(self, guard: Guard) -> int:
        """Give the tally's nanoseconds.

        The first call fixes them, so that differences between readings add up.
        """
        ns, pending = self._parts
        if pending:
            ns += sum(_measure(span, guard, wait=False) for span in pending)
            self._parts = (ns, ())
        return ns


def _measure(span: TimerSpan, guard: Guard, wait: bool) -> int:
    with guard.outside("reading the device's clock"):
        if wait:
            span.wait()
        return span.ns()
    return span.stop_ns - span.start_ns


class Tally:
    """Adds up a timer's spans.

    It belongs to the thread that runs the timer. `ns` leaves out the pending spans.
    """

    __slots__ = ("_added", "_pending", "ns")

    def __init__(self, ns: int = 0) -> None:
        self.ns = ns
        self._pending: deque[TimerSpan] = deque()
        self._added = 0

    def add(self, span: TimerSpan, guard: Guard) -> None:
        pending = self._pending
        pending.append(span)
        self._added += 1
        if self._added % _SETTLE_EVERY == 0:
            while pending and (len(pending) > _MAX_PENDING or TallyReading(0, (pending[0],)).ready(guard)):
                self.ns += _measure(pending.popleft(), guard, wait=False)

    def reading(self, running: TimerSpan | None = None) -> TallyReading:
        return TallyReading(self.ns, (*self._pending,) if running is None else (*self._pending, running))

    def total_ns(self, guard: Guard) -> int:
        """Wait for the device, and give the sum of all spans."""
        while self._pending:
            self.ns += _measure(self._pending[0], guard, wait=True)
            self._pending.popleft()
        return self.ns
