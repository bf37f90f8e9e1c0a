"""Counts durations in bounded memory."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

from msgspec import Struct, field

_ROOM = 2048
_EXACT_LONGEST = 256  # stalls are among these, and their length matters
_SIGNIFICANT_BITS = 10
_FINAL_ROOM, _FINAL_EXACT_LONGEST = 512, 16


class Histogram(Struct):
    """Counts how often each duration occurred.

    It is exact up to 2,048 distinct values. Beyond that, all but the longest are rounded by at most 0.1%.
    """

    counts: Counter[int] = field(default_factory=Counter)
    _limit: int = _ROOM

    def add(self, values: Iterable[int]) -> None:
        self.counts.update(values)
        if len(self.counts) > self._limit:
            self._coarsen(_EXACT_LONGEST)

    def thin(self) -> None:
        """Round a complete histogram that has over 512 distinct values, since a run may have hundreds of
        them.
        """
        if len(self.counts) > _FINAL_ROOM or self._limit > _ROOM:
            self._coarsen(_FINAL_EXACT_LONGEST)

    def copy(self) -> Histogram:
        return Histogram(self.counts.copy(), self._limit)

    def _coarsen(self, exact_longest: int) -> None:
        counts = self.counts
        for value in sorted(counts)[:-exact_longest]:
            shift = value.bit_length() - _SIGNIFICANT_BITS
            if shift > 0 and (middle := (value >> shift << shift) | (1 << shift - 1)) != value:
                counts[middle] += counts.pop(value)
        self._limit = len(counts) + _ROOM


def quantiles(counts: Mapping[int, int], *shares: float) -> list[int]:
    """Give the quantiles at `shares` of values with these `counts`, which are not empty.

    Each is a value that occurred: the lower one where it falls between two.
    """
    values = sorted(counts)
    ranks = list(accumulate(map(counts.__getitem__, values)))
    return [values[bisect_right(ranks, int(share * (ranks[-1] - 1)))] for share in shares]
