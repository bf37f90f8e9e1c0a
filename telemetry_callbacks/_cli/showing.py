"""Prints the lines of a report on standard output, in colour on a terminal."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from telemetry_callbacks._cli.terminal import console
from telemetry_callbacks._report.schema import Figures
from telemetry_callbacks._report.text.details import detail_sections
from telemetry_callbacks._report.text.lines import WIDTH, Line
from telemetry_callbacks._report.text.summary import summary_lines

if TYPE_CHECKING:
    from rich.text import Text


def width() -> int:
    return min(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH


def report_lines(figures: Figures) -> list[Line]:
    return summary_lines(figures, brief=False, width=width(), details=detail_sections(figures, width()))


def coloured(lines: Sequence[Line]) -> Text:
    from rich.text import Text

    return Text("\n").join(Text(line.text, line.style) for line in lines)


def show(lines: Sequence[Line]) -> None:
    if sys.stdout.isatty():
        console().print(coloured(lines), soft_wrap=True)
    else:
        print("\n".join(line.text for line in lines))
