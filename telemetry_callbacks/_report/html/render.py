"""Fills the page's template."""

from __future__ import annotations

import functools
import html
import re
from typing import TYPE_CHECKING, Any

from ..._core.alert_names import TRACE
from ..._ledger.series.overview import MAX_METRICS
from ..contents import Contents
from . import figures as arranged
from .charts import chart_data
from .series import Unreadable, read_series
from .templates import MAX_ROWS, asset, page_template

if TYPE_CHECKING:
    import jinja2


def render_html(report: Contents) -> str:
    """The charts need a second reading of the journal. If that fails, the rest still comes."""
    figures = report._figures
    said = {event["message"] for event in figures["events"][:MAX_ROWS]}
    notes = [note for note in figures["notes"] if note not in said]
    charts: dict[str, Any] = {}
    try:
        series = read_series(report)
    except Unreadable as reason:
        notes.insert(
            0, f"This page has no charts: {reason}. `telemetry-callbacks report --html` makes it anew."
        )
    else:
        charts = chart_data(series, report._account, figures["compiler_ran"]) if series.length else {}
        if series.metrics_left_out:
            notes.insert(0, f"Only the first {MAX_METRICS} metrics have charts.")
    return _template().render(
        report=figures,
        tiles=arranged.headline_tiles(figures),
        findings=arranged.findings(figures, report._account.wall / 1e6, _traces(report)),
        breakdown=arranged.breakdown(figures),
        attempts=arranged.attempts(figures),
        pipelines=arranged.pipelines(figures),
        readings=arranged.readings(figures, charts.get("lines", {})),
        notes=notes,
        charts=charts,
    )


def _traces(report: Contents) -> dict[int, str]:
    """By step, the files that `trace_on_slowdown` kept. A journal may come from anywhere."""
    events = [event for each in report._account.breakdowns for event in each.attempt.measurements.events]
    return {e.step: e.detail for e in events if e.name == TRACE and re.fullmatch(r"traces/[\w.-]+", e.detail)}


def notebook_frame(report: Contents) -> str:
    """In a frame with no origin, the page's styles and script cannot reach the notebook, nor its the page."""
    page = html.escape(render_html(report))
    return (
        f'<iframe title="Telemetry report" sandbox="allow-scripts" srcdoc="{page}" '
        'style="width:100%;height:820px;border:1px solid #8884;border-radius:10px"></iframe>'
    )


@functools.cache
def _template() -> jinja2.Template:
    scripts = [f"/*! uPlot\n{asset('uPlot.LICENSE')}*/\n{asset('uPlot.iife.min.js')}"]
    scripts += map(asset, ("plot.js", "charts.js"))
    return page_template(asset("page.html"), asset("uPlot.min.css") + asset("page.css"), scripts)
