"""How one productive part of the step, such as the rollout, went over an attempt. Bounded in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add, sub
from statistics import median, median_low
from typing import NamedTuple

from msgspec import Struct

from ..._core.categories import STALL_EXCESS, STALL_RATIO
from ..creep import creeps
from .change_points import best_run, best_shift, centre, noise
from .recent_rows import Scaling

_MAX_POINTS = 128
_RECENT = 9
# A part may come only a few dozen times in a run, so few have to do: 10% in 20 of them, or 40% in 3.
_SLIGHT, _SLIGHT_COUNT = math.log(1.1), 20
_CLEAR, _LEAST_COUNT = math.log(1.4), 3
_ERRORS, _LEAST_NOISE = 6.0, 0.02
_LEAST_COST = 1_000_000
# Attention and a fuller cache make time grow faster than length does.
_STEEPEST_SCALING = 1.5
_TIME, _LENGTH, _LONGEST = 2, 3, 4  # fields of an `PartSample`

_PointSlice = tuple[int, int]  # a slice of the points


class PartSample(NamedTuple):
    """A productive part's time and completion lengths in one row, or their sums over several rows."""

    step: int  # steps finished before the first
    rows: int
    time: int
    length: float  # of the mean completion, or else the row's size; 0 is unknown
    longest: float  # of the longest completion, or else the same


class PartSlowdown(NamedTuple):
    """A stretch in which a productive part took longer than before, and how completion lengths changed."""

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
        """Whether the work grew enough to explain the slowdown."""
        pairs = (self.lengths, self.longest)
        growth = max(math.log(after / before) if before and after else 0.0 for before, after in pairs)
        return _STEEPEST_SCALING * growth >= math.log(self.slow / self.usual)


class PartHistory(Struct):
    """Follows one productive part over an attempt, and finds its stalls and its slowdown."""

    rows: int = 0  # that held the part
    time: int = 0
    stalled: int = 0  # of that time
    points: list[PartSample] = []  # when they run out, neighbours are merged
    recent: list[PartSample] = []  # single rows, without their stalls
    _per_point: int = 1

    def add(self, row: PartSample) -> bool:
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
        # Lengths that vary from one rollout to the next would hide a slowdown in their noise.
        if (even := _at_one_length(points)) and (span := _slow_span(even)) and _keeps_length(points, span):
            return _compared(even, span)
        return _compared(points, span) if (span := _slow_span(points)) else None


def _logs(points: Sequence[PartSample], field: int = _TIME) -> list[float]:
    return [math.log(point[field] / point.rows) for point in points]


def _at_one_length(points: Sequence[PartSample]) -> list[PartSample] | None:
    """Give the points as they would be at their usual length, if it is known and varies."""
    if not all(point.length and point.longest for point in points):
        return None
    candidates = []
    for field in (_LENGTH, _LONGEST):
        if noise(sizes := _logs(points, field)):
            times, usual = [max(1, point.time // point.rows) for point in points], centre(sizes)
            exponent = Scaling().learn(times, list(map(sub, sizes[1:], sizes))).exponent
            candidates.append(
                [
                    PartSample(p.step, p.rows, math.ceil(p.time * math.exp(exponent * (usual - size))), 0, 0)
                    for p, size in zip(points, sizes, strict=True)
                ]
            )
    return min(candidates, key=lambda each: noise(_logs(each)), default=None)


def _keeps_length(points: Sequence[PartSample], span: _PointSlice) -> bool:
    """Whether the lengths in that stretch differ from those before it by no more than chance."""
    return all(abs(_errors(_logs(points, field), span)) < _ERRORS / 2 for field in (_LENGTH, _LONGEST))


def _errors(values: Sequence[float], span: _PointSlice) -> float:
    """Give how far the values in a stretch lie above those before it, in standard errors."""
    before, inside = values[: span[0]], values[span[0] : span[1]]
    if min(len(before), len(inside)) < _LEAST_COUNT:
        return 0.0
    # Of only a few, each must be high: two hiccups in three rollouts are no slowdown.
    level = min(inside) if len(inside) < 2 * _LEAST_COUNT else centre(inside)
    error = max(_LEAST_NOISE, noise(values)) * math.sqrt(1 / len(before) + 1 / len(inside))
    return (level - centre(before)) / error


def _slow_span(points: Sequence[PartSample]) -> _PointSlice | None:
    """Find the points that stand out most clearly from those before them: the last ones, or a run."""
    times = _logs(points)
    # The fit shrugs off two outliers, so it places a change that has only just begun too early.
    shift = best_shift(times, _LEAST_NOISE).place
    middle = (centre(times[:shift]) + centre(times[shift:])) / 2
    last_ones = (
        next((index for index in range(shift, len(times)) if times[index] >= middle), shift),
        len(times),
    )
    ordered = sorted(times)
    halfway = (ordered[len(times) // 10] + ordered[-_LEAST_COUNT]) / 2
    run = best_run([1 if time > halfway else -1 for time in times])
    span = max((last_ones, run), key=lambda each: _errors(times, each))
    return span if _errors(times, span) >= _ERRORS else None


def _compared(points: Sequence[PartSample], span: _PointSlice) -> PartSlowdown | None:
    """Give that stretch as a slowdown, if it is slow and costly enough."""
    (first, last), times = span, _logs(points)
    before, inside = points[:first], points[first:last]
    least = _SLIGHT if sum(point.rows for point in inside) >= _SLIGHT_COUNT else _CLEAR
    is_rising = last == len(points) and creeps([math.exp(time) for time in times], 1)
    if is_gradual := is_rising and best_shift(times, _LEAST_NOISE).abruptness < 0:
        first = max(_LEAST_COUNT, len(points) // 10)
        before, inside = points[:first], points[-first:]
    (usual, *lengths), (slow, *later_lengths) = _typical(before), _typical(inside)
    # Not far above the slow pace, so that a stall in the stretch is not counted twice.
    excess = sum(min(point.time, 2 * slow * point.rows) - usual * point.rows for point in points[first:last])
    if math.log(slow / usual) < least or excess < _LEAST_COST:
        return None
    start, end = points[first].step, points[last].step if last < len(points) else None
    mean, longest = zip(lengths, later_lengths, strict=True)
    return PartSlowdown(start, end, round(usual), round(slow), round(excess), is_gradual, mean, longest)


def _summed(first: PartSample, second: PartSample) -> PartSample:
    return PartSample(first.step, *map(add, first[1:], second[1:]))


def _typical(points: Sequence[PartSample]) -> list[float]:
    """Give the time, the length and the longest length of an ordinary row among `points`."""
    return [centre([point[field] / point.rows for point in points]) for field in (_TIME, _LENGTH, _LONGEST)]


def _stalled(time: int, longest: float, others: Sequence[PartSample]) -> int:
    """Give a row's time above that of the `others`, if it is a stall beside each of them."""
    usual_longest = median(row.longest for row in others)
    growth = max(1.0, longest / usual_longest) if usual_longest else 1.0
    excess = time - round(growth * median_low(row.time for row in others))
    is_stall = time > STALL_RATIO * growth * max(row.time for row in others) and excess > STALL_EXCESS
    return excess if is_stall else 0
