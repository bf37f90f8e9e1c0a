"""How one productive part of the step, such as the rollout, went over an attempt. Bounded in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add
from statistics import median, median_low
from typing import NamedTuple

from msgspec import Struct

from ..._core.categories import STALL_EXCESS, STALL_RATIO
from ..creep import creeps
from .change_points import best_run, best_shift, centre, noise

_MAX_POINTS = 128
_RECENT = 9
# A part may come only a few dozen times in a run, so few have to do: 10% in 20 of them, or 40% in 3.
_SLIGHT, _SLIGHT_COUNT = math.log(1.1), 20
_CLEAR, _LEAST_COUNT = math.log(1.4), 3
_ERRORS, _LEAST_NOISE = 6.0, 0.02
_LEAST_COST = 1_000_000
# Attention and a fuller cache make time grow faster than length does.
_STEEPEST_SCALING = 1.5


class Occurrence(NamedTuple):
    """The part in one row, or the sums over several such rows."""

    step: int  # steps finished before the first
    rows: int
    time: int
    length: float  # of the mean completion, or else the row's size; 0 is unknown
    longest: float  # of the longest completion, or else the same


class PartSlowdown(NamedTuple):
    start: int
    end: int | None  # None while it lasts
    usual: int  # one occurrence before it
    slow: int  # one in it, or at its end if it is gradual
    excess: int
    is_gradual: bool
    lengths: tuple[float, float]  # before it and in it, likewise
    longest: tuple[float, float]

    @property
    def goes_with_length(self) -> bool:
        """Whether the work grew enough to explain it."""
        pairs = (self.lengths, self.longest)
        growth = max(math.log(after / before) if before and after else 0.0 for before, after in pairs)
        return _STEEPEST_SCALING * growth >= math.log(self.slow / self.usual)


class PartHistory(Struct):
    rows: int = 0  # that held the part
    time: int = 0
    stalled: int = 0  # of that time
    points: list[Occurrence] = []  # when they run out, neighbours are merged
    recent: list[Occurrence] = []  # single rows, without their stalls
    _per_point: int = 1

    def add(self, row: Occurrence) -> bool:
        """Take a row that holds the part. True if it completes a point."""
        self.rows, self.time = self.rows + 1, self.time + row.time
        self.recent = [*self.recent[1 - _RECENT :], row]
        points = self.points
        if points and points[-1].rows < self._per_point:
            points[-1] = _summed(points[-1], row)
        else:
            if len(points) == _MAX_POINTS:
                points[:] = map(_summed, points[::2], points[1::2])
                self._per_point *= 2
            points.append(row)
        return points[-1].rows == self._per_point

    def take_stall(self) -> tuple[int, int] | None:
        """Give the step and the excess of the last row but one, if it stalled.

        Only the row after it tells a stall from the start of a slowdown.
        """
        recent = self.recent
        if len(recent) <= _LEAST_COUNT:
            return None
        row = recent[-2]
        if not (excess := _stalled(row.time, row.longest, [*recent[:-2], recent[-1]])):
            return None
        recent[-2] = row._replace(time=row.time - excess)
        self.stalled += excess
        return row.step, excess

    def stall_in_open_row(self, time: int) -> int:
        return _stalled(time, 0, self.recent) if len(self.recent) >= _LEAST_COUNT else 0

    def period(self, step: int) -> float:
        """Give the steps from one occurrence to the next. It is infinite if none is expected by `step`."""
        # A resumed attempt starts part of the way into a cycle, so its first gap may be short.
        rows = self.recent[1:] if 2 < self.rows <= _RECENT else self.recent
        usual = (rows[-1].step - rows[0].step) / max(1, len(rows) - 1)
        return usual if 0 < step - rows[-1].step <= 2 * usual else math.inf

    def slowdown(self) -> PartSlowdown | None:
        """Find the clearest stretch in which the part took longer than it had before."""
        points = self.points
        if len(points) < 2 * _LEAST_COUNT:
            return None
        times = [math.log(point.time / point.rows) for point in points]
        spread, ordered = max(_LEAST_NOISE, noise(times)), sorted(times)
        halfway = (ordered[len(times) // 10] + ordered[-_LEAST_COUNT]) / 2
        # The fit shrugs off two outliers, so it places a change that has only just begun too early.
        shift = best_shift(times, spread).place
        middle = (centre(times[:shift]) + centre(times[shift:])) / 2
        spans = [
            (next((i for i in range(shift, len(times)) if times[i] >= middle), shift), len(times)),
            best_run([1 if time > halfway else -1 for time in times]),
        ]

        def errors(span: tuple[int, int]) -> float:
            before, inside = times[: span[0]], times[span[0] : span[1]]
            if min(len(before), len(inside)) < _LEAST_COUNT:
                return 0.0
            return (centre(inside) - centre(before)) / spread / math.sqrt(1 / len(before) + 1 / len(inside))

        first, last = max(spans, key=errors)
        if errors((first, last)) < _ERRORS:
            return None
        found = self._compared(times, first, last, spread)
        count = sum(point.rows for point in points[first:last])
        least = _SLIGHT if count >= _SLIGHT_COUNT else _CLEAR
        return found if math.log(found.slow / found.usual) >= least and found.excess >= _LEAST_COST else None

    def _compared(self, times: list[float], first: int, last: int, spread: float) -> PartSlowdown:
        points = self.points
        before, inside = points[:first], points[first:last]
        is_gradual = last == len(points) and creeps([math.exp(time) for time in times], 1)
        is_gradual = is_gradual and best_shift(times, spread).abruptness < 0
        if is_gradual:
            first = max(_LEAST_COUNT, len(points) // 10)
            before, inside = points[:first], points[-first:]
        (usual, *lengths), (slow, *later_lengths) = _typical(before), _typical(inside)
        # No more than the slow pace, so that a stall in the stretch is not counted twice.
        excess = sum(min(p.time, 2 * slow * p.rows) - usual * p.rows for p in points[first:last])
        end = points[last].step if last < len(points) else None
        mean, longest = zip(lengths, later_lengths, strict=True)
        return PartSlowdown(
            points[first].step, end, round(usual), round(slow), round(excess), is_gradual, mean, longest
        )


def _summed(first: Occurrence, second: Occurrence) -> Occurrence:
    return Occurrence(first.step, *map(add, first[1:], second[1:]))


def _typical(points: Sequence[Occurrence]) -> list[float]:
    """Give the time, the length and the longest length of an ordinary row among `points`."""
    return [centre([point[field] / point.rows for point in points]) for field in (2, 3, 4)]


def _stalled(time: int, longest: float, others: Sequence[Occurrence]) -> int:
    """Give a row's time above that of the `others`, if it is a stall beside each of them."""
    usual_longest = median(row.longest for row in others)
    growth = max(1.0, longest / usual_longest) if usual_longest else 1.0
    excess = time - round(growth * median_low(row.time for row in others))
    is_stall = time > STALL_RATIO * growth * max(row.time for row in others) and excess > STALL_EXCESS
    return excess if is_stall else 0
