"""The findings on what restarts cost: crash loops, downtime, and work thrown away."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._core import categories as c
from ..._core.alert_names import CRASH_LOOP
from ..._core.notice_obstacles import NOTICE_OBSTACLES
from ..._core.records import FIT
from ..._core.text import counted, duration
from ..._ledger.account import DISRUPTED, Breakdown
from ..restart_history import CrashLoop, Reason, Setback, saves_are_unseen, setbacks
from ..schema import Finding
from .finding_inputs import FindingInputs
from .saving import SavingPlan

_LAUNCHERS = {
    "torchrun": "torchrun restarts it already, so look at how long its workers take to stop and meet.",
    "slurm": "Slurm requeues it already, so this is time in the queue: ask for a reservation.",
    "kubernetes": (
        "Kubernetes restarts it already, so look at its back-off, at image pulls and at the wait for a node."
    ),
}


def crash_loop_findings(inputs: FindingInputs) -> Iterator[Finding]:
    """Report crash loops in one finding, with the seconds of every loop and the story of the latest."""
    if not inputs.crash_loops:
        return
    breakdowns, seconds = inputs.account.breakdowns, 0.0
    for loop in inputs.crash_loops:
        first, after = loop.attempts.start, loop.attempts.stop
        # Each attempt wasted one gap. While the loop lasts, the last one's is still to come.
        gaps = range(first + 1, after + 1) if after < len(breakdowns) else loop.attempts
        seconds += sum(inputs.claims.take(index, breakdowns[index].totals) for index in loop.attempts)
        seconds += sum(inputs.claims.take(i, {c.DOWNTIME: breakdowns[i].downtime_before}) for i in gaps)
    failures = breakdowns[loop.failures.start : loop.failures.stop]
    start = breakdowns[first].attempt.start_step
    end = max((b.end_step for b in failures if b.end_step is not None), default=None)
    if end is None:
        evidence = f"{len(failures)} attempts in a row ended before training began"
    elif loop.at_one_step:
        evidence = f"{len(failures)} attempts in a row ended at step {end:,}"
    else:
        evidence = f"{len(failures)} attempts in a row ended by step {end:,}"
    evidence += f" ({_endings(failures)}). Those that kept no new step took {inputs.share(seconds)}"
    evidence += f", in {len(inputs.crash_loops)} such loops." if inputs.crash_loops[1:] else "."
    title = "The job is in a crash loop" if after == len(breakdowns) else "The job was in a crash loop"
    yield Finding(CRASH_LOOP, seconds, title, evidence, _on_crash_loop(inputs, loop, end), start, end)


def _endings(breakdowns: Sequence[Breakdown]) -> str:
    return ", ".join(sorted({breakdown.attempt.error or breakdown.status for breakdown in breakdowns})[:3])


def _on_crash_loop(inputs: FindingInputs, loop: CrashLoop, end: int | None) -> str:
    if end is None:
        return "Restarting will not help. Read the first error in the job's log."
    if loop.at_one_step:
        return (
            f"Restarts and more checkpoints will not help. Find what fails just after step {end:,}: the next "
            "batch, a save, a validation, or memory that runs out there."
        )
    inside = [setback for setback in setbacks(inputs.account) if setback.attempt in loop.attempts]
    return f"Each ended before it had a checkpoint to go on from. {_on_setbacks(inputs, inside)}".strip()


def restart_findings(inputs: FindingInputs) -> Iterator[Finding]:
    if inputs.report.stage != FIT:
        return
    totals = inputs.account.totals
    if inputs.matters(down := totals[c.DOWNTIME] / 1e6):
        attempts = inputs.report.attempts
        endings = [attempt.status for attempt in attempts[:-1] if attempt.status in DISRUPTED]
        evidence = (
            f"Nothing ran for {duration(down)} after {counted(len(endings), 'disruption')} "
            f"({', '.join(sorted(set(endings)))})."
        )
        title = "The job is slow to come back after a disruption"
        yield Finding(c.DOWNTIME, down, title, evidence, _on_downtime(inputs))
    if inputs.matters(lost := totals[c.LOST_PROGRESS] / 1e6):
        yield from _lost_work(inputs, lost)


def _on_downtime(inputs: FindingInputs) -> str:
    breakdowns = inputs.account.breakdowns
    launchers = (
        breakdown.attempt.measurements.settings.get("restarted_by") for breakdown in breakdowns[::-1]
    )
    if launcher := next(filter(None, launchers), None):
        advice = _LAUNCHERS.get(
            str(launcher), "It is restarted automatically, so look at what that waits for."
        )
    elif inputs.crash_loops and inputs.crash_loops[-1].attempts.stop == len(breakdowns):
        advice = "End the crash loop first."
    else:
        advice = (
            "Restart without waiting for a person or a queue: torchrun --max-restarts, Slurm's --requeue or "
            "a Kubernetes restart policy, with a spare host if you can."
        )
    errors = sorted({attempt.error for attempt in inputs.report.attempts if attempt.error})
    return f"{advice} Also fix the {', '.join(errors[:3])} that ended it." if errors else advice


def _lost_work(inputs: FindingInputs, lost: float) -> Iterator[Finding]:
    every = list(setbacks(inputs.account))
    looping = {index for loop in inputs.crash_loops for index in loop.failures}
    own = sorted((s for s in every if s.attempt not in looping), key=lambda s: s.resumed - s.reached)
    if every and not own:
        return
    title, evidence = "Restarts throw work away", f"Steps worth {duration(lost)} were thrown away."
    if not own:
        yield Finding(c.LOST_PROGRESS, lost, title, evidence, on_failure(inputs))
        return
    worst = own[0]
    which = "The restart" if len(own) == 1 else f"The worst of {len(own)} restarts"
    evidence += f" {which} went back from step {worst.reached:,} to step {worst.resumed:,}"
    if worst.reason == "rollback":
        title = "A rollback threw work away"
        evidence += f", though step {worst.latest_save:,} was saved" if worst.latest_save else ""
    advice = _on_setbacks(inputs, own)
    yield Finding(c.LOST_PROGRESS, lost, title, evidence + ".", advice, worst.resumed, worst.reached)


def _on_setbacks(inputs: FindingInputs, found: Sequence[Setback]) -> str:
    reasons: list[Reason] = list(dict.fromkeys(setback.reason for setback in found))[:2] or ["failure"]
    if not inputs.report.checkpoints.saves and not saves_are_unseen(inputs.account):
        reasons.append("failure")  # whatever ended it, it needs checkpoints
    return " ".join(on_setback(inputs, reason) for reason in dict.fromkeys(reasons))


def on_setback(inputs: FindingInputs, reason: Reason) -> str:
    if reason == "rollback":
        return f"If the rollback was meant, there is nothing to fix. If not, {inputs.words.resume}."
    if reason == "not_resumed":
        return f"A restart began from step 0, though the run saves checkpoints: {inputs.words.resume}."
    if reason == "clean_stop":
        return "An attempt stopped in good order without saving its last steps: save as it stops."
    if reason == "failure":
        return on_failure(inputs)
    if obstacle := NOTICE_OBSTACLES.get(str(inputs.settings.get("notice_obstacle"))):
        return f"The job cannot count on saving when SIGTERM comes. {obstacle}"
    if inputs.settings.get("save_on_preemption"):
        return (
            "save_on_preemption is on, yet a preemption lost steps. Check that the notice leaves time for a "
            "step and a save, and that the restart loads that checkpoint."
        )
    return f"{inputs.words.save_on_preemption}. If its notice is a SIGTERM, a preemption then loses nothing."


def on_failure(inputs: FindingInputs) -> str:
    figures = inputs.report.checkpoints
    if figures.failed_saves:
        return f"{counted(figures.failed_saves, 'save')} failed: mend that first."
    if figures.saves:
        return SavingPlan(inputs).for_lost_work()
    if saves_are_unseen(inputs.account):
        return (
            "The job resumes from checkpoints, but no save was seen. Save more often, and put each save "
            'inside `with telemetry.phase("checkpoint_save"):` to learn the best interval.'
        )
    return f"No save was seen. {to_start_saving(inputs)}"


def to_start_saving(inputs: FindingInputs) -> str:
    return f"{inputs.words.start_saving}, so that a restart goes on where it stopped."
