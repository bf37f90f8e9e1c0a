"""Writes many runs as lines for a terminal, in plain ASCII apart from users' names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from ..._core import categories
from ..._core.text import counted, duration, money
from ..html.words import label, percent
from ..text.lines import WIDTH, Line, wrapped
from . import words
from .row import DAMAGED, RunRow
from .totals import incidents

_ABSENT = "-"
_BAR = 30
_LONGEST_CELL = 120
_NARROW_NAME, _NARROW_TEXT = 16, 24
_MOST_FINDINGS = 5
_MOST_LISTED = 10  # hosts, and runs that need attention
_ALARMING = ("killed", words.HANGING, DAMAGED)


def fleet_lines(rows: Sequence[RunRow], summary: dict[str, Any], now: float, width: int | None) -> list[Line]:
    """Give all that `runs` prints.

    The runs come first, so that a terminal leaves the totals in view. A pipe has no `width`.
    """
    prose_width = min(WIDTH, width or WIDTH)
    sections = [
        _runs(rows, now, width, summary["cost"]),
        list(_totals(rows, summary, prose_width)),
        _groups(summary, width),
        list(_findings(summary, prose_width)),
        list(_hosts(summary, width)),
        list(_attention(rows, now, prose_width)),
    ]
    return [line for section in sections if section for line in (Line(""), *section)][1:]


def _table(
    headings: Sequence[str],
    rows: Sequence[tuple[Sequence[str], str]],
    width: int | None,
    spare: Sequence[str] = (),
) -> list[Line]:
    """Lay out a table. A heading that starts with ">" is over figures. Each row has cells and a style.

    A column with nothing in it is left out, and the first and last are cut to fit `width`. If that is not
    enough, the `spare` columns go, in their order.
    """
    kept = [
        at
        for at in range(len(headings))
        if not at or any(cells[at] not in ("", _ABSENT) for cells, _ in rows)
    ]
    table = [[label(cells[at], _LONGEST_CELL) for at in kept] for cells, _ in rows]
    table.insert(0, [headings[at].removeprefix(">") for at in kept])
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    if width is not None and spare and sum(widths[1:-1]) + 2 * len(widths) + _NARROW_NAME > width:
        gone = headings.index(spare[0])
        emptied = [([*cells[:gone], "", *cells[gone + 1 :]], style) for cells, style in rows]
        return _table(headings, emptied, width, spare[1:])
    if width is not None:
        for at, narrowest in ((-1, _NARROW_TEXT), (0, _NARROW_NAME), (-1, 0)):
            excess = sum(widths) + 2 * (len(widths) - 1) - width
            if excess > 0 and not headings[kept[at]].startswith(">"):
                widths[at] = max(min(narrowest, widths[at]), widths[at] - excess)
        if widths[-1] < min(_NARROW_TEXT // 2, cell_len(table[0][-1])):
            widths[-1] = 0
    lines = []
    for cells, style in zip(table, ["bold", *(style for _, style in rows)], strict=True):
        fitted = []
        for at, cell, size in zip(kept, cells, widths, strict=True):
            cell = _shortened(cell, size, keep_end=not at)
            padding = " " * (size - cell_len(cell))
            fitted.append(padding + cell if headings[at].startswith(">") else cell + padding)
        lines.append(Line("  ".join(fitted).rstrip(), style))
    return lines


def _shortened(text: str, size: int, *, keep_end: bool) -> str:
    """Cut text to `size` cells.

    `keep_end` is for names, since those of one sweep's runs differ at their ends.
    """
    if cell_len(text) <= size or not size:
        return text if size else ""
    return (
        "..." + set_cell_size(text[::-1], size - 3)[::-1]
        if keep_end
        else set_cell_size(text, size - 3) + "..."
    )


def _percent(share: float | None) -> str:
    return _ABSENT if share is None else percent(share)


def _money(amount: float | None, total: float | None) -> str:
    return _ABSENT if amount is None else money(amount, total)


def _runs(rows: Sequence[RunRow], now: float, width: int | None, total_cost: float | None) -> list[Line]:
    headings = [
        "Run",
        "Status",
        ">Steps",
        ">Done",
        ">Step time",
        ">Throughput",
        ">Goodput",
        ">Device-h",
        ">Cost",
        ">Last seen",
        "First finding",
    ]
    table = []
    for row in rows:
        state = words.state(row)
        cells = [words.name(row), state.upper() if state in _ALARMING else state]
        if row.status == DAMAGED:
            cells += [*[_ABSENT] * 8, row.reason or ""]
        else:
            done = _ABSENT if row.progress is None else f"{int(row.progress * 100 + 1e-9)}%"
            pace = _ABSENT if row.step_seconds is None else duration(row.step_seconds)
            cells += [f"{row.steps:,}", done, pace, words.throughput(row) or _ABSENT]
            cells += [_percent(row.goodput), words.hours(row.device_seconds or 0)]
            cells += [_money(row.cost, total_cost), words.ago(row, now), row.first_finding or ""]
        table.append((cells, "bold red" if state in _ALARMING else "yellow" if state == "failed" else ""))
    return _table(headings, table, width, spare=(">Done", ">Last seen", ">Device-h", ">Cost"))


def _totals(rows: Sequence[RunRow], summary: dict[str, Any], width: int) -> Iterator[Line]:
    states = ", ".join(f"{count:,} {state}" for state, count in words.states(rows).items())
    yield from wrapped(f"{counted(len(rows), 'run')}: {states}", width, style="bold")
    yield from wrapped(words.period(summary["last_seconds"]), width)
    if not (total := summary["device_seconds"]):
        return
    yield Line(f"Goodput {percent(summary['goodput'])} of {words.hours(total)} device-hours", "bold")
    names = [label(category, 32) for category in summary["seconds"]]
    column = max(map(cell_len, names))
    room = max(0, min(_BAR, width - column - 23))
    for name, (category, seconds) in zip(names, summary["seconds"].items(), strict=True):
        amount, bar = words.hours(seconds, total), "#" * round(seconds / total * room)
        text = f"  {set_cell_size(name, column)} {amount:>10} {seconds / total:>7.1%}  {bar}"
        yield Line(text.rstrip(), "green" if category == categories.PRODUCTIVE else "")
    if summary["seconds"].get(categories.DOWNTIME):
        allocated = f"{words.hours(summary['allocated_device_seconds'])} device-hours"
        text = f"{allocated}, without downtime, at a goodput of {_percent(summary['allocated_goodput'])}"
        yield from wrapped(text, width, "Allocated  ")
    if summary["cost"] is not None:
        text = money(summary["cost"])
        if summary["allocated_cost"] not in (None, summary["cost"]):
            text += f", of which {money(summary['allocated_cost'])} while allocated"
        if summary["runs_with_cost"] < len(rows):
            text += f", for the {counted(summary['runs_with_cost'], 'run')} with a price"
        yield from wrapped(text, width, "Cost       ")


def _groups(summary: dict[str, Any], width: int | None) -> list[Line]:
    if summary["groups"] is None:
        return []
    headings = [
        f"By {label(summary['by'])}",
        ">Runs",
        ">Device-h",
        ">Share",
        ">Goodput",
        ">Cost",
        "Largest loss",
    ]
    table = []
    for group in summary["groups"]:
        share = group["device_seconds"] / summary["device_seconds"] if summary["device_seconds"] else None
        loss = words.largest_loss(group["seconds"])
        cells = ["(none)" if group["value"] is None else group["value"], f"{group['run_count']:,}"]
        cells += [words.hours(group["device_seconds"]), _percent(share), _percent(group["goodput"])]
        cost = f"{_money(group['cost'], summary['cost'])} {words.priced_runs(group)}".rstrip()
        table.append(([*cells, cost, f"{loss[0]} {percent(loss[1])}" if loss else ""], ""))
    return _table(headings, table, width)


def _findings(summary: dict[str, Any], width: int) -> Iterator[Line]:
    if summary["findings"]:
        yield Line("What to fix first, across all runs", "bold")
    for place, finding in enumerate(summary["findings"][:_MOST_FINDINGS], 1):
        heading = f"{finding['category']} in {counted(finding['run_count'], 'run')}"
        if finding["device_seconds"] is not None:
            heading += f": up to {words.hours(finding['device_seconds'])} device-hours to win back"
        if finding["cost"]:
            heading += f", costing {money(finding['cost'], summary['cost'])}{words.priced_part(finding)}"
        yield from wrapped(heading, width, f"{place:>3}. ", "bold yellow")
        where = "Worst in" if finding["run_count"] > 1 and finding["device_seconds"] is not None else "In"
        yield from wrapped(f"{where} {finding['worst_run']['run_name']}: {finding['title']}.", width, "     ")
        yield from wrapped(finding["advice"], width, "     -> ")
    if more := len(summary["findings"][_MOST_FINDINGS:]):
        yield Line(f"     And {more} more, in --json and --html.")


def _hosts(summary: dict[str, Any], width: int | None) -> Iterator[Line]:
    troubled = [host for host in summary["hosts"] if incidents(host)]
    if troubled:
        table = []
        for host in troubled[:_MOST_LISTED]:
            cells = [
                host["host"],
                words.hours(host["seconds"]),
                f"{host['failures']:,}",
                f"{host['stragglers']:,}",
            ]
            cells += [f"{host['expected_incidents']:,.1f}", words.incidents(host)]
            table.append((cells, ""))
        headings = ["Host", ">Hours used", ">Failures", ">Stragglers", ">Expected", "What began there"]
        yield from _table(headings, table, width)
        yield Line("Expected: its part of all failures and stragglers, by its hours of use.", "dim")
        if more := len(troubled[_MOST_LISTED:]):
            yield Line(f"And {counted(more, 'more host')}, in --json and --html.", "dim")
    if unplaced := words.without_host(summary):
        yield Line(unplaced, "dim")


def _attention(rows: Sequence[RunRow], now: float, width: int) -> Iterator[Line]:
    found = list(words.attention(rows, now))
    if found:
        yield Line("Needs attention", "bold red")
    for row, reason in found[:_MOST_LISTED]:
        yield from wrapped(f"{words.name(row)}: {reason}", width, "  ! ")
    if more := len(found[_MOST_LISTED:]):
        yield Line(f"    And {more:,} more, in --json and --html.")
