"""Stretches of time that have a known owner, such as a callback's hook, and the category that each cost."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..._core.categories import DATA_LOADING, OTHER, PRODUCTIVE
from ..._core.clock import Marker
from . import timeline as tl
from .events import State
from .owners import CodeLocation, Sample, Span

_CATEGORIES: dict[State, str] = {
    tl.OTHER: OTHER,
    tl.DATA: DATA_LOADING,
    tl.TRANSFER: DATA_LOADING,
    **dict.fromkeys(tl.COMPUTING, PRODUCTIVE),
}
_WAITING = "waiting"  # for other ranks, which no line of this one is to blame for
_MAX_HELD = 20_000


class Booked(NamedTuple):
    """A span's time, once it is known which category and step it cost."""

    category: str
    what: CodeLocation | Sample
    ns: int
    step: int


def category_of(state: State) -> str:
    return state if isinstance(state, str) else _CATEGORIES.get(state, _WAITING)


class SpanBook:
    """Books each span's time to the category that it cost.

    A span waits until the state that it ended in is over, as only then are that state's bounds known: it may
    be backdated, and a device may still have been busy. For the worker thread alone.
    """

    def __init__(self) -> None:
        self.waiting: list[tuple[int, int, Span]] = []  # a heap, by end
        self.booked: deque[Booked] = deque(maxlen=_MAX_HELD)
        self.phase_ns: Counter[str] = Counter()
        self.source: Callable[[], Iterable[Span]] = tuple
        self._order = itertools.count()
        self._taken: deque[tuple[int, int]] = deque(maxlen=4096)  # start and length of what has an owner

    def gather(self) -> None:
        """Take in the new spans.

        Call it after the timeline's events are taken, so that no span comes later than the end of its state.
        """
        for span in self.source():
            if len(self.waiting) < _MAX_HELD:
                heapq.heappush(self.waiting, (span.end_ns, next(self._order), span))

    def end_state(self, state: State, host_since: int, since: int, until: int, step: int) -> None:
        """Book the spans that ended within a state that is now over.

        The host entered `state` at `host_since`, and the device caught up with it at `since`.
        """
        waiting, category = self.waiting, category_of(state)
        while waiting and waiting[0][0] <= until:
            span = heapq.heappop(waiting)[2]
            if isinstance(span.what, Sample):
                ns = span.what.ns if span.end_ns >= since else 0
            else:
                start = span.start_ns
                if start >= host_since or not span.may_enclose:
                    start = max(start, since)
                ns = self._own_time(_after(span.marker, start, span.end_ns), span.end_ns)
            if ns > 0:
                self.booked.append(Booked(category, span.what, ns, step))

    def end_phase(self, category: str, start_ns: int, end_ns: int) -> None:
        self.phase_ns[category] += end_ns - start_ns
        self._own_time(start_ns, end_ns)

    def _own_time(self, start: int, end: int) -> int:
        """Give a stretch's length without the phases and spans inside it, so that no moment has
        two owners.
        """
        taken, own = self._taken, end - start
        if own > 0:
            while taken and taken[-1][0] >= start:
                own -= taken.pop()[1]
            taken.append((start, end - start))
        return own


def _after(marker: Marker | None, start: int, end: int) -> int:
    """Give when a span began to cost time. While the device still had earlier work to do, it cost nothing."""
    return start if marker is None else max(start, marker.reached_ns() or end)
