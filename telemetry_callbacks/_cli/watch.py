"""`report --watch`: the summary of a running job, again and again until it ends."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator

from telemetry_callbacks._cli.showing import coloured, report_lines, show, width
from telemetry_callbacks._cli.terminal import console
from telemetry_callbacks._report.schema import Figures
from telemetry_callbacks._report.text.details import detail_sections
from telemetry_callbacks._report.text.lines import Line
from telemetry_callbacks._report.text.summary import summary_lines

_TERMINAL_SECONDS, _PIPE_SECONDS = 1.0, 10.0
_REST_PER_READ = 4  # this may be running on the job's own host


def watch(read: Callable[[], Figures]) -> None:
    """Show a running job's report again and again, until it ends.

    Ctrl-C is the ordinary way out, and leaves the latest report on the screen.
    """
    figures = read()
    try:
        if figures.status == "running" and sys.stdout.isatty():
            with console().screen() as screen:
                for latest in _refreshes(read, figures):
                    figures = latest
                    screen.update(coloured(_frame(figures, screen.console.height)))
        else:
            due = 0.0
            for latest in _refreshes(read, figures):
                figures = latest
                if figures.status == "running" and time.monotonic() >= due:
                    show([*summary_lines(figures, brief=True), Line("")])
                    sys.stdout.flush()
                    due = time.monotonic() + _PIPE_SECONDS
    except KeyboardInterrupt:
        pass
    show(report_lines(figures))


def _refreshes(read: Callable[[], Figures], figures: Figures) -> Iterator[Figures]:
    yield figures
    took = 0.0
    while figures.status == "running":
        time.sleep(max(_TERMINAL_SECONDS, _REST_PER_READ * took))
        began = time.monotonic()
        figures = read()
        took = time.monotonic() - began
        yield figures


def _frame(figures: Figures, height: int) -> list[Line]:
    lines = summary_lines(figures, brief=True, width=width())
    for section in detail_sections(figures, width()):
        if section and len(lines) + len(section) + 1 < height:
            lines += [Line(""), *section]
    return [*lines[: height - 1], Line(f"Updated at {time.strftime('%H:%M:%S')}. Ctrl-C to stop.", "dim")]
