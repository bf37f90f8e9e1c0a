"""Times Python's garbage collector, and keeps a pause that our start-up has brought on out of the steps."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..._core.records import GARBAGE_COLLECTION
from ..recording.owners import CodeLocation, Span

AUTOMATIC = CodeLocation(GARBAGE_COLLECTION, "automatic collections")
EXPLICIT = CodeLocation(GARBAGE_COLLECTION, "calls of gc.collect()")
_LEAST_NS = 1_000_000  # shorter pauses are added up until they reach it
_USUAL_YOUNG_LIMIT = 700  # up to Python 3.12; with a higher one, our start-up seldom meets a collection
_COLLECTIONS_AHEAD = 4  # of the youngest objects: more than our threads bring on as they start


class CollectorWatch:
    """Times the garbage collector's pauses.

    Its callback runs no Python code, on purpose. A signal that comes during a collection is handled by the
    next Python code, and the collector swallows what its callbacks raise: Ctrl-C would be lost.
    """

    def __init__(self, now_ns: Callable[[], int]) -> None:
        # (ns, counts, enabled) at a start, and ns at a stop.
        self._readings: deque[Any] = deque(maxlen=100_000)
        self._start: Any = None
        self._short_ns = 0

        def noting(readings: Iterator[Any]) -> property:
            return property(functools.partial(next, map(self._readings.append, readings)))

        starts = zip(_calls(now_ns), _calls(gc.get_count), _calls(gc.isenabled), strict=False)
        phases = type("Phases", (), {"start": noting(starts), "stop": noting(_calls(now_ns))})
        # The collector calls it with the phase's name and a dict, which `getattr` takes as its default.
        self._callback = functools.partial(getattr, phases())
        gc.callbacks.append(self._callback)

    def take(self) -> Iterator[Span]:
        """Yield the pauses since the last call. Only one thread may call it."""
        readings, threshold = self._readings, gc.get_threshold()[0]
        for _ in range(len(readings)):
            if type(reading := readings.popleft()) is tuple:
                self._start = reading
            elif self._start is not None:
                (began, counts, enabled), self._start = self._start, None
                ns = reading - began
                if ns < _LEAST_NS:
                    ns = self._short_ns = self._short_ns + ns
                    if ns < _LEAST_NS:
                        continue
                    self._short_ns = 0
                was_due = enabled and 0 < threshold <= counts[0]
                yield Span(AUTOMATIC if was_due else EXPLICIT, reading - ns, reading)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)


def collect_what_is_nearly_due() -> None:
    """Set off a full collection that is nearly due, so that our threads set off none as they start.

    Call it just before the first step.

    With a framework loaded, one takes over 0.1 s. The sinks' imports bring it much nearer, and it can
    only become due in a collection of the middle generation. Python still decides whether it is.
    """
    young_limit, middle_limit, _ = gc.get_threshold()
    if gc.isenabled() and 0 < young_limit <= _USUAL_YOUNG_LIMIT:
        if gc.get_count()[1] > middle_limit - _COLLECTIONS_AHEAD:
            gc.collect(1)
        # It decides once there are so many new objects.
        _ = [set[None]() for _ in range(young_limit + 1)]


def _calls(function: Callable[[], Any]) -> Iterator[Any]:
    return itertools.starmap(function, itertools.repeat(()))
