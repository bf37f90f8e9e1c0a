"""`runs`: where many runs' device-hours went."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from telemetry_callbacks._cli import times
from telemetry_callbacks._cli.terminal import PROGRAM, console, destination, tell
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import well_formed, without_password

if TYPE_CHECKING:
    from telemetry_callbacks._report.fleet.row import RunRow

_FOLDERS_WORTH_A_BAR = 200

_DESCRIPTION = """\
List every run under some folders, with totals by device time, what to fix across all of
them, and the hosts where failures and stragglers began. In their folders it writes only a cache."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} runs                         every run in ./telemetry
  {PROGRAM} runs /shared/telemetry gs://bucket/telemetry --last 7d
  {PROGRAM} runs --by team --html runs.html
  {PROGRAM} runs --by account --csv > accounts.csv

A LABEL is one of your own, one of the automatic job, account, partition, sweep and trial,
or status, framework or device. A DURATION is like 90m, 12h, 7d or 4w.

limits: runs are looked for 6 folders deep, among at most 200,000 folders that hold none.
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "runs", help="show where many runs' device-hours went", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument(
        "log_dirs", nargs="*", metavar="LOG_DIR", help="a folder of runs (default: ./telemetry); may be a URL"
    )
    parser.add_argument("--by", metavar="LABEL", help="add totals for each value of this label")
    parser.add_argument(
        "--last", type=times.duration, metavar="DURATION", help="only runs that were alive this recently"
    )
    output = parser.add_argument_group("output")
    formats = output.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print every figure as JSON")
    formats.add_argument("--csv", action="store_true", help="print a line for each run, or group with --by")
    output.add_argument(
        "--html", metavar="FILE", help="write a page that sorts and filters, and works offline"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from telemetry_callbacks._cli import locating, showing
    from telemetry_callbacks._core import clock
    from telemetry_callbacks._journal import storage
    from telemetry_callbacks._report.fleet import export, listing, page, text, totals

    _refuse_conflicts(args)
    log_dirs = args.log_dirs or [locating.default_folder()]
    rows = listing.read_rows(log_dirs, args.last, _with_progress, may_fork=True)
    if not rows and args.last is None:
        raise InputError(f"There is no run in {', '.join(log_dirs)}. Give the log_dir that holds the runs.")
    if not rows:
        tell("no run was alive that recently")
    elif args.by is not None:
        _mention_unknown_label(args.by, rows)
    now = clock.current.wall()
    asked = {
        "log_dirs": [without_password(storage.absolute(each)) for each in log_dirs],
        "last_seconds": args.last,
    }
    summary = asked | totals.summary(rows, args.by)
    if args.html:
        pieces = page.render_page(rows, summary, now, args.html)
        with destination(args.html) as file:
            for piece in pieces:
                file.write(well_formed(piece).encode())
    if args.json:
        export.write_json(rows, summary, sys.stdout)
    elif args.csv:
        export.write_csv(rows, summary, sys.stdout)
    elif rows and args.html != "-":
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        showing.show(text.fleet_lines(rows, summary, now, width))
    return 0


def _refuse_conflicts(args: argparse.Namespace) -> None:
    if args.html == "":
        raise InputError("--html needs a file's name.")
    if args.html == "-" and (args.json or args.csv):
        raise InputError("--html cannot write to the same place as --json or --csv.")
    if args.html and args.html.endswith(".jsonl"):
        raise InputError("--html does not write to a .jsonl file, which could be a journal.")


def _mention_unknown_label(label: str, rows: list[RunRow]) -> None:
    from telemetry_callbacks._report.fleet.totals import GROUPING_FIELDS

    known = sorted({name for row in rows for name in row.labels}.union(GROUPING_FIELDS))
    if label not in known:
        tell(f"no run has the label {label!r}; these can be used: {', '.join(known[:30])}")


def _with_progress(folders: Iterable[list[RunRow]], total: int) -> Iterable[list[RunRow]]:
    if not sys.stderr.isatty() or total < _FOLDERS_WORTH_A_BAR:
        return folders
    from rich.progress import track

    return track(folders, "Reading", total, console=console(sys.stderr), transient=True)
