"""Divides a rank's compute among the productive parts of its steps, off the training thread."""

from __future__ import annotations

from collections import Counter

from ..._core.parts import TIMER_PREFIX, is_member, whole_of
from ..._core.records import Column, Steps
from .events import PartChange, PartTallies, SideTime


class PartBook:
    """Adds up one rank's compute by productive part, for each row and window.

    Each `work` is the nanoseconds that this rank has computed so far, without its waits for others.
    """

    def __init__(self) -> None:
        self.is_used = False  # most jobs have no parts, and their steps should not pay for this
        self.totals: Counter[str] = Counter()
        self._part: str | None = None
        self._since = 0
        self._window_start: Counter[str] = Counter()
        # A step may be declared finished late, so what follows the last batch is kept apart from its row.
        self._times: Counter[str] = Counter()
        self._tallies: Counter[str] = Counter()
        self._row_times: Counter[str] = Counter()
        self._row_tallies: Counter[str] = Counter()

    def add(self, event: PartChange | PartTallies | SideTime, work: int) -> None:
        self.is_used = True
        if isinstance(event, PartChange):
            self._charge(work)
            self._part = event.name
        elif isinstance(event, PartTallies):
            self._tallies.update(event.tallies)
        else:
            self._times[event.name] += event.ns
            self.totals[event.name] += event.ns

    def end_batch(self, work: int) -> None:
        self._charge(work)
        self._row_times += self._times
        self._row_tallies += self._tallies
        self._times, self._tallies = Counter(), Counter()

    def end_row(self, block: Steps) -> None:
        """Write the parts and tallies of the row that has just been added to `block`."""
        _extend(block.parts, _microseconds(self._row_times), len(block.compute))
        _extend(block.tallies, self._row_tallies, len(block.compute))
        self._row_times, self._row_tallies = Counter(), Counter()

    def fill_open_row(self, block: Steps, work: int) -> None:
        _extend(block.parts, _microseconds(self._row_times + self._times + self._uncharged(work)), 1)

    def take_timers(self) -> Counter[str]:
        """Give each part's microseconds since the last call, under its timer's name."""
        times, self._window_start = self.totals - self._window_start, self.totals.copy()
        return Counter({TIMER_PREFIX + name: time for name, time in _microseconds(times).items()})

    def _uncharged(self, work: int) -> Counter[str]:
        if (part := self._part) is None:
            return Counter()
        return Counter(
            dict.fromkeys((whole_of(part), part) if is_member(part) else (part,), work - self._since)
        )

    def _charge(self, work: int) -> None:
        times, self._since = self._uncharged(work), work
        self._times += times
        self.totals += times


def _microseconds(times: Counter[str]) -> Counter[str]:
    return +Counter({name: ns // 1000 for name, ns in times.items()})


def _extend(columns: list[Column], values: Counter[str], rows: int) -> None:
    """Add one row's values to the columns, which then all have `rows` of them."""
    known = {column.name for column in columns}
    columns += [Column(name, [0] * (rows - 1)) for name in values if name not in known]
    for column in columns:
        column.values.append(values[column.name])
