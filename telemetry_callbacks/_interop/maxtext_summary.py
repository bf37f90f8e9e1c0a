"""Totals and the steady state of a run's steps."""

from __future__ import annotations

import itertools
import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from telemetry_callbacks._core import metrics
from telemetry_callbacks._interop.maxtext_columns import COLUMNS, WINDOW_STEPS
from telemetry_callbacks._interop.maxtext_rows import describe
from telemetry_callbacks._interop.maxtext_steps import AveragedSteps

# How far from the median a step must be, either way, to be warm-up or an outlier. Both ways, since
# MaxText times steps on the host, where the step after a slow one can look nearly free.
_WARMUP_FACTOR = 1.5
_OUTLIER_FACTOR = 5
# For the same reason compilation can show in any of the first few steps.
_COMPILING_ROWS = 3


@dataclass(frozen=True)
class MetricTotals:
    """A MaxText run's total steps, seconds, work and tokens, and its final loss."""

    steps: int
    first_step: int
    last_step: int
    seconds: float | None
    per_device_tflops: float | None
    per_device_tokens: float | None
    final_loss: float | None


@dataclass(frozen=True)
class SteadyState:
    """A MaxText run's step times and rates, without warm-up and outliers."""

    steps: int
    warmup_steps: int
    outlier_steps: int
    mean_seconds: float
    median_seconds: float
    p95_seconds: float
    per_device_tflops_per_sec: float | None
    per_device_tokens_per_sec: float | None


@dataclass(frozen=True)
class MetricsSummary:
    """What `analyze` reports of a MaxText run: totals, the steady state and notes."""

    hosts: int
    keys: list[str]  # those with a value on some step
    totals: MetricTotals
    steady_state: SteadyState | None
    notes: list[str]


def summarize(steps: AveragedSteps, warmup_steps: int | None = None) -> MetricsSummary:
    numbers = steps.numbers
    spans = _spans(steps)
    lacking = {column.key: sum(map(math.isnan, steps.column(column.key))) for column in COLUMNS}
    losses = steps.column(metrics.LOSS)
    totals = MetricTotals(
        steps=sum(spans),
        first_step=numbers[0],
        last_step=numbers[-1],
        seconds=_total(steps.column(metrics.STEP_TIME), spans),
        # No step does no work: writers put 0 where Ramble demands a figure that they lack.
        per_device_tflops=_total(steps.column(metrics.DEVICE_TFLOPS), spans) or None,
        per_device_tokens=_total(steps.column(metrics.DEVICE_TOKENS), spans) or None,
        final_loss=None if math.isnan(losses[-1]) or not any(losses) else losses[-1],
    )
    steady_state = _steady_state(steps, spans, warmup_steps)
    notes = list(_notes(steps, totals, max(spans), lacking))
    if steady_state is None:
        notes.append("no steady state: too few steps with a step time after warm-up")
    keys = [key for key, count in lacking.items() if count < len(numbers)]
    return MetricsSummary(max(steps.hosts()), keys, totals, steady_state, notes)


def _spans(steps: AveragedSteps) -> list[int]:
    """The steps that each row stands for: 1 for MaxText, more where a row is a window's mean."""
    gaps = [after - before for before, after in itertools.pairwise([-1, *steps.numbers])]
    usual = _usual_window(steps.numbers[0], gaps[1:])
    return [
        min(gap, round(stated) if stated >= 1 else usual)
        for gap, stated in zip(gaps, steps.column(WINDOW_STEPS), strict=True)
    ]


def _usual_window(first: int, gaps: list[int]) -> int:
    """Guess the steps that a row stands for, where rows do not say.

    Steps may count from 0 (49, 99, ...) or from 1 (50, 100, ...).
    """
    if first == 0 or not gaps or (first == 1 and 1 in gaps):
        return 1
    # The last window may be short, so it decides only when it is alone.
    if len(gaps) > 1:
        commonest = statistics.multimode(gaps[:-1])
        return 1 if 1 in commonest else max(commonest)
    return gaps[0]


def _total(values: Iterable[float], weights: Iterable[float]) -> float | None:
    terms = [value * weight for value, weight in zip(values, weights, strict=True) if not math.isnan(value)]
    return math.fsum(terms) if terms else None


def _steady_state(steps: AveragedSteps, spans: list[int], warmup_steps: int | None) -> SteadyState | None:
    seconds = steps.column(metrics.STEP_TIME)
    timed = [row for row, value in enumerate(seconds) if not math.isnan(value)]
    if warmup_steps is not None:
        start = bisect_left(list(itertools.accumulate(spans, initial=0)), warmup_steps)
    elif len(timed) > 1:
        warmup_rows = _warmup_rows([seconds[row] for row in timed])
        start = timed[warmup_rows] if warmup_rows else 0
    else:
        return None
    timed = timed[bisect_left(timed, start) :]
    if not timed:
        return None
    typical = statistics.median_low(seconds[row] for row in timed)
    kept = [row for row in timed if _is_near(seconds[row], typical, _OUTLIER_FACTOR)]
    count = sum(spans[row] for row in kept)
    ordered = sorted(seconds[row] for row in kept)

    def rate(key: str) -> float | None:
        # Weighted by time, so that it is the work done over the time taken.
        values = steps.column(key)
        rows = [row for row in kept if values[row] > 0]
        elapsed = math.fsum(seconds[row] * spans[row] for row in rows)
        work = math.fsum(values[row] * seconds[row] * spans[row] for row in rows)
        return work / elapsed if elapsed else None

    return SteadyState(
        steps=count,
        warmup_steps=sum(spans[:start]),
        outlier_steps=sum(spans[row] for row in timed) - count,
        mean_seconds=math.fsum(seconds[row] * spans[row] for row in kept) / count,
        median_seconds=statistics.median(ordered),
        p95_seconds=ordered[math.ceil(0.95 * len(ordered)) - 1],
        per_device_tflops_per_sec=rate(metrics.DEVICE_TFLOPS_PER_SECOND),
        per_device_tokens_per_sec=rate(metrics.DEVICE_TOKENS_PER_SECOND),
    )


def _warmup_rows(seconds: list[float]) -> int:
    """Count the opening rows that are unlike the median one, up to half of all rows."""
    half = len(seconds) // 2
    typical = statistics.median_low(seconds)
    count = 0
    for row in range(half):
        if not _is_near(seconds[row], typical, _WARMUP_FACTOR):
            count = row + 1
        elif row + 1 >= _COMPILING_ROWS:
            break
    return count


def _is_near(value: float, typical: float, factor: float) -> bool:
    return typical == 0 or typical / factor <= value <= typical * factor


def _notes(steps: AveragedSteps, totals: MetricTotals, window: int, lacking: dict[str, int]) -> Iterator[str]:
    left_out, rows = steps.left_out, len(steps.numbers)
    if skipped := describe(left_out.skipped):
        yield f"skipped {skipped}"
    if left_out.first_unusable:
        firsts = ", ".join(f"{key} at step {step}" for key, step in left_out.first_unusable.items())
        yield f"first NaN or invalid value: {firsts}"
    yield from left_out.notes
    if partial := [f"{key} on {count:,}" for key, count in lacking.items() if 0 < count < rows]:
        yield f"missing values, left out of the totals: {', '.join(partial)} of {rows:,} steps"
    if len(left_out.run_names) > 1:
        yield f"the rows come from different runs, read here as one: {steps.run_name}"
    hosts = max(steps.hosts())
    if short := sum(count < hosts for count in steps.hosts()):
        yield f"{short:,} of {rows:,} steps have fewer than {hosts} hosts; their means are over those present"
    if window > 1:
        yield f"each row counts as the mean of a window of up to {window:,} steps"
    elif absent := totals.last_step - totals.first_step + 1 - rows:
        yield f"no row for {absent:,} of the steps from {totals.first_step} to {totals.last_step}"
