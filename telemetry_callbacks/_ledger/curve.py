"""Where in the calendar each category's time lies, for intervals and rolling windows."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise

from .._core import categories
from .._core.records import Steps
from .account import Account, Breakdown
from .stalls_and_slowdowns.stall_rules import StepRules

ROLLING_SECONDS = (3600, 86400, 604800)
# Google's dashboard has charts for one, three and five days.
_SINK_WINDOWS = sorted({*ROLLING_SECONDS, 3 * 86400, 5 * 86400})
_BUCKET = 60_000_000


def starts(account: Account) -> Iterator[tuple[Breakdown, int]]:
    """Give each attempt's start in Unix microseconds, as if the wall clock had never jumped in the run.

    It is moved up where the clocks of two hosts would make it overlap the last.
    """
    end, jumped = 0, 0.0
    for breakdown in account.breakdowns:
        start = max(end, round((breakdown.attempt.start_time - jumped) * 1e6))
        yield breakdown, start
        end, jumped = start + breakdown.length, jumped + breakdown.attempt.clock_shift


class Calendar:
    """Converts between what the wall clock showed and the places that `starts` gives, which never jump.

    Both are in microseconds.
    """

    def __init__(self, account: Account) -> None:
        # From and to which place the wall clock ran evenly, and by how much it was ahead.
        self._spans: list[tuple[int, int, int]] = []
        for breakdown, start in starts(account):
            attempt = breakdown.attempt
            edges = [min(breakdown.length, attempt.lead + at) for at, _ in attempt.clock_jumps]
            spans = pairwise([-breakdown.downtime_before, *edges, breakdown.length])
            shifts = [0.0, *(shift for _, shift in attempt.clock_jumps)]
            for (first, last), shift in zip(spans, shifts, strict=True):
                ahead = round(attempt.start_time * 1e6) - start + round(shift * 1e6)
                self._spans.append((start + first, start + last, ahead))

    def wall_time(self, place: int) -> int:
        begun = (ahead for first, _, ahead in reversed(self._spans) if first <= place)
        return place + next(begun, self._spans[0][2])

    def place(self, wall_time: int) -> int:
        """Give the place of a time. Of two, where the clock was set back, it is the later."""
        begun = [
            (last, wall_time - ahead) for first, last, ahead in self._spans if first + ahead <= wall_time
        ]
        if inside := [place for last, place in begun if place <= last]:
            return inside[-1]
        if not begun:
            return wall_time - self._spans[0][2]
        # The clock jumped over it, or the job was not running.
        last, place = begun[-1]
        later = (first for first, _, _ in self._spans if first >= last)
        return min(place, next(later, place))


class Rolling:
    """Keeps the last week's time by category, in buckets of a minute or more."""

    def __init__(self) -> None:
        self._buckets: deque[tuple[int, int, Counter[str]]] = deque()

    def add(self, block: Steps, start: int, end: int, rules: StepRules) -> None:
        self.add_totals(start, end, rules.totals(block))

    def add_downtime(self, end: int, duration: int) -> None:
        self.add_totals(end - duration, end, Counter({categories.DOWNTIME: duration}))

    def put_before(self, earlier: Rolling) -> None:
        """Take in the earlier attempts and the downtime after them, in place of any guess at that."""
        if self._buckets:
            start, end, totals = self._buckets.popleft()
            if (start := start + totals.pop(categories.DOWNTIME, 0)) < end:
                self._buckets.appendleft((start, end, totals))
        self._buckets.extendleft(reversed(earlier._buckets))

    def add_totals(self, start: int, end: int, totals: Counter[str]) -> None:
        if self._buckets and end - self._buckets[-1][0] <= _BUCKET:
            start, _, earlier = self._buckets.pop()
            totals.update(earlier)
        self._buckets.append((start, end, totals))
        while self._buckets[0][1] < end - ROLLING_SECONDS[-1] * 10**6:
            self._buckets.popleft()

    def seconds(self, open_totals: Mapping[str, int]) -> dict[int, dict[str, float]]:
        """Give the seconds by category in each rolling window, by its length.

        The bucket on a window's edge counts in proportion.
        """
        end = self._buckets[-1][1] if self._buckets else 0
        now = end + sum(open_totals.values())
        newest_first = [(end, now, open_totals), *reversed(self._buckets)]
        windows = {}
        inside: Counter[str] = Counter()
        taken = 0
        for length in _SINK_WINDOWS:  # each holds the one before, so every bucket is added once
            edge = now - length * 10**6
            while taken < len(newest_first) and newest_first[taken][0] >= edge:
                inside.update(newest_first[taken][2])
                taken += 1
            micros: dict[str, float] = dict(inside)
            for first, last, totals in newest_first[taken : taken + 1]:
                for category, time in totals.items() if last > edge else ():
                    micros[category] = micros.get(category, 0) + time * (last - edge) / (last - first)
            windows[length] = {category: time / 1e6 for category, time in micros.items() if time}
        return windows
