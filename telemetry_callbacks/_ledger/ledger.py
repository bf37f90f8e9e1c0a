"""One attempt's ledger: a pure, incremental fold over rows, in bounded memory."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import Counter
from operator import sub
from statistics import median_low
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from .._core import alert_names, categories, row_math
from .._core.categories import STALL_EXCESS
from .._core.records import Event, Steps, Window
from .histogram import Histogram, quantiles
from .stalls_and_slowdowns.model import StepModel
from .stalls_and_slowdowns.parts import PartModel, WholeCycles
from .stalls_and_slowdowns.stall_rules import StepRules, add_fixed_totals
from .stalls_and_slowdowns.starvation import Starvation
from .stops import Stop, StopLog

WARM_UP_ROWS = 10  # warm-up ends here at the latest
_ALWAYS_WARM_ROWS = 2  # queued work can make the very first step look quick
_WARM_UP_RATIO = 1.05


class _HeldRow(NamedTuple):
    step: int
    stride: int
    batches: int
    compute: int  # without its productive parts
    waits: int = 0  # for input and ranks
    other: int = 0
    parts: int = 0


class Ledger(Struct):
    """Adds up one attempt's rows by category, and feeds them to the step model.

    `kept_until` is the lowest step that a later attempt resumed from.
    """

    kept_until: int | None = None
    rows: int = 0
    steps: int = 0
    end_step: int | None = None
    step_time: int = 0  # all steps, with their waits and the time between them
    _window_start: tuple[int, int] = (0, 0)  # `steps` and `step_time` when the last window closed
    _totals: Counter[str] = field(default_factory=Counter)
    stops: StopLog = field(default_factory=StopLog)
    _shape: tuple[int, int] = (1, 1)  # the latest row's stride and batches
    _steps_by_batches: Counter[int] = field(default_factory=Counter)
    _head: list[_HeldRow] = []  # the first rows, which are booked only once warm-up can be judged
    model: StepModel = field(default_factory=StepModel)
    parts: PartModel = field(default_factory=PartModel)
    _starvation: Starvation = field(default_factory=Starvation)
    # The rows after the head, by stride and batches.
    _compute: dict[tuple[int, int], Histogram] = {}
    _step_times: dict[int, Histogram] = {}
    _typical: tuple[int | None, int] | None = None  # in place of `_compute`, once concluded

    def copy(self) -> Ledger:
        twin = copy.copy(self)
        twin.stops, twin._totals = self.stops.copy(), self._totals.copy()
        twin._steps_by_batches = self._steps_by_batches.copy()
        twin._head, twin.model = list(self._head), self.model.copy()
        twin.parts = self.parts.copy()
        twin._starvation = copy.copy(self._starvation)
        twin._compute = {key: histogram.copy() for key, histogram in self._compute.items()}
        twin._step_times = {key: histogram.copy() for key, histogram in self._step_times.items()}
        return twin

    def add(self, block: Steps, slowest: dict[int, int] | None = None) -> list[Event]:
        """Add finished rows. `slowest` gives, by step, the longest compute of any rank."""
        add_fixed_totals(self._totals, block)
        if block.phases:
            self.stops.add(block, self._head[0].step if self._head else block.step, self._all_compute())
        stride, compute, times = block.stride, block.compute, row_math.step_times(block)
        self.rows += len(compute)
        self.steps += stride * len(compute)
        self.step_time += sum(times)
        self.end_step, self._shape = row_math.end_step(block), (stride, block.batches)
        self._steps_by_batches[block.batches] += stride * len(compute)
        head = min(len(compute), WARM_UP_ROWS - len(self._head))
        if head:
            self._head += _first_rows(block, times, head)
        if block.parts or block.tallies:
            compute, events = self._add_rows_with_parts(block, times, slowest)
        else:
            events = self.model.add(block, times, slowest) if stride else []
        if message := self._starvation.check(
            self.steps, self.step_time, self._totals[categories.DATA_LOADING]
        ):
            events.append(
                Event(block.at + row_math.length(block), self.end_step, alert_names.STARVED_INPUT, message)
            )
        if head == len(compute):
            return events
        kept = len(compute)
        if self.kept_until is not None:
            kept = min(kept, max(head, (self.kept_until - block.step) // stride))
        self._totals[categories.PRODUCTIVE] += sum(compute[head:kept])
        if kept < len(compute):
            self._totals[categories.LOST_PROGRESS] += sum(compute[kept:])
        if self._shape not in self._compute:
            self._compute[self._shape] = Histogram()
            self._step_times.setdefault(stride, Histogram())
        self._compute[self._shape].add(compute[head:])
        self._step_times[stride].add(times[head:])
        return events

    def finish(self) -> None:
        """Thin the histograms, as no more rows will come."""
        for histogram in self._step_times.values():
            histogram.thin()

    def conclude(self) -> None:
        """Drop the bulky state and keep only the answers, which stay as they are."""
        self._typical, self._compute = self.typical(), {}
        self.model.conclude()

    def close_window(self, window: Window, replicas: float = 1) -> Window:
        """Give the window with its rollouts' metrics, and with the step time of its rows.

        Its own `time` leaves out `other`. `replicas` is the data-parallel size.
        """
        steps, time = self.steps - self._window_start[0], self.step_time - self._window_start[1]
        self._window_start = (self.steps, self.step_time)
        if not steps:
            return window
        if of_rollouts := self.parts.close_window(steps, self.end_step or 0, replicas):
            window = replace(window, values=window.values | of_rollouts)
        return replace(window, time=time * window.steps // steps)

    def whole_cycles(self) -> WholeCycles:
        """Give what turns the attempt's figures into those of whole cycles, from rollout to rollout."""
        return self.parts.whole_cycles(self.steps, self.end_step or 0)

    def open_stop(self, category: str, open_row: Steps) -> Stop | None:
        """The stop for a phase after the last step, if there is one."""
        times = [phase.duration for phase in open_row.phases if phase.category == category]
        return (
            Stop(open_row.step, sum(times), len(times), open_row.step, self._all_compute()) if times else None
        )

    def typical(self) -> tuple[int | None, int]:
        """The median compute of one step, scaled to the commonest count of micro-batches, and that count."""
        if self._typical is not None or not self.rows:
            return self._typical or (None, 1)
        [(usual, _)] = self._steps_by_batches.most_common(1)
        counts = _scaled([(stride, batches / usual, h) for (stride, batches), h in self._compute.items()])
        for row in self._head:
            counts[row.compute * usual // (row.stride * row.batches)] += row.stride
        return quantiles(counts, 0.5)[0], usual

    def rules(
        self, typical: int | None, batches: int, open_row: Steps | None, open_is_kept: bool
    ) -> StepRules:
        open_shape = (self._shape[0], max(self._shape[1], batches))
        candidates = [(row.step, row.stride, row.batches, row.compute) for row in self._head]
        if open_row is not None and len(candidates) < _ALWAYS_WARM_ROWS:
            compute = open_row.compute[0] - row_math.in_parts(open_row)[0]
            candidates.append((open_row.step, *open_shape, compute))
        long, expected = self.model.long_rows(), self.model.expected_in_opening((typical or 0) / batches)
        if open_row is not None and open_row.compute[0] > STALL_EXCESS:
            expected |= self.model.expected_next(open_row.step)
        rules = StepRules(
            typical, -(2**62), self.kept_until, open_is_kept, open_shape, long, batches, expected
        )
        warm_until = rules.warm_until
        for index, (step, stride, count, compute) in enumerate(candidates):
            if typical is not None and compute > _WARM_UP_RATIO * rules.usual(step, stride, count):
                warm_until = step + stride
            elif index + 1 >= _ALWAYS_WARM_ROWS:
                break
        part_stalls = {step: excess for step, excess in self.parts.stalls.items() if step >= warm_until}
        if open_row is not None and (excess := self.parts.stall_in_open_row(open_row)):
            part_stalls[open_row.step] = excess
        return dataclasses.replace(rules, warm_until=warm_until, part_stalls=part_stalls)

    def totals(self, rules: StepRules, open_row: Steps | None = None) -> Counter[str]:
        """Microseconds by category. They add up to the rows' length exactly."""
        totals = self._totals.copy()
        for row in self._head:
            ordinary, excess, category = rules.split(row.step, row.stride, row.batches, row.compute)
            totals[ordinary] += row.compute - excess
            totals[category] += excess
        for ordinary, excess in self._stalls(rules):
            excess = min(excess, totals[ordinary])
            totals[ordinary] -= excess
            totals[categories.STALL] += excess
        if open_row is not None:
            totals.update(rules.totals(open_row))
        return +totals

    def step_time_counts(self, rules: StepRules, *, whole_rows: bool = False) -> Counter[int]:
        """How often each step time occurred after warm-up. With `whole_rows`, each row is one step."""
        counts = _scaled(
            [(1 if whole_rows else stride, 1, each) for stride, each in self._step_times.items()]
        )
        settled = [row for row in self._head[1:] if row.step >= rules.warm_until]
        for row in settled or ([] if counts else self._head[-1:]):
            steps = 1 if whole_rows else row.stride
            counts[(row.compute + row.parts + row.waits + row.other) // steps] += steps
        for row in self._head if settled and rules.typical is not None else ():
            # To leave out a first rollout would make the rest of its cycle look too quick.
            if row.parts and row not in settled:
                usual = rules.usual(row.step, row.stride, row.batches)
                steps = 1 if whole_rows else row.stride
                counts[(usual + row.parts) // steps] += steps
        return counts

    def even_step_time_counts(self, rules: StepRules) -> Counter[int]:
        """Give `step_time_counts` as if rollouts and other productive parts were spread evenly over the
        steps.
        """
        if not self.parts.time:
            return self.step_time_counts(rules)
        rest = _scaled([(stride, 1, histogram) for (stride, _), histogram in self._compute.items()])
        for row in [row for row in self._head if row.step >= rules.warm_until] or self._head[-1:]:
            rest[row.compute // row.stride] += row.stride
        mean = sum(time * count for time, count in rest.items()) // rest.total()
        shift = self.steady_time(rules) // self.steps - mean
        return Counter({time + shift: count for time, count in rest.items()})

    def steady_time(self, rules: StepRules) -> int:
        """Give all step time, less stalls and what the first steps took on top, as if in whole cycles."""
        stalls = sum(excess for _, excess in self._stalls(rules))
        stalls += sum(
            rules.split(row.step, row.stride, row.batches, row.compute)[1]
            for row in self._head
            if row.step >= rules.warm_until
        )
        start_up = self.start_up_excess(rules, None, None)
        return self.step_time - stalls - start_up + self.whole_cycles().extra_time

    def ordinary_compute_since(self, stop: Stop, rules: StepRules) -> int:
        """The compute of the steps after a stop, less their stalls and warm-up."""
        head = [row for row in self._head if row.step >= stop.steps_done]
        excess = sum(rules.split(row.step, row.stride, row.batches, row.compute)[1] for row in head)
        excess += sum(time for _, time in self._stalls(rules, stop.steps_done))
        return max(0, self._all_compute() - stop.compute_before - excess)

    def start_up_excess(self, rules: StepRules, first: int | None, last: int | None) -> int:
        """What the first steps took on top of their usual step time, in the steps `first` to `last`."""
        rows = [
            r for r in self._head if (first is None or r.step >= first) and (last is None or r.step < last)
        ]
        excess = self._warm_up(rules, rows)
        if rows and rows[0].step == self._head[0].step and len(self._head) > 1:
            # No step precedes the first, so it is given the usual time between two steps.
            excess += self.first_wait() + rows[0].other - median_low(row.other for row in self._head[1:])
        return excess

    def warm_up(self, rules: StepRules) -> int:
        """The part of `compilation` in which no compiler was seen to run."""
        return self._warm_up(rules, self._head)

    def first_wait(self) -> int:
        """The first wait for input and ranks, above the longest in the next few steps."""
        waits = [row.waits for row in self._head]
        return max(0, waits[0] - max(waits[1:])) if len(waits) > 1 else 0

    def _warm_up(self, rules: StepRules, rows: list[_HeldRow]) -> int:
        warm = [row for row in rows if row.step < rules.warm_until]
        return sum(rules.split(row.step, row.stride, row.batches, row.compute)[1] for row in warm)

    def _add_rows_with_parts(
        self, block: Steps, times: list[int], slowest: dict[int, int] | None
    ) -> tuple[list[int], list[Event]]:
        """Book the rows' productive parts, and show the step model only the rest, which it gives back."""
        parts = row_math.in_parts(block)
        for row, time in enumerate(parts, 1):
            is_kept = self.kept_until is None or block.step + row * block.stride <= self.kept_until
            self._totals[categories.PRODUCTIVE if is_kept else categories.LOST_PROGRESS] += time
        rest = replace(block, compute=list(map(sub, block.compute, parts)))
        events = self.model.add(rest, list(map(sub, times, parts)), slowest)
        for event in events:
            event.at += sum(parts)
        return rest.compute, events + self.parts.add(block)

    def _all_compute(self) -> int:
        after_head = self._totals[categories.PRODUCTIVE] + self._totals[categories.LOST_PROGRESS]
        return after_head + sum(row.compute for row in self._head)

    def _stalls(self, rules: StepRules, since: float = -math.inf) -> list[tuple[str, int]]:
        """Stalls after the head and from step `since` on, each with the category that it comes out of."""
        stalls = [
            rules.split(step, row.stride, row.batches, row.compute)[:2]
            for step, row in rules.long.items()
            if step > self._head[-1].step and step >= since
        ]
        in_parts = [(step, excess) for step, excess in rules.part_stalls.items() if step in self.parts.stalls]
        for step, excess in (*self.model.unlisted_stalls, *in_parts):
            if step >= since:
                stalls.append((rules.split(step, 1, 1, 0)[0], excess))
        return stalls


def _first_rows(block: Steps, times: list[int], count: int) -> list[_HeldRow]:
    rows = []
    for index, parts in enumerate(row_math.in_parts(block)[:count]):
        step, compute = block.step + index * block.stride, block.compute[index]
        other = block.other[index] if block.other else 0
        waits = times[index] - compute - other
        rows.append(_HeldRow(step, block.stride, block.batches, compute - parts, waits, other, parts))
    return rows


def _scaled(histograms: list[tuple[int, float, Histogram]]) -> Counter[int]:
    """Turn histograms of rows' times into counts of steps' times.

    Each histogram has its stride and the relative size of its steps.
    """
    counts: Counter[int] = Counter()
    for stride, size, histogram in histograms:
        if stride == size == 1:
            counts.update(histogram.counts)
        else:
            for value, count in histogram.counts.items():
                counts[int(value / size) // stride] += count * stride
    return counts
