"""Writes a comparison as lines for a terminal or a CI log."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import structs

from ..._core.text import counted, duration, printable
from ..text.details import table
from ..text.lines import Line, labelled, number, shortened, wrapped
from ..text.phrases import category_name
from .figures import labels
from .schema import CategoryChange, Comparison, GateResult, RunInBrief

_STYLES = {
    "slower": "bold red",
    "failed": "bold red",
    "faster": "bold green",
    "passed": "bold green",
    "same": "bold",
    "inconclusive": "bold yellow",
}
_MOST_COLUMNS = 5  # of baselines


def comparison_lines(comparison: Comparison, width: int) -> list[Line]:
    runs = dict(zip(labels(len(comparison.baselines)), comparison.baselines, strict=True)) | {
        "B": comparison.b
    }
    compiler_ran = any(run.compiler_ran for run in runs.values())
    apart = [
        structs.replace(row, category=category_name(row.category, compiler_ran))
        for row in comparison.start_and_restarts
    ]
    changed = ", ".join(
        f"{name} {' -> '.join('unset' if value is None else str(value) for value in (change.a, change.b))}"
        for name, change in comparison.settings.items()
    )
    work = counted(comparison.a.steps, "step") if comparison.unit == "step" else f"{comparison.unit}s"
    sections = [
        [_name(label, run) for label, run in runs.items()],
        wrapped(_verdict(comparison) + _apart(apart), width, style=_STYLES[comparison.verdict]),
        _overview(dict(list(runs.items())[-_MOST_COLUMNS - 1 :])),
        _changes(f"Training, for {next(iter(runs))}'s {work}", comparison.training),
        _changes("Not in the verdict", apart),
        labelled("Settings", changed, width),
        [line for note in comparison.notes for line in wrapped(note, width, "Note: ")],
        wrapped(gate_in_words(gate), width, style=_STYLES[gate.outcome]) if (gate := comparison.gate) else [],
    ]
    return [line for section in sections if section for line in (*section, Line(""))][:-1]


def gate_in_words(gate: GateResult) -> str:
    if gate.outcome == "passed":
        return f"The check passed: B is not slower by over {gate.limit_percent:g}%."
    return (
        f"The check {'failed' if gate.outcome == 'failed' else 'is inconclusive'}: {' '.join(gate.reasons)}"
    )


def _name(label: str, run: RunInBrief) -> Line:
    which = f", run {run.run} of {run.runs_in_folder}" if run.runs_in_folder > 1 else ""
    return Line(printable(f"{label}: {run.run_dir or run.run_name}{which}"))


def _apart(rows: list[CategoryChange]) -> str:
    for row in rows:
        if row.beyond_noise:
            how = "more" if row.change_seconds > 0 else "less"
            return f" Apart from that, {row.category} took {duration(abs(row.change_seconds))} {how}."
    return ""


def _verdict(comparison: Comparison) -> str:
    change, noise = comparison.change_percent, comparison.noise_percent
    if change is None and comparison.verdict == "inconclusive":
        return "Inconclusive: the runs have no common unit of work."
    if change is None or noise is None:
        return "B finished no step, so its speed is unknown."
    against = " against the baselines' mean" if comparison.baselines[1:] else ""
    figures = f"{change:+.1f}% time per {comparison.unit}{against}, and noise is {noise:.1f}%."
    if comparison.cause is None:
        return f"{'No change beyond noise' if comparison.verdict == 'same' else 'Inconclusive'}: {figures}"
    cause = "the steps themselves" if comparison.cause == "productive" else comparison.cause
    return f"B is {comparison.verdict}: {figures} The largest part is in {cause}."


def _overview(runs: dict[str, RunInBrief]) -> list[Line]:
    percent = "{:.1%}".format
    figures: list[tuple[str, Callable[[RunInBrief], float | None], Callable[[float], str]]] = [
        ("steps", lambda run: run.steps, "{:,}".format),
        ("wall time", lambda run: run.wall_seconds, duration),
        ("goodput", lambda run: run.goodput, percent),
        ("median step", lambda run: run.step_time.median_seconds, duration),
        (
            "samples/s",
            lambda run: None if "samples" in run.throughput.guessed else run.throughput.samples_per_second,
            number,
        ),
        (
            "tokens/s",
            lambda run: None if "tokens" in run.throughput.guessed else run.throughput.tokens_per_second,
            number,
        ),
        ("MFU", lambda run: run.throughput.mfu, percent),
    ]
    rows = [["Whole runs", *runs]]
    for label, read, spell in figures:
        values = [value for run in runs.values() if (value := read(run)) is not None]
        if len(values) == len(runs):
            rows.append([label, *map(spell, values)])
    return table(rows)


def _changes(heading: str, changes: list[CategoryChange]) -> list[Line]:
    rows = [[heading, "A", "B", "change", ""]]
    for row in changes:
        change = row.change_seconds
        signed = ("-" if change < 0 else "+") + duration(abs(change)) if abs(change) >= 1e-6 else "none"
        mark = "" if row.beyond_noise or signed == "none" else "noise"
        rows.append([shortened(row.category), duration(row.a_seconds), duration(row.b_seconds), signed, mark])
    return table(rows) if changes else []
