"""`profile`: where the time went in a profiler's traces, or in a few steps of a running job."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

from telemetry_callbacks._cli import times
from telemetry_callbacks._cli.terminal import PROGRAM, destination, reading
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import well_formed

_DESCRIPTION = """\
Say where a device's time went in Chrome traces of torch or JAX, and what to fix first.
Given the folder of a running job, ask the job for a trace of a few steps, and read that."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} profile trace.json.gz
  {PROGRAM} profile traces/ --html profile.html     a folder with one for each rank
  {PROGRAM} profile telemetry/my-run                a running job
  {PROGRAM} profile telemetry/my-run --steps 5 --ranks 0,8-11 --stacks

limits: a trace may hold 4 GB of JSON, and one event 16 MB. A job traces up to 100 steps,
on up to 1,024 ranks.
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "profile", help="show where the time went in a GPU trace", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a trace, a glob, a folder of traces or a run's folder; may be a URL",
    )
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print every figure as JSON")
    output.add_argument("--html", metavar="FILE", help="write a page with a step's timeline")
    live = parser.add_argument_group("a running job")
    live.add_argument("--steps", type=_steps, metavar="N", help="how many steps to trace (default: 3)")
    live.add_argument("--ranks", type=_ranks, metavar="LIST", help="such as 0,8-11 (default: the first 64)")
    live.add_argument(
        "--stacks", action="store_true", help="record Python's calls too, which slows the steps"
    )
    live.add_argument(
        "--timeout", type=times.duration, metavar="DURATION", help="how long to wait (default: 5m)"
    )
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
    paths, live_notes = _trace_paths(args)
    files = find_traces(paths)
    if args.html:
        refuse_overwriting(args.html, [file.location for file in files])
    with reading(sum(file.size for file in files), "Reading") as progress:
        traces, notes = read_traces(files, progress, with_pictures=bool(args.html))
    profile = build_profile(traces, [*notes, *live_notes])
    if args.html:
        from telemetry_callbacks._report.profile.page import render_profile

        page = well_formed(render_profile(profile, traces)).encode()
        with destination(args.html) as file:
            file.write(page)
    if args.json:
        print(json.dumps(msgspec.to_builtins(profile), indent=2))
    elif args.html != "-":
        showing.show(profile_lines(profile, showing.width()))
    return 0


def _trace_paths(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The paths to read, and notes on them. A run's folder stands for the trace that its job takes now."""
    from telemetry_callbacks._journal.trace_request import DEFAULT_STEPS

    run_dir = _run_folder(args.paths[0]) if len(args.paths) == 1 else None
    if run_dir is None:
        if args.stacks or (args.steps, args.ranks, args.timeout) != (None, None, None):
            raise InputError("--steps, --ranks, --stacks and --timeout need the folder of one running job.")
        return args.paths, []
    from telemetry_callbacks._cli.live_trace import take_trace

    steps = args.steps or DEFAULT_STEPS
    return take_trace(run_dir, steps, args.ranks, stacks=args.stacks, timeout=args.timeout)


def _run_folder(path: str) -> str | None:
    """The run that `path` is, or the latest of those that it holds directly, as a `log_dir` does."""
    from telemetry_callbacks._journal import storage

    location = storage.absolute(path)
    if not path or (found := storage.entry(location)) is None or not found.is_folder:
        return None
    if storage.journal_files(location):
        return location
    entries = storage.entries(location)
    folders = (storage.join(location, name) for name, entry in entries.items() if entry.is_folder)
    if any(name.endswith((".json", ".gz")) for name in entries) or not any(
        map(storage.journal_files, folders)
    ):
        return None
    from telemetry_callbacks._cli.locating import locate

    return locate(path)


def _steps(text: str) -> int:
    from telemetry_callbacks._journal.trace_request import MAX_STEPS

    if not re.fullmatch(r"\d{1,9}", text) or not 1 <= int(text) <= MAX_STEPS:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {MAX_STEPS}, not {text[:20]!r}")
    return int(text)


def _ranks(text: str) -> list[int]:
    from telemetry_callbacks._journal.trace_request import MAX_RANKS

    ranks: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", part.strip())
        more = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not more or len(ranks) + len(more) > MAX_RANKS:
            raise argparse.ArgumentTypeError(
                f"expected up to {MAX_RANKS:,} ranks, as in 0,8-11, not {text[:20]!r}"
            )
        ranks.update(more)
    return sorted(ranks)
