"""Joins the attempts' overviews into the series that the page's charts show.

Time is the job's: seconds of attempts and downtime, without the pauses that the ledger leaves out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._core import categories, row_math
from ..._core.errors import InputError
from ..._journal.loading import Run
from ..._ledger.account import Account, Breakdown
from ..._ledger.series.lines import Envelope
from ..._ledger.series.overview import (
    MAIN_POINTS,
    MAX_METRICS,
    MAX_READINGS,
    SMALL_POINTS,
    Lines,
    Overview,
    empty_lines,
)
from ..._ledger.series.ranks import COLUMNS, MAX_TIMERS, HeatMap
from ..._ledger.series.time_shares import REST, TimeShares
from ..._ledger.state import load_state
from ..schema import Figures

MAX_LAYERS = 20
_SLICES = 540


@dataclass
class Series:
    """The series that the page's charts show, joined over a run's attempts."""

    shares: TimeShares
    layers: list[str]  # the categories that `shares` tells apart
    heat: HeatMap
    timers: list[str]  # those that the heat map shows
    steps: tuple[int, int]
    length: int
    step_time: Lines = field(default_factory=lambda: empty_lines(MAIN_POINTS))  # in microseconds
    loss: Lines = field(default_factory=lambda: empty_lines(MAIN_POINTS))
    metrics: dict[str, Lines] = field(default_factory=dict)
    readings: dict[str, Envelope] = field(default_factory=dict)
    metrics_left_out: bool = False


class Unreadable(Exception):
    """Raised when the series cannot be read. Its text says why the page has no charts."""


def job_starts(account: Account) -> Iterator[tuple[Breakdown, int]]:
    position = 0
    for breakdown in account.breakdowns:
        position += breakdown.downtime_before
        yield breakdown, position
        position += breakdown.length


def read_series(figures: Figures, run: Run, account: Account) -> Series:
    sources = {source.start.token: source for source in run.sources}
    if any(breakdown.attempt.start.token not in sources for breakdown in account.breakdowns):
        raise Unreadable("the journal was not at hand")
    series = _empty_series(figures, account)
    for breakdown, start in job_starts(account):
        series.shares.add_stretch(categories.DOWNTIME, start - breakdown.downtime_before, start)
        attempt = breakdown.attempt
        try:
            encoded = attempt.overview or sources[attempt.start.token].overview(breakdown.rules.kept_until)
        except (OSError, InputError) as error:
            raise Unreadable(f"the journal could not be read again ({type(error).__name__})") from error
        overview = load_state(encoded, Overview)
        _add_shares(series, overview, breakdown, start)
        _add_lines(series, overview, start + attempt.lead, start + breakdown.length)
    series.heat.thin(3 * COLUMNS // 2)
    return series


def _empty_series(figures: Figures, account: Account) -> Series:
    breakdowns = account.breakdowns
    totals: Counter[str] = Counter()
    for breakdown in breakdowns:
        totals.update({**breakdown.totals, categories.DOWNTIME: breakdown.downtime_before})
    length = sum(breakdown.length + breakdown.downtime_before for breakdown in breakdowns)
    ends = [end for s in breakdowns for end in (s.attempt.start_step, s.end_step) if end is not None]
    steps = (min(ends, default=0), max(ends, default=0))
    timers = figures.timers
    # The user's and the step's parts tell more than the whole step, which is the map's first view anyway.
    widest = sorted(
        (name for name in timers if name != "train/step"),
        key=lambda name: timers[name].min_seconds - timers[name].max_seconds,
    )
    return Series(
        TimeShares(_SLICES, max(1, -(-length // _SLICES))),
        [category for category, _ in totals.most_common(MAX_LAYERS)],
        HeatMap(max(breakdown.attempt.start.world_size for breakdown in breakdowns)),
        widest[:MAX_TIMERS],
        steps,
        length,
    )


def _add_shares(series: Series, overview: Overview, breakdown: Breakdown, start: int) -> None:
    shares, stretches, open_row = overview.shares, overview.stretches, breakdown.open_row
    for first, row in stretches.unusual_rows():
        last = first + row_math.length(row)
        shares.add_rows(row, first, last, stretches.plain_rules, sign=-1)
        shares.add_rows(row, first, last, breakdown.rules)
    end = start + breakdown.length
    # A running job's journal may have gone on since the report was made.
    rows_end = end - (0 if open_row is None else row_math.length(open_row))
    series.shares.merge(shares, stretches.length, start, rows_end, series.layers)
    if open_row is not None:
        for category, first, last in next(breakdown.rules.stretches(open_row, rows_end)):
            series.shares.add_stretch(category if category in series.layers else REST, first, last)


def _add_lines(series: Series, overview: Overview, origin: int, end: int) -> None:
    """Merge one attempt's lines and heat map into the run's. `origin` is that of rank zero's times."""
    series.heat.merge(overview.heat, origin, series.timers)
    pairs = [(series.step_time, overview.step_time), (series.loss, overview.loss)]
    for key, lines in overview.metrics.items():
        if key in series.metrics or len(series.metrics) < MAX_METRICS:
            pairs.append((series.metrics.setdefault(key, empty_lines(SMALL_POINTS)), lines))
        else:
            series.metrics_left_out = True
    series.metrics_left_out |= overview.metrics_left_out
    for whole, part in pairs:
        whole.kept.merge(part.kept, series.steps[1])
        whole.lost.merge(part.lost, series.steps[1])
    for key, envelope in overview.readings.items():
        if key in series.readings or len(series.readings) < MAX_READINGS:
            series.readings.setdefault(key, Envelope(SMALL_POINTS)).merge(envelope, end / 1e6, origin / 1e6)
