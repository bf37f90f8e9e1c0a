"""`doctor`: check the library on this machine."""

from __future__ import annotations

import argparse
import math
import time
from typing import Any

from telemetry_callbacks._cli.doctor.suites import SUITES
from telemetry_callbacks._cli.terminal import PROGRAM
from telemetry_callbacks._core.errors import InputError

_DESCRIPTION = """\
Run small jobs with planted costs on each installed framework and device, and print the
truth beside what was measured. It takes about a minute, and contacts no service but the
one that --log-dir names. Exits with 1 if a check fails."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} doctor
  {PROGRAM} doctor --only lightning --json
  {PROGRAM} doctor --only log-dir --log-dir gs://bucket/telemetry
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "doctor", help="check the library on this machine", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument("--log-dir", help="also write a small run to this folder or bucket, and remove it")
    parser.add_argument(
        "--only",
        action="append",
        choices=SUITES,
        metavar="NAME",
        help=f"run only these checks; may be repeated: {', '.join(SUITES)}",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=180,
        metavar="SECONDS",
        help="the most that one framework may take on one device (default: 180)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import json

    import msgspec

    from telemetry_callbacks._cli.doctor import text
    from telemetry_callbacks._cli.doctor.results import Check
    from telemetry_callbacks._cli.doctor.running import Examination
    from telemetry_callbacks._journal import storage

    if not 0 < args.timeout < math.inf:
        raise InputError("--timeout takes a positive number of seconds.")
    if args.log_dir == "":
        raise InputError("--log-dir takes a folder or a URL.")
    examination = Examination(args.timeout, args.log_dir and storage.absolute(args.log_dir))
    chosen = {*(args.only or SUITES), *(["log-dir"] if args.log_dir else [])}
    began, versions = time.monotonic(), text.versions()
    if not args.json:
        print(text.heading(versions), flush=True)
    checks: list[Check] = []
    for suite in SUITES.values():
        if suite.name in chosen:
            found = list(examination.run(suite))
            checks += found
            if not args.json:
                print("", *text.lines(found), sep="\n", flush=True)
    devices = sorted(examination.devices)
    if args.json:
        print(
            json.dumps(
                {"versions": versions, "devices": devices, "checks": msgspec.to_builtins(checks)}, indent=2
            )
        )
    else:
        print(f"\n{text.summary(checks, devices, time.monotonic() - began)}")
    return int(any(check.status == "failed" for check in checks))
