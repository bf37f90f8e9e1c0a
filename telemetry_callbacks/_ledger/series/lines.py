"""Thins a line to a bounded number of points, and keeps its extremes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class _Bucket(Struct, array_like=True, gc=False):
    x: int | float  # of the highest value, so that a spike is drawn where it was
    low: int | float = math.inf
    high: int | float = -math.inf
    total: float = 0.0
    count: int = 0
    non_finite_x: int | float | None = None


class Envelope(Struct):
    """A thinned line: the least, mean and greatest value in equal stretches of x.

    The stretches double in width, to keep their number near `limit`.
    """

    limit: int
    _width: int = 1
    _buckets: dict[int, _Bucket] = {}

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def add(self, x: float, value: float) -> None:
        if math.isfinite(value):
            self.include(x, value, value, value, 1)
        elif (bucket := self._bucket(x)).non_finite_x is None:
            bucket.non_finite_x = x

    def add_run(self, x: int, stride: int, values: Sequence[float]) -> None:
        """Add finite values at `x`, `x + stride` and so on."""
        done = 0
        while done < len(values):
            part = values[done : done + math.ceil((self._width - x % self._width) / stride)]
            high = max(part)
            self.include(x + part.index(high) * stride, min(part), high, sum(part), len(part))
            done, x = done + len(part), x + len(part) * stride

    def include(self, x: float, low: float, high: float, total: float, count: int) -> None:
        bucket = self._bucket(x)
        if high > bucket.high:
            bucket.x, bucket.high = x, high
        if low < bucket.low:
            bucket.low = low
        bucket.total += total
        bucket.count += count

    def merge(self, other: Envelope, last: float, shift: float = 0) -> None:
        """Take in another line, moved by `shift`, with nothing beyond `last`."""
        for bucket in other._buckets.values():
            x = min(last, round(bucket.x + shift, 3))
            self.include(x, bucket.low, bucket.high, bucket.total, bucket.count)
            if bucket.non_finite_x is not None:
                self.add(min(last, bucket.non_finite_x + shift), math.nan)

    def thin(self, limit: int) -> None:
        while len(self._buckets) > max(2, limit):
            wider = Envelope(len(self._buckets), 2 * self._width)
            wider.merge(self, math.inf)
            self._width, self._buckets = wider._width, wider._buckets

    def columns(self, scale: float = 1.0) -> dict[str, Any]:
        """Give the line as columns for a chart.

        A point with no finite value is None. `low` and `high` are there only if they differ.
        """
        buckets = [bucket for _, bucket in sorted(self._buckets.items())]
        columns: dict[str, Any] = {
            "x": [bucket.x for bucket in buckets],
            "mean": [_short(b.total / b.count * scale) if b.count else None for b in buckets],
            "nonFinite": [bucket.non_finite_x for bucket in buckets if bucket.non_finite_x is not None],
        }
        if any(bucket.low < bucket.high for bucket in buckets):
            columns["low"] = [_short(bucket.low * scale) for bucket in buckets]
            columns["high"] = [_short(bucket.high * scale) for bucket in buckets]
        return columns

    def _bucket(self, x: float) -> _Bucket:
        bucket = self._buckets.get(int(x // self._width))
        if bucket is not None:
            return bucket
        self.thin(self.limit)
        return self._buckets.setdefault(int(x // self._width), _Bucket(x))


def _short(value: float) -> float | None:
    rounded = float(f"{value:.4g}")
    return rounded if math.isfinite(rounded) else None
