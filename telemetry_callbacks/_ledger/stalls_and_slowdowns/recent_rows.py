"""The latest rows of an attempt, per step, and the level of each ten of them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import mul, sub
from typing import NamedTuple

from msgspec import Struct, field

from ..._core import row_math
from ..._core.categories import STALL_RATIO
from ..._core.records import Steps
from .change_points import centre

CHUNK_ROWS = 10
UNTRUSTED_ROWS = 2  # the first ones, which may be warm-up however they look
_KEPT_ROWS = 200
_LEAST_OUTLIER_RATIO = 1.25
_OUTLIER_DEVIATIONS = 5
_LEAST_EXCESS = 1_000  # of a heavy row; the host's own jitter makes smaller ones all the time
# Worth as much as one change of size by a fifth.
_PRIOR_WEIGHT = 0.04
_DOUBT = 0.25  # no one exponent holds over a wide range of sizes


class Level(NamedTuple):
    """The time, compute and size of an ordinary step, each as a logarithm."""

    time: float
    compute: float
    size: float


class Scaling(Struct, frozen=True, array_like=True):
    """How a time goes with the size of a step: 0 is not at all, as with fixed padding, and 1 in proportion.

    It is learnt from the changes between neighbouring steps, which a slowdown leaves as they were.
    """

    exponent: float = 1.0
    weight: float = _PRIOR_WEIGHT

    def learn(self, times: list[int], size_changes: list[float]) -> Scaling:
        logs = list(map(math.log, times))
        total = self.exponent * self.weight
        for change, size_change in zip(map(sub, logs[1:], logs), size_changes, strict=True):
            limit = 2 * abs(size_change) + 0.2  # more than that is a stall, whatever the size did
            total += size_change * (limit if change > limit else -limit if change < -limit else change)
        weight = self.weight + sum(map(mul, size_changes, size_changes))
        return Scaling(min(2.0, max(0.0, total / weight)), weight)

    def most_explained(self, size_change: float) -> float:
        """Give the greatest change in time that a change in size can explain. Both are logarithms."""
        doubt = min(1.0, _DOUBT + 1.5 * math.sqrt(_PRIOR_WEIGHT / self.weight))
        return size_change * min(2.0, max(0.0, self.exponent + math.copysign(doubt, size_change)))


class RecentRows(Struct):
    """Holds the latest rows, and reads them in chunks of ten, however they were cut into blocks."""

    steps: list[int] = []
    times: list[int] = []
    computes: list[int] = []
    sizes: list[float] = []
    read: int = 0  # rows up to here are in a chunk
    end_step: int = 0
    stride: int = 1
    time_scaling: Scaling = field(default_factory=Scaling)
    compute_scaling: Scaling = field(default_factory=Scaling)
    row_noise: float = 0.0  # the standard deviation of the logarithm of one step's time
    _time_ratio: float = _LEAST_OUTLIER_RATIO  # to the quicker rows of a chunk, above which one is an outlier
    _compute_ratio: float = _LEAST_OUTLIER_RATIO
    _chunks: int = 0
    _unit: float = 0.0  # the tokens or FLOPs that a size of 1 stands for

    def add(self, block: Steps, times: list[int]) -> None:
        if self.read > 2 * _KEPT_ROWS:
            self.forget()
        stride, rows = block.stride, len(times)
        self.stride, self.end_step = stride, block.step + stride * rows
        self.steps += range(block.step, self.end_step, stride)
        for column, values in ((self.times, times), (self.computes, block.compute)):
            column += values if stride == 1 and all(values) else [value // stride or 1 for value in values]
        if self._unit and len(block.sizes) == 1 and block.sizes[0]:
            self.sizes += [block.sizes[0] / stride / self._unit] * rows
        elif self._unit and block.sizes and all(block.sizes):
            self.sizes += [size / stride / self._unit for size in block.sizes]
        elif self._unit or block.sizes:
            self._add_patchy_sizes(block)
        else:
            self.sizes += [float(block.batches)] * rows

    @property
    def has_sizes(self) -> bool:
        """Whether rows came with sizes. Otherwise a step's size is its number of micro-batches."""
        return bool(self._unit)

    def _add_patchy_sizes(self, block: Steps) -> None:
        """Add sizes of which some are unknown. An unknown one, and the first known, repeat the last."""
        for size in row_math.sizes(block):
            last = self.sizes[-1] if self.sizes and (size or self._unit) else float(block.batches)
            self._unit = self._unit or size / block.stride / last
            self.sizes.append(size / block.stride / self._unit if size else last)

    def forget(self) -> None:
        if (old := self.read - _KEPT_ROWS) > 0:
            del self.steps[:old], self.times[:old], self.computes[:old], self.sizes[:old]
            self.read -= old

    @property
    def step(self) -> int:
        """The step at which the last chunk that was read ends."""
        return self.steps[self.read] if self.read < len(self.steps) else self.end_step

    def read_chunk(self) -> tuple[Level, list[tuple[int, int]]]:
        """Read the next chunk. Give its level, and the step and excess compute of each heavy row in it."""
        first, self.read = self.read, self.read + CHUNK_ROWS
        self._chunks += 1
        sizes = self.sizes[first : self.read]
        size, count = sizes[0], self._chunks
        times: Sequence[float]
        computes: Sequence[float]
        is_even = sizes.count(size) == CHUNK_ROWS
        if (count < 64 or not count % 16) and not (is_even and self.sizes[max(0, first - 1)] == size):
            self._learn_scaling(first - 1 if first else UNTRUSTED_ROWS)
        if is_even:
            times, computes = self.times[first : self.read], self.computes[first : self.read]
        else:
            size = sum(sizes) / CHUNK_ROWS
            times = self._at_size(self.times, self.time_scaling, size, first, self.read)
            computes = self._at_size(self.computes, self.compute_scaling, size, first, self.read)
        if count < 8 or not count % (8 if count < 64 else 64):
            self.row_noise = self._noise(self.times, self.time_scaling)
            noises = self.row_noise, self._noise(self.computes, self.compute_scaling)
            self._time_ratio, self._compute_ratio = map(_outlier_ratio, noises)
        ordered = sorted(computes)
        compute, limit = _ordinary(ordered, self._compute_ratio), ordered[3] * self._compute_ratio
        heavy = self._heavy(first, computes, compute, limit) if ordered[-1] > limit else []
        time = _ordinary(sorted(times), self._time_ratio)
        return Level(math.log(time), math.log(compute), math.log(size)), heavy

    def heavy_in_tail(self, level: Level) -> list[tuple[int, int]]:
        """Give the step and excess compute of each heavy row that is in no chunk yet."""
        size, usual = math.exp(level.size), math.exp(level.compute)
        computes = self._at_size(self.computes, self.compute_scaling, size, self.read, len(self.steps))
        return self._heavy(self.read, computes, usual, usual * self._compute_ratio)

    def above(self, level: Level, count: int, since: int) -> tuple[list[int], list[float]]:
        """Give the steps of the last `count` rows from step `since` on, and their excess over `level`."""
        rows = [
            i for i in range(max(0, self.read - min(count, _KEPT_ROWS)), self.read) if self.steps[i] >= since
        ]
        exponent = self.time_scaling.exponent
        return [self.steps[i] for i in rows], [
            math.log(self.times[i]) - level.time - exponent * (math.log(self.sizes[i]) - level.size)
            for i in rows
        ]

    def level_of(self, start: int, end: int) -> Level:
        """Give the level of the rows between two steps."""
        rows = slice(bisect_left(self.steps, start), bisect_left(self.steps, end))
        size = sum(self.sizes[rows]) / len(self.sizes[rows])
        time, compute = (
            centre(self._at_size(column, scaling, size, rows.start, rows.stop))
            for column, scaling in ((self.times, self.time_scaling), (self.computes, self.compute_scaling))
        )
        return Level(math.log(time), math.log(compute), math.log(size))

    def _heavy(
        self, first: int, computes: Sequence[float], usual: float, limit: float
    ) -> list[tuple[int, int]]:
        return [
            (self.steps[row], round(self.computes[row] * (1 - usual / compute)))
            for row, compute in enumerate(computes, first)
            if compute > limit and compute > usual + _LEAST_EXCESS
        ]

    def _at_size(
        self, column: list[int], scaling: Scaling, size: float, first: int, last: int
    ) -> list[float]:
        exponent = scaling.exponent
        rows = zip(column[first:last], self.sizes[first:last], strict=True)
        return [time * (size / own) ** exponent for time, own in rows]

    def _learn_scaling(self, first: int) -> None:
        logs = list(map(math.log, self.sizes[first : self.read]))
        changes = list(map(sub, logs[1:], logs))
        self.time_scaling = self.time_scaling.learn(self.times[first : self.read], changes)
        self.compute_scaling = self.compute_scaling.learn(self.computes[first : self.read], changes)

    def _noise(self, column: list[int], scaling: Scaling) -> float:
        """Estimate a row's noise from the quicker half of each chunk, which heavy steps do not reach."""
        spreads = []
        for last in range(self.read, max(CHUNK_ROWS - 1, self.read - 8 * CHUNK_ROWS), -CHUNK_ROWS):
            ordered = sorted(self._at_size(column, scaling, self.sizes[last - 1], last - CHUNK_ROWS, last))
            spreads.append(ordered[4] / ordered[0])
        # Of ten normal values, the lowest lies 1.4 deviations below the fifth.
        return math.log(sorted(spreads)[(len(spreads) - 1) // 2]) / 1.4


def _outlier_ratio(noise: float) -> float:
    """Give the ratio above which a row is an outlier. Any stall is one, so it is searched for a rhythm."""
    return max(_LEAST_OUTLIER_RATIO, math.exp(min(_OUTLIER_DEVIATIONS * noise, math.log(STALL_RATIO))))


def _ordinary(ordered: list[float], outlier_ratio: float) -> float:
    """The mean of a chunk without its outliers and extremes."""
    last = bisect_right(ordered, ordered[3] * outlier_ratio) - 1
    return sum(ordered[1:last]) / (last - 1)
