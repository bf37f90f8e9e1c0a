"""The finding on a loss that became NaN or infinite and stayed so."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..._core import categories as c
from ..._core import metrics
from ..._core.alert_names import FINITE_LOSS, NON_FINITE_LOSS
from ..._core.records import Event
from ..._core.text import counted
from ..._ledger.account import START_UP, Breakdown
from ..schema import Finding
from ..stop_history import open_stop, saved_steps
from .finding_inputs import FindingInputs

_NOT_BY_STEPS = (*START_UP, c.CHECKPOINT_RESTORE, c.COMPILATION, c.STALL)


def divergence_findings(inputs: FindingInputs) -> Iterator[Finding]:
    if (origin := _origin(inputs.account.breakdowns)) is None:
        return
    index, event = origin
    breakdowns, end = inputs.account.breakdowns, max(inputs.report.steps, event.step)
    seconds = inputs.claims.take(index, _time_since(breakdowns[index], event))
    for later, breakdown in enumerate(breakdowns[index + 1 :], index + 1):
        seconds += inputs.claims.take(later, {**breakdown.totals, c.DOWNTIME: breakdown.downtime_before})
    evidence = f"The loss became NaN or infinite in step {event.step:,}"
    if end > event.step:
        evidence += f" and stayed so for {counted(end - event.step + 1, 'step')}: {inputs.share(seconds)}."
    else:
        evidence += ", the last one so far." if inputs.report.status == "running" else ", the last one."
    advice = _advice(inputs, breakdowns[: index + 1], event.step)
    yield Finding("divergence", seconds, "The loss diverged", evidence, advice, event.step, end)


def _origin(breakdowns: list[Breakdown]) -> tuple[int, Event] | None:
    """Find the attempt and the event at which the loss diverged.

    It follows the loss back through restarts that loaded weights saved after that.
    """
    origin: tuple[int, Event] | None = None
    for index, breakdown in enumerate(breakdowns):
        start, event = breakdown.attempt.start_step, _lasting_event(breakdown)
        if start is None:
            continue
        inherits = origin is not None and start >= origin[1].step
        figures = breakdown.attempt.measurements
        if event is None:
            # With no loss of its own yet, an attempt says nothing.
            origin = origin if inherits and metrics.LOSS not in figures.values else None
        elif not (inherits and event.step <= start + (figures.number("log_every_n_steps") or 1)):
            origin = index, event
    return origin


def _lasting_event(breakdown: Breakdown) -> Event | None:
    figures = breakdown.attempt.measurements
    since: dict[int, Event] = {}  # by rank
    for event in figures.events:
        if event.name == NON_FINITE_LOSS:
            since[event.rank] = event
        elif event.name == FINITE_LOSS:
            since.pop(event.rank, None)
    if not since:
        return None
    first = min(since.values(), key=lambda event: event.step)
    # Older journals have no event for a recovery, but a later window's loss shows it.
    windows_end = (breakdown.attempt.start_step or 0) + figures.window_steps
    recovered = windows_end >= first.step and math.isfinite(figures.values.get(metrics.LOSS, math.nan))
    return None if recovered else first


def _time_since(breakdown: Breakdown, event: Event) -> dict[str, float]:
    """Give an attempt's time since `event`, by category.

    The ledger keeps totals, so most are shared out by steps.
    """
    totals, ledger = breakdown.totals, breakdown.ledger
    share = min(1.0, max(0, (breakdown.end_step or 0) - event.step + 1) / max(1, ledger.steps))
    times = {name: time * share for name, time in totals.items() if name not in _NOT_BY_STEPS}
    for name in times:
        stops = [stop for stop in (*ledger.stops.recent.get(name, ()), open_stop(breakdown, name)) if stop]
        if stops and (
            len(stops) == ledger.stops.count(name, breakdown.open_row) or stops[0].step < event.step
        ):
            times[name] = sum(stop.time for stop in stops if stop.step >= event.step)
    # An event is timed when the loss is read, so at least this much has passed. The rest was in steps.
    rest = max(0, breakdown.length - breakdown.attempt.lead - event.at - sum(times.values()))
    times[c.STALL] = min(rest, totals[c.STALL])
    stepping = times.get(c.PRODUCTIVE, 0) + times.get(c.LOST_PROGRESS, 0) + rest - times[c.STALL]
    # The steps that a restart threw away are the last ones.
    lost = min(stepping, totals[c.LOST_PROGRESS])
    return times | {c.LOST_PROGRESS: lost, c.PRODUCTIVE: stepping - lost}


def _advice(inputs: FindingInputs, attempts: list[Breakdown], step: int) -> str:
    good = [saved for breakdown in attempts for saved in saved_steps(breakdown) if saved < step]
    back = f"a checkpoint from before step {step:,}"
    if good:
        back = f"the checkpoint of step {good[-1]:,} or an earlier one"
    elif not any(map(saved_steps, attempts)) and not attempts[-1].attempt.start_step:
        back += ", if there is one"
    stop = "Stop the job, and go" if inputs.report.status == "running" else "Go"
    fixes = "A lower learning rate or gradient clipping"
    if inputs.settings.get("precision") == "fp16":
        fixes = "A lower learning rate, gradient clipping or bfloat16 in place of fp16"
    return (
        f"{stop} back to {back}. Look for bad values in the batch of step {step:,}. {fixes} may prevent "
        "it, but changes what the model learns."
    )
