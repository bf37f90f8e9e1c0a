"""Sums over runs: where the device time went, what to fix first, and which hosts to distrust."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..._core import categories
from .row import Fix, HostUse, RunRow

# Fields of a row that runs can be grouped by, unless a label has the same name.
GROUPING_FIELDS = ("status", "framework", "device")


def summary(rows: Sequence[RunRow], by: str | None = None) -> dict[str, Any]:
    """All that `runs --json` prints, apart from the rows."""
    return {
        **totals(rows),
        "by": by,
        "groups": None if by is None else groups(rows, by),
        "findings": findings(rows),
        "hosts": hosts(rows),
        "failures_without_host": sum(row.failures_without_host for row in rows),
    }


def totals(rows: Sequence[RunRow]) -> dict[str, Any]:
    """Add up the runs' time and cost.

    `seconds` are device-seconds, so that a large run weighs more than a small one of the same length.
    """
    seconds: dict[str, float] = defaultdict(float)
    for row in rows:
        for category, time in row.device_seconds_by_category.items():
            seconds[category] += time
    device_seconds = math.fsum(row.device_seconds or 0 for row in rows)
    allocated = math.fsum(row.allocated_device_seconds or 0 for row in rows)
    productive = seconds.get(categories.PRODUCTIVE, 0.0)
    return {
        "run_count": len(rows),
        "statuses": dict(Counter(row.status for row in rows).most_common()),
        "device_seconds": device_seconds,
        "goodput": productive / device_seconds if device_seconds else None,
        "cost": _known_sum(row.cost for row in rows),
        "allocated_device_seconds": allocated,
        "allocated_goodput": productive / allocated if allocated else None,
        "allocated_cost": _known_sum(row.allocated_cost for row in rows),
        "runs_with_cost": sum(row.cost is not None for row in rows),
        "seconds": dict(sorted(seconds.items(), key=lambda item: -item[1])),
    }


def is_field(rows: Sequence[RunRow], name: str) -> bool:
    return name in GROUPING_FIELDS and not any(name in row.labels for row in rows)


def groups(
    rows: Sequence[RunRow], by: str, field_of: Callable[[RunRow, str], str | None] = getattr
) -> list[dict[str, Any]]:
    """Group runs by a label or a field, and give each group's totals, largest first.

    The runs that lack the label are the group whose `value` is None.
    """
    by_field = is_field(rows, by)
    members: dict[str | None, list[RunRow]] = defaultdict(list)
    for row in rows:
        members[field_of(row, by) if by_field else row.labels.get(by)].append(row)
    found = [{"value": value, **totals(group)} for value, group in members.items()]
    return sorted(found, key=lambda group: -group["device_seconds"])


def findings(rows: Sequence[RunRow]) -> list[dict[str, Any]]:
    """Merge the runs' findings into one of each kind, in the words of its worst run.

    They are ranked by the device time to win back.
    """
    kinds: dict[str, list[tuple[RunRow, Fix]]] = defaultdict(list)
    for row in rows:
        for fix in row.findings:
            kinds[fix.category].append((row, fix))
    ranked: list[dict[str, Any]] = []
    for category, cases in kinds.items():
        row, worst = max(cases, key=lambda case: case[1].device_seconds or 0)
        ranked.append(
            {
                "category": category,
                "device_seconds": _known_sum(fix.device_seconds for _, fix in cases),
                "cost": _known_sum(fix.cost for _, fix in cases),
                "device_seconds_with_cost": _known_sum(
                    fix.device_seconds for _, fix in cases if fix.cost is not None
                ),
                "run_count": len({id(row) for row, _ in cases}),
                "title": worst.title,
                "advice": worst.advice,
                "worst_run": {
                    "run_name": row.run_name,
                    "run_dir": row.run_dir,
                    "run": row.run,
                    "device_seconds": worst.device_seconds,
                },
            }
        )
    return sorted(ranked, key=lambda finding: (-(finding["device_seconds"] or 0), -finding["run_count"]))


def hosts(rows: Sequence[RunRow]) -> list[dict[str, Any]]:
    """List every host, first those with the most failures and stragglers beyond their share of the hours."""
    uses: dict[str, list[HostUse]] = defaultdict(list)
    for row in rows:
        for use in row.hosts:
            uses[use.host].append(use)
    found = [_host(name, own) for name, own in uses.items()]
    all_seconds = sum(host["seconds"] for host in found)
    rate = sum(map(incidents, found)) / all_seconds if all_seconds else 0.0
    for host in found:
        host["expected_incidents"] = rate * host["seconds"]
    return sorted(found, key=lambda host: (not incidents(host), -_surprise(host), host["host"]))


def incidents(host: dict[str, Any]) -> int:
    return int(host["failures"] + host["stragglers"])


def _host(name: str, uses: Sequence[HostUse]) -> dict[str, Any]:
    kinds: Counter[str] = Counter()
    for use in uses:
        if use.failures:
            kinds.update(use.failures)
    seconds = sum(use.seconds for use in uses)
    host = {
        "host": name,
        "seconds": seconds,
        "run_count": len(uses),
        "failures": kinds.total(),
        "failures_by_kind": dict(kinds.most_common()),
        "failed_runs": sum(bool(use.failures) for use in uses),
        "preemptions": sum(use.preemptions for use in uses),
        "stragglers": sum(use.straggler_seconds > 0 for use in uses),
        "straggler_seconds": sum(use.straggler_seconds for use in uses),
    }
    return host | {"incidents_per_hour": incidents(host) * 3600 / seconds if seconds else None}


def _surprise(host: dict[str, Any]) -> float:
    """Score how far a host's incidents exceed those expected, as the signed Poisson deviance.

    By rate alone, one failure in a short job would outrank ten in a week.
    """
    seen, expected = incidents(host), max(float(host["expected_incidents"]), 1e-9)
    deviance = (seen * math.log(seen / expected) if seen else 0.0) - (seen - expected)
    return math.copysign(deviance, seen - expected)


def _known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
