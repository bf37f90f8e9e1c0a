"""Many runs as one page that needs no network."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..._core import categories
from ..._journal import storage
from ..html.templates import asset, page_template
from ..html.words import category
from . import words
from .row import Row
from .totals import GROUPING_FIELDS, groups, incidents

if TYPE_CHECKING:
    import jinja2

_MOST_GROUPINGS = 8
_MOST_PIECES = 6  # in a run's bar


def render_page(rows: Sequence[Row], summary: dict[str, Any], now: float, destination: str) -> str:
    """`destination` is where the page will lie, for its links to the runs' own pages."""
    newest = {row.run_dir: row for row in sorted(rows, key=lambda row: row.run or 0)}
    return _template().render(
        summary=summary,
        now=now,
        rows=sorted(rows, key=lambda row: -(row.device_seconds or 0)),
        states=words.states(rows),
        attention=list(words.attention(rows, now)),
        groupings=_groupings(rows, summary),
        troubled_hosts=sum(incidents(host) > 0 for host in summary["hosts"]),
        link=lambda row: _link(row, destination) if newest[row.run_dir] is row else None,
        fields=[field for field in GROUPING_FIELDS if field == summary["by"]],
        words=words,
        category=functools.cache(category),
        pieces=_pieces,
    )


def _groupings(rows: Sequence[Row], summary: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The label that was asked for, and those others that join some runs and part others."""
    found = {} if summary["by"] is None else {summary["by"]: summary["groups"]}
    values: dict[str, list[str]] = {}
    for row in rows:
        for name, value in row.labels.items():
            values.setdefault(name, []).append(value)
    for name in sorted(values, key=lambda name: (-len(values[name]), name)):
        different = len(set(values[name]))
        joins, parts = different < len(values[name]), different > 1 or len(values[name]) < len(rows)
        if joins and parts and name not in found and len(found) < _MOST_GROUPINGS:
            found[name] = groups(rows, name)
    return found


def _pieces(seconds: dict[str, float], most: int = _MOST_PIECES) -> list[tuple[str, float]]:
    """The largest categories with their shares, productive time first."""
    total = sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda item: (item[0] != categories.PRODUCTIVE, -item[1]))
    return [(name, time / total) for name, time in ranked[:most] if time]


def _link(row: Row, destination: str) -> str | None:
    """Only a run that ended has rewritten its own page."""
    if destination == "-" or storage.is_url(destination) or storage.is_url(row.run_dir):
        return None
    page = os.path.join(row.run_dir, "report.html")
    if row.status not in ("completed", "failed", "preempted", "interrupted") or not os.path.exists(page):
        return None
    try:
        relative = os.path.relpath(page, os.path.dirname(storage.absolute(destination)))
    except ValueError:  # on another drive
        return None
    return quote(os.fsencode(relative.replace(os.sep, "/")))


@functools.cache
def _template() -> jinja2.Template:
    page, styles, script = (asset(f"runs.{kind}", __package__) for kind in ("html", "css", "js"))
    return page_template(page, asset("page.css") + styles, [script])
