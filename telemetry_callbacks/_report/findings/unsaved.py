"""The findings on work that no checkpoint holds, in a run that ended badly and was not resumed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._core import categories as c
from ..._core.records import FIT
from ..._core.text import counted, duration
from ..._ledger.account import DISRUPTED
from ..last_save import UNSAVED_WORK, unsaved_work
from ..restart_history import saves_are_unseen
from ..schema import Finding
from .case import FindingInputs
from .restarts import on_failure, on_setback

_LEAST_SECONDS = 0.5


def unsaved_findings(case: FindingInputs, divergences: Sequence[Finding]) -> Iterator[Finding]:
    """Report the work that a restart would have to do again.

    It claims its seconds, which are productive until a restart throws them away.
    """
    breakdowns = case.account.breakdowns
    is_looping = case.crash_loops and case.crash_loops[-1].attempts.stop == len(breakdowns)
    if breakdowns[-1].status not in DISRUPTED or is_looping or case.report.stage != FIT:
        return
    if case.report.checkpoints.last_step is None:
        yield from _no_checkpoint(case)
    else:
        yield from _since_last_save(case, divergences)


def _since_last_save(case: FindingInputs, divergences: Sequence[Finding]) -> Iterator[Finding]:
    if (work := unsaved_work(case.account)) is None:
        return
    steps = work.reached - work.saved
    # Steps with no finite loss were worth nothing, and the finding on that has their time.
    last_good = min([work.reached, *((each.start_step or 0) - 1 for each in divergences)])
    if last_good <= work.saved or (steps == 1 and work.seconds < _LEAST_SECONDS):
        return
    share = (last_good - work.saved) / steps
    seconds = sum(case.claims.take(index, {c.PRODUCTIVE: time * share}) for index, time in work.times.items())
    evidence = (
        f"The job {_ending(case)} at step {work.reached:,}, and its last whole save is of step "
        f"{work.saved:,}. A restart must do {counted(steps, 'step')} again, worth {duration(work.seconds)}, "
        "which goodput counts as productive until then."
    )
    if case.settings.get("async_checkpoints"):
        evidence += " That save was written in the background, so check that it is whole."
    advice = f"Resume from step {work.saved:,}: {case.words.resume}."
    if case.report.status == "preempted":
        advice += f" {on_setback(case, 'preempted')}"
    elif case.report.checkpoints.saves or case.report.checkpoints.failed_saves:
        advice += f" {on_failure(case)}"
    title = f"No checkpoint holds the last {counted(steps, 'step')}"
    yield Finding(UNSAVED_WORK, seconds, title, evidence, advice, work.saved, work.reached)


def _no_checkpoint(case: FindingInputs) -> Iterator[Finding]:
    """Report a run that ended badly with no save.

    It promises no seconds: the work is lost only if the job did not save in a way that we cannot see.
    """
    last, figures = case.account.breakdowns[-1], case.report.checkpoints
    seconds = last.totals[c.PRODUCTIVE] / 1e6
    if not last.ledger.steps or seconds < _LEAST_SECONDS or figures.saves or saves_are_unseen(case.account):
        return
    evidence = (
        f"The job {_ending(case)} after {counted(last.ledger.steps, 'step')}, worth {duration(seconds)}, "
        f"and no save {'succeeded' if figures.failed_saves else 'was seen'}. All of this is lost unless it "
        "was saved some other way."
    )
    advice = on_failure(case).removeprefix("No save was seen. ")
    if last.status == "preempted":
        advice += f" {on_setback(case, 'preempted')}"
    title = "No checkpoint holds this run's work"
    yield Finding("no_checkpoint", None, title, evidence, advice, last.attempt.start_step, last.end_step)


def _ending(case: FindingInputs) -> str:
    return "failed" if case.report.status == "failed" else f"was {case.report.status}"
