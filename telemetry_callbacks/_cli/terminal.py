"""What the commands show on a terminal, and leave out of a pipe."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, BinaryIO, TextIO, cast

from telemetry_callbacks._core.text import printable

if TYPE_CHECKING:
    from rich.console import Console

PROGRAM = "telemetry-callbacks"

_LONG_READ_SECONDS = 0.5
_WIDTH_WITHOUT_TERMINAL = 120


def add_run_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run",
        dest="number",
        type=int,
        metavar="N",
        help="which of the runs that have used this name, from 1 (default: the newest)",
    )


def tell(message: object) -> None:
    """Print one line on standard error, so that standard output holds only the result."""
    print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)


@contextmanager
def destination(path: str) -> Iterator[BinaryIO]:
    """Open a file to write, by path or URL, or standard output for "-"."""
    from telemetry_callbacks._journal import storage

    if path == "-":
        yield sys.stdout.buffer
        return
    with storage.open_file(path, "wb") as file:
        yield cast(BinaryIO, file)
    tell(f"wrote {path}")


def console(file: TextIO | None = None) -> Console:
    """A console on standard output, or on `file`. Strings are never read as markup or emoji codes."""
    from rich.console import Console

    class PipeConsole(Console):
        """A console that raises `BrokenPipeError` when its reader has gone, for `main` to handle."""

        def on_broken_pipe(self) -> None:
            # rich would exit with 1, which `compare` uses for "slower".
            raise BrokenPipeError

    file = file or sys.stdout
    return PipeConsole(
        file=file,
        width=None if file.isatty() or "COLUMNS" in os.environ else _WIDTH_WITHOUT_TERMINAL,
        # rich's own reading of NO_COLOR keeps bold and dim.
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


@contextmanager
def reading(total_bytes: int | None, label: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the size of each read. A long read on a terminal gets a bar."""
    if not sys.stderr.isatty():
        yield lambda size: None
        return
    show_at = time.monotonic() + _LONG_READ_SECONDS
    done = 0
    draw: Callable[[int], None] | None = None
    with ExitStack() as cleanup:

        def advance(size: int) -> None:
            nonlocal done, draw
            done += size
            if draw is None and time.monotonic() >= show_at:
                draw = cleanup.enter_context(_bar(total_bytes, label, done))
            if draw is not None:
                draw(done)

        yield advance


@contextmanager
def _bar(total_bytes: int | None, label: str, done: int) -> Iterator[Callable[[int], None]]:
    from rich import progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=console(sys.stderr),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label), total=total_bytes or None, completed=done)
        yield lambda completed: bar.update(task, completed=completed)
