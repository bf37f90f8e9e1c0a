"""Works out what changed from some baselines to one run, for the same amount of training."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from ..._core import categories as c
from ..._core.errors import InputError
from ..model import Report
from .gate import Gate, judge_run, judge_without_work
from .noise import RUN_TO_RUN, Noise, between_baselines, cpu_wait, drift, host_speed, step_noise
from .schema import CategoryChange, Comparison, SettingChange
from .sides import ComparedRun, discount_shared_pace

_EVERY_STEP = (c.PRODUCTIVE, c.DATA_LOADING, c.STRAGGLER_WAIT, c.OTHER)
_STOP_SPREAD = 0.15  # of one save, evaluation or other stop
_START_SPREAD = 0.5
_LEAST_SECONDS, _LEAST_START_SECONDS = 0.1, 1.0
_LEAST_NOISE_SECONDS = 0.02


class _RecurringCosts(NamedTuple):
    """The recurring costs, scaled to the first baseline's amount of training."""

    rows: list[CategoryChange]
    change: float  # as a share of the baselines' time
    noise: Noise


def compare(before: Sequence[Report], after: Report, gate: Gate | None = None) -> Comparison:
    """Compare a run with the mean of its baselines. The verdict goes by the recurring costs alone."""
    baselines, run = [ComparedRun(report) for report in before], ComparedRun(after)
    for each in baselines if gate else (*baselines, run):
        if not each.is_timed:
            raise InputError(f"{each.figures.run_name} has no finished step, so it cannot be compared.")
    comparison = Comparison(
        a=baselines[0].in_brief(),
        b=run.in_brief(),
        baselines=[each.in_brief() for each in baselines],
        settings=_changed_settings(baselines[0], run),
        notes=list(_notes(baselines, run)),
    )
    timing = None
    if run.is_timed and (doubt := _doubt_of_steps([*baselines, run])):
        result = None if gate is None else judge_without_work(gate, run, doubt)
        return structs.replace(
            comparison, verdict="inconclusive", notes=[*comparison.notes, doubt], gate=result
        )
    if run.is_timed:
        discount_shared_pace([*baselines, run])
        unit, scales = _scales([*baselines, run])
        rows, change, noise = _training(baselines, run, scales)
        timing, is_real = (change, noise), abs(change) > noise.total
        comparison = structs.replace(
            comparison,
            unit=unit,
            verdict=("slower" if change > 0 else "faster") if is_real else "same",
            change_percent=100 * change,
            noise_percent=100 * noise.total,
            cause=max(rows, key=lambda row: row.change_seconds * change).category if is_real else None,
            training=rows,
            start_and_restarts=_starts_and_restarts(baselines, run),
        )
    if gate is None:
        return comparison
    result = judge_run(gate, baselines, run, timing)
    is_open = result.outcome == "inconclusive" and comparison.verdict == "same"
    return structs.replace(comparison, gate=result, verdict="inconclusive" if is_open else comparison.verdict)


def _doubt_of_steps(runs: Sequence[ComparedRun]) -> str:
    """Say why the runs have no common unit of work, if they have none.

    Without a count, steps stand for work. They cannot where both their number and their size seem to differ.
    """
    amounts = ("samples", "tokens")
    if _are_alike([run.kept_steps for run in runs]):
        return ""
    if any(all(run.per_step(amount) for run in runs) for amount in amounts):
        return ""
    for amount in amounts:
        sizes = [size for run in runs if (size := run.likely_per_step(amount))]
        if len(sizes) == len(runs) and not _are_alike(sizes):
            return (
                f"The runs' steps seem to differ in size, and their {amount} are a guess, so their work "
                f"cannot be compared. Set {amount}_per_batch."
            )
    return ""


def _are_alike(amounts: Sequence[float]) -> bool:
    return math.isclose(min(amounts), max(amounts), rel_tol=RUN_TO_RUN)


def _scales(runs: Sequence[ComparedRun]) -> tuple[str, list[float]]:
    """Choose the unit of work, and give the first run's work over each run's.

    The unit is steps, unless they differ in size.
    """
    for unit in ("token", "sample"):
        sizes = [size for run in runs if (size := run.per_step(f"{unit}s"))]
        if len(sizes) == len(runs):
            if _are_alike(sizes):
                break
            works = [size * run.steps for size, run in zip(sizes, runs, strict=True)]
            return unit, [works[0] / work for work in works]
    return "step", [runs[0].steps / run.steps for run in runs]


def _training(baselines: Sequence[ComparedRun], run: ComparedRun, scales: Sequence[float]) -> _RecurringCosts:
    runs = [*baselines, run]
    times: dict[str, list[float]] = {}  # by category, then by run
    stop_noises = {}
    for category in {category: None for each in runs for category in each.training}:
        stops = max(each.stops[category] for each in runs)
        # One last save or evaluation costs the same however long the run was.
        factors = [1.0] * len(runs) if category not in _EVERY_STEP and stops == 1 else scales
        seconds = [each.training.get(category, 0.0) * k for each, k in zip(runs, factors, strict=True)]
        times[category] = seconds
        if category not in _EVERY_STEP:
            stop_noises[category] = _STOP_SPREAD * max(seconds) / math.sqrt(max(1, stops))
            if not _are_alike(factors):
                # Stops come whole, so the shortest run may have ended just before its next one.
                shortest = factors.index(max(factors))
                stop_noises[category] += seconds[shortest] / max(1, runs[shortest].stops[category])

    *totals, own_total = map(sum, zip(*times.values(), strict=True))
    base = fmean(totals)
    stepping = sum(fmean(times[category][:-1]) for category in _EVERY_STEP if category in times)
    in_steps = step_noise(baselines, run) * stepping
    waited = cpu_wait([*totals, own_total], runs)
    drifted = max(drift(baselines, run) * stepping, host_speed([*totals, own_total], runs))
    in_runs = max(_LEAST_NOISE_SECONDS, math.hypot(in_steps, *stop_noises.values()))
    noise = Noise(in_runs / base, waited / base, drifted / base, between_baselines(totals))

    least = max(_LEAST_SECONDS, RUN_TO_RUN * base / 2)
    rows = [
        _row(
            category,
            fmean(seconds[:-1]),
            seconds[-1],
            max(least, stop_noises.get(category, in_steps + waited + drifted)),
        )
        for category, seconds in times.items()
    ]
    return _RecurringCosts(_largest_first(rows), own_total / base - 1, noise)


def _starts_and_restarts(baselines: Sequence[ComparedRun], run: ComparedRun) -> list[CategoryChange]:
    rows = []
    for category, seconds in run.apart.items():
        before, noise = fmean(each.apart[category] for each in baselines), _LEAST_SECONDS
        if category not in (c.DOWNTIME, c.LOST_PROGRESS):
            noise = max(_LEAST_START_SECONDS, _START_SPREAD * min(before, seconds))
        rows.append(_row(category, before, seconds, noise))
    return _largest_first(rows)


def _row(category: str, before: float, after: float, noise: float) -> CategoryChange:
    return CategoryChange(category, before, after, after - before, abs(after - before) > noise)


def _largest_first(rows: list[CategoryChange]) -> list[CategoryChange]:
    used = [row for row in rows if row.a_seconds or row.b_seconds]
    return sorted(used, key=lambda row: -abs(row.change_seconds))


def _changed_settings(a: ComparedRun, b: ComparedRun) -> dict[str, SettingChange]:
    first, second = (
        {"framework": each.figures.framework, "world_size": each.figures.world_size} | each.figures.settings
        for each in (a, b)
    )
    return {
        name: SettingChange(first.get(name), second.get(name))
        for name in first | second
        if first.get(name) != second.get(name)
    }


def labels(count: int) -> list[str]:
    """What the output calls that many baselines."""
    return ["A"] if count == 1 else [f"A{number}" for number in range(1, count + 1)]


def _notes(baselines: Sequence[ComparedRun], run: ComparedRun) -> Iterator[str]:
    for label, each in zip([*labels(len(baselines)), "B"], (*baselines, run), strict=True):
        if each.figures.status != "completed":
            yield f"{label} is {each.figures.status}, not completed."
        if any(finding.category == "divergence" for finding in each.figures.findings):
            yield f"The loss of {label} diverged."
        for amount in each.figures.throughput.guessed:
            yield f"The {amount} of {label} are a guess, so they decide nothing here. Set {amount}_per_batch."
