"""One timer's total on each rank, in a form that is quick to add up over hundreds of attempts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

_LANE_BYTES = 8
_MOST_PACKED = 2**48  # nine years in microseconds, which leaves room in a lane for 65,536 attempts


class RankTotals(Struct, array_like=True):
    """One timer's microseconds by rank. A rank that never ran the timer has no total."""

    _by_rank: dict[int, int] = {}
    _packed: bytes = b""  # once concluded, in its place: a lane for each of the ranks from 0 on

    def __bool__(self) -> bool:
        return bool(self._by_rank or self._packed)

    def add(self, times: Sequence[int | None]) -> None:
        totals = self._by_rank
        for rank, time in enumerate(times):
            if time is not None:
                totals[rank] = totals.get(rank, 0) + time

    def conclude(self) -> None:
        """Pack the totals once no more times will come, unless a rank is missing or a time cannot be true."""
        times = [self._by_rank.get(rank, -1) for rank in range(len(self._by_rank))]
        if times and all(0 <= time < _MOST_PACKED for time in times):
            self._packed = b"".join(time.to_bytes(_LANE_BYTES, "little") for time in times)
            self._by_rank = {}


def summed_by_rank(attempts: Iterable[RankTotals]) -> dict[int, int]:
    """Add up several attempts' totals, in rank order."""
    totals: Counter[int] = Counter()
    lanes = size = 0
    for attempt in attempts:
        totals.update(attempt._by_rank)
        # Read as one long number, all the lanes are added at once, and none carries into the next.
        lanes, size = lanes + int.from_bytes(attempt._packed, "little"), max(size, len(attempt._packed))
    packed = lanes.to_bytes(size, "little")
    for rank, first in enumerate(range(0, size, _LANE_BYTES)):
        totals[rank] += int.from_bytes(packed[first : first + _LANE_BYTES], "little")
    return dict(sorted(totals.items()))
