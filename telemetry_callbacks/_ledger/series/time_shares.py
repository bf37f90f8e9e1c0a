"""Each category's time in each equal slice of an attempt or a run."""

from __future__ import annotations

from collections.abc import Collection
from itertools import accumulate, pairwise
from operator import add

from msgspec import Struct

from ..._core import row_math
from ..._core.records import Steps
from ..stalls_and_slowdowns.stall_rules import StepRules

REST = ""  # stands for the categories that have no layer of their own
_MAX_CATEGORIES = 64


class TimeShares(Struct):
    """Holds each category's time in equal slices. `cover` doubles the slices' width as the time grows."""

    slices: int
    width: int = 1
    _times: dict[str, list[int]] = {}

    def cover(self, length: int, slices: int | None = None) -> None:
        """Make room for `length`, perhaps in fewer slices than before."""
        self.slices = slices or self.slices
        while length > self.slices * self.width:
            self.width *= 2
            self._times = {name: list(map(add, t[::2], [*t[1::2], 0])) for name, t in self._times.items()}

    def add_stretch(self, category: str, start: int, end: int, sign: int = 1) -> None:
        for index in range(start // self.width, min(self.slices, -(-end // self.width))):
            time = min(end, (index + 1) * self.width) - max(start, index * self.width)
            self._add(category, index, sign * time)

    def add_rows(self, block: Steps, start: int, end: int, rules: StepRules, sign: int = 1) -> None:
        """Add rows to the slices that they cover.

        It halves the block until it fits a slice, so that few rows need laying out one by one.
        """
        index = start // self.width
        if index >= self.slices:
            return
        if end <= (index + 1) * self.width:
            for category, time in rules.totals(block).items():
                self._add(category, index, sign * time)
        elif len(block.compute) <= 4:
            for row in rules.stretches(block, start):
                for stretch in row:
                    self.add_stretch(*stretch, sign)
        else:
            half = len(block.compute) // 2
            head = row_math.cut(block, 0, half, at=block.at)
            middle = start + row_math.length(head)
            self.add_rows(head, start, middle, rules, sign)
            self.add_rows(row_math.cut(block, half, at=block.at), middle, end, rules, sign)

    def merge(self, other: TimeShares, length: int, start: int, end: int, layers: Collection[str]) -> None:
        """Take in slices that hold `length`, from `start` up to `end`. Time is even within a slice."""
        first = start // self.width
        edges = range(first * self.width, min(end, self.slices * self.width) + self.width, self.width)
        places = [divmod(min(max(edge, start), end, start + length) - start, other.width) for edge in edges]
        shares = [(i, part / min(other.width, length - i * other.width) if part else 0) for i, part in places]
        for category, times in other._times.items():
            times = times + [0] * (places[-1][0] + 1 - len(times))
            sums = [0, *accumulate(times)]
            passed = [sums[index] + round(share * times[index]) for index, share in shares]
            for index, (before, after) in enumerate(pairwise(passed), first):
                self._add(category if category in layers else REST, index, after - before)

    def layers(self) -> dict[str, list[int]]:
        """Give each category's time in ten-thousandths of each slice, and never 0 for time that was spent."""
        return {
            category: [max(1, round(time * 10_000 / self.width)) if time > 0 else 0 for time in times]
            + [0] * (self.slices - len(times))
            for category, times in self._times.items()
            if max(times) > 0
        }

    def _add(self, category: str, index: int, time: int) -> None:
        if not time:
            return
        if category not in self._times and len(self._times) >= _MAX_CATEGORIES and "/" in category:
            category = REST
        times = self._times.setdefault(category, [])
        if len(times) <= index:
            times += [0] * (index + 1 - len(times))
        times[index] += time
