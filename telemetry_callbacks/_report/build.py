"""Builds a `Report` from a run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from .._core import categories, clock, metrics, text
from .._core.alert_names import SLOWDOWN, STARVED_INPUT
from .._core.errors import InputError
from .._core.records import JournalRecord, StageTotals
from .._journal import storage
from .._journal.intervals import totals_between
from .._journal.loading import Run, fold_all, open_run, run_from_records
from .._ledger.account import Account, Breakdown, build_account, judge_all
from .._ledger.curve import ROLLING_SECONDS, Calendar, starts
from .._ledger.first_cause import FirstCause
from . import rates, sections
from .checkpoints import checkpoints
from .endings import cause_of
from .findings import findings
from .last_save import UNSAVED_WORK, unsaved_work
from .model import Report
from .progress import current_step, progress
from .restart_history import has_unknown_resumes
from .schema import (
    AttemptFigures,
    CostFigures,
    DisruptionFigures,
    EventFigures,
    Figures,
    Interval,
    ModelFigures,
    RollingWindow,
    without_non_finite,
)
from .slow_ranks import slow_ranks
from .stages import stages, stages_after
from .step_breakdown import step_breakdown
from .step_parts import step_parts
from .time_notes import time_notes

_TOLD_ELSEWHERE = (categories.TUNING, SLOWDOWN, STARVED_INPUT)


class _WallTime(NamedTuple):
    """The figures that a narrower interval changes."""

    wall_seconds: float
    goodput: float | None
    seconds: dict[str, float]


def load_report(
    run_dir: str | os.PathLike[str],
    *,
    run: int | None = None,
    since: float | None = None,
    until: float | None = None,
    last_seconds: float | None = None,
) -> Report:
    """Read a run's folder, a path or an fsspec URL. The job may still be running.

    Args:
        run_dir: `log_dir/run_name`.
        run: Which of the runs that have used this name, counting from 1. By default the newest.
        since: Count only time from this Unix time on.
        until: Count only time up to this Unix time.
        last_seconds: Count only this much time, back from `until` or the run's last record.

    Raises:
        ValueError: The folder holds no readable journal, or the interval none of the run.
    """
    whole = report_on(open_run(storage.absolute(run_dir), clock.current.wall(), run))
    is_whole = (since, until, last_seconds) == (None, None, None)
    return whole if is_whole else narrowed(whole, since, until, last_seconds)


def report_from_records(
    name: str, attempts: Sequence[Sequence[JournalRecord]], notes: Sequence[str]
) -> Report:
    return report_on(run_from_records(name, attempts, notes))


def report_on(run: Run) -> Report:
    account = build_account(judge_all(fold_all(run.sources), run.last_is_running))
    return build_report(run, account, stages_after(run))


def build_report(run: Run, account: Account, later_stages: Sequence[StageTotals] = ()) -> Report:
    """Work out every section, and then the findings, which read the sections."""
    last = account.breakdowns[-1]
    notes = [*run.notes, *account.notes, *_attempt_notes(account), *time_notes(account)]
    throughput = rates.throughput(account, notes)
    if skipped_lines := sum(breakdown.attempt.skipped_lines for breakdown in account.breakdowns):
        notes.append(f"Skipped {skipped_lines} torn or damaged line(s) in the journal.")
    disruptions, slow = _disruptions(account), slow_ranks(account)
    is_cost_known = account.carried is None and not has_unknown_resumes(account)
    disruption_cost = sum((disruption.cost_seconds for disruption in disruptions), 0.0)
    whole, allocated, elapsed = _wall_time(account.totals), _allocated_time(account), _elapsed_time(account)
    productive = account.totals[categories.PRODUCTIVE]
    figures = Figures(
        run_name=run.name,
        run_dir=run.folder and text.without_password(run.folder),
        run=run.number,
        runs_in_folder=run.runs_in_folder,
        labels={k: v for b in account.breakdowns for k, v in b.attempt.start.labels.items()},
        stage=last.attempt.start.stage,
        status=last.status,
        framework=last.attempt.start.framework or None,
        world_size=last.attempt.start.world_size,
        steps=current_step(account),
        wall_seconds=whole.wall_seconds,
        goodput=whole.goodput,
        seconds=whole.seconds,
        allocated_seconds=allocated / 1e6,
        allocated_goodput=productive / allocated if allocated else None,
        elapsed_seconds=elapsed / 1e6,
        elapsed_goodput=productive / elapsed if elapsed else None,
        progress=progress(account),
        compiler_ran=any(map(_compiler_ran, account.breakdowns)),
        device_seconds=rates.total_device_seconds(account),
        attempts=_attempts(account),
        stages=stages(account, later_stages),
        disruptions=disruptions,
        disruption_cost_seconds=disruption_cost if is_cost_known else None,
        step_time=rates.step_time(account),
        step_breakdown=step_breakdown(account),
        throughput=throughput,
        checkpoints=checkpoints(account),
        cost=_cost(account),
        model=_model(account),
        step_parts=step_parts(account),
        timers=sections.timers(account),
        stragglers=sections.stragglers(slow),
        input=sections.input_pipeline(account),
        hardware=sections.hardware(account),
        events=_events(account),
        settings=account.latest.settings,
        dropped_records=dropped_records(account),
        skipped_lines=skipped_lines,
        notes=list(dict.fromkeys(notes)),
    )
    figures = structs.replace(figures, findings=findings(account, figures, slow))
    return Report(without_non_finite(figures), run, account)


def dropped_records(account: Account) -> int:
    return sum(breakdown.attempt.measurements.dropped.total() for breakdown in account.breakdowns)


def with_rolling_windows(report: Report) -> Report:
    """Add the run's last hour, day and week. A window that is longer than the run holds all of it."""
    run, account = report._run, report._account
    (first, end), windows = _span(account), []
    for length in ROLLING_SECONDS:
        since = end - length * 10**6
        whole = since <= first and account.carried is None
        totals = account.totals if whole else totals_between(run, account, since, end)
        windows.append(RollingWindow(length, *_wall_time(totals)))
    return Report(structs.replace(report._figures, rolling=windows), run, account)


def time_into_run(report: Report, seconds: float, *, from_end: bool) -> float:
    """Give the Unix time that lies so many of the job's seconds after the run's start, or its end."""
    first, end = _span(report._account)
    return Calendar(report._account).wall_time((end if from_end else first) + round(seconds * 1e6)) / 1e6


def narrowed(report: Report, since: float | None, until: float | None, last_seconds: float | None) -> Report:
    run, account = report._run, report._account
    lower, upper = _interval(account, since, until, last_seconds)
    note = "Wall time, goodput and seconds cover the interval; the other figures, the whole run."
    part = _wall_time(totals_between(run, account, lower, upper))
    figures = structs.replace(
        report._figures,
        wall_seconds=part.wall_seconds,
        goodput=part.goodput,
        seconds=part.seconds,
        interval=Interval(*(Calendar(account).wall_time(place) / 1e6 for place in (lower, upper))),
        notes=[note, *report._figures.notes],
    )
    return Report(figures, run, account)


def _wall_time(totals: Mapping[str, int]) -> _WallTime:
    wall, seconds = sum(totals.values()) / 1e6, sections.seconds_by_category(totals)
    return _WallTime(wall, seconds[categories.PRODUCTIVE] / wall if wall else None, seconds)


def _span(account: Account) -> tuple[int, int]:
    placed = list(starts(account))
    return placed[0][1] - placed[0][0].downtime_before, placed[-1][1] + placed[-1][0].length


def _allocated_time(account: Account) -> int:
    """The time in which an attempt was alive."""
    return account.wall - account.totals[categories.DOWNTIME]


def _elapsed_time(account: Account) -> int:
    """The time from the first start to the last end, whether a gap in it is `downtime` or a pause."""
    first, end = _span(account)
    if account.carried is not None:
        first = min(first, round(account.carried.saved * 1e6)) - sum(account.carried.totals.values())
    return max(account.wall, end - first)


def _compiler_ran(breakdown: Breakdown) -> bool:
    """Whether a compiler ran in an attempt.

    If none did, `compilation` holds only warm-up. JAX and TensorFlow trace a first step unseen.
    """
    traces = breakdown.attempt.measurements.settings.get("backend") in ("jax", "tensorflow")
    return traces or breakdown.ledger.stops.count(categories.COMPILATION, breakdown.open_row) > 0


def _interval(
    account: Account, since: float | None, until: float | None, last: float | None
) -> tuple[int, int]:
    if since is not None and last is not None:
        raise InputError("Give the interval's start or its length, not both.")
    if not all(math.isfinite(value) for value in (since, until, last) if value is not None):
        raise InputError("An interval's ends must be finite.")
    if any(abs(value) > 1e12 for value in (since, until, last) if value is not None):
        raise InputError("An interval is in seconds, and this one reaches past the year 30000.")
    (first, end), calendar = _span(account), Calendar(account)
    upper = end if until is None else min(end, calendar.place(round(until * 1e6)))
    lower = first if since is None else calendar.place(round(since * 1e6))
    lower = max(first, lower if last is None else upper - round(last * 1e6))
    if lower >= upper:
        raise InputError("The interval holds none of the run's time.")
    return lower, upper


def _attempts(account: Account) -> list[AttemptFigures]:
    carried = account.carried.attempts if account.carried else []
    return [
        *(AttemptFigures(status, first, last) for status, first, last in carried),
        *(_attempt(each, cause_of(account, index)) for index, each in enumerate(account.breakdowns)),
    ]


def _attempt(breakdown: Breakdown, cause: FirstCause | None) -> AttemptFigures:
    attempt = breakdown.attempt
    return AttemptFigures(
        status=breakdown.status,
        start_step=attempt.start_step,
        end_step=breakdown.end_step,
        start_time=attempt.start_time,
        wall_seconds=breakdown.length / 1e6,
        seconds=sections.seconds_by_category(breakdown.totals),
        world_size=attempt.start.world_size,
        host=attempt.start.host or None,
        error=attempt.error or None,
        cause=cause,
    )


def _disruptions(account: Account) -> list[DisruptionFigures]:
    """Give what each disruption cost.

    The last one of a dead run also costs the steps that a restart will throw away.
    """
    found, unsaved = [], unsaved_work(account)
    for disruption in account.disruptions:
        parts = disruption.parts
        if unsaved is not None and disruption.attempt == len(account.breakdowns) - 1:
            parts = parts | {UNSAVED_WORK: sum(unsaved.times.values())}
        seconds = {part: time / 1e6 for part, time in parts.items() if time}
        number = account.first_number + disruption.attempt
        found.append(DisruptionFigures(number, disruption.status, sum(parts.values()) / 1e6, seconds))
    return found


def _events(account: Account) -> list[EventFigures]:
    return [
        EventFigures(
            name=event.name,
            attempt=account.first_number + index,
            step=event.step,
            rank=event.rank,
            time=breakdown.attempt.wall_time(event.at),
            message=event.message,
        )
        for index, breakdown in enumerate(account.breakdowns)
        for event in breakdown.attempt.measurements.events
    ]


def _cost(account: Account) -> CostFigures | None:
    price = account.latest.number("cost_per_device_hour")
    if price is None:
        return None
    costs = {name: time * price / 3600 for name, time in rates.device_seconds_by_category(account).items()}
    total = sum(costs.values())
    return CostFigures(
        per_device_hour=price,
        total=total,
        allocated=total - costs.get(categories.DOWNTIME, 0.0),
        badput=total - costs.get(categories.PRODUCTIVE, 0.0),
        by_category=costs,
    )


def _model(account: Account) -> ModelFigures:
    values: dict[str, float] = {}
    for breakdown in account.breakdowns:
        values.update(breakdown.attempt.measurements.values)
    return ModelFigures(account.latest.number("parameter_count"), values.get(metrics.LOSS))


def _attempt_notes(account: Account) -> list[str]:
    notes = []
    for index, breakdown in enumerate(account.breakdowns):
        attempt, number = breakdown.attempt, account.first_number + index
        notes += attempt.measurements.notes
        notes += [e.message for e in attempt.measurements.events if e.name not in _TOLD_ELSEWHERE][:5]
        if attempt.partial_steps:
            ranks = ", ".join(map(str, sorted(attempt.missing_ranks)[:16]))
            notes.append(
                f"In attempt {number}, {attempt.partial_steps} step(s) lack the figures of rank(s) {ranks}. "
                "The ranks that reported stand for all."
            )
        if attempt.unrecorded:
            lost = text.duration(attempt.unrecorded / 1e6)
            notes.append(f"The journal of attempt {number} lacks {lost}, which is counted as `other`.")
    return notes
