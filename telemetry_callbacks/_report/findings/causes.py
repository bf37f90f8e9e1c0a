"""Gives findings the lines, callbacks and recompiles that the ranks found behind them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec import structs

from ..._core import categories as c
from ..._core.records import CAUSE_RANKS, GARBAGE_COLLECTION, Profile
from ..schema import Cause, Finding
from ..step_breakdown import LineKey
from .finding_inputs import FindingInputs

CALLBACKS = "callbacks"
_HOOKS = ("callback", "logger")
_LEAST_SHARE = 0.05  # of a finding's seconds
_MAX_CAUSES = 10
_MATCH = 0.25  # how far a line's time may be from what a step has grown by
_WHERE = {"data": (c.DATA_LOADING,), "compute": (c.PRODUCTIVE, c.OTHER)}


def seconds_by_location(
    inputs: FindingInputs, *categories: str, rank: int | None = None
) -> dict[LineKey, float]:
    """Give each cause's seconds in these categories: the mean over the ranks, or else one rank's own."""
    found: defaultdict[LineKey, float] = defaultdict(float)
    for breakdown in inputs.account.breakdowns:
        ranks = heard_ranks(breakdown.attempt.start.world_size, breakdown.attempt.reduced_live)
        for owner, cause_time in breakdown.attempt.measurements.causes.by_rank():
            if cause_time.category in categories and rank in (None, owner):
                found[cause_time[1:5]] += cause_time.time / 1e6 / (ranks if rank is None else 1)
    return found


def heard_ranks(world_size: int, had_store: bool) -> int:
    return min(world_size, CAUSE_RANKS) if had_store else 1


def as_causes(found: Mapping[LineKey, float], of_seconds: float) -> list[Cause]:
    """Turn seconds by place into a finding's causes, largest first.

    A library's lines come after the user's own, which the user can change.
    """
    largest = sorted(found.items(), key=lambda item: -item[1])[:_MAX_CAUSES]
    largest.sort(key=lambda item: item[0][0] == "library")
    return [
        Cause(kind, name, file or None, line or None, seconds)
        for (kind, name, file, line), seconds in largest
        if seconds >= _LEAST_SHARE * of_seconds
    ]


def callback_findings(inputs: FindingInputs) -> Iterator[Finding]:
    """Report callbacks that slow the steps from inside.

    Between steps, callbacks are `other`. Inside them, they would pass for the model's work.
    """
    hooks = Counter({w: t for w, t in seconds_by_location(inputs, c.PRODUCTIVE).items() if w[0] in _HOOKS})
    # A long call is no stall where steps are long too.
    long = {who: time for who, time in seconds_by_location(inputs, c.STALL).items() if who[0] in _HOOKS}
    ordinary = max(0.0, 1 - inputs.account.totals[c.STALL] / 1e6 / max(1e-9, sum(long.values())))
    hooks.update({who: time * ordinary for who, time in long.items()})
    if inputs.matters(seconds := min(sum(hooks.values()), inputs.spent.stepping)):
        evidence = f"Inside the steps, callbacks took {inputs.share(seconds)}, which counts as productive."
        advice = "Have the callback do its work on every nth step only, or on a background thread."
        causes = as_causes(hooks, seconds)
        yield Finding(CALLBACKS, seconds, "Callbacks slow the steps", evidence, advice, causes=causes)


def with_causes(inputs: FindingInputs, finding: Finding) -> Finding:
    """Give a finding the causes of its seconds, unless its rule has done so."""
    if finding.causes or not finding.seconds:
        return finding
    if finding.category == "slowdown":
        causes = _what_grew(inputs, finding)
        caveat = " Nothing was sampled before it, so the cause is inferred from its size." if causes else ""
        return structs.replace(finding, causes=causes, evidence=finding.evidence + caveat)
    if finding.category == c.STRAGGLER_WAIT:
        return structs.replace(finding, causes=_on_slow_rank(inputs, finding.seconds))
    found = seconds_by_location(inputs, finding.category)
    if inputs.collector_is_blamed:
        found = {who: time for who, time in found.items() if who[0] != GARBAGE_COLLECTION}
    causes, advice = as_causes(found, finding.seconds), finding.advice
    is_explained = sum(cause.seconds or 0 for cause in causes) > finding.seconds / 2
    if is_explained and finding.category == c.OTHER:
        advice = "Do that work less often, make it cheaper, or move it to a background thread."
    elif is_explained and finding.category == c.DATA_LOADING and causes[0].kind == "line":
        advice = f"Make that code cheaper first, if you can. {advice}"
    return structs.replace(finding, causes=causes, advice=advice)


def _on_slow_rank(inputs: FindingInputs, seconds: float) -> list[Cause]:
    """Give the causes on which the slowest rank spends more than the others' mean."""
    if not inputs.report.stragglers:
        return []
    worst, attempt = inputs.report.stragglers[0], inputs.account.breakdowns[-1].attempt
    categories = _WHERE.get(worst.cause, (c.OTHER,))
    if (ranks := heard_ranks(attempt.start.world_size, attempt.reduced_live)) < 2:
        return []
    own, mean = (
        seconds_by_location(inputs, *categories, rank=worst.rank),
        seconds_by_location(inputs, *categories),
    )
    return as_causes({who: (time - mean[who]) * ranks / (ranks - 1) for who, time in own.items()}, seconds)


def _what_grew(inputs: FindingInputs, finding: Finding) -> list[Cause]:
    """Infer the causes of a slowdown from what was sampled during it.

    No line is timed while a job is healthy. So a line is named only if its size leaves no other.
    """
    first, last, seconds = finding.start_step or 0, finding.end_step or 0, finding.seconds or 0
    by_rank: defaultdict[int, list[Profile]] = defaultdict(list)
    for breakdown in inputs.account.breakdowns:
        for profile in breakdown.attempt.measurements.causes.profiles:
            if first <= profile.since < profile.step <= last:
                by_rank[profile.rank].append(profile)
    named: dict[LineKey, float] = {}
    for profiles in by_rank.values():
        scale = (last - first) / sum(profile.step - profile.since for profile in profiles) / 1e6
        times: Counter[LineKey] = Counter()
        for cause_time in (cause_time for profile in profiles for cause_time in profile.found):
            if not (inputs.collector_is_blamed and cause_time.kind == GARBAGE_COLLECTION):
                times[cause_time[1:5]] += cause_time.time
        large = {who: time * scale for who, time in times.items() if time * scale >= (1 - _MATCH) * seconds}
        # One that takes just what the steps have grown by is new. A larger one has grown, if none else could.
        suspects = [who for who, time in large.items() if time <= (1 + _MATCH) * seconds] or list(large)
        if len(suspects) == 1:
            named[suspects[0]] = min(seconds, large[suspects[0]])
    return as_causes(named, seconds)
