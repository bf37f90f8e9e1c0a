"""Counts, step by step, which ranks were behind the middle one. `stragglers` judges the counts.

Counts, unlike sums, are not moved by another rank's one long hiccup.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import add

from ..._core.categories import STALL_EXCESS, STALL_RATIO
from ..._core.records import RankSums

# (share of the middle rank's step, microseconds): a lag must exceed both.
_LATE = (0.06, 2_000)
_SEVERE = (0.5, 25_000)
# Between steps, rank zero alone draws progress bars and writes logs.
_HOUSEKEEPING = 10_000

BY_RANK = ("rows", "lag", "spikes", "data_lag", "late", "late_lag", "severe", "severe_lag")


def lower_median(values: Sequence[int]) -> int:
    """Give the median, or the lower of the two middle values.

    Half of the ranks may exceed it, so one of two, or two of four, can be slow.
    """
    return sorted(values)[(len(values) - 1) // 2]


class Lags:
    """Adds one window's lags behind the middle rank to `sums`.

    Each row's lists go by place in `ranks`, rank zero first.
    """

    def __init__(self, sums: RankSums, ranks: Sequence[int], world_size: int) -> None:
        if not sums.rows:
            for name in BY_RANK:
                setattr(sums, name, [0] * world_size)
            sums.other_lag = [0] * world_size  # not in BY_RANK, since older journals lack it
        self.rows = 0
        self._sums, self._ranks = sums, ranks
        self._totals = [0] * len(ranks)
        self._middles = 0
        self._were_severe: set[int] = set()

    def add_row(
        self, own: list[int], data: Sequence[int], other: Sequence[int], length: int, *, measured: bool
    ) -> None:
        """Count which ranks were late in one row.

        `own` is each rank's time without its waits. `measured` is whether collectives were timed.
        """
        sums = self._sums
        if 0 < (chores := other[0] - _about_middle(other[1:])) <= _HOUSEKEEPING:
            own[0] -= chores
            sums.chores += chores
        middle, usual_data, usual_other = _about_middle(own), _about_middle(data), _about_middle(other)
        self.rows += 1
        self._totals = list(map(add, self._totals, own))
        self._middles += middle
        sums.time += length
        late = middle + max(_LATE[0] * middle, _LATE[1])
        severe = max(_SEVERE[0] * middle, _SEVERE[1])
        stall = max((STALL_RATIO - 1) * middle, STALL_EXCESS)
        before, self._were_severe = self._were_severe, set()
        for index in [index for index, time in enumerate(own) if time > late] if max(own) > late else ():
            rank, lag = self._ranks[index], own[index] - middle
            for_input = min(lag, max(0, data[index] - usual_data))
            if lag > severe:
                # A rank held up after a step's collective makes the others wait in the next, unseen.
                if not measured and before and rank not in before and for_input < lag / 2:
                    continue
                self._were_severe.add(rank)
                sums.severe[rank] += 1
                sums.severe_lag[rank] += lag
                if lag > stall:
                    sums.spikes[rank] += lag
            sums.late[rank] += 1
            sums.late_lag[rank] += lag
            sums.data_lag[rank] += for_input
            sums.other_lag[rank] += min(lag - for_input, max(0, other[index] - usual_other))

    def close(self) -> None:
        for rank, total in zip(self._ranks, self._totals, strict=True):
            self._sums.rows[rank] += self.rows
            self._sums.lag[rank] += total - self._middles


def _about_middle(values: Sequence[int]) -> int:
    """Estimate the median.

    Among many ranks a sample will do, and an odd stride meets every place within a host.
    """
    return lower_median(values[:: len(values) // 256 | 1])
