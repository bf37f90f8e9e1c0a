"""How a figure moved over an attempt, in bounded memory."""

from __future__ import annotations

import math
import struct
from operator import add
from typing import NamedTuple

from msgspec import Struct

_MAX_POINTS = 32
_SUMS = struct.Struct("<3d")


class Point(NamedTuple):
    """One point of a trend: the weighted mean position and value of some readings."""

    position: float
    value: float
    weight: float


class Trend(Struct, gc=False):
    """Weighted means of consecutive readings. When the points run out, neighbours are merged."""

    # For each point: position and value, each times weight, and weight. As bytes, since many attempts on
    # many hosts have millions, which as lists would give the garbage collector seconds of work.
    _sums: bytes = b""
    _per_point: int = 1
    _room: int = 0  # readings that the last point still takes

    def add(self, position: float, value: float, weight: float = 1) -> None:
        if not math.isfinite(value) or weight <= 0:
            return
        if not self._room:
            if len(self._sums) == _MAX_POINTS * _SUMS.size:
                sums = list(_SUMS.iter_unpack(self._sums))
                pairs = zip(sums[::2], sums[1::2], strict=True)
                self._sums = b"".join(_SUMS.pack(*map(add, *pair)) for pair in pairs)
                self._per_point *= 2
            self._sums += bytes(_SUMS.size)
            self._room = self._per_point
        self._room -= 1
        last = map(add, _SUMS.unpack(self._sums[-_SUMS.size :]), (position * weight, value * weight, weight))
        self._sums = self._sums[: -_SUMS.size] + _SUMS.pack(*last)

    def points(self) -> list[Point]:
        sums = _SUMS.iter_unpack(self._sums)
        return [Point(position / weight, value / weight, weight) for position, value, weight in sums]
