"""The findings on steps that slowed down, that get slower and slower, or among which heavy ones recur."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from ..._core import categories as c
from ..._core.records import GARBAGE_COLLECTION
from ..._core.text import counted, duration, fine_duration
from ..._ledger.account import Account, Breakdown
from ..._ledger.stalls_and_slowdowns.levels import Slowdown
from ..._ledger.stalls_and_slowdowns.recurrences import Recurrence
from ..._ledger.stalls_and_slowdowns.rise import Rise
from ..schema import Finding
from .causes import CALLBACKS
from .finding_inputs import FindingInputs

SLOWDOWN, PERIODIC_STEPS, STEP_TIME_CREEP = "slowdown", "periodic_steps", "step_time_creep"
_MAX_SLOWDOWNS = 3
_OUTSIDE_STEPS = (c.DATA_LOADING, c.STRAGGLER_WAIT, c.OTHER)
_LEAST_SECONDS = 0.5


class Spell(NamedTuple):
    """Slowdowns that follow each other with no recovery between them."""

    breakdown: Breakdown
    parts: list[Slowdown]

    @property
    def start(self) -> int:
        return self.parts[0].start

    @property
    def end(self) -> int:
        return self.parts[-1].end

    @property
    def excess(self) -> int:
        return sum(part.excess for part in self.parts)


def spells(account: Account) -> list[Spell]:
    """List a run's spells of slow steps, in order.

    Where steps get steadily slower, a slowdown that never ends is only a part of that.
    """
    found: list[Spell] = []
    for breakdown in account.breakdowns:
        own: list[Spell] = []
        for slowdown in breakdown.ledger.model.slowdowns():
            if own and own[-1].end == slowdown.start:
                own[-1].parts.append(slowdown)
            else:
                own.append(Spell(breakdown, [slowdown]))
        rise = breakdown.ledger.model.rise() if own else None
        found += [spell for spell in own if rise is None or spell.end < rise.end]
    return found


def pace_findings(inputs: FindingInputs, others: Sequence[Finding]) -> Iterator[Finding]:
    """Report recurring heavy steps, slowdowns and a steady rise in step time.

    They promise only what the findings on a category, and on garbage collection, have left.
    """
    promised = _Promised(inputs, others)
    found = [*_periodic(inputs, promised), *_slowdowns(inputs, promised), *_creep(inputs, promised)]
    # Each is an estimate, and together they must fit in the time that there was.
    room = sum(inputs.spent.recurring[category] for category in (c.PRODUCTIVE, *_OUTSIDE_STEPS))
    room -= sum(
        f.seconds or 0 for f in others if f.category in (*_OUTSIDE_STEPS, GARBAGE_COLLECTION, CALLBACKS)
    )
    for finding in found:
        if finding.seconds is not None:
            seconds = min(finding.seconds, max(0.0, room))
            finding, room = structs.replace(finding, seconds=seconds), room - seconds
        yield finding


class _Promised:
    """Seconds that other findings promise, and that may be the same as a change of pace."""

    def __init__(self, inputs: FindingInputs, others: Sequence[Finding]) -> None:
        self._outside = sum(f.seconds or 0 for f in others if f.category in _OUTSIDE_STEPS)
        self._collecting = sum(f.seconds or 0 for f in others if f.category == GARBAGE_COLLECTION)
        self._in_callbacks = sum(f.seconds or 0 for f in others if f.category == CALLBACKS)
        # A slow rank's own excess lies in the ranks' mean compute.
        waits = sum(f.seconds or 0 for f in others if f.category == c.STRAGGLER_WAIT)
        self._slow_ranks = max(0.0, waits - inputs.spent.recurring[c.STRAGGLER_WAIT])

    def less_collections(self, seconds: float, share: float = 1.0) -> float:
        taken = min(seconds, self._collecting * share)
        self._collecting -= taken
        return seconds - taken

    def less_callbacks(self, seconds: float) -> float:
        taken = min(seconds, self._in_callbacks)
        self._in_callbacks -= taken
        return seconds - taken

    def less_categories(self, seconds: float, in_compute: float) -> float:
        outside = min(seconds - in_compute, self._outside)
        inside = min(in_compute, self._slow_ranks)
        self._outside, self._slow_ranks = self._outside - outside, self._slow_ranks - inside
        return seconds - outside - in_compute + self.less_callbacks(in_compute - inside)


def _extra_pauses(spell: Spell) -> float:
    """The share of the collector's pauses that fell into a spell beyond its fair part."""
    pauses = spell.breakdown.attempt.measurements.causes.pauses
    if not pauses:
        return 0.0
    first = min(min(pauses), max(spell.breakdown.attempt.start_step or 0, 2 * spell.start - spell.end))
    fair = (spell.end - spell.start) / max(1, max(max(pauses) + 1, spell.end) - first)
    inside = sum(time for step, time in pauses.items() if spell.start <= step <= spell.end)
    return 1.0 if fair >= 1 else max(0.0, (inside / sum(pauses.values()) - fair) / (1 - fair))


def kept_share(breakdown: Breakdown, start: int, end: int) -> float:
    """Give the share of those steps that no restart threw away. The rest is `lost_progress` already."""
    limit = breakdown.rules.kept_until
    return 1.0 if limit is None else min(1.0, max(0.0, (limit - start) / max(1, end - start)))


def _periodic(inputs: FindingInputs, promised: _Promised) -> Iterator[Finding]:
    by_period: dict[int, list[tuple[Recurrence, float]]] = {}
    for breakdown in inputs.account.breakdowns:
        for each in (*breakdown.ledger.model.recurrences(), *breakdown.shared_rhythms):
            due, limit = range(each.first, each.last + 1, each.period), breakdown.ledger.kept_until
            kept = len(due) if limit is None else bisect_left(due, limit)
            seconds = each.excess / 1e6 * kept / len(due)
            by_period.setdefault(each.period, []).append((each, seconds))
    worth = {period: sum(seconds for _, seconds in found) for period, found in by_period.items()}
    if not inputs.matters(total := sum(worth.values())):
        return
    if not inputs.matters(seconds := promised.less_callbacks(promised.less_collections(total))):
        return
    period, *further = sorted(worth, key=lambda period: -worth[period])
    main = [each for each, _ in by_period[period]]
    count = sum(each.occurrences for each in main)
    extra = duration(sum(each.excess for each in main) / count / 1e6)
    evidence = (
        f"One step in every {period:,} takes {extra} longer than its neighbours, first in step "
        f"{min(each.first for each in main) + 1:,}. That came {count:,} times"
    )
    if further := [other for other in further if worth[other] >= 0.05 * total][:3]:
        evidence += f", and with heavy steps every {' and '.join(f'{other:,}' for other in further)} steps"
    advice = (
        f"Look for what runs every {period:,} steps inside the step: {inputs.words.periodic_work}, a call "
        "that empties a cache. It counts as productive. If the model does not depend on it, do it less "
        f"often; if it does, that changes {inputs.words.outcome}."
    )
    every = [each for found in by_period.values() for each, _ in found]
    yield Finding(
        PERIODIC_STEPS,
        seconds,
        f"A heavy step comes every {period:,} steps",
        f"{evidence}: {inputs.share(total)}.{_elsewhere(seconds, total)}",
        advice,
        min(each.first for each in every),
        max(each.last for each in every) + 1,
    )


def _slowdowns(inputs: FindingInputs, promised: _Promised) -> Iterator[Finding]:
    kept = [spell for spell in spells(inputs.account) if kept_share(spell.breakdown, spell.start, spell.end)]
    kept.sort(key=lambda spell: -spell.excess)
    for place, spell in enumerate(kept[:_MAX_SLOWDOWNS]):
        shares = [(part, kept_share(spell.breakdown, part.start, part.end) / 1e6) for part in spell.parts]
        total = sum(part.excess * share for part, share in shares)
        in_compute = sum(part.in_compute * share for part, share in shares)
        if (unexplained := promised.less_collections(total, _extra_pauses(spell))) < total / 2:
            continue
        seconds = promised.less_categories(unexplained, min(unexplained, in_compute))
        steps = spell.end - spell.start
        usual = sum(part.usual * (part.end - part.start) for part in spell.parts) / steps
        slow = usual + spell.excess / steps
        is_over = spell.end < (spell.breakdown.ledger.end_step or 0)
        until = f"to step {spell.end:,}" if is_over else f"on, for {counted(steps, 'step')}"
        evidence = (
            f"From step {spell.start:,} {until}, a step took {fine_duration(slow / 1e6)} in place of "
            f"{fine_duration(usual / 1e6)}{_for_its_size(spell.breakdown)}: {inputs.share(total)}."
            f"{_where(in_compute, total)}{_elsewhere(seconds, total)}"
        )
        if place == 0 and (rest := kept[_MAX_SLOWDOWNS:]):
            more = duration(sum(other.excess for other in rest) / 1e6)
            evidence += f" Beside those listed, {counted(len(rest), 'smaller slowdown')} cost {more}."
        more_time = f"{slow / max(1, usual) - 1:.0%} longer"
        title = (
            f"Steps took {more_time} for a while"
            if is_over
            else f"Steps take {more_time} since step {spell.start:,}"
        )
        # One whose seconds are all under another finding still tells when the trouble began.
        worth = seconds if seconds >= max(_LEAST_SECONDS, 0.05 * total) else None
        advice = _on_slowdown(inputs, spell, in_compute < total / 2)
        yield Finding(SLOWDOWN, worth, title, evidence, advice, spell.start, spell.end)


def _on_slowdown(inputs: FindingInputs, spell: Spell, is_outside: bool) -> str:
    suspects = "a throttled or shared device, another job on the host, or a change in the schedule"
    if is_outside:
        suspects = "a slower shard or disk, a slow rank, or a callback or logger that began work"
    advice = f"Look at what changed at step {spell.start:,}: {suspects}."
    if not (is_outside or spell.breakdown.ledger.model.has_sizes):
        advice += " If the batches grew by design, set tokens_per_batch, and steps are judged per token."
    return advice


def _creep(inputs: FindingInputs, promised: _Promised) -> Iterator[Finding]:
    rises: list[tuple[Rise, Breakdown, float]] = []
    for breakdown in inputs.account.breakdowns:
        if (rise := breakdown.ledger.model.rise()) is not None:
            # The excess of a steady rise grows with the square of its length.
            rises.append((rise, breakdown, kept_share(breakdown, rise.start, rise.end) ** 2 / 1e6))
    total = sum(rise.excess * share for rise, _, share in rises)
    in_compute = sum(rise.in_compute * share for rise, _, share in rises)
    seconds = promised.less_collections(total)
    seconds = promised.less_categories(seconds, min(seconds, in_compute))
    if seconds < max(_LEAST_SECONDS, total / 4):
        return
    rise, breakdown, _ = max(rises, key=lambda item: item[0].excess * item[2])
    evidence = (
        f"Between steps {rise.start:,} and {rise.end:,}, a step's time rose steadily from "
        f"{fine_duration(rise.first / 1e6)} to {fine_duration(rise.last / 1e6)}{_for_its_size(breakdown)}: "
        f"{inputs.share(total)}.{_where(in_compute, total)}{_elsewhere(seconds, total)}"
    )
    advice = (
        "Look for something that grows with each step: a list of tensors that keep their graphs, a metric "
        "that is never reset, a cache."
    )
    if not breakdown.ledger.model.has_sizes:
        advice += " If the batches grow by design, set tokens_per_batch, and steps are judged per token."
    title = "Steps get slower as the run goes on"
    yield Finding(STEP_TIME_CREEP, seconds, title, evidence, advice, rise.start, rise.end)


def _for_its_size(breakdown: Breakdown) -> str:
    beside = " beside its rollouts and other timed parts" if breakdown.ledger.parts.time else ""
    return beside + (", for the same work" if breakdown.ledger.model.has_sizes else "")


def _where(in_compute: float, total: float) -> str:
    if in_compute >= total / 2:
        return ""
    return " Most of that lies outside the step itself: in input, waits for ranks, or between steps."


def _elsewhere(seconds: float, total: float) -> str:
    if seconds > 0.95 * total:
        return ""
    part = "It" if seconds < 0.05 * total else f"About {1 - seconds / total:.0%} of it"
    return f" {part} is counted under another finding."
