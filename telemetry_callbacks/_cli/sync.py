"""`sync`: send a journal to sinks afterwards."""

from __future__ import annotations

import argparse
from typing import Any

from telemetry_callbacks._cli.terminal import PROGRAM, add_run_option, tell
from telemetry_callbacks._core.errors import InputError

_DESCRIPTION = """\
Send a run's journal to sinks, attempt by attempt: for clusters without a network, and
after an outage. Exits with 1 if anything could not be delivered."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} sync telemetry/my-run --sink wandb
  {PROGRAM} sync gs://bucket/telemetry/my-run --sink cloud_logging --sink tensorboard
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "sync", help="send a run's journal to sinks afterwards", description=_DESCRIPTION, epilog=_EXAMPLES
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's folder: a path or an fsspec URL")
    parser.add_argument(
        "--sink",
        action="append",
        required=True,
        metavar="NAME",
        help="tensorboard, wandb, mlflow, cloud_logging, ml_diagnostics, cloud_monitoring, maxtext, "
        "prometheus, otel, webhook or console",
    )
    add_run_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from telemetry_callbacks._core import clock
    from telemetry_callbacks._journal import storage
    from telemetry_callbacks._journal.loading import open_run
    from telemetry_callbacks._session.replay import replay
    from telemetry_callbacks.sinks._registry import LOGGER, check_sinks

    if LOGGER in args.sink:
        raise InputError(f'The "{LOGGER}" sink needs a running Lightning Trainer, so it cannot be synced.')
    try:
        sinks = check_sinks(args.sink) or []
    except (ValueError, ImportError) as error:
        raise InputError(str(error)) from error
    stored = open_run(storage.absolute(args.run_dir), clock.current.wall(), args.number)
    outcome = replay(stored, sinks)
    for name in sorted(outcome.failed):
        tell(f"error: the {name} sink could not be set up")
    for name, count in outcome.dropped.items():
        if name not in outcome.failed:
            tell(f"error: {count} record(s) did not reach {name}")
    if outcome.failed or outcome.dropped:
        return 1
    tell(f"sent {len(stored.sources)} attempt(s) of {stored.name} to {', '.join(args.sink)}")
    return 0
