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
from .finding_inputs import FindingInputs
from .restarts import on_failure, on_setback, to_start_saving

_LEAST_SECONDS = 0.5


def unsaved_findings(inputs: FindingInputs, divergences: Sequence[Finding]) -> Iterator[Finding]:
    """Report the work that a restart would have to do again.

    It claims its seconds, which are productive until a restart throws them away.
    """
    breakdowns = inputs.account.breakdowns
    is_looping = inputs.crash_loops and inputs.crash_loops[-1].attempts.stop == len(breakdowns)
    # Not after Ctrl-C, which a script or notebook outlives with its weights.
    if breakdowns[-1].status not in DISRUPTED or is_looping or inputs.report.stage != FIT:
        return
    if inputs.report.checkpoints.last_step is None:
        yield from _no_checkpoint(inputs)
    else:
        yield from _since_last_save(inputs, divergences)


def _since_last_save(inputs: FindingInputs, divergences: Sequence[Finding]) -> Iterator[Finding]:
    if (work := unsaved_work(inputs.account)) is None:
        return
    steps = work.reached - work.saved
    # Steps with no finite loss were worth nothing, and the finding on that has their time.
    last_good = min([work.reached, *((each.start_step or 0) - 1 for each in divergences)])
    if last_good <= work.saved or (steps == 1 and work.seconds < _LEAST_SECONDS):
        return
    share = (last_good - work.saved) / steps
    seconds = sum(
        inputs.claims.take(index, {c.PRODUCTIVE: time * share}) for index, time in work.times.items()
    )
    evidence = (
        f"The job {_ending(inputs)} at step {work.reached:,}, and its last whole save is of step "
        f"{work.saved:,}. A restart must do {counted(steps, 'step')} again, worth {duration(work.seconds)}, "
        "which goodput counts as productive until then."
    )
    if inputs.settings.get("async_checkpoints"):
        evidence += " That save was written in the background, so check that it is whole."
    if inputs.settings.get("weights_only_saves"):
        evidence += " Some saves held only the weights. If that one did, a resume must go further back."
    advice = f"Resume from step {work.saved:,}: {inputs.words.resume}."
    if inputs.report.status == "preempted":
        advice += f" {on_setback(inputs, 'preempted')}"
    elif inputs.report.checkpoints.saves or inputs.report.checkpoints.failed_saves:
        advice += f" {on_failure(inputs)}"
    title = f"No checkpoint holds the last {counted(steps, 'step')}"
    yield Finding(UNSAVED_WORK, seconds, title, evidence, advice, work.saved, work.reached)


def _no_checkpoint(inputs: FindingInputs) -> Iterator[Finding]:
    """Report a run that ended badly with no save.

    It promises no seconds: the work is lost only if the job did not save in a way that we cannot see.
    """
    last, figures = inputs.account.breakdowns[-1], inputs.report.checkpoints
    seconds = last.totals[c.PRODUCTIVE] / 1e6
    if not last.ledger.steps or seconds < _LEAST_SECONDS or figures.saves or saves_are_unseen(inputs.account):
        return
    evidence = (
        f"The job {_ending(inputs)} after {counted(last.ledger.steps, 'step')}, worth {duration(seconds)}, "
        f"and no save {'succeeded' if figures.failed_saves else 'was seen'}. All of this is lost unless it "
        "was saved some other way."
    )
    advice = on_failure(inputs) if figures.failed_saves else to_start_saving(inputs)
    if last.status == "preempted":
        advice += f" {on_setback(inputs, 'preempted')}"
    title = "No checkpoint holds this run's work"
    yield Finding("no_checkpoint", None, title, evidence, advice, last.attempt.start_step, last.end_step)


def _ending(inputs: FindingInputs) -> str:
    return "failed" if inputs.report.status == "failed" else f"was {inputs.report.status}"
