"""Figures and sentences that the terminal and the page both use."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._core import categories
from ..._core.text import counted
from ..html.words import duration, number, percent
from .row import DAMAGED, RunRow

HANGING = "hanging"
_REQUEUE_SECONDS = 3600  # for so long, a preempted job may simply be waiting in a queue


def hours(seconds: float, of_total: float | None = None) -> str:
    """Format seconds as hours. The parts of one total all get the same decimals, so that they line up."""
    size = (seconds if of_total is None else of_total / 100) / 3600
    decimals = 0 if size >= 100 or not size else 1 if size >= 1 else 2 if size >= 0.1 else 4
    return f"{seconds / 3600:,.{decimals}f}"


def name(row: RunRow) -> str:
    """Give a run's name, with its number where earlier runs had the same folder."""
    return row.run_name if (row.run or 1) == 1 else f"{row.run_name} #{row.run}"


def state(row: RunRow) -> str:
    """Give the status in the word of the run's own page."""
    return HANGING if row.hanging else row.status


def field(row: RunRow, name: str) -> str | None:
    """Give a field that runs can be grouped by, as the page shows it."""
    return state(row) if name == "status" else getattr(row, name)


def steps(row: RunRow) -> str:
    return f"{row.steps:,}" + (f" of {row.total_steps:,}" if row.total_steps else "")


def throughput(row: RunRow) -> str | None:
    """Give a run's rate, such as "1,200 tokens/s", or in samples where tokens are not counted."""
    if row.tokens_per_second is not None:
        return f"{number(row.tokens_per_second)} tokens/s"
    return None if row.samples_per_second is None else f"{number(row.samples_per_second)} samples/s"


def ago(row: RunRow, now: float) -> str:
    return "now" if row.status == "running" else f"{duration(max(1.0, now - (row.last_seen or now)))} ago"


def attention(rows: Sequence[RunRow], now: float) -> Iterator[tuple[RunRow, str]]:
    """Give the runs that someone should look at, most urgent first and then newest, each with the reason."""
    found = [(row, problem) for row in reversed(rows) if (problem := _problem(row, now))]
    return ((row, reason) for row, (_, reason) in sorted(found, key=lambda pair: pair[1][0]))


def _problem(row: RunRow, now: float) -> tuple[int, str] | None:
    """Give a run's place in the order of urgency, and what is wrong with it."""
    damage = f" {row.reason}" if row.reason else ""
    if row.hanging:
        return 0, f"It hangs at step {row.steps:,}, and holds {counted(round(row.devices or 1), 'device')}."
    if row.never_ended:
        return 1, f"It never ended. Its last sign of life was {ago(row, now)}, at step {steps(row)}.{damage}"
    is_left = row.status == "preempted" and now - (row.last_seen or now) > _REQUEUE_SECONDS
    if row.status == "failed" or is_left:
        ended = "was preempted" if is_left else "failed"
        return 1, f"It {ended} {ago(row, now)}, at step {steps(row)}, and nothing has resumed it.{damage}"
    return (2, row.reason + (" It is in no total." if row.status == DAMAGED else "")) if row.reason else None


def states(rows: Sequence[RunRow]) -> dict[str, int]:
    return dict(Counter(map(state, rows)).most_common())


def largest_loss(seconds: Mapping[str, float]) -> tuple[str, float] | None:
    """Give the largest category that is not productive, and its share."""
    losses = [(time, category) for category, time in seconds.items() if category != categories.PRODUCTIVE]
    time, category = max(losses, default=(0.0, ""))
    return (category, time / sum(seconds.values())) if time else None


def wasted(totals: Mapping[str, Any]) -> float:
    """Give the device-seconds that went into no step that was kept."""
    return math.fsum(time for name, time in totals["seconds"].items() if name != categories.PRODUCTIVE)


def priced_part(finding: Mapping[str, Any]) -> str:
    """Say how much of a finding's time its cost covers, unless that is all."""
    share = (finding["device_seconds_with_cost"] or 0) / (finding["device_seconds"] or 1)
    return "" if share > 0.9995 else f", for the {percent(share)} of those hours that have a price"


def priced_runs(totals: Mapping[str, Any]) -> str:
    """Say how many of a group's runs its cost covers, unless that is all or none."""
    priced, runs = totals["runs_with_cost"], totals["run_count"]
    return f"for {priced:,} of {runs:,} runs" if 0 < priced < runs else ""


def incidents(host: dict[str, Any]) -> str:
    kinds = ", ".join(
        f"{count:,} {kind.replace('_', ' ')}" for kind, count in host["failures_by_kind"].items()
    )
    parts = [f"{kinds}, in {counted(host['failed_runs'], 'run')}"] if kinds else []
    if host["stragglers"]:
        parts.append(f"held others up for {duration(host['straggler_seconds'])}")
    return "; ".join(parts)


def without_host(summary: dict[str, Any]) -> str:
    count = summary["failures_without_host"]
    return f"{counted(count, 'failure')} cannot be put down to one host." if count else ""


def period(last_seconds: float | None) -> str:
    return (
        f"Runs that were alive in the last {duration(last_seconds)}, each counted whole."
        if last_seconds
        else ""
    )
