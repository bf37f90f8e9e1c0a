"""`run`: check the options, put them into variables, and become the command."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import time
from typing import Any

from telemetry_callbacks._cli.terminal import PROGRAM, tell
from telemetry_callbacks._core.errors import InputError

from .startup import _telemetry_autostart as autostart

_DESCRIPTION = """\
Run a command, with any launcher, and measure the training in it. The script needs no edit: Lightning,
Keras and Hugging Face get their callback, and a plain torch, Accelerate or Fabric loop is followed from
outside. Exit codes, signals and standard output are the command's own; the summary goes to standard error."""

_EXAMPLES = f"""\
examples:
  {PROGRAM} run -- python train.py --epochs 3
  {PROGRAM} run --run-name resnet -- torchrun --nproc-per-node 8 train.py
  {PROGRAM} run --set cost_per_device_hour=2.5 --set sinks=tensorboard,wandb -- ./train.sh
"""

# What a shell exits with.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.01, 0.5


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="measure the training in a command, with no edit to its script",
        usage="%(prog)s [--run-name NAME] [--log-dir DIR] [--set OPTION=VALUE]... -- COMMAND...",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument("--run-name", metavar="NAME", help="the job's identity across restarts")
    parser.add_argument("--log-dir", metavar="DIR", help="where runs are kept (default: ./telemetry)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="settings",
        metavar="OPTION=VALUE",
        help="any option of the callback: a number, true, false, none, text or JSON",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise InputError(f"Give the command to run, as in: {PROGRAM} run -- python train.py")
    variables = _option_variables(args)
    startup = os.path.dirname(autostart.__file__)
    paths = [path for path in (startup, os.environ.get("PYTHONPATH")) if path]
    os.environ.update(variables, PYTHONPATH=os.pathsep.join(paths))
    os.environ[autostart.SWITCH_VARIABLE] = "1"
    if os.name != "posix":  # where `exec` would not wait for the command
        import subprocess

        return subprocess.call(command)
    _leave_token()
    # Python ignores these for itself, and a command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        autostart.take_token()
        hint = f" Did you mean: python {command[0]}" if command[0].endswith(".py") else ""
        tell(f"error: cannot run {command[0]}: {error.strerror}.{hint}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE


def _option_variables(args: argparse.Namespace) -> dict[str, str]:
    """Give the variables for the options, those in the environment too."""
    from .options import texts_in_environment, value_of, variable_for

    given = {}
    for setting in args.settings:
        name, _, text = setting.partition("=")
        if not text:
            raise InputError(f"--set takes OPTION=VALUE, not {setting!r}.")
        given[name.strip().replace("-", "_")] = text
    flags = {"run_name": args.run_name, "log_dir": args.log_dir}
    given |= {name: text for name, text in flags.items() if text is not None}
    if not (texts := texts_in_environment() | given):
        return {}
    _check(texts, given)
    from telemetry_callbacks._journal import storage

    # The command may change its folder.
    for name in ("log_dir", "save_on_preemption"):
        if name in texts and value_of(name, texts[name]) is not None:
            texts[name] = storage.absolute(texts[name])
    return {variable_for(name): text for name, text in texts.items()}


def _check(texts: dict[str, str], given: dict[str, str]) -> None:
    """Refuse what a callback would. An option that was not `given` comes from a variable."""
    import inspect

    from telemetry_callbacks._training.telemetry import Telemetry

    from .options import unknown_option, value_of, variable_for

    known = inspect.signature(Telemetry).parameters
    for name, text in texts.items():
        source = "" if name in given else f"{variable_for(name)}: "
        if name not in known:
            raise InputError(source + unknown_option(name, known))
        try:
            Telemetry(**{name: value_of(name, text)})
        except (TypeError, ValueError, ImportError) as error:
            raise InputError(f"{source}{error}") from error


def _leave_token() -> None:
    """Make the token, and start a process that looks at it once the command has ended.

    A command that is a Python does that for itself, but a shell script or `srun` cannot.
    """
    import tempfile

    command = os.getpid()
    os.environ.pop(autostart.TOKEN_VARIABLE, None)
    with contextlib.suppress(OSError):  # the job runs, with or without that last line
        handle, token = tempfile.mkstemp(prefix="telemetry-run-", suffix=f"-{command}")
        os.close(handle)
        os.environ[autostart.TOKEN_VARIABLE] = token
        sys.stderr.flush()
        # Forked twice, so that the command has no child that it did not start.
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                _outlive(command, token)
        finally:
            os._exit(0)


def _outlive(command: int, token: str) -> None:
    """Wait until the command has ended or has begun to train. Only standard error is kept open."""
    import psutil

    os.closerange(0, 2)
    os.closerange(3, 1024)
    with contextlib.suppress(psutil.Error):
        process, pause = psutil.Process(command), _FIRST_POLL_SECONDS
        while os.path.exists(token) and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(pause)
            pause = min(pause * 1.002, _LONGEST_POLL_SECONDS)  # a job on other hosts may take days
    autostart.say_if_nothing_trained()
