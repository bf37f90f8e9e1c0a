"""Draws many runs as one page that needs no network."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..html.templates import asset, page_template
from ..html.words import category
from . import table, words
from .row import RunRow
from .run_pages import link_runs
from .totals import groups, incidents, is_field

if TYPE_CHECKING:
    import jinja2

_MOST_GROUPINGS = 8
_MOST_GROUPS = 300  # a label with more values than this tells runs apart, and does not group them
_OWNERS = ("team", "project", "account", "user", "owner")  # labels that say whose waste it is


def render_page(
    rows: Sequence[RunRow], summary: dict[str, Any], now: float, destination: str
) -> Iterator[str]:
    """Give the page in pieces. Reports that it links to are written beside `destination` if need be."""
    attention, links = list(words.attention(rows, now)), link_runs(rows, now, destination)
    urgent = {id(row) for row, _ in attention}
    runs, is_packed = table.embedded_runs(rows, links, urgent, now, summary["cost"])
    return _template().generate(
        summary=summary,
        total_cost=summary["cost"],
        now=now,
        runs=runs,
        is_packed=is_packed,
        states=words.states(rows),
        attention=attention,
        groupings=_groupings(rows, summary["by"]),
        most_groups=_MOST_GROUPS,
        troubled_hosts=sum(incidents(host) > 0 for host in summary["hosts"]),
        link=lambda row: links.get(id(row)),
        is_field=lambda name: is_field(rows, name),
        words=words,
        category=functools.cache(category),
        pieces=table.pieces,
        parts=_parts,
    )


def _parts(seconds: Mapping[str, float], most: int) -> list[tuple[str, str, float]]:
    """Give the name, tone and share of each of the largest categories."""
    return [(category(name).label, category(name).tone, share) for name, share in table.pieces(seconds, most)]


def _groupings(rows: Sequence[RunRow], asked: str | None) -> dict[str, list[dict[str, Any]]]:
    """Group by the label that was asked for, and by others that join some runs and part others."""
    runs_with: Counter[str] = Counter()
    values: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        runs_with.update(iter(row.labels))
        for name, value in row.labels.items():
            if len(seen := values[name]) <= _MOST_GROUPS:
                seen.add(hash(value))
    names = [] if asked is None else [asked]
    for name in sorted(values, key=lambda name: (name not in _OWNERS, -runs_with[name], name)):
        different = len(values[name])
        joins = different < min(runs_with[name], _MOST_GROUPS + 1)
        if joins and (different > 1 or runs_with[name] < len(rows)) and name != asked:
            names.append(name)
    return {
        name: sorted(groups(rows, name, words.field), key=lambda group: -words.wasted(group))
        for name in names[:_MOST_GROUPINGS]
    }


@functools.cache
def _template() -> jinja2.Template:
    page, styles, script = (asset(f"runs.{kind}", __package__) for kind in ("html", "css", "js"))
    return page_template(page, asset("page.css") + styles, [asset("common.js") + script])
