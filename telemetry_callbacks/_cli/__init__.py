"""The `telemetry-callbacks` command.

A subcommand is a module here with `add_parser(subparsers)`, which sets `run=function(args) -> int`.
All of them load on every start, so each imports what it needs inside `run`.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from telemetry_callbacks._cli.terminal import PROGRAM, tell
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.version import __version__

_COMMANDS = ("run.command", "report", "runs", "compare", "profile", "analyze", "sync", "doctor.command")
# A long run loads millions of objects that all stay, and collections would go over them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000

_BAD_INPUT = 2
# What a shell reports for a program that these signals ended. Windows has no SIGPIPE.
_INTERRUPTED = 128 + signal.SIGINT
_PIPE_CLOSED = 141

_EXAMPLES = f"""\
examples:
  {PROGRAM} run -- python train.py      measure a script, with no edit to it
  {PROGRAM} report                      where the latest run's time went
  {PROGRAM} runs                        where all runs' device-hours went
  {PROGRAM} compare RUN_A RUN_B         what changed between two runs
  {PROGRAM} profile TRACE               where a GPU's time went, in a trace or a live job
  {PROGRAM} analyze 'metrics_*.txt'     summarize MaxText metrics files
  {PROGRAM} doctor                      check the library on this machine
  {PROGRAM} COMMAND --help              a command's options and examples
"""


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line.

    Subcommands inherit this class, so an `epilog` of examples keeps its line breaks.
    """

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        # An abbreviation that works today would break when a similar option is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        tell(f"error: {message} (see '{self.prog} --help')")
        self.exit(_BAD_INPUT)


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stdout is None:  # closed by the shell
        sys.stdout = io.TextIOWrapper(io.FileIO(os.devnull, "w"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A terminal that cannot show a character gets its escape instead of a crash.
            stream.reconfigure(errors="backslashreplace")
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        code = _run(argv)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_unwritable_output()
        return _PIPE_CLOSED
    except InputError as error:
        tell(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        tell(f"error: {place}{error.strerror}" if error.strerror else f"error: {error!r}")
        _drop_unwritable_output()
    finally:
        gc.set_threshold(*thresholds)
        if argv is None:
            gc.freeze()  # the process is about to exit, and need not take a long run apart first
    return _BAD_INPUT


def _run(argv: Sequence[str] | None) -> int:
    parser = _Parser(
        prog=PROGRAM, description="Account for every second of a training job.", epilog=_EXAMPLES
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").add_parser(subparsers)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return _BAD_INPUT
    return int(args.run(args))


def _drop_unwritable_output() -> None:
    """Point standard output at the null device if it cannot be flushed.

    Python flushes standard output again as it exits, and would complain again.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
