"""The heat map: how far behind the middle rank each rank was, over time."""

from __future__ import annotations

import heapq
import statistics
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ..._core.records import RankSums

MAX_ROWS = 128
COLUMNS = 100
MAX_TIMERS = 6
_KEPT_TIMERS = 8  # a column's most uneven ones, since it is the whole run that decides which are shown
_NAMED_FROM = 10  # a cell below this is noise, and is not worth the bytes of its rank
_WHOLE_STEP = ""
_BLANK = -1


class _HeatColumn(Struct, array_like=True):
    start: int
    end: int
    time: int  # of the steps in it
    # By timer and row. A cell is thousandths of the steps' time, times the ranks, plus its own rank:
    # as one number, the worse of two cells is the greater.
    cells: dict[str, list[int]]
    steps: tuple[int, int]  # finished before it, and by its end


class HeatMap(Struct):
    """Collects each rank's lag over time, for the heat map.

    Where ranks share a row, the row shows the slowest. Only one column is held rank by rank.
    """

    _ranks: int
    _width: int = 0  # the least time in a column
    _columns: list[_HeatColumn] = []
    _sums: dict[str, list[int | None]] = {}
    _start: int | None = None
    _end: int = 0
    _time: int = 0
    _steps: tuple[int, int] = (0, 0)

    @property
    def _group(self) -> int:
        return -(-self._ranks // MAX_ROWS)

    def add(self, sums: RankSums) -> None:
        if self._start is None:
            self._start = self._end = max(0, sums.at - sums.time) if sums.time else 0
            self._steps = max(0, sums.step - max(sums.rows, default=0)), sums.step
        self._steps = self._steps[0], max(self._steps[1], sums.step)
        self._time += sums.time or sums.at - self._end
        self._end = max(sums.at, self._end)
        lags = zip(sums.rows, sums.lag, strict=False)
        self._include(_WHOLE_STEP, [lag if rows else None for rows, lag in lags])
        for name, times in sums.timers.items():
            self._include(name, times)
        if self._end - self._start >= self._width:
            self._close_column()
            if len(self._columns) >= 2 * COLUMNS:
                self.thin(3 * COLUMNS // 2)

    def thin(self, columns: int) -> None:
        """Join neighbours until there are no more than that many."""
        self._close_column()
        while len(self._columns) > columns:
            span = self._columns[-1].end - self._columns[0].start
            self._width = max(self._width * 5 // 4, span // columns) + 1
            joined: list[_HeatColumn] = []
            for column in self._columns:
                if joined and column.end - joined[-1].start <= self._width:
                    column = self._joined(joined.pop(), column)
                joined.append(column)
            self._columns = joined

    def merge(self, other: HeatMap, shift: int, timers: Sequence[str]) -> None:
        """Take in the finished map of a later attempt, which has no more ranks, with those timers alone."""
        for column in other._columns:
            cells = {name: row for name, row in column.cells.items() if name == _WHOLE_STEP or name in timers}
            if other._ranks != self._ranks:
                cells = {
                    name: self._rows([divmod(cell, other._ranks) for cell in row if cell != _BLANK])
                    for name, row in cells.items()
                }
            self._columns.append(
                _HeatColumn(column.start + shift, column.end + shift, column.time, cells, column.steps)
            )

    def data(self, timers: Sequence[str]) -> dict[str, Any] | None:
        names = [name for name in (_WHOLE_STEP, *timers) if any(name in c.cells for c in self._columns)]
        if not names:
            return None
        return {
            "ranks": self._ranks,
            "group": self._group,
            "columns": [[column.start / 1e6, column.end / 1e6] for column in self._columns],
            "steps": [column.steps for column in self._columns],
            "views": [self._view(name) for name in names],
        }

    def _view(self, name: str) -> dict[str, Any]:
        columns, size = [column.cells.get(name, []) for column in self._columns], self._ranks
        cells = [[None if cell == _BLANK else cell // size for cell in column] for column in columns]
        view: dict[str, Any] = {"timer": name or None, "cells": cells}
        if self._group > 1:
            view["slowest"] = [
                {row: cell % size for row, cell in enumerate(column) if cell >= _NAMED_FROM * size}
                for column in columns
            ]
        return view

    def _include(self, name: str, times: Sequence[int | None]) -> None:
        before = self._sums.get(name)
        if before is None or len(before) != len(times):
            if times:
                self._sums[name] = list(times)
        else:
            pairs = zip(before, times, strict=True)
            self._sums[name] = [a if b is None else b if a is None else a + b for a, b in pairs]

    def _close_column(self) -> None:
        if self._start is not None and self._time > 0 and self._end > self._start:
            cells = {name: row for name, times in self._sums.items() if (row := self._cells(name, times))}
            self._columns.append(
                _HeatColumn(self._start, self._end, self._time, _most_uneven(cells), self._steps)
            )
            self._start, self._steps = self._end, (self._steps[1], self._steps[1])
        self._sums, self._time = {}, 0

    def _cells(self, name: str, times: list[int | None]) -> list[int]:
        known = [(time, rank) for rank, time in enumerate(times[: self._ranks]) if time is not None]
        if len(known) < 2:
            return []
        # Lags are counted from each step's middle rank already.
        middle = 0 if name == _WHOLE_STEP else statistics.median_low([time for time, _ in known])
        scale = 1000 / self._time
        return self._rows([(round((t - middle) * scale) if t > middle else 0, rank) for t, rank in known])

    def _rows(self, shares: list[tuple[int, int]]) -> list[int]:
        size, group = self._ranks, self._group
        cells = [_BLANK] * -(-size // group)
        for share, rank in shares:
            if (cell := share * size + rank) > cells[rank // group]:
                cells[rank // group] = cell
        return cells

    def _joined(self, a: _HeatColumn, b: _HeatColumn) -> _HeatColumn:
        """Join two columns.

        Each cell is the mean over both columns' time, and goes to the rank of the worse one.
        """
        size, weight = self._ranks, a.time / (a.time + b.time)
        both = {
            name: [
                max(x, y)
                if _BLANK in (x, y)
                else round(x // size * weight + y // size * (1 - weight)) * size + (x if x > y else y) % size
                for x, y in zip(a.cells[name], b.cells[name], strict=True)
            ]
            for name in a.cells
            if name in b.cells
        }
        steps = min(a.steps[0], b.steps[0]), max(a.steps[1], b.steps[1])
        return _HeatColumn(a.start, b.end, a.time + b.time, _most_uneven(a.cells | b.cells | both), steps)


def _most_uneven(cells: dict[str, list[int]]) -> dict[str, list[int]]:
    if len(cells) <= _KEPT_TIMERS + 1:
        return cells
    names = heapq.nlargest(_KEPT_TIMERS + 1, cells, key=lambda name: (name == _WHOLE_STEP, max(cells[name])))
    return {name: cells[name] for name in names}
