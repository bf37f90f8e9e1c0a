"""`compare`: what changed from one or more baselines to a new run."""

from __future__ import annotations

import argparse
import json
import math
import sys
from typing import Any

from telemetry_callbacks._cli.terminal import PROGRAM, tell
from telemetry_callbacks._core.errors import InputError

_EXIT_CODES = {"passed": 0, "failed": 1, "inconclusive": 3}

_DESCRIPTION = """\
Compare run B with run A: how much longer the same training takes, which category explains
it, and whether that is more than noise. The runs may differ in length. Start-up and
restarts are shown, and are not part of the verdict. Several baselines show how much one
run differs from the next."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} compare telemetry/before telemetry/after
  {PROGRAM} compare telemetry/nightly telemetry/nightly --run-a 1
  {PROGRAM} compare gs://bucket/baseline telemetry --fail-if-slower 5
  {PROGRAM} compare baselines/* telemetry/new --fail-if-slower 5

exit code: 0; 2 if a run could not be read. With --fail-if-slower: 1 if B is too slow,
crashed, diverged or did less work; 3 if that is inconclusive, as noise exceeds the limit.
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare", help="show what changed between two runs", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument("a", metavar="A", nargs="+", help="a baseline: any PATH that `report` takes")
    parser.add_argument("b", metavar="B", help="the run to judge")
    parser.add_argument(
        "--run-a",
        type=int,
        action="append",
        metavar="N",
        help="an older run under A's name, from 1; may be repeated",
    )
    parser.add_argument("--run-b", type=int, metavar="N", help="an older run under B's name, from 1")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    parser.add_argument(
        "--fail-if-slower",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if B is slower by more than this, or crashed, diverged or did less work",
    )
    parser.add_argument("--allow-shorter", action="store_true", help="let B pass with less work than A")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import msgspec

    from telemetry_callbacks._cli import locating, showing
    from telemetry_callbacks._report.comparison.figures import compare
    from telemetry_callbacks._report.comparison.gate import Gate
    from telemetry_callbacks._report.comparison.text import comparison_lines, gate_in_words

    if args.run_a and args.a[1:]:
        raise InputError("--run-a picks runs under one name, so give only one A with it.")
    if args.allow_shorter and args.fail_if_slower is None:
        raise InputError("--allow-shorter applies only to --fail-if-slower.")
    *firsts, second = map(locating.locate, [*args.a, args.b])
    baselines = [locating.read(first, number) for first in firsts for number in args.run_a or [None]]
    gate = None if args.fail_if_slower is None else Gate(args.fail_if_slower, args.allow_shorter)
    comparison = compare(baselines, locating.read(second, args.run_b), gate)
    if args.json:
        print(json.dumps(msgspec.to_builtins(comparison), indent=2))
    else:
        showing.show(comparison_lines(comparison, showing.width()))
    if comparison.gate is None:
        return 0
    if comparison.gate.outcome != "passed" and (args.json or not sys.stdout.isatty()):
        tell(gate_in_words(comparison.gate))
    return _EXIT_CODES[comparison.gate.outcome]


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage from 0, such as 5, not {text!r}")
    return value
