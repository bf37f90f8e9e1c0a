"""`analyze`'s table: every step, then the summary, where a terminal leaves it in view."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from telemetry_callbacks._core.text import duration, printable
from telemetry_callbacks._interop.maxtext_columns import COLUMNS
from telemetry_callbacks._interop.maxtext_steps import AveragedSteps
from telemetry_callbacks._interop.maxtext_summary import MetricsSummary, MetricTotals, SteadyState

if TYPE_CHECKING:
    from rich.console import Console

_CELL = 10


def print_analysis(steps: AveragedSteps, summary: MetricsSummary, console: Console) -> None:
    shown = [at for at, column in enumerate(COLUMNS) if column.ramble_title and column.key in summary.keys]
    width = max(len("step"), len(str(summary.totals.last_step)))
    headings = "".join(f" {COLUMNS[at].heading:>{_CELL}}" for at in shown)
    console.out(f"{'step':>{width}}{headings}", style="bold")
    # Straight to the file: rich would hold and measure every row first.
    console.file.writelines(
        f"{step:>{width}}{''.join(f' {_figure(values[at]):>{_CELL}}' for at in shown)}\n"
        for step, _, values in steps
    )
    hosts = "1 host" if summary.hosts == 1 else f"mean over {summary.hosts:,} hosts"
    name = f"{printable(steps.run_name)}: " if steps.run_name else ""
    console.out(f"\n{name}{hosts}; TFLOP and tokens are per device")
    _section(console, "Totals", _totals(summary.totals))
    if summary.steady_state:
        _section(console, "Steady state", _steady_state(summary.steady_state))


def _section(console: Console, title: str, lines: Iterator[tuple[str, str | float | None]]) -> None:
    console.out(f"\n{title}", style="bold")
    for label, value in lines:
        if value is not None:
            console.out(f"  {label:<12}{value if isinstance(value, str) else _figure(value)}")


def _totals(totals: MetricTotals) -> Iterator[tuple[str, str | float | None]]:
    yield "steps", f"{totals.steps:,} (rows {totals.first_step} to {totals.last_step})"
    if totals.seconds is not None:
        rounded = f" ({duration(totals.seconds)})" if totals.seconds >= 120 else ""
        yield "time", f"{_figure(totals.seconds)} s{rounded}"
    yield "TFLOP", totals.per_device_tflops
    yield "tokens", totals.per_device_tokens
    yield "final loss", totals.final_loss


def _steady_state(steady: SteadyState) -> Iterator[tuple[str, str | float | None]]:
    left_out = f"{steady.warmup_steps:,} warm-up, {steady.outlier_steps:,} outlying"
    yield "steps", f"{steady.steps:,} (left out: {left_out})"
    median, mean, p95 = map(_figure, (steady.median_seconds, steady.mean_seconds, steady.p95_seconds))
    yield "step time", f"median {median} s, mean {mean} s, 95th percentile {p95} s"
    yield "TFLOP/s", steady.per_device_tflops_per_sec
    yield "tokens/s", steady.per_device_tokens_per_sec


def _figure(value: float) -> str:
    if math.isnan(value):
        return "-"
    if 1e4 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.1 <= abs(value) < 1e4 else f"{value:.4g}"
