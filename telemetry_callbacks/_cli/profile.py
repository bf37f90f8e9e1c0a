"""`profile`: where the time went in a profiler's traces."""

from __future__ import annotations

import argparse
import json
from typing import Any

from telemetry_callbacks._cli.terminal import PROGRAM, destination, reading
from telemetry_callbacks._core.errors import InputError

_DESCRIPTION = """\
Say where a device's time went in Chrome traces of torch or JAX, and what to fix first."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} profile trace.json.gz
  {PROGRAM} profile traces/ --html profile.html     a folder with one for each rank

limits: a trace may hold 4 GB of JSON, and one event 16 MB.
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "profile", help="show where the time went in a GPU trace", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a trace, a glob or a folder; may be a URL")
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print every figure as JSON")
    output.add_argument("--html", metavar="FILE", help="write a page with a step's timeline")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import msgspec

    from telemetry_callbacks._cli import showing
    from telemetry_callbacks._interop.file_patterns import refuse_overwriting
    from telemetry_callbacks._interop.traces.files import find_traces, read_traces
    from telemetry_callbacks._report.profile.build import build_profile
    from telemetry_callbacks._report.profile.text import profile_lines

    if args.html == "" or (args.html == "-" and args.json):
        raise InputError("--html needs a file's name.")
    files = find_traces(args.paths)
    if args.html:
        refuse_overwriting(args.html, [file.location for file in files])
    with reading(sum(file.size for file in files), "Reading") as progress:
        traces, notes = read_traces(files, progress, with_pictures=bool(args.html))
    profile = build_profile(traces, notes)
    if args.html:
        from telemetry_callbacks._report.profile.page import render_profile

        page = render_profile(profile, traces).encode(errors="replace")
        with destination(args.html) as file:
            file.write(page)
    if args.json:
        print(json.dumps(msgspec.to_builtins(profile), indent=2))
    elif args.html != "-":
        showing.show(profile_lines(profile, showing.width()))
    return 0
