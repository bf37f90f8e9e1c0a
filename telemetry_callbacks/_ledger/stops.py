"""Keeps track of when training stopped for a phase, such as a save or an evaluation."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct, field

from .._core import row_math
from .._core.records import Phase, Steps

_MAX_DIFFERENT_GAPS = 1024
_RECENT_STOPS = 16


class Stop(NamedTuple):
    """The time in one phase category between two steps."""

    step: int
    time: int
    phases: int
    steps_done: int  # when it came: `step`, or the next if it came inside that step and at its very end
    compute_before: int  # of all those steps


class StopLog(Struct):
    """Counts an attempt's stops by category, and keeps the latest ones and the gaps between all."""

    recent: dict[str, tuple[Stop, ...]] = {}  # by category, oldest first
    _counts: Counter[str] = field(default_factory=Counter)
    _gaps: Counter[tuple[str, int]] = field(default_factory=Counter)  # by category and number of steps

    def copy(self) -> StopLog:
        return StopLog(dict(self.recent), self._counts.copy(), self._gaps.copy())

    def add(self, block: Steps, first_step: int, compute_before: int) -> None:
        """Add the stops in some rows. The attempt began at `first_step`."""
        by_stop: dict[tuple[int, str], list[Phase]] = {}
        for phase in block.phases:
            by_stop.setdefault((phase.row, phase.category), []).append(phase)
        lengths = row_math.row_lengths(block)
        sums = list(accumulate(block.compute, initial=compute_before))
        for (row, category), phases in sorted(by_stop.items()):
            self._counts[category] += 1
            step = block.step + row * block.stride
            after = lengths[row] - max(phase.offset + phase.duration for phase in phases)
            done = row + (2 * after * block.batches < block.compute[row])
            time = sum(phase.duration for phase in phases)
            stop = Stop(step, time, len(phases), block.step + done * block.stride, sums[done])
            earlier = self.recent.get(category, ())[1 - _RECENT_STOPS :]
            self.recent[category] = (*earlier, stop)
            gap = step - (earlier[-1].step if earlier else first_step)
            if gap > 0 and ((category, gap) in self._gaps or len(self._gaps) < _MAX_DIFFERENT_GAPS):
                self._gaps[category, gap] += 1

    def count(self, category: str, open_row: Steps | None) -> int:
        """How often training stopped for a phase. Two saves with no step between them are one stop."""
        in_open_row = open_row is not None and any(phase.category == category for phase in open_row.phases)
        return self._counts[category] + in_open_row

    def gaps(self, category: str) -> Counter[int]:
        """How often each number of steps lay between two stops for a phase."""
        return Counter({gap: count for (name, gap), count in self._gaps.items() if name == category})
