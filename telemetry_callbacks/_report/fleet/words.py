"""Figures and sentences that the terminal and the page both use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..._core import categories
from ..._core.text import counted
from ..html.words import duration, number
from .row import DAMAGED, Row

DEAD, HANGING = "dead", "hanging"


def hours(seconds: float, of_total: float | None = None) -> str:
    """The parts of one total all get the same decimals, so that they line up."""
    size = (seconds if of_total is None else of_total / 100) / 3600
    decimals = 0 if size >= 100 or not size else 1 if size >= 1 else 2 if size >= 0.1 else 4
    return f"{seconds / 3600:,.{decimals}f}"


def name(row: Row) -> str:
    """With its number, where earlier runs had the same folder."""
    return row.run_name if (row.run or 1) == 1 else f"{row.run_name} #{row.run}"


def state(row: Row) -> str:
    """The status, with a word of its own for what nobody may have noticed."""
    return DEAD if row.never_ended else HANGING if row.hanging else row.status


def steps(row: Row) -> str:
    return f"{row.steps:,}" + (f" of {row.total_steps:,}" if row.total_steps else "")


def throughput(row: Row) -> str | None:
    """Such as "1,200 tokens/s", or samples where tokens are not counted."""
    if row.tokens_per_second is not None:
        return f"{number(row.tokens_per_second)} tokens/s"
    return None if row.samples_per_second is None else f"{number(row.samples_per_second)} samples/s"


def ago(row: Row, now: float) -> str:
    return "now" if row.status == "running" else f"{duration(max(1.0, now - (row.last_seen or now)))} ago"


def attention(rows: Sequence[Row], now: float) -> Iterator[tuple[Row, str]]:
    """The runs that someone should look at, most urgent first, each with the reason."""
    newest_first = rows[::-1]
    for row in newest_first:
        if row.hanging:
            yield (
                row,
                f"It hangs at step {row.steps:,}, and holds {counted(round(row.devices or 1), 'device')}.",
            )
    for row in newest_first:
        if row.never_ended:
            yield row, f"It never ended. Its last sign of life was {ago(row, now)}, at step {steps(row)}."
    for row in newest_first:
        if row.reason:
            yield row, row.reason + (" It is in no total." if row.status == DAMAGED else "")


def states(rows: Sequence[Row]) -> dict[str, int]:
    return dict(Counter(map(state, rows)).most_common())


def largest_loss(totals: dict[str, Any]) -> tuple[str, float] | None:
    """The largest category that is not productive, and its share."""
    losses = ((category, time) for category, time in totals["seconds"].items() if time)
    category, time = next((loss for loss in losses if loss[0] != categories.PRODUCTIVE), ("", 0.0))
    return (category, time / totals["device_seconds"]) if time else None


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
