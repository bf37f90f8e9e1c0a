"""Draws the report's page, by filling its template."""

from __future__ import annotations

import functools
import html
import re
from typing import TYPE_CHECKING, Any

from ..._core.alert_names import TRACE
from ..._journal.loading import Run
from ..._ledger.account import Account
from ..._ledger.series.overview import MAX_METRICS
from ..schema import Figures
from ..text import step_words
from . import figures as arranged
from .charts import chart_data
from .links import link_to
from .series import Unreadable, read_series
from .templates import MAX_ROWS, asset, page_template

if TYPE_CHECKING:
    import jinja2


def fill_page(figures: Figures, run: Run, account: Account, destination: str | None) -> str:
    """Make the page. Its charts need a second reading of the journal; if that fails, the rest still comes."""
    said = {event.message for event in figures.events[:MAX_ROWS]}
    notes = [note for note in figures.notes if note not in said]
    charts: dict[str, Any] = {}
    try:
        series = read_series(figures, run, account)
    except Unreadable as reason:
        notes.insert(
            0, f"This page has no charts: {reason}. `telemetry-callbacks report --html` makes it anew."
        )
    else:
        charts = chart_data(series, account, figures.compiler_ran) if series.length else {}
        if series.metrics_left_out:
            notes.insert(0, f"Only the first {MAX_METRICS} metrics have charts.")
    return _template().render(
        report=figures,
        state="hanging" if arranged.is_hanging(figures) else figures.status,
        total_cost=figures.cost.total if figures.cost else None,
        link=functools.partial(_link_to_trace, run, destination),
        tiles=arranged.headline_tiles(figures),
        findings=arranged.findings(figures, account.wall / 1e6, _traces(account)),
        breakdown=arranged.breakdown(figures),
        step_shares=step_words.step_shares(figures),
        step_lines=step_words.line_shares(figures),
        step_sentences=step_words.step_sentences(figures),
        hidden_in_the_step=step_words.hidden_in_the_step(figures),
        examined=step_words.what_was_examined(figures),
        attempts=arranged.attempts(figures),
        stages=arranged.stages(figures),
        pipelines=arranged.pipelines(figures),
        readings=arranged.readings(figures, charts.get("lines", {})),
        notes=notes,
        charts=charts,
    )


def _link_to_trace(run: Run, destination: str | None, file: str) -> str | None:
    """Link only to a plain name under traces/, since a journal may come from anywhere."""
    if not re.fullmatch(r"traces(/[\w-][\w.-]*)+", file):
        return None
    return file if destination is None else link_to(f"{run.folder}/{file}", destination)


def _traces(account: Account) -> dict[int, str]:
    """By step, the files that `trace_on_slowdown` kept. A journal may come from anywhere."""
    events = [event for each in account.breakdowns for event in each.attempt.measurements.events]
    return {e.step: e.detail for e in events if e.name == TRACE and re.fullmatch(r"traces/[\w.-]+", e.detail)}


def notebook_frame(page: str) -> str:
    """Put a page in a frame with no origin, so that its styles and script and the notebook's stay apart."""
    return (
        f'<iframe title="Telemetry report" sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
        'style="width:100%;height:820px;border:1px solid #8884;border-radius:10px"></iframe>'
    )


@functools.cache
def _template() -> jinja2.Template:
    scripts = [f"/*! uPlot\n{asset('uPlot.LICENSE')}*/\n{asset('uPlot.iife.min.js')}"]
    scripts += map(asset, ("common.js", "pointing.js", "plot.js", "charts.js"))
    return page_template(asset("page.html"), asset("uPlot.min.css") + asset("page.css"), scripts)
