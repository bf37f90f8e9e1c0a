"""The finding on time that lies outside steps, input and every known phase."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..._core.text import duration
from ..._ledger.reduction.stragglers import listed
from ..schema import Finding
from .case import FindingInputs
from .stragglers import waits_between_steps


def between_steps_findings(case: FindingInputs) -> Iterator[Finding]:
    # Under `run` a plain loop is watched until its process exits. What it does once it has trained, such as
    # sampling or plotting, lies between no steps.
    watched = [each for each in case.account.breakdowns if each.attempt.start.framework == "torch"]
    ends = [each.open_row for each in watched if each.status == "completed" and each.open_row]
    other = max(0.0, case.spent.recurring[c.OTHER] - sum(sum(row.other) for row in ends) / 1e6)
    unrecorded = sum(breakdown.attempt.unrecorded for breakdown in case.account.breakdowns) / 1e6
    avoidable = other - unrecorded - c.FRAMEWORK_SECONDS_PER_STEP * case.spent.steps
    waited, ranks = waits_between_steps(case)
    if case.spent.steps and case.matters(seconds := max(0.0, avoidable) + waited, leniency=2):
        evidence = (
            f"Outside steps, input and every known phase lie {case.share(other)}{case.per_step(other)}."
        )
        if ranks and waited > seconds / 10:
            evidence += f" Most is on rank {listed(ranks)}, for which the others waited {duration(waited)}."
        yield Finding(c.OTHER, seconds, "Time passes between steps", evidence, on_other(case))


def on_other(case: FindingInputs) -> str:
    return f"Look at {case.words.between_steps}.{case.words.time_a_suspect}"
