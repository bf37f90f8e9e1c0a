"""The time by category between two moments of a run, from its summaries and the rows at the two edges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct

from .._core import categories, row_math
from .._core.records import Steps, System
from .._ledger.account import Account, Breakdown
from .._ledger.attempt import Listener
from .._ledger.curve import ROLLING_SECONDS, Rolling, starts
from .._ledger.series.stretches import Stretch, Stretches
from .._ledger.stalls_and_slowdowns.stall_rules import StepRules
from .._ledger.state import load_state
from .loading import Run, Source

_ROUNDING = 0.002  # the ledger rounds the lengths of all but the longest stalls


class _StretchesAlone(Struct):
    """The stretches of a stored `Overview`. Decoding into it skips the rest."""

    stretches: Stretches


def totals_between(run: Run, account: Account, since: int, until: int) -> Counter[str]:
    """Give a run's time by category between two moments. `since` and `until` are Unix microseconds."""
    totals: Counter[str] = Counter()
    for source, (breakdown, start) in zip(run.sources, starts(account), strict=False):
        totals[categories.DOWNTIME] += _overlap(start - breakdown.downtime_before, start, since, until)
        if since <= start and start + breakdown.length <= until:
            totals.update(breakdown.totals)
        elif _overlap(start, start + breakdown.length, since, until):
            totals.update(_part(source, breakdown, since - start, until - start))
    return +totals


def recent_history(
    run: Run, account: Account, now: float, pause: Callable[[], None] = lambda: None
) -> Rolling:
    """Collect as much of the run as the longest rolling window holds at the Unix time `now`."""
    rolling, since = Rolling(), round((now - ROLLING_SECONDS[-1]) * 1e6)
    jumped = round(sum(breakdown.attempt.clock_shift for breakdown in account.breakdowns) * 1e6)
    for source, (breakdown, place) in zip(run.sources, starts(account), strict=False):
        start = place + jumped  # by the clock as it stands now
        if breakdown.downtime_before and start > since:
            rolling.add_downtime(start, breakdown.downtime_before)
        if start + breakdown.length > since:
            for stretch in _stretches(source, breakdown):
                rolling.add_totals(start + stretch.start, start + stretch.end, +stretch.totals)
            if breakdown.open_row is not None:
                end = start + breakdown.length
                rolling.add(
                    breakdown.open_row, end - row_math.length(breakdown.open_row), end, breakdown.rules
                )
            pause()
    return rolling


def _stretches(source: Source, breakdown: Breakdown) -> list[Stretch]:
    overview = breakdown.attempt.overview or source.overview(breakdown.rules.kept_until)
    return load_state(overview, _StretchesAlone).stretches.judged(breakdown.rules)


def _part(source: Source, breakdown: Breakdown, since: int, until: int) -> Counter[str]:
    """Give one attempt's time by category between two moments.

    `since` and `until` count from the attempt's start.
    """
    rules, open_row = breakdown.rules, breakdown.open_row
    rows_end = breakdown.length - (0 if open_row is None else row_math.length(open_row))
    totals = Counter() if open_row is None else _clipped(open_row, rows_end, rules, since, until)
    stretches = _stretches(source, breakdown) if breakdown.attempt.overview else []
    stalls = breakdown.totals[categories.STALL] - (
        rules.totals(open_row)[categories.STALL] if open_row else 0
    )
    if not stretches or abs(stalls - sum(s.totals[categories.STALL] for s in stretches)) > _ROUNDING * stalls:
        # A short journal has no summary, and one with thousands of stalls does not hold them all.
        stretches = [Stretch(0, rows_end, 0)]
    for stretch in stretches:
        if stretch.totals and since <= stretch.start and stretch.end <= until:
            totals.update(stretch.totals)
        elif _overlap(stretch.start, stretch.end, since, until):
            position = stretch.start
            for block in _rows_from(source, breakdown, stretch.at):
                totals.update(_clipped(block, position, rules, since, until))
                position += row_math.length(block)
                if position >= min(stretch.end, until):
                    break
    return totals


class _RowCollector(Listener):
    def __init__(self) -> None:
        self.blocks: list[Steps] = []

    def rows(self, block: Steps) -> None:
        self.blocks.append(block)


def _rows_from(source: Source, breakdown: Breakdown, at: int) -> Iterator[Steps]:
    heard = _RowCollector()
    attempt = breakdown.attempt.again_from(at, heard)
    source.attach_peers(attempt)
    for record in source.records_from(at):
        if not isinstance(record, System):
            attempt.add(record)
            yield from heard.blocks
            heard.blocks = []
    attempt.finish()
    yield from heard.blocks


def _clipped(block: Steps, start: int, rules: StepRules, since: int, until: int) -> Counter[str]:
    end = start + row_math.length(block)
    if since <= start and end <= until:
        return rules.totals(block)
    totals: Counter[str] = Counter()
    if _overlap(start, end, since, until):
        for row in rules.stretches(block, start):
            for category, first, last in row:
                totals[category] += _overlap(first, last, since, until)
    return totals


def _overlap(start: int, end: int, since: int, until: int) -> int:
    return max(0, min(end, until) - max(start, since))
