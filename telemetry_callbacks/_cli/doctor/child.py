"""Runs one suite's checks in this process: `python -m ...child SUITE [LOG_DIR]`.

It works in the current folder, and adds each result to a file there as soon as it is known.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Callable
from logging.handlers import BufferingHandler

import msgspec

from ..._core.guard import Guard, log
from .bench import Bench
from .results import Check, CheckedDevice, Verdict
from .suites import SUITES, Suite, installed

RESULTS_FILE = "results.jsonl"


class ChildMessage(msgspec.Struct, omit_defaults=True):
    """One line of a child's results file.

    The first has the device, or why the framework cannot be used. Each later one has a check.
    """

    device: CheckedDevice | None = None
    unusable: str = ""
    check: Check | None = None


def main(suite_name: str, log_dir: str | None = None) -> None:
    suite = SUITES[suite_name]
    with Guard().outside("Importing the framework") as shield:
        for package in suite.packages:
            importlib.import_module(installed(package) or package)
    if shield.error is not None:
        _write(ChildMessage(unusable=f"The framework does not import: {_describe(shield.error)}"))
        return
    framework = importlib.import_module(f"{__package__}.frameworks.{suite.framework}")
    bench = Bench(framework.train, framework.find_device(), log_dir)
    _write(ChildMessage(device=bench.device))
    for name, path in suite.checks(bench.device.kind).items():
        module, _, function = path.partition(".")
        check = getattr(importlib.import_module(f"{__package__}.checks.{module}"), function)
        verdict = _try(check, bench)
        if _deserves_second_try(verdict, suite):
            vars(bench).pop("pairs", None)
            verdict = _try(check, bench)
            verdict.reason += " This was the second try."
        _write(ChildMessage(check=Check(name, verdict.status, verdict.reason, verdict.figures)))


def _deserves_second_try(verdict: Verdict, suite: Suite) -> bool:
    """Whether a check failed only on timings, and may be run again.

    A busy machine can spoil a timing. Ranks would have to agree on it, so they never try again.
    """
    wrong = {figure.unit for figure in verdict.figures if not figure.is_right}
    return wrong == {"seconds"} and suite.ranks == 1


def _try(check: Callable[[Bench], Verdict], bench: Bench) -> Verdict:
    """Run a check, and turn an error into a verdict.

    The library keeps its faults from the job, so a warning of one fails the check too.
    """
    warnings = BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    with Guard().outside("The check") as shield:
        log.logger.addHandler(warnings)
        try:
            verdict = check(bench)
        finally:
            log.logger.removeHandler(warnings)
    # Other warnings are about the job, such as its planted straggler.
    faults = [record.getMessage() for record in warnings.buffer if getattr(record, "is_fault", False)]
    if faults:
        return Verdict("failed", f"The library warned: {faults[0].removeprefix('telemetry: ')}")
    return verdict if shield.error is None else Verdict("failed", f"It raised {_describe(shield.error)}")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _write(line: ChildMessage) -> None:
    if os.environ.get("RANK", "0") == "0":
        with open(RESULTS_FILE, "ab") as results:
            results.write(msgspec.json.encode(line) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
