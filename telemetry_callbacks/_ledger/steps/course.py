"""The level of steps over a whole attempt, in a few dozen points, and whether it rises steadily."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import sub
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from ..creep import creeps
from .levels import Slowdown
from .recent_rows import CHUNK_ROWS, Level, RecentRows

_MAX_POINTS = 64
_MIN_POINTS = 3
_ERRORS = 6
_RISE = math.log(1.14)  # 15%, with some slack for an estimate
_STARTS = (0, 0.25, 0.5, 0.7)  # how far into the attempt a rise may begin
_ABRUPT = 0.7  # of a rise, at which it is put down to its jumps


class Rise(NamedTuple):
    start: int
    end: int
    first: int  # a step's time at the start, and at the end for the same size
    last: int
    excess: int
    in_compute: int  # the part of `excess` that lies in the steps themselves


class _Point(NamedTuple):
    start: int
    end: int
    level: Level


class StepTimeTrend(Struct):
    _points: list[_Point] = []
    _per_point: int = 1
    # The chunks that do not fill a point yet: their number, first and last step, and summed levels.
    _open: tuple[int, int, int, float, float, float] = (0, 0, 0, 0.0, 0.0, 0.0)

    def add(self, start: int, end: int, level: Level) -> None:
        count, first, _, time, compute, size = self._open
        self._open = (
            count + 1,
            first if count else start,
            end,
            time + level[0],
            compute + level[1],
            size + level[2],
        )
        if count + 1 < self._per_point:
            return
        points = self._points = self._all_points()
        self._open = (0, 0, 0, 0.0, 0.0, 0.0)
        if len(points) == _MAX_POINTS:
            self._per_point *= 2
            self._points = [
                _Point(a.start, b.end, Level(*((x + y) / 2 for x, y in zip(a.level, b.level, strict=True))))
                for a, b in zip(points[::2], points[1::2], strict=True)
            ]

    def rise(self, rows: RecentRows, slowdowns: Sequence[Slowdown]) -> Rise | None:
        """A steady rise up to the end, which neither noise, larger batches nor a few jumps explain."""
        every = self._all_points()
        if len(every) > 1 and every[0].level.time > every[1].level.time:
            every = every[1:]  # warm-up
        for share in _STARTS:
            points = every[int(share * len(every)) :]
            if len(points) < (4 * _MIN_POINTS if share else _MIN_POINTS):
                break
            tenth = max(1, round(len(points) / 10))
            size = median(point.level.size for point in points[:tenth])
            times = [p.level.time - rows.time_scaling.most_explained(p.level.size - size) for p in points]
            first, last = median(times[:tenth]), median(times[-tenth:])
            error = rows.row_noise * math.sqrt(2 / (tenth * self._per_point * CHUNK_ROWS))
            if last - first < max(_RISE, _ERRORS * error) or not creeps(list(map(math.exp, times)), 1):
                continue
            floors = _floors(times)
            jumps = _jumps(points, times, slowdowns) if len(points) > 2 * _MIN_POINTS else 0.0
            if max(jumps, *map(sub, floors[1:], floors)) > _ABRUPT * (last - first):
                return None
            excess = _excess(points, times, [point.level.time for point in points])
            computes = [
                p.level.compute - rows.compute_scaling.most_explained(p.level.size - size) for p in points
            ]
            in_compute = min(excess, _excess(points, computes, [point.level.compute for point in points]))
            ends = round(math.exp(first)), round(math.exp(last))
            return Rise(points[0].start, points[-1].end, *ends, excess, in_compute)
        return None

    def _all_points(self) -> list[_Point]:
        count, start, end, *sums = self._open
        if not count:
            return self._points
        return [*self._points, _Point(start, end, Level(*(total / count for total in sums)))]


def _jumps(points: Sequence[_Point], values: Sequence[float], slowdowns: Sequence[Slowdown]) -> float:
    """The change in value at the places where slowdowns began and ended."""
    edges = [step for each in slowdowns for step in (each.start, each.end) if step < points[-1].end]
    return sum(
        values[index + 1] - values[index]
        for index in range(len(points) - 1)
        if any(points[index].start < step < points[index + 1].end for step in edges)
    )


def _floors(values: Sequence[float]) -> list[float]:
    """No later point lies below a true rise, so these leave out the spells on top of it."""
    return [min(values[index:]) for index in range(len(values))]


def _excess(points: Sequence[_Point], values: Sequence[float], actual: Sequence[float]) -> int:
    """`values` are the points' `actual` times, as they would be at the first one's size."""
    base = math.exp(median(values[: max(1, len(values) // 16)]))
    return round(
        sum(
            (point.end - point.start) * max(0.0, math.exp(floor) - base) * math.exp(time - value)
            for point, floor, value, time in zip(points, _floors(values), values, actual, strict=True)
        )
    )
