"""The finding on a process that was stopped from outside. Its time lies in whichever category was open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..._core import categories as c
from ..._core.alert_names import SUSPENSION
from ..._core.records import Event
from ..._core.text import counted
from ..._ledger.account import Breakdown
from ..schema import Finding
from .finding_inputs import FindingInputs

ON_SUSPENSION = (
    "The cause lies outside the job: Ctrl-Z or SIGSTOP, a scheduler that suspends it for another, a paused "
    "container or virtual machine, or a laptop that slept. Nothing in the job's code needs to change."
)
_MOST = 0.7  # a suspension's length is known only to within a tick


def suspended_seconds(inputs: FindingInputs, rank: int) -> float:
    return sum(event.seconds for breakdown in inputs.account.breakdowns for event in _events(breakdown, rank))


def suspension_findings(inputs: FindingInputs) -> Iterator[Finding]:
    """Report the time in which the process was suspended.

    It claims its time, so that no other finding blames the job for it.
    """
    taken: Counter[str] = Counter()
    steps = []
    for index, breakdown in enumerate(inputs.account.breakdowns):
        for event in _events(breakdown, 0):
            if (place := _place(breakdown, event)) is not None:
                taken[place[0]] += round(1e6 * inputs.claims.take(index, dict([place])))
                steps.append(event.step)
    if inputs.matters(seconds := taken.total() / 1e6):
        when = f"after step {steps[0]:,}" if len(steps) == 1 else counted(len(steps), "time")
        [(category, _)] = taken.most_common(1)
        evidence = (
            f"It stood still {when}, for {inputs.share(seconds)}, which the table has under `{category}`."
        )
        yield Finding(category, seconds, "The process was suspended", evidence, ON_SUSPENSION)


def _events(breakdown: Breakdown, rank: int) -> list[Event]:
    return [e for e in breakdown.attempt.measurements.events if e.name == SUSPENSION and e.rank == rank]


def _place(breakdown: Breakdown, event: Event) -> tuple[str, float] | None:
    """Find the category that holds a suspension, by a stretch about as long, and give it with that time.

    Give None if other ranks ran on.
    """
    time, rules, ledger = event.seconds * 1e6, breakdown.rules, breakdown.ledger
    candidates: list[tuple[str, float]] = [
        (c.STALL, rules.split(step, row.stride, row.batches, row.compute)[1])
        for step, row in rules.long.items()
        if step >= max(event.step - 1, rules.warm_until)
    ]
    candidates += [
        (name, stop.time)
        for name, stops in ledger.stops.recent.items()
        for stop in stops
        if stop.step >= event.step
    ]
    if (fetches := breakdown.attempt.measurements.inputs.get("train/blocked")) is not None:
        candidates.append((c.DATA_LOADING, min(fetches.longest, breakdown.totals[c.DATA_LOADING])))
    alike = [each for each in candidates if _MOST * time <= each[1] <= time / _MOST]
    if alike:
        return min(alike, key=lambda each: abs(each[1] - time))
    for category in (c.STALL, c.OTHER):
        if breakdown.totals[category] >= _MOST * time:
            return category, time
    return None
