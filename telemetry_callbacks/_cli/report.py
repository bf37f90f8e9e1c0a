"""`report`: where a run's time went."""

from __future__ import annotations

import argparse
import json
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from telemetry_callbacks._cli import times
from telemetry_callbacks._cli.terminal import PROGRAM, add_run_option, destination, tell
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import well_formed

if TYPE_CHECKING:
    from telemetry_callbacks._report.model import Report

_DESCRIPTION = """\
Show where a run's time went, and what to fix first. The job may still be running."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} report                       the latest run in ./telemetry
  {PROGRAM} report telemetry/my-run --html report.html
  {PROGRAM} report gs://bucket/telemetry/my-run --json
  {PROGRAM} report --watch --last 15m
  {PROGRAM} report --csv > history.csv   each window's metrics
  {PROGRAM} report --since 2h --until 3h     the run's third hour
  {PROGRAM} report entries.json          Google's goodput entries

A TIME is an ISO time (local, unless it has an offset), Unix seconds, or a DURATION after
the run's start; with a minus, before its end: --since=-15m. A DURATION is like 90s, 15m,
1h30m or 2d. A bare number below 1,000,000,000 is a DURATION in seconds.

limits: a line may hold 16 MB. Runs are looked for 6 folders deep.
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report", help="show where a run's time went", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument(
        "path",
        nargs="?",
        metavar="PATH",
        help="a run's folder, a log_dir (default: ./telemetry) or a file of Google's entries; may be a URL",
    )
    add_run_option(parser)
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print every figure as JSON")
    output.add_argument("--csv", action="store_true", help="print each window's metrics as CSV")
    output.add_argument("--html", metavar="FILE", help="write a page that works offline")
    output.add_argument("--trace", metavar="FILE", help="write a Chrome trace, for Perfetto")
    output.add_argument("--watch", action="store_true", help="keep refreshing while the job runs")
    interval = parser.add_argument_group("interval")
    start = interval.add_mutually_exclusive_group()
    start.add_argument("--since", type=times.moment, metavar="TIME", help="count time from here")
    start.add_argument("--last", type=times.duration, metavar="DURATION", help="count this much, to the end")
    interval.add_argument("--until", type=times.moment, metavar="TIME", help="count time up to here")
    interval.add_argument("--rolling", action="store_true", help="add the last hour, day and week")
    cloud = parser.add_argument_group("Cloud Logging")
    cloud.add_argument("--cloud-logging", metavar="RUN_NAME", help="fetch this job's goodput entries")
    cloud.add_argument("--project", help="the project that holds them (default: that of your credentials)")
    cloud.add_argument("--log-name", metavar="NAME", help="their log (default: goodput_RUN_NAME)")
    cloud.add_argument("--days", type=float, metavar="N", help="how far back to look (default: 30)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from telemetry_callbacks._cli import locating, showing
    from telemetry_callbacks._interop.file_patterns import refuse_overwriting

    _refuse_conflicts(args)
    if args.cloud_logging is not None:
        report = _fetched(args)
    else:
        location = locating.locate(args.path)
        for output in filter(None, (args.html, args.trace)):
            refuse_overwriting(output, [location])
        if args.watch:
            from telemetry_callbacks._cli.watch import watch

            if not locating.is_run_folder(location):
                raise InputError("--watch needs a run's folder, not a file.")
            read = locating.reader(location, args.number)
            watch(lambda: _as_asked(read(), args)._figures)
            return 0
        report = locating.read(location, args.number)
    report = _as_asked(report, args)
    figures = report._figures
    if args.number is None and (newest := figures.runs_in_folder) > 1:
        tell(f"this is the newest of {newest} runs under this name; --run N shows an older one")
    _write_files(report, args)
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    elif args.csv:
        from telemetry_callbacks._interop.csv_table import write_table
        from telemetry_callbacks._report.publishing.history import COLUMNS

        write_table(report.history(), COLUMNS, sys.stdout)
    elif "-" not in (args.html, args.trace):
        showing.show(showing.report_lines(figures))
    return 0


def _refuse_conflicts(args: argparse.Namespace) -> None:
    if args.cloud_logging is None:
        if (args.project, args.log_name, args.days) != (None, None, None):
            raise InputError("--project, --log-name and --days apply only to --cloud-logging.")
    elif args.path is not None or args.number is not None or args.watch:
        raise InputError("--cloud-logging takes the place of PATH, and has no --run or --watch.")
    if args.watch and (args.json or args.html or args.trace):
        raise InputError("--watch cannot go with --json, --html or --trace.")
    if args.csv and (args.json or args.watch or args.rolling or "-" in (args.html, args.trace)):
        raise InputError("--csv cannot go with --json, --watch, --rolling, or - as a file's name.")
    outputs = [output for output in (args.html, args.trace, "-" if args.json else None) if output is not None]
    if not all(outputs):
        raise InputError("--html and --trace need a file's name.")
    if any(output.endswith(".jsonl") for output in outputs):
        raise InputError("--html and --trace do not write to a .jsonl file, which could be a journal.")
    if len(set(map(os.path.normpath, outputs))) < len(outputs):
        raise InputError("--html, --trace and --json cannot write to the same place.")


def _fetched(args: argparse.Namespace) -> Report:
    from telemetry_callbacks._interop.google_reader import fetch_entries
    from telemetry_callbacks._report.build import report_from_records

    days = {} if args.days is None else {"days": args.days}
    if sys.stderr.isatty():
        tell("fetching from Cloud Logging, which allows one page of entries a second")
    google = fetch_entries(args.cloud_logging, project=args.project, log_name=args.log_name, **days)
    return report_from_records(google.name, google.attempts, google.notes)


def _as_asked(report: Report, args: argparse.Namespace) -> Report:
    """Narrow the report to the interval, and add the rolling windows, where the arguments say so."""
    from telemetry_callbacks._report.build import narrowed, time_into_run, with_rolling_windows

    if (args.since, args.until, args.last) != (None, None, None):
        since, until = (
            end and end.unix_time(partial(time_into_run, report)) for end in (args.since, args.until)
        )
        report = narrowed(report, since, until, args.last)
    return with_rolling_windows(report) if args.rolling else report


def _write_files(report: Report, args: argparse.Namespace) -> None:
    if args.html:
        from telemetry_callbacks._report.model import render_html

        page = well_formed(render_html(report, args.html)).encode()
        with destination(args.html) as file:
            file.write(page)
    if args.trace:
        from telemetry_callbacks._report.trace import write_trace

        with destination(args.trace) as file:
            write_trace(report, file)
