"""Makes the data that the page's script draws, in JSON types."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..._core import categories, parts
from ..._ledger.account import Account
from ..._ledger.series.lines import Envelope
from ..._ledger.series.overview import Lines
from ..._ledger.series.time_shares import REST
from . import words
from .series import Series, job_starts

_MAX_MARKED_ATTEMPTS = 2000
_MAX_HOSTS = 2048
_MAX_PARTS, _PART_POINTS = 6, 256


def chart_data(series: Series, account: Account, compiler_ran: bool) -> dict[str, Any]:
    first_number = account.first_number
    attempts = [
        {
            "number": number,
            "status": words.label(breakdown.status),
            "start": start / 1e6,
            "end": (start + breakdown.length) / 1e6,
            "firstStep": breakdown.attempt.start_step,
            "lastStep": breakdown.end_step,
            "keptUntil": breakdown.rules.kept_until,
        }
        for number, (breakdown, start) in enumerate(job_starts(account), first_number)
    ]
    lines = {"step-time": _lines(series.step_time, "seconds", 1e-6), "loss": _lines(series.loss)}
    metrics = sorted(
        series.metrics.items(), key=lambda item: (item[0].startswith(("learning/", "perf/")), item[0])
    )
    for index, (key, both) in enumerate(metrics):
        if chart := _lines(both, "seconds" if key == "perf/epoch_seconds" else ""):
            lines[f"metric-{index}"] = chart | {"title": words.metric_title(key)}
    lines |= _part_lines(account)
    for index, (key, envelope) in enumerate(series.readings.items()):
        columns, (title, unit) = envelope.columns(), words.title_and_unit(key)
        if len(columns["x"]) > 1:
            lines[f"reading-{index}"] = {
                "axis": "time",
                "key": key,
                "title": title,
                "unit": unit,
                "kept": columns,
            }
    return {
        "seconds": series.length / 1e6,
        "steps": series.steps,
        "attempts": attempts[-_MAX_MARKED_ATTEMPTS:],
        "timeline": {"slice": series.shares.width / 1e6, "layers": _layers(series, compiler_ran)},
        "lines": {name: chart for name, chart in lines.items() if chart},
        "heat": _heat(series, account),
    }


def _lines(lines: Lines, unit: str = "", scale: float = 1.0) -> dict[str, Any]:
    drawn = {name: envelope.columns(scale) for name, envelope in lines._asdict().items() if envelope}
    return {"axis": "step", "unit": unit, **drawn} if drawn else {}


def _part_lines(account: Account) -> dict[str, dict[str, Any]]:
    """Chart each occurrence of the largest productive parts, in the steps that were kept."""
    envelopes: dict[str, Envelope] = {}
    times: Counter[str] = Counter()
    for breakdown in account.breakdowns:
        limit = breakdown.rules.kept_until
        for name, history in breakdown.ledger.parts.histories.items():
            for point in () if parts.is_member(name) else history.points:
                if limit is None or point.step < limit:
                    times[name] += point.time
                    envelopes.setdefault(name, Envelope(_PART_POINTS)).add(
                        point.step + 1, point.time / point.rows
                    )
    return {
        f"part-{index}": {"axis": "step", "unit": "seconds", "title": words.label(name), "kept": columns}
        for index, (name, _) in enumerate(times.most_common(_MAX_PARTS))
        if len((columns := envelopes[name].columns(1e-6))["x"]) > 1
    }


def _layers(series: Series, compiler_ran: bool) -> list[dict[str, Any]]:
    order = {name: index for index, name in enumerate(words.CATEGORIES)}
    custom = order[categories.EVALUATION] + 0.5
    rest = words.Category("Further phases", "other", "")
    layers = []
    for name, shares in sorted(series.shares.layers().items(), key=lambda item: order.get(item[0], custom)):
        category = rest if name == REST else words.category(name, compiler_ran)
        layers.append({"label": category.label, "tone": category.tone, "shares": shares})
    return layers


def _heat(series: Series, account: Account) -> dict[str, Any] | None:
    heat = series.heat.data(series.timers)
    if heat is None:
        return None
    for view in heat["views"]:
        view["title"] = "Whole step" if (timer := view.pop("timer")) is None else words.label(timer)
    # A restart may move a rank to another host, and then the map cannot name one.
    rosters = {tuple(hosts) for s in account.breakdowns if (hosts := s.attempt.measurements.roster.hosts)}
    hosts_by_rank = rosters.pop() if len(rosters) == 1 and heat["ranks"] <= _MAX_HOSTS else ()
    return heat | {"hosts": [words.label(host, 64) for host in hosts_by_rank]}
