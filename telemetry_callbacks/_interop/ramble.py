"""Writes `metrics.out`, as Ramble's `maxtext` application reads it."""

from __future__ import annotations

import math
from decimal import Decimal
from typing import TextIO

from telemetry_callbacks._core import metrics
from telemetry_callbacks._interop.maxtext_columns import COLUMNS, TOTAL_WEIGHTS
from telemetry_callbacks._interop.maxtext_steps import AveragedSteps
from telemetry_callbacks._interop.maxtext_summary import MetricsSummary


def write_metrics_out(
    steps: AveragedSteps, summary: MetricsSummary, out: TextIO, fill: float | None = None
) -> list[str]:
    """Write the file and return notes. A missing figure is left out, or written as `fill`."""
    header = {
        "Total TFLOPS": _first_nonzero(steps, metrics.DEVICE_TFLOPS),
        "Total Weights": _first_nonzero(steps, TOTAL_WEIGHTS),
    }
    missing = {title: None for title, value in header.items() if math.isnan(value)}
    out.writelines(f"{field}\n" for field in _fields(header, fill))
    # Ramble's "devices" are hosts, and its totals are per step.
    out.write(f"Total Steps: {summary.totals.steps}\nNumber of Devices: {summary.hosts}\n")
    incomplete = 0
    for step, _, values in steps:
        row = {c.ramble_title: value for c, value in zip(COLUMNS, values, strict=True) if c.ramble_title}
        if absent := [title for title, value in row.items() if math.isnan(value)]:
            incomplete += 1
            missing.update(dict.fromkeys(absent))
        out.write(", ".join([f"Step: {step}.0", *_fields(row, fill)]) + "\n")
    if not missing:
        return []
    if fill is not None:
        return [f"wrote {fill} where these were missing: {', '.join(missing)}"]
    notes = [f"left out where missing: {', '.join(missing)}"]
    if incomplete:
        notes.append(
            f"Ramble will drop {incomplete:,} of {len(steps.numbers):,} steps for a missing figure; "
            "--fill-missing 0 keeps them"
        )
    return notes


def _fields(figures: dict[str, float], fill: float | None) -> list[str]:
    filled = ((title, fill if math.isnan(value) else value) for title, value in figures.items())
    return [f"{title}: {_spell(value)}" for title, value in filled if value is not None]


def _spell(value: float) -> str:
    """Write a number with every digit and no exponent, as Ramble reads 1e-05 as 1.

    Adding zero drops the sign of -0.0.
    """
    text = repr(value + 0.0)
    return format(Decimal(text), "f") if "e" in text else text


def _first_nonzero(steps: AveragedSteps, key: str) -> float:
    values = steps.column(key)
    return next((value for value in values if value > 0), 0.0 if 0 in values else math.nan)
