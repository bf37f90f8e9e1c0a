"""An attempt's figures other than its time: amounts, timers, input, hardware, events. Bounded in memory."""

from __future__ import annotations

import math
from collections import Counter

from msgspec import Struct, field

from .._core import metrics, records
from .._core.records import Event, JournalRecord, Pipeline, RankSums, Setting, Spread, System, Window
from .._core.spreads import merge_spreads
from .causes import CauseTotals
from .memory import Memory
from .rank_totals import RankTotals
from .reduction.hosts import readings
from .reduction.stragglers import LagTotals
from .stalls_and_slowdowns.parts import WholeCycles
from .surveys import SurveyTotals
from .trend import Trend

_MAX_EVENTS = 100
_MAX_NOTES = 200
_MAX_EXITS = _MAX_TRACES = 64
AMOUNTS = ("samples", "tokens", "flops")


class Gauge(Struct, array_like=True, gc=False):
    """The count, total and extremes of one hardware reading."""

    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, least: float, most: float, total: float, count: int) -> None:
        if math.isfinite(total):
            self.count += count
            self.total += total
            self.least, self.most = min(self.least, least), max(self.most, most)


class Measurements(Struct):
    """Adds up an attempt's amounts, timers, input figures, hardware samples and events."""

    _world_size: int
    settings: dict[str, Setting] = {}
    # One rank's amounts, and the steps that they were known for.
    amounts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(AMOUNTS, 0.0))
    amount_steps: dict[str, int] = field(default_factory=lambda: dict.fromkeys(AMOUNTS, 0))
    # The part of both in steps that a later attempt threw away.
    lost_amounts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(AMOUNTS, 0.0))
    lost_amount_steps: dict[str, int] = field(default_factory=lambda: dict.fromkeys(AMOUNTS, 0))
    final_amounts: dict[str, float] = {}  # the mean of the ranks' totals, at the end of a stage
    positions: float = 0.0  # of the windows whose batches had a mask
    padding: float = 0.0
    window_time: int = 0
    window_steps: int = 0
    values: dict[str, float] = {}  # the latest of each metric; once concluded, only of the loss
    timers: dict[str, RankTotals] = {}
    inputs: dict[str, Spread] = {}
    pipelines: dict[int, dict[str, float]] = {}  # the latest, by rank
    hardware: dict[str, Gauge] = {}  # over all hosts; a device's keys go without its index
    energy: dict[tuple[str, int], float] = {}  # by host and device
    system_hosts: set[str] = set()
    throttled: dict[tuple[str, str], Gauge] = {}  # by host and device
    step_trend: Trend = field(default_factory=Trend)  # time per step, by step
    memory: Memory = field(default_factory=Memory)
    causes: CauseTotals = field(default_factory=CauseTotals)
    traces: list[records.TraceNews] = []  # the latest that were kept, one for each rank
    surveys: dict[int, SurveyTotals] = {}  # by rank
    exits: list[records.Exit] = []
    lags: LagTotals = field(default_factory=LagTotals)
    spike_time: int = 0  # the ranks' stall-like lags, added up
    roster: records.Roster = field(default_factory=lambda: records.Roster([]))
    events: list[Event] = []  # the first hundred, and the latest of each later name
    event_counts: Counter[str] = field(default_factory=Counter)  # rank zero's, by name
    notes: list[str] = []
    dropped: Counter[str] = field(default_factory=Counter)
    _first_step: int | None = None

    def number(self, setting: str) -> float | None:
        """Give a setting if it is a positive number, or else None."""
        value = self.settings.get(setting)
        return value if isinstance(value, int | float) and 0 < value < 1e300 else None

    @property
    def data_parallel_size(self) -> float:
        return self.number("data_parallel_size") or self._world_size

    @property
    def devices(self) -> float:
        return self.number("devices") or self._world_size

    def add_window(self, window: Window, cycles: WholeCycles, kept_until: int | None) -> None:
        lost = 0 if kept_until is None else min(window.steps, max(0, window.step - kept_until))
        for name, amount in zip(AMOUNTS, (window.samples, window.tokens, window.flops), strict=True):
            if amount is not None:
                self.amounts[name] += amount
                self.amount_steps[name] += window.steps
                self.lost_amounts[name] += amount * lost / max(1, window.steps)
                self.lost_amount_steps[name] += lost
        if window.positions and window.tokens is not None:
            self.positions += window.positions
            self.padding += max(0.0, window.positions - window.tokens)
        self.window_time += window.time
        self.window_steps += window.steps
        if window.steps > 0 and not cycles.is_first:
            self.step_trend.add(window.step, (window.time + cycles.extra_time) / window.steps, window.steps)
        self.values.update(window.values)
        for name, time in window.timers.items():
            self.timers.setdefault(name, RankTotals()).add([time])
        for name, spread in window.inputs.items():
            self.inputs[name] = merge_spreads(self.inputs.get(name), spread)

    def add(self, record: JournalRecord) -> Event | None:
        """Add a record, and give the alert that it calls for, if any."""
        if isinstance(record, RankSums):
            self._add_rank_sums(record)
        elif isinstance(record, System):
            self._add_system(record)
            return self.memory.add(record, self._first_step is not None and record.step > self._first_step)
        elif isinstance(record, Pipeline):
            self.pipelines[record.rank] = record.values
        elif isinstance(record, records.Causes | records.Profile):
            self.causes.add(record)
        elif isinstance(record, records.Survey) and record.rank < records.CAUSE_RANKS:
            self.surveys.setdefault(record.rank, SurveyTotals()).add(record)
        elif isinstance(record, records.TraceNews) and record.state == "kept":
            self.traces = [*self.traces, record][-_MAX_TRACES:]
        elif isinstance(record, records.Scalars):
            self.values.update(record.values)
        elif isinstance(record, records.Begin | records.Settings):
            self.settings.update(record.settings)
            if isinstance(record, records.Begin):
                self._first_step = record.step
        elif isinstance(record, records.Roster):
            self.roster = record
        elif isinstance(record, Event):
            self._add_event(record)
        elif isinstance(record, records.Note):
            self.note(record.text)
        elif isinstance(record, records.Dropped):
            self.dropped = Counter(record.counts)
        elif isinstance(record, records.Exit) and len(self.exits) < _MAX_EXITS:
            self.exits.append(record)
        return None

    def conclude(self) -> None:
        """Keep only what a report reads, as no more records will come."""
        self.memory.conclude()
        self.lags.conclude()
        self.values = {key: value for key, value in self.values.items() if key == metrics.LOSS}
        for totals in self.timers.values():
            totals.conclude()
        self.throttled = {place: gauge for place, gauge in self.throttled.items() if gauge.total}
        self.energy = {("", 0): sum(self.energy.values())} if self.energy else {}
        self.roster = records.Roster(self.roster.hosts)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(text)

    def _add_event(self, event: Event) -> None:
        self.events[_MAX_EVENTS:] = [kept for kept in self.events[_MAX_EVENTS:] if kept.name != event.name]
        if len(self.events) < 2 * _MAX_EVENTS:
            self.events.append(event)
            self.event_counts[event.name] += event.rank == 0

    def _add_rank_sums(self, sums: RankSums) -> None:
        self.lags.add(sums)
        self.spike_time += sum(sums.spikes)
        for name, times in sums.timers.items():
            self.timers.setdefault(name, RankTotals()).add(times)

    def _add_system(self, sample: System) -> None:
        self.system_hosts.add(sample.host)
        for device in sample.devices:
            label = f"{device.kind.upper()} {device.index}"
            if (share := device.values.get("throttled")) is not None:
                gauge = self.throttled.setdefault((sample.host, label), Gauge())
                gauge.add(share, share, share * sample.samples, sample.samples)
            if "energy_joules" in device.values:
                self.energy[sample.host, device.index] = device.values["energy_joules"]
        for key, reading in readings(sample).items():
            if not key.endswith("/energy_joules"):
                self.hardware.setdefault(key, Gauge()).add(*reading)


def combine_pipelines(by_rank: dict[int, dict[str, float]]) -> dict[str, float]:
    """Combine the ranks' pipeline statistics.

    It takes the least minimum, the greatest maximum, and otherwise the mean over the ranks that have the key.
    """
    columns: dict[str, list[float]] = {}
    for values in by_rank.values():
        for key, value in values.items():
            columns.setdefault(key, []).append(value)
    return {
        key: min(column)
        if key.endswith("_min_seconds")
        else max(column)
        if key.endswith("_max_seconds")
        else sum(column) / len(column)
        for key, column in columns.items()
    }
