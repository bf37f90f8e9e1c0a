"""Lists the stages that ran beside a run's fit in one process: its validation, test and prediction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._core import categories, clock
from .._core.records import FIT, StageTotals
from .._journal.loading import Run, fold_all, open_runs
from .._journal.stage_folders import stage_folders
from .._ledger.account import Account, build_account, judge_all
from . import rates
from .schema import StageFigures
from .sections import seconds_by_category

MOST_LISTED = 100  # of those after a fit


def stage_totals(account: Account, before_call: int = 0) -> StageTotals:
    """Sum up a stage's one attempt. `before_call` is the part of its start-up that belongs to the fit."""
    breakdown = account.breakdowns[-1]
    start, totals = breakdown.attempt.start, Counter(account.totals)
    totals[categories.STARTUP] -= before_call
    origin, counts = start.origin + before_call / 1e6, rates.throughput(account, [])
    is_guess = "samples" in counts.guessed
    return StageTotals(start.stage, breakdown.status, origin, dict(+totals), counts.samples, is_guess)


def stages_after(run: Run) -> list[StageTotals]:
    """Read those that followed the run's attempts. The ones before an attempt are in its own journal."""
    if run.folder is None or run.sources[0].start.stage != FIT:
        return []
    tokens, now = {source.start.token for source in run.sources}, clock.current.wall()
    found = [
        stage
        for folder in stage_folders(run.folder)
        for stage in open_runs(folder, now)
        if stage.sources[0].start.beside in tokens
    ]
    found.sort(key=lambda stage: stage.sources[0].start.origin)
    if len(found) > MOST_LISTED:
        run.notes.append(
            f"{len(found):,} stages followed the fit, of which the last {MOST_LISTED} are listed."
        )
    return [
        stage_totals(build_account(judge_all(fold_all(stage.sources), stage.last_is_running)))
        for stage in found[-MOST_LISTED:]
    ]


def stages(account: Account, after: Sequence[StageTotals]) -> list[StageFigures]:
    """Make the report's section on stages, in order of time."""
    before = [stage for each in account.breakdowns for stage in each.attempt.start.stages_before]
    by_time = {stage.origin: stage for stage in (*before, *after)}  # one between two attempts is in both
    return [_figures(by_time[origin]) for origin in sorted(by_time)]


def _figures(stage: StageTotals) -> StageFigures:
    wall = sum(stage.totals.values()) / 1e6
    return StageFigures(
        stage=stage.stage,
        status=stage.status,
        start_time=stage.origin,
        wall_seconds=wall,
        seconds=seconds_by_category(stage.totals),
        samples=stage.samples,
        samples_per_second=stage.samples / wall if stage.samples is not None and wall else None,
        samples_are_guessed=stage.samples_are_guessed,
    )
