"""`analyze`: summarize MaxText and MaxDiffusion metrics files and console logs."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from telemetry_callbacks._cli.terminal import PROGRAM, console, reading, tell
from telemetry_callbacks._core.errors import InputError

_DESCRIPTION = """\
Summarize MaxText or MaxDiffusion metrics files, or MaxText's console log: each step's
mean over hosts, totals, and the steady state without warm-up. Give one file per host.
What was skipped is counted on standard error."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} analyze metrics.txt
  {PROGRAM} analyze 'metrics_*.txt' --format ramble --output metrics.out
  {PROGRAM} analyze train.log.gz --format csv > steps.csv
  kubectl logs my-pod | {PROGRAM} analyze - --format json

limits: a line may hold 16 MB. A gzip file needs a name that ends in .gz.
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "analyze",
        help="summarize MaxText or MaxDiffusion metrics files and logs",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "paths", nargs="+", metavar="PATH_OR_GLOB", help="a file, glob or fsspec URL; - for standard input"
    )
    parser.add_argument(
        "--format", choices=("table", "json", "csv", "ramble"), default="table", help="default: table"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write here instead of to standard output")
    parser.add_argument(
        "--warmup-steps",
        type=_count,
        metavar="N",
        help="leave the first N steps out of the steady state (default: found from the step times)",
    )
    parser.add_argument(
        "--fill-missing",
        type=_count,
        metavar="N",
        help="with --format ramble: write N for a figure that a step lacks, or Ramble drops that step",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from telemetry_callbacks._cli.analysis_table import print_analysis
    from telemetry_callbacks._interop import file_patterns, maxtext_export, maxtext_steps, ramble
    from telemetry_callbacks._interop.maxtext_summary import summarize

    if args.fill_missing is not None and args.format != "ramble":
        raise InputError("--fill-missing applies only to --format ramble")
    files = file_patterns.expand(args.paths)
    if args.output:
        file_patterns.refuse_overwriting(args.output, files)
    with reading(sum(files.values()), "Reading") as progress:
        steps = maxtext_steps.read_steps(list(files), progress)
    summary = summarize(steps, args.warmup_steps)
    for note in summary.notes:
        tell(note)
    with _destination(args.output, for_people=args.format == "table") as out:
        if args.format == "table":
            print_analysis(steps, summary, console(out))
        elif args.format == "json":
            maxtext_export.write_json(steps, summary, out)
        elif args.format == "csv":
            maxtext_export.write_csv(steps, out)
        else:
            for note in ramble.write_metrics_out(steps, summary, out, args.fill_missing):
                tell(note)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 15:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 0, of up to 15 digits, not {text[:20]!r}"
        )
    return int(text)


@contextmanager
def _destination(path: str | None, for_people: bool) -> Iterator[TextIO]:
    from telemetry_callbacks._journal import storage

    if path is None or path == "-":
        if not for_people and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        yield sys.stdout
    else:
        with storage.open_file(path, "w", encoding="utf-8", newline="") as file:
            yield cast(TextIO, file)
