"""The finding on pauses of Python's garbage collector."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..._core import categories as c
from ..._core.records import GARBAGE_COLLECTION
from ..._core.text import duration
from ..._ledger.account import Breakdown
from ..schema import Finding
from .causes import as_causes, heard_ranks, seconds_by_location
from .finding_inputs import FindingInputs

_CATEGORIES = (c.STALL, c.PRODUCTIVE, c.DATA_LOADING, c.OTHER)
_FREEZE = (
    "Call gc.freeze() once the model and the data are set up, so that collections skip those objects. If "
    "the pauses stay, make fewer Python objects in each step, or keep fewer alive."
)
_CALL_LESS = (
    "Call gc.collect() less often, or not at all. If you need it, call gc.freeze() once the model and the "
    "data are set up, which makes each call quick."
)
_TOGETHER = (
    " Ranks pause at different steps, and all wait each time. So call gc.disable(), and gc.collect() on "
    "every rank at the same step, often enough that memory does not fill."
)


def garbage_findings(inputs: FindingInputs) -> Iterator[Finding]:
    """Report the collector's pauses, if they matter.

    It claims its seconds, so it must come before the findings on the categories that they lie in.
    """
    pauses = [_pauses(breakdown) for breakdown in inputs.account.breakdowns]
    if not inputs.matters(sum(times.total() for times in pauses) / 1e6):
        return
    inputs.collector_is_blamed, unclaimed = True, inputs.claims.left(c.PRODUCTIVE)
    seconds = sum(inputs.claims.take(attempt, times) for attempt, times in enumerate(pauses))
    inputs.collectors_share = unclaimed - inputs.claims.left(c.PRODUCTIVE)
    waited = sum(times[c.STRAGGLER_WAIT] for times in pauses) / 1e6
    own = sum(times.total() for times in pauses) / 1e6 - waited
    found = {
        who: time
        for who, time in seconds_by_location(inputs, *_CATEGORIES).items()
        if who[0] == GARBAGE_COLLECTION
    }
    # The line of a call is learnt on the way, and holds for the calls before that too.
    placed = {who[1]: who for who in sorted(found, key=lambda who: (bool(who[2]), found[who]))}
    times = {
        who: sum(time for other, time in found.items() if other[1] == name) for name, who in placed.items()
    }
    causes = as_causes({who: time * seconds / max(own, 1e-9) for who, time in times.items()}, seconds)
    evidence = f"Python's garbage collector held up {inputs.words.work} for {inputs.share(own + waited)}."
    advice = _CALL_LESS if causes and "gc.collect" in causes[0].name else _FREEZE
    if waited > own / 4:
        evidence += f" Of that, {duration(waited)} was spent waiting for another rank's pause."
        advice += _TOGETHER
    if inputs.matters(seconds):
        title = f"Garbage collection pauses {inputs.words.work}"
        yield Finding(GARBAGE_COLLECTION, seconds, title, evidence, advice, causes=causes)


def _pauses(breakdown: Breakdown) -> Counter[str]:
    """Give the collector's pauses in microseconds, by the category that they were booked under."""
    attempt, times = breakdown.attempt, Counter[str]()
    totals, ranks = attempt.measurements.causes, heard_ranks(attempt.start.world_size, attempt.reduced_live)
    for _, cause_time in totals.by_rank():
        if cause_time.kind == GARBAGE_COLLECTION and cause_time.category in _CATEGORIES:
            times[cause_time.category] += cause_time.time // ranks
    # A long pause is no stall where steps are long too.
    ordinary = max(0, times[c.STALL] - breakdown.totals[c.STALL])
    times[c.STALL] -= ordinary
    times[c.PRODUCTIVE] += ordinary
    times[c.STRAGGLER_WAIT] = min(
        breakdown.totals[c.STRAGGLER_WAIT], max(0, totals.all_pauses - times.total())
    )
    return times
