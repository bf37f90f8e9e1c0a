"""Where in the calendar each category's time lies, for intervals and rolling windows."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from .._core import categories
from .._core.records import Steps
from .account import Account, Breakdown
from .stalls_and_slowdowns.stall_rules import StepRules

ROLLING_SECONDS = (3600, 86400, 604800)
# Google's dashboard has charts for one, three and five days.
_SINK_WINDOWS = sorted({*ROLLING_SECONDS, 3 * 86400, 5 * 86400})
_BUCKET = 60_000_000


def starts(account: Account) -> Iterator[tuple[Breakdown, int]]:
    """Each attempt's start in Unix microseconds, moved up where a clock would make it overlap the last."""
    end = 0
    for breakdown in account.breakdowns:
        start = max(end, round(breakdown.attempt.start_time * 1e6))
        yield breakdown, start
        end = start + breakdown.length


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
