"""Turns records into flat numbers, for destinations that have one series per key."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from .._core.records import FIT
from .._core.text import printable
from ._base import Record, RunInfo

KINDS = frozenset({"metrics", "epoch", "goodput", "system"})
NAMED_HOSTS = 8
_LONGEST_KEY = 250  # MLflow's limit, the lowest among the destinations
_STALE_SECONDS = 300.0
_TIMER = re.compile(r"timers/(.+)/max_seconds")


def number(value: Any) -> float | None:
    if isinstance(value, (str, bytes)):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # torch raises the last for a vector
        return None


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """The values that are one number each, under keys that every destination can store."""
    found = {}
    for key, value in values.items():
        if (amount := number(value)) is not None and isinstance(key, str) and 0 < len(key) <= _LONGEST_KEY:
            found[printable(key)] = amount
    return found


def stage_prefix(run: RunInfo) -> str:
    """Give what goes before a key, so that a test's figures do not join the fit's curves in a shared run."""
    return "" if run.stage == FIT else f"{run.stage}/"


def summary_figures(report: Mapping[str, Any]) -> dict[str, float]:
    """Give the report's main figures by name, for a tracker's table of runs."""
    totals = ("goodput", "wall_seconds", "steps", "disruption_cost_seconds", "dropped_records")
    found = {key: report.get(key) for key in totals} | {"attempts": len(report.get("attempts") or ()) or None}
    for group in ("seconds", "step_time", "throughput"):
        found |= {f"{group}/{key}": value for key, value in (report.get(group) or {}).items()}
    return numbers(found)


def timer_names(values: Mapping[str, float]) -> list[str]:
    return [match[1] for key in values if (match := _TIMER.fullmatch(key))]


class ScalarNamer:
    """Gives a record's numbers by key, and keeps hosts apart with a bounded number of series.

    Rank zero's host keeps its keys. The first few others go under `system/hosts/<host>/`. Each sample of
    rank zero's host also carries the extremes of every host's latest one, under `system/all_hosts/`.
    """

    def __init__(self, own_host: str) -> None:
        self._own_host = own_host
        self._named: set[str] = set()
        self._latest: dict[str, tuple[float, dict[str, float]]] = {}

    def of(self, record: Record) -> dict[str, float]:
        if record.kind not in KINDS:
            return {}
        values = numbers(record.values)
        if record.kind != "system":
            return values
        host = record.labels.get("host", self._own_host)
        if host == self._own_host or record.labels.get("rank") == "0":
            return values | self._extremes(record.time, values)
        self._latest[host] = (record.time, values)
        if len(self._named) < NAMED_HOSTS:
            self._named.add(host)
        if host not in self._named:
            return {}
        name = re.sub(r"[^\w.-]", "_", host)
        return {f"system/hosts/{name}/{key.removeprefix('system/')}": value for key, value in values.items()}

    def _extremes(self, now: float, own: dict[str, float]) -> dict[str, float]:
        others = [values for time, values in self._latest.values() if now - time < _STALE_SECONDS]
        if not others:
            return {}
        found = {"system/all_hosts/reporting": len(others) + 1.0}
        for key in set(own).union(*others):
            column = [host[key] for host in (own, *others) if key in host and not math.isnan(host[key])]
            if column:
                stem = f"system/all_hosts/{key.removeprefix('system/')}"
                found[f"{stem}/min"], found[f"{stem}/max"] = min(column), max(column)
        return found
