"""A comparison for a terminal or a CI log."""

from __future__ import annotations

from typing import Any

from ..._core.text import counted, duration, printable
from ..text.details import table
from ..text.phrases import category_name
from ..text.summary import Line, labelled, number, shortened, wrapped

_STYLES = {"slower": "bold red", "faster": "bold green", "same": "bold"}


def comparison_lines(comparison: dict[str, Any], width: int) -> list[Line]:
    a, b = comparison["a"], comparison["b"]
    compiler_ran = a["compiler_ran"] or b["compiler_ran"]
    apart = [
        row | {"category": category_name(row["category"], compiler_ran)}
        for row in comparison["start_and_restarts"]
    ]
    changed = ", ".join(
        f"{name} {' -> '.join('unset' if value is None else str(value) for value in values.values())}"
        for name, values in comparison["settings"].items()
    )
    work = counted(a["steps"], "step") if comparison["unit"] == "step" else f"{comparison['unit']}s"
    sections = [
        [_name("A", a), _name("B", b)],
        wrapped(_verdict(comparison) + _apart(apart), width, style=_STYLES[comparison["verdict"]]),
        _overview(a, b),
        _changes(f"Training, for A's {work}", comparison["training"]),
        _changes("Not in the verdict", apart),
        labelled("Settings", changed, width),
        [line for note in comparison["notes"] for line in wrapped(note, width, "Note: ")],
    ]
    return [line for section in sections if section for line in (*section, Line(""))][:-1]


def _name(label: str, run: dict[str, Any]) -> Line:
    which = f", run {run['run']} of {run['runs_in_folder']}" if run["runs_in_folder"] > 1 else ""
    return Line(printable(f"{label}: {run['run_dir'] or run['run_name']}{which}"))


def _apart(rows: list[dict[str, Any]]) -> str:
    for row in rows:
        if row["beyond_noise"]:
            how = "more" if row["change_seconds"] > 0 else "less"
            return f" Apart from that, {row['category']} took {duration(abs(row['change_seconds']))} {how}."
    return ""


def _verdict(comparison: dict[str, Any]) -> str:
    change, noise, unit = comparison["change_percent"], comparison["noise_percent"], comparison["unit"]
    if comparison["verdict"] == "same":
        return f"No change beyond noise: {change:+.1f}% time per {unit}, and noise is {noise:.1f}%."
    cause = "the steps themselves" if comparison["cause"] == "productive" else comparison["cause"]
    return (
        f"B is {comparison['verdict']}: {change:+.1f}% time per {unit}, and noise is {noise:.1f}%. "
        f"The largest part is in {cause}."
    )


def _overview(*runs: dict[str, Any]) -> list[Line]:
    rows = [
        ["Whole runs", "A", "B"],
        ["steps", *(f"{run['steps']:,}" for run in runs)],
        ["wall time", *(duration(run["wall_seconds"]) for run in runs)],
        ["goodput", *(f"{run['goodput']:.1%}" for run in runs)],
        ["median step", *(duration(run["step_time"]["median_seconds"]) for run in runs)],
    ]
    for label, key in (
        ("samples/s", "samples_per_second"),
        ("tokens/s", "tokens_per_second"),
        ("MFU", "mfu"),
    ):
        values = [run["throughput"][key] for run in runs]
        if None not in values:
            rows.append([label, *(f"{value:.1%}" if key == "mfu" else number(value) for value in values)])
    return table(rows)


def _changes(heading: str, changes: list[dict[str, Any]]) -> list[Line]:
    rows = [[heading, "A", "B", "change", ""]]
    for row in changes:
        change = row["change_seconds"]
        signed = ("-" if change < 0 else "+") + duration(abs(change)) if abs(change) >= 1e-6 else "none"
        mark = "" if row["beyond_noise"] or signed == "none" else "noise"
        times = (duration(row[f"{side}_seconds"]) for side in "ab")
        rows.append([shortened(row["category"]), *times, signed, mark])
    return table(rows) if changes else []
