"""What an attempt's steps usually take, and how they depart from it. Incremental, and bounded in memory.

Rows are read ten at a time. Each such chunk gives a level, which `Levels` follows, and the rows that stand
out from it, among which `Recurrences` looks for a rhythm. A long row that neither explains may be a stall.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from ..._core import alert_names, row_math
from ..._core.categories import STALL_EXCESS, STALL_RATIO
from ..._core.records import Event, Steps
from ..._core.text import fine_duration
from .chunks import Chunk
from .levels import Levels, Slowdown
from .recent_rows import CHUNK_ROWS, UNTRUSTED_ROWS, RecentRows, Scaling
from .recurrences import Recurrence, Recurrences
from .rise import Rise

_MAX_ANNOUNCEMENTS = 20
_MAX_LONG_ROWS = 4096
_OPENING_ROWS = 3 * CHUNK_ROWS
_CLEARLY_MORE = 1.25
OTHER_PACE = 1.5  # beyond this ratio to the attempt's typical step, a step is judged by its neighbours


class LongRow(NamedTuple):
    """A row with over a second of compute on some rank, which may be a stall."""

    slowest: int  # the longest compute of any rank
    compute: int
    stride: int
    batches: int
    size: float  # of one of its steps
    expected: int = 0  # the compute of its neighbours, at its size; 0 is unknown


class _Verdicts(NamedTuple):
    slowdowns: list[Slowdown]
    rise: Rise | None
    recurrences: list[Recurrence]
    long_rows: dict[int, LongRow]


class StepModel(Struct):
    """Follows an attempt's steps, and finds slowdowns, recurring heavy steps and possible stalls."""

    _rows: RecentRows = field(default_factory=RecentRows)
    _levels: Levels = field(default_factory=Levels)
    _recurrences: Recurrences = field(default_factory=Recurrences)
    _long: dict[int, LongRow] = {}  # by step: those that are unexplained, or not in a chunk yet
    unlisted_stalls: list[tuple[int, int]] = []  # (step, excess) of those that `_long` had no room for
    _opening: list[tuple[int, int, float]] = []  # (step, compute, size) of the first rows
    _announcements: int = 0
    _verdicts: _Verdicts | None = None  # in place of the rows and chunks, once concluded

    def copy(self) -> StepModel:
        twin = _with_own_lists(self)
        twin._long, twin._recurrences = dict(self._long), self._recurrences.copy()
        twin._rows, twin._levels = _with_own_lists(self._rows), _with_own_lists(self._levels)
        return twin

    def add(self, block: Steps, times: list[int], slowest: Mapping[int, int] | None) -> list[Event]:
        """Take rows, with their step `times`, and give an event for each slowdown that they show."""
        rows = self._rows
        events: list[Event] = []
        if block.step != rows.end_step and rows.steps:
            if block.step < rows.end_step:
                return events  # only a damaged journal goes back
            # Rows were lost, as on a full disk, and nothing is known of their pace.
            self._drop_usual(self._long, rows.steps[rows.read :])
            self._levels = Levels(_ended=self.slowdowns())
            rows.read = len(rows.steps)
        rows.add(block, times)
        if (room := _OPENING_ROWS - len(self._opening)) > 0:
            first = len(rows.steps) - len(times)
            columns = (column[first : first + room] for column in (rows.steps, rows.computes, rows.sizes))
            self._opening += zip(*columns, strict=True)
        if slowest or max(block.compute) > STALL_EXCESS:
            new = zip(rows.steps[-len(times) :], block.compute, rows.sizes[-len(times) :], strict=True)
            for step, compute, size in new:
                if (longest := slowest.get(step, compute) if slowest else compute) > STALL_EXCESS:
                    self._long[step] = LongRow(longest, compute, block.stride, block.batches, size)
        while len(rows.steps) - rows.read >= CHUNK_ROWS:
            if (slowdown := self._read_chunk()) and self._announcements < _MAX_ANNOUNCEMENTS:
                self._announcements += 1
                at = block.at + row_math.length(block)
                events.append(Event(at, rows.step, alert_names.SLOWDOWN, _announcement(slowdown, rows.step)))
        return events

    def conclude(self) -> None:
        """Keep the answers and drop the rows and chunks that gave them, as no more rows will come."""
        self._verdicts = _Verdicts(self.slowdowns(), self.rise(), self.recurrences(), self.long_rows())
        self._rows, self._levels, self._long = _without_lists(self._rows), _without_lists(self._levels), {}

    @property
    def has_sizes(self) -> bool:
        return self._rows.has_sizes

    def slowdowns(self) -> list[Slowdown]:
        return self._verdicts.slowdowns if self._verdicts else self._levels.slowdowns(self._rows)

    def rise(self) -> Rise | None:
        return self._verdicts.rise if self._verdicts else self._levels.rise(self._rows)

    def recurrences(self) -> list[Recurrence]:
        return self._verdicts.recurrences if self._verdicts else list(self._with_tail()[0].found)

    def long_rows(self) -> dict[int, LongRow]:
        """Give, by step, the rows of over a second that no rhythm, change of pace or batch size explains."""
        if not self._long:
            return self._verdicts.long_rows if self._verdicts else {}
        long = dict(self._long)
        self._drop_usual(long, self._rows.steps[self._rows.read :])
        for step in self._with_tail()[1]:
            long.pop(step, None)
        return long

    def expected_in_opening(self, typical: float) -> dict[int, int]:
        """Give, by step, the compute that the first rows would have taken with no warm-up.

        It is empty unless the `typical` micro-batch would misjudge them: where their sizes vary, or the
        pace has changed much since.
        """
        opening = self._opening
        if len(opening) <= UNTRUSTED_ROWS:
            return {}
        pace, is_even, expected = _read_opening(tuple(opening), self._rows.compute_scaling)
        is_typical = len(opening) < _OPENING_ROWS or 1 / OTHER_PACE < pace / max(1, typical) < OTHER_PACE
        return {} if is_typical and (is_even or not self._rows.has_sizes) else dict(expected)

    def expected_next(self, step: int) -> dict[int, int]:
        """Give the open row's expected compute, if heavy work is due in it or the pace has changed."""
        due = [each for each in self._recurrences.found if each.expects(step)]
        if (level := self._levels.level) is None or not (due or self._levels.has_changed):
            return {}
        extra = sum(each.usual for each in due) // self._rows.stride
        return {step: round(math.exp(level.compute)) + extra}

    def _read_chunk(self) -> Slowdown | None:
        rows, levels, long = self._rows, self._levels, self._long
        first, start, was_opening = rows.read, levels.start, bool(long) and levels.is_opening
        step = rows.steps[first]
        level, heavy = rows.read_chunk()
        slowdown = levels.add(Chunk(step, level), rows)
        for explained in self._explain(self._recurrences, heavy) if heavy else ():
            long.pop(explained, None)
        if long and (was_opening or levels.start != start or next(reversed(long)) >= step):
            steps = rows.steps[first : rows.read]
            if was_opening or levels.start != start:  # rows that looked long were the start of a new pace
                steps = [step for step in rows.steps[: rows.read] if step >= levels.start]
            self._drop_usual(long, steps)
            if len(long) > _MAX_LONG_ROWS:
                self._make_room()
        return slowdown

    def _explain(self, recurrences: Recurrences, heavy: list[tuple[int, int]]) -> list[int]:
        """Search heavy rows for a rhythm, and give the steps that are now known to be planned work."""
        stride, trusted = self._rows.stride, self._opening[UNTRUSTED_ROWS - 1][0]
        return [
            explained
            for step, excess in heavy
            if step > trusted
            for explained in recurrences.add(step, excess * stride, stride)
        ]

    def _with_tail(self) -> tuple[Recurrences, list[int]]:
        """Give the recurrences, and the steps newly explained, as if the unfinished chunk had been read."""
        if (level := self._levels.level) is None or not (heavy := self._rows.heavy_in_tail(level)):
            return self._recurrences, []
        recurrences = self._recurrences.copy()
        return recurrences, self._explain(recurrences, heavy)

    def _drop_usual(self, long: dict[int, LongRow], steps: Iterable[int]) -> None:
        if (level := self._levels.level) is None or self._levels.is_opening:
            return
        exponent = self._rows.compute_scaling.exponent
        unit = math.exp(level.compute - exponent * level.size)
        for step in steps:
            if (row := long.get(step)) is not None:
                expected = round(unit * row.size**exponent * row.stride)
                # With room to spare, since the rules go by the whole attempt's median where that is near.
                if row.slowest < STALL_RATIO / 2 * expected:
                    del long[step]
                else:
                    long[step] = row._replace(expected=expected)

    def _make_room(self) -> None:
        """Drop the shortest of the long rows. Their stalls stay in the totals, with no exact place."""
        read = [step for step in self._long if step < self._rows.step]
        if len(read) <= _MAX_LONG_ROWS:
            return
        for step in sorted(sorted(read, key=self._long.__getitem__)[: _MAX_LONG_ROWS // 8]):
            row = self._long.pop(step)
            if row.slowest > max(STALL_RATIO * row.expected, row.expected + STALL_EXCESS):
                self.unlisted_stalls.append((step, max(0, row.compute - row.expected)))
        merged = sorted(self.unlisted_stalls)
        while len(merged) > _MAX_LONG_ROWS // 8:
            pairs = (merged[index : index + 2] for index in range(0, len(merged), 2))
            merged = [(pair[0][0], sum(excess for _, excess in pair)) for pair in pairs]
        self.unlisted_stalls = merged


@functools.lru_cache(maxsize=4)  # each window asks again
def _read_opening(
    opening: tuple[tuple[int, int, float], ...], scaling: Scaling
) -> tuple[float, bool, dict[int, int]]:
    """Give the first rows' compute for a size of 1, whether they have one size, and each one's due."""
    settled = opening[CHUNK_ROWS if len(opening) >= 2 * CHUNK_ROWS else UNTRUSTED_ROWS :]
    unit = median(compute / size**scaling.exponent for _, compute, size in settled)
    middle = median(math.log(size) for _, _, size in settled)
    expected = {}
    for step, compute, size in opening:
        most = unit * math.exp(scaling.exponent * middle + scaling.most_explained(math.log(size) - middle))
        expected[step] = round(unit * size**scaling.exponent) if compute > _CLEARLY_MORE * most else compute
    pace = median(compute / size for _, compute, size in settled)
    return pace, len({size for _, _, size in opening}) == 1, expected


def _announcement(slowdown: Slowdown, step: int) -> str:
    start, end, usual, slow, _ = slowdown
    when = (
        f"since step {start:,}, a step takes"
        if end >= step
        else f"from step {start:,} to {end:,}, a step took"
    )
    return (
        f"Slowdown: {when} {fine_duration(slow / 1e6)} in place of "
        f"{fine_duration(usual / 1e6)} ({slow / max(1, usual) - 1:.0%} more)."
    )


_Part = TypeVar("_Part", bound=Struct)


def _with_own_lists(part: _Part) -> _Part:
    """Copy a struct and its lists, sharing their immutable items."""
    lists = {name: list(value) for name, value in asdict(part).items() if isinstance(value, list)}
    return replace(part, **lists)


def _without_lists(part: _Part) -> _Part:
    return replace(part, **{name: [] for name, value in asdict(part).items() if isinstance(value, list)})
