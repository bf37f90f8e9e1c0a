"""Writes many runs as JSON or CSV."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

import msgspec

from ..._interop.csv_table import write_table
from .labels import unpacked
from .row import RunRow

_NESTED = ("labels", "seconds", "device_seconds_by_category", "findings", "hosts")
_GROUP_COLUMNS = (
    "run_count",
    "device_seconds",
    "goodput",
    "cost",
    "allocated_device_seconds",
    "allocated_goodput",
    "allocated_cost",
    "runs_with_cost",
)


def as_dicts(rows: Sequence[RunRow]) -> list[dict[str, Any]]:
    plain: list[dict[str, Any]] = msgspec.to_builtins(rows, enc_hook=unpacked)
    return plain


def write_json(rows: Sequence[RunRow], summary: dict[str, Any], out: TextIO) -> None:
    # Python's own indenting is many times slower than its encoding.
    compact = json.dumps({**summary, "runs": as_dicts(rows)})
    out.write(msgspec.json.format(compact) + "\n")


def write_csv(rows: Sequence[RunRow], summary: dict[str, Any], out: TextIO) -> None:
    """Write a CSV line for each run, or for each group if the runs were grouped."""
    if summary["groups"] is not None:
        column = f"labels/{summary['by']}"
        groups = [
            {column: group["value"], **{key: group[key] for key in _GROUP_COLUMNS}}
            | _spread("device_seconds", group["seconds"])
            for group in summary["groups"]
        ]
        write_table(groups, [column, *_GROUP_COLUMNS], out)
        return
    plain = [field for field in RunRow.__struct_fields__ if field not in _NESTED]
    lines = [
        {field: getattr(row, field) for field in plain}
        | _spread("labels", row.labels)
        | _spread("device_seconds", row.device_seconds_by_category)
        for row in rows
    ]
    write_table(lines, plain, out)


def _spread(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
