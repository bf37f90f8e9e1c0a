"""Many ranks' rows of the same steps, packed so that they can be read a step at a time.

Thousands of ranks' lists would set off full garbage collections, which hold the GIL. Flat arrays do not.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from itertools import zip_longest

from ..._core import row_math
from ..._core.records import Column, Phase, Steps

RankRow = tuple[list[int], list[int], list[int], list[int]]  # compute, data, other and sync, each by rank


class Columns:
    """Holds many ranks' rows of the same steps in flat arrays.

    `own` is rank zero's block, which must also be the first added.
    """

    def __init__(self, own: Steps) -> None:
        self.own = own
        self.ranks: list[int] = []
        self.common = len(own.compute)  # rows that every rank has: one that died has fewer
        self.first_lengths: list[int] = []  # only for an attempt's first row
        self.sizes: list[int] = []  # the largest of any rank, which sets the pace
        self._length = len(own.compute)
        self._zeros = [0] * self._length
        self._flat = [array("q") for _ in range(4)]
        self._phase_totals: dict[tuple[int, str], int] = {}
        self._away: dict[int, dict[int, int]] = {}  # by row, then by place in `ranks`
        self._in_parts: dict[int, array[int]] = {}  # by place in `ranks`
        self._part_totals: dict[str, list[int]] = {}
        self._tally_totals: dict[str, list[int]] = {}

    def add(self, rank: int, block: Steps) -> None:
        rows, index = len(block.compute), len(self.ranks)
        self.ranks.append(rank)
        for flat, column in zip(
            self._flat, (block.compute, block.data, block.other, block.sync), strict=True
        ):
            flat.fromlist(column if len(column) == self._length else (column + self._zeros)[: self._length])
        if block.sizes:
            sizes = row_math.sizes(block)
            self.sizes = [a if a > b else b for a, b in zip(self.sizes or sizes, sizes, strict=False)]
        if rows < self.common:
            self.common = rows
        for phase in block.phases:
            key, away = (phase.row, phase.category), self._away.setdefault(phase.row, {})
            self._phase_totals[key] = self._phase_totals.get(key, 0) + phase.duration
            away[index] = away.get(index, 0) + phase.duration
        if block.parts:
            self._in_parts[index] = array("q", row_math.in_parts(block))
        for totals, named in ((self._part_totals, block.parts), (self._tally_totals, block.tallies)):
            for each in named:
                pairs = zip_longest(totals.get(each.name, ()), each.values, fillvalue=0)
                totals[each.name] = list(map(sum, pairs))
        if self.own.at == 0:
            self.first_lengths.append(row_math.length(row_math.cut(block, 0, 1)))

    def rows(self) -> Iterator[RankRow]:
        for row in range(self.common):
            compute, data, other, sync = (flat[row :: self._length].tolist() for flat in self._flat)
            yield compute, data, other, sync

    def away(self, row: int) -> list[int] | None:
        """Each rank's time in phases."""
        times = self._away.get(row)
        return None if times is None else [times.get(index, 0) for index in range(len(self.ranks))]

    def outside_parts(self, row: int, times: list[int]) -> list[int]:
        """Take each rank's productive parts off its time in a row."""
        if not (in_parts := self._in_parts):
            return times
        return [max(0, time - in_parts[i][row]) if i in in_parts else time for i, time in enumerate(times)]

    def mean_parts_and_tallies(self) -> list[list[Column]]:
        ranks = len(self.ranks)
        return [
            [Column(name, [round(total / ranks) for total in totals[name][: self.common]]) for name in totals]
            for totals in (self._part_totals, self._tally_totals)
        ]

    def mean_phases(self, extra: dict[tuple[int, str], int]) -> list[Phase]:
        """Give the phases' mean durations over the ranks, each placed where rank zero had it.

        `extra` adds to the totals over ranks.
        """
        totals = dict(extra)
        for key, total in self._phase_totals.items():
            totals[key] = totals.get(key, 0) + total
        offsets = {(phase.row, phase.category): phase.offset for phase in reversed(self.own.phases)}
        return [
            Phase(*key, offsets.get(key, 0), duration)
            for key, total in totals.items()
            if key[0] < self.common and (duration := round(total / len(self.ranks)))
        ]
