"""All that intervals and the page's charts need of one attempt, so that they need not read its journal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from ..._core import metrics as _metrics
from ..._core import row_math
from ..._core.records import JournalRecord, RankSums, Scalars, Steps, System, TimerRange, Window
from ..attempt import Listener
from ..reduction.hosts import readings
from .lines import Envelope
from .ranks import COLUMNS, HeatMap
from .stretches import MAX_STRETCHES, Stretches
from .time_shares import TimeShares

MAX_METRICS = 18
MAX_READINGS = 18
MAIN_POINTS = 1280
SMALL_POINTS = 400
_SLICES = 2048
# Totals that only climb, and what `learning/loss` already shows.
_UNCHARTED = frozenset(
    {"perf/epoch", "perf/epoch_steps", "perf/epoch_samples", _metrics.PARAMETER_COUNT, "loss", "epoch"}
)
_UNCHARTED_READINGS = ("/energy_joules", "/peak_allocated_bytes")


class Lines(NamedTuple):
    """One metric's kept and lost values, by step. A step that was run twice is in both."""

    kept: Envelope
    lost: Envelope


def empty_lines(points: int) -> Lines:
    return Lines(Envelope(points), Envelope(points))


class Overview(Struct, Listener):
    """Collects what intervals and charts need of one attempt, in bounded size.

    Times count from the attempt's start, or, in `heat` and `readings`, from rank zero's origin.
    """

    stretches: Stretches
    shares: TimeShares  # by the stretches' plain rules
    heat: HeatMap
    step_time: Lines  # in microseconds
    loss: Lines
    metrics: dict[str, Lines] = {}
    readings: dict[str, Envelope] = {}
    metrics_left_out: bool = False
    highest_step: int = 0
    _is_alone: bool = True
    _times_whole_rows: bool = False
    _window_is_over: bool = True
    _slowest: dict[int, int] = {}

    @classmethod
    def empty(cls, ranks: int, kept_until: int | None, length: int, framework: str = "") -> Overview:
        """Make an empty overview. `length` is no more than the attempt will have, and only saves work."""
        shares = TimeShares(_SLICES)
        shares.cover(length)
        lines = empty_lines(MAIN_POINTS), empty_lines(MAIN_POINTS)
        return cls(
            Stretches(kept_until),
            shares,
            HeatMap(ranks),
            *lines,
            _is_alone=ranks == 1,
            _times_whole_rows=row_math.times_whole_rows(framework),
        )

    def slowest(self, by_step: dict[int, int]) -> None:
        self._slowest = by_step

    def rows(self, block: Steps) -> None:
        stretches, start, stride = self.stretches, self.stretches.length, block.stride
        stretches.add(block, self._slowest, opens_window=self._is_alone or self._window_is_over)
        self._window_is_over = False
        self.shares.cover(stretches.length)
        self.shares.add_rows(block, start, stretches.length, stretches.plain_rules)
        self.highest_step = max(self.highest_step, row_math.end_step(block))
        times = row_math.step_times(block)
        times = times if stride == 1 or self._times_whole_rows else [whole // stride for whole in times]
        limit = stretches.kept_until
        kept = len(times) if limit is None else min(len(times), max(0, (limit - block.step) // stride))
        self.step_time.kept.add_run(block.step + stride, stride, times[:kept])
        self.step_time.lost.add_run(block.step + (kept + 1) * stride, stride, times[kept:])

    def window(self, window: Window, timers: Mapping[str, TimerRange], ranks: int) -> None:
        self._window_is_over = True
        self._add_values(window.step, window.values)

    def record(self, record: JournalRecord) -> None:
        if isinstance(record, Scalars):
            self._add_values(record.step, record.values)
        elif isinstance(record, RankSums):
            self.heat.add(record)
        elif isinstance(record, System):
            self._add_sample(record)

    def finish(self, earlier: int) -> None:
        """Keep as much detail as a run needs in which `earlier` microseconds came before this attempt."""
        length = self.stretches.length
        share = length / (length + earlier) if length else 1.0
        self.stretches.thin(max(64, math.ceil(share * MAX_STRETCHES)))
        self.shares.cover(length, math.ceil(share * _SLICES) + 1)
        self.heat.thin(math.ceil(share * 3 * COLUMNS / 2))
        for envelope in self._envelopes():
            envelope.thin(math.ceil(share * envelope.limit) + 2)

    def _envelopes(self) -> Iterator[Envelope]:
        for lines in (self.step_time, self.loss, *self.metrics.values()):
            yield from lines
        yield from self.readings.values()

    def _add_values(self, step: int, values: Mapping[str, float]) -> None:
        self.highest_step, limit = max(self.highest_step, step), self.stretches.kept_until
        for key, value in values.items():
            lines = self.loss if key == _metrics.LOSS else self.metrics.get(key)
            if lines is None:
                if key in _UNCHARTED:
                    continue
                if len(self.metrics) >= MAX_METRICS:
                    self.metrics_left_out = True
                    continue
                lines = self.metrics[key] = empty_lines(SMALL_POINTS)
            (lines.kept if limit is None or step <= limit else lines.lost).add(step, value)

    def _add_sample(self, sample: System) -> None:
        at = round(max(sample.at, 0) / 1e6, 3)
        for key, reading in readings(sample).items():
            if key not in self.readings:
                if len(self.readings) >= MAX_READINGS or key.endswith(_UNCHARTED_READINGS):
                    continue
                self.readings[key] = Envelope(SMALL_POINTS)
            self.readings[key].include(at, *reading)
