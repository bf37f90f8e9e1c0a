"""Compares steps with those before a trace: to book what it cost, and to see whether a slowdown lasts."""

from __future__ import annotations

import statistics
from collections import deque
from operator import sub
from typing import NamedTuple

from ..._core import row_math
from ..._core.records import JournalRecord, Phase, Steps, Window

_KEPT_BLOCKS = 40
_MOST_ROWS = 200
_LATEST_ROWS = 15  # few, since a slowdown that has just begun sets the pace
_FEWEST_ROWS, _FEWEST_TO_COMPARE = 2, 5
_ENOUGH_TIME = 3_000_000
_NOTICEABLE = 1.03


class RowTimes(NamedTuple):
    """One row's microseconds in each column.

    `compute` leaves out productive parts, such as a rollout, which make steps uneven by design.
    """

    compute: int
    data: int
    other: int
    sync: int  # a part of `compute`

    @property
    def total(self) -> int:
        return self.compute + self.data + self.other


class RecentPace:
    """Keeps the latest blocks as they are, so that a job which takes no trace pays nothing for each step."""

    def __init__(self) -> None:
        self._blocks: deque[Steps] = deque(maxlen=_KEPT_BLOCKS)
        self.add = self._blocks.append

    def rows(self) -> list[RowTimes]:
        """Give the latest rows, oldest first, or none if they are too few to tell the pace."""
        rows: list[RowTimes] = []
        for block in reversed(self._blocks):
            if len(rows) < _MOST_ROWS:
                rows[:0] = _rows_of(row_math.cut(block, max(0, len(block.compute) - _MOST_ROWS), at=0))
        return rows[-_MOST_ROWS:] if len(rows) >= _FEWEST_ROWS else []

    def steps_per_second(self) -> float:
        """Estimate the job's steps a second, on the high side."""
        times = sorted(row.total for row in self.rows())
        return 1e6 * self._blocks[-1].stride / max(1, times[len(times) // 4])


class TracedRows:
    """Moves what a trace adds to a few rows into `category`, and then times the rows that follow.

    A profiler slows the steps that it records, and the other ranks wait while it starts and exports.
    """

    def __init__(self, before: list[RowTimes], start: int, count: int, category: str) -> None:
        latest = before[-_LATEST_ROWS:]
        self.typical = RowTimes(*map(statistics.median_low, zip(*latest, strict=True)))
        self.rows_left = count
        self._longest_usual = sorted(row.total for row in latest)[-2]
        self._before = [row.total for row in before]
        self._after: list[int] | None = None
        self._start, self._category = start, category
        self._in_parts: dict[int, int] = {}  # by the step that ends the row
        self._stride = 1
        self._moved = 0  # out of the open window's time

    def correct(self, record: JournalRecord) -> None:
        """Take a trace's cost out of a new record, in place."""
        if isinstance(record, Window):
            record.time, self._moved = max(0, record.time - self._moved), 0
        elif isinstance(record, Steps) and self.rows_left:
            for index, row in enumerate(_rows_of(record)):
                if self.rows_left and (step := record.step + (index + 1) * record.stride) > self._start:
                    self.rows_left -= 1
                    self._in_parts[step] = record.compute[index] - row.compute
                    if row.total > self._longest_usual:
                        self._move_excess(record, index, row)
        elif isinstance(record, Steps) and self._after is not None:
            self._stride = record.stride
            self._after += [row.total for row in _rows_of(record)]

    @property
    def is_booked(self) -> bool:
        return not self.rows_left and not self._moved

    def untraced_compute(self, first_step: int, steps: int) -> int:
        """The compute that a mean one of these steps would have had without the profiler."""
        parts = [time for step, time in self._in_parts.items() if first_step < step <= first_step + steps]
        return (sum(parts) + len(parts) * self.typical.compute) // steps

    def time_the_rest(self) -> None:
        self._after = []

    def comparison(self, *, is_last: bool = False) -> tuple[int, int, bool] | None:
        """The median step before and after, and whether it is slower beyond the noise. None until known."""
        before, after = self._before, self._after or []
        has_enough = is_last or len(after) >= len(before) or sum(after) >= _ENOUGH_TIME
        if len(after) < _FEWEST_TO_COMPARE or not has_enough:
            return None
        _, earlier, upper = statistics.quantiles(before, n=4, method="inclusive")
        lower, later, _ = statistics.quantiles(after, n=4, method="inclusive")
        is_slower = lower > upper and later > _NOTICEABLE * earlier
        return round(earlier / self._stride), round(later / self._stride), is_slower

    def _move_excess(self, block: Steps, index: int, row: RowTimes) -> None:
        length, moved = row_math.row_lengths(block)[index], 0
        for name in ("compute", "data", "other"):
            excess = min(
                getattr(row, name) - getattr(self.typical, name), row.total - self.typical.total - moved
            )
            if excess > 0:
                getattr(block, name)[index] -= excess
                moved += excess
                self._moved += excess if name != "other" else 0
        if block.sync:
            block.sync[index] = min(row.sync, self.typical.sync, block.compute[index])
        phases_end = max(
            (each.offset + each.duration for each in block.phases if each.row == index), default=0
        )
        if moved:
            block.phases.append(Phase(index, self._category, min(phases_end, length - moved), moved))
            block.phases.sort(key=lambda phase: (phase.row, phase.offset))


def _rows_of(block: Steps) -> list[RowTimes]:
    compute = map(sub, block.compute, row_math.in_parts(block))
    rest = (row_math.filled(block, column) for column in (block.data, block.other, block.sync))
    return list(map(RowTimes, compute, *rest))
