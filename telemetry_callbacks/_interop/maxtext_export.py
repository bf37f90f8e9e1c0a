"""Writes analyzed steps as JSON or CSV, a row at a time."""

from __future__ import annotations

import csv
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import TextIO

from telemetry_callbacks._core.text import spreadsheet_text
from telemetry_callbacks._interop.maxtext_columns import COLUMNS
from telemetry_callbacks._interop.maxtext_steps import AveragedSteps
from telemetry_callbacks._interop.maxtext_summary import MetricsSummary

_FIELDS = ("step", "hosts", *(column.key for column in COLUMNS))
_JSON_ROW = "\n    {" + ", ".join(f'"{field}": %r' for field in _FIELDS) + "}"


def write_json(steps: AveragedSteps, summary: MetricsSummary, out: TextIO) -> None:
    head = {
        "run_name": steps.run_name,
        "hosts": summary.hosts,
        "totals": dataclasses.asdict(summary.totals),
        "steady_state": dataclasses.asdict(summary.steady_state) if summary.steady_state else None,
    }
    out.write(json.dumps(head, indent=2).removesuffix("\n}") + ',\n  "steps": [')
    separator = ""
    for step, hosts, values in steps:
        out.write(separator + (_JSON_ROW % (step, hosts, *values)).replace(": nan", ": null"))
        separator = ","
    out.write("\n  ]\n}\n")


def write_csv(steps: AveragedSteps, out: TextIO) -> None:
    run_name = spreadsheet_text(steps.run_name or "")
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([*_FIELDS, "run_name"])
    writer.writerows([*row, run_name] for row in _rows(steps))


def _rows(steps: AveragedSteps) -> Iterator[list[float | None]]:
    for step, hosts, values in steps:
        yield [step, hosts, *(None if math.isnan(value) else value for value in values)]
