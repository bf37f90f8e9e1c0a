"""An attempt's time by category, stretch by stretch, for intervals and rolling windows.

Whether a step was warm-up or a stall is known only at the end. So all compute is booked as ordinary, and
the few rows that may turn out otherwise are kept, to be judged then.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct, field

from ..._core import row_math
from ..._core.categories import STALL_EXCESS
from ..._core.records import Steps
from ..ledger import WARM_UP_ROWS
from ..stalls_and_slowdowns.stall_rules import StepRules

MAX_STRETCHES = 1280
_SHORTEST = 10_000_000
_MAX_LONG_ROWS = 4096


class Stretch(Struct, array_like=True):
    """A stretch of an attempt, with its time by category.

    `start` and `end` count from the attempt's start.
    """

    start: int
    end: int
    at: int  # where its rows begin in rank zero's journal
    totals: Counter[str] = field(default_factory=Counter)


class Stretches(Struct):
    """Cuts an attempt into a bounded number of stretches, and keeps the rows that may need judging."""

    kept_until: int | None = None
    length: int = 0
    _stretches: list[Stretch] = []
    _first_rows: list[tuple[int, int, Steps]] = []  # each with its longest compute and its start
    _long_rows: list[tuple[int, int, Steps]] = []  # a heap of the same
    _quickest: int = 2**62

    @property
    def plain_rules(self) -> StepRules:
        """The rules by which no step is warm-up or a stall."""
        return StepRules(None, -(2**62), self.kept_until, True)

    def add(self, block: Steps, slowest: Mapping[int, int], *, opens_window: bool) -> None:
        """Add rows to the last stretch, or open a new one.

        Only rows that open a window can open a stretch, since only there can reading begin.
        """
        if not self._stretches or (opens_window and self.length - self._stretches[-1].start >= _SHORTEST):
            if len(self._stretches) >= MAX_STRETCHES:
                self.thin(MAX_STRETCHES * 3 // 4)
            self._stretches.append(Stretch(self.length, self.length, block.at))
        self._keep_unusual(block, slowest)
        totals = self.plain_rules.totals(block)
        self.length += sum(totals.values())
        self._stretches[-1].end = self.length
        self._stretches[-1].totals.update(totals)

    def thin(self, count: int) -> None:
        """Join neighbours until no more than that many are left. The newest stay the shortest."""
        longest, slope = self.length // (2 * count) + 1, 64.0
        while len(self._stretches) > count:
            joined: list[Stretch] = []
            for stretch in self._stretches:
                room = min(longest, _SHORTEST + (self.length - stretch.end) / slope)
                if joined and stretch.end - joined[-1].start <= room:
                    joined[-1].end = stretch.end
                    joined[-1].totals.update(stretch.totals)
                else:
                    joined.append(stretch)
            self._stretches, longest, slope = joined, longest * 3 // 2 + 1, slope / 1.25
            if slope < 1:
                return  # the rest are too far apart in age

    def unusual_rows(self) -> list[tuple[int, Steps]]:
        """Give the rows that may turn out to be warm-up or stalls, each with its start."""
        return [(start, row) for _, start, row in self._first_rows + self._long_rows]

    def judged(self, rules: StepRules) -> list[Stretch]:
        stretches = [Stretch(s.start, s.end, s.at, s.totals.copy()) for s in self._stretches]
        starts, plain = [stretch.start for stretch in stretches], self.plain_rules
        for start, row in self.unusual_rows():
            totals = stretches[bisect_right(starts, start) - 1].totals
            totals.update(rules.totals(row))
            totals.subtract(plain.totals(row))
        return stretches

    def _keep_unusual(self, block: Steps, slowest: Mapping[int, int]) -> None:
        self._quickest = min(self._quickest, min(block.compute))
        usual = max(STALL_EXCESS, 2 * self._quickest)
        if len(self._first_rows) == WARM_UP_ROWS and not slowest and max(block.compute) <= usual:
            return
        start = self.length
        for index, (compute, length) in enumerate(
            zip(block.compute, row_math.row_lengths(block), strict=True)
        ):
            longest = slowest.get(block.step + index * block.stride, compute)
            if len(self._first_rows) < WARM_UP_ROWS:
                self._first_rows.append((longest, start, row_math.cut(block, index, index + 1, at=0)))
            elif longest > usual:
                full = len(self._long_rows) >= _MAX_LONG_ROWS
                row = (longest, start, row_math.cut(block, index, index + 1, at=0))
                (heapq.heappushpop if full else heapq.heappush)(self._long_rows, row)
            start += length
