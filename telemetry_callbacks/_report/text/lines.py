"""Lays out text as lines for a terminal."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from ..._core.text import printable

WIDTH = 100
_NAME_WIDTH = 32


class Line(NamedTuple):
    """One line for a terminal, with its style."""

    text: str
    style: str = ""  # for a terminal with colour


def wrapped(text: str, width: int, first: str = "", style: str = "") -> list[Line]:
    """Wrap text into lines, of which the first begins with `first`.

    Later lines are indented as far as `first` reaches.
    """
    lines = textwrap.wrap(
        printable(text),
        max(width, len(first) + 20),
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Line(line, style) for line in lines]


def labelled(label: str, text: str, width: int) -> list[Line]:
    return wrapped(text, width, f"{label:<12}")


def shortened(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
