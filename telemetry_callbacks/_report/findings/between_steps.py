"""The finding on time that lies outside steps, input and every known phase."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..._core.text import duration, name_ranks
from ..schema import Finding
from .finding_inputs import FindingInputs
from .stragglers import waits_between_steps


def between_steps_findings(inputs: FindingInputs) -> Iterator[Finding]:
    # Under `run` a plain loop is watched until its process exits. What it does once it has trained, such as
    # sampling or plotting, lies between no steps.
    watched = [each for each in inputs.account.breakdowns if each.attempt.start.framework == "torch"]
    ends = [each.open_row for each in watched if each.status == "completed" and each.open_row]
    other = max(0.0, inputs.spent.recurring[c.OTHER] - sum(sum(row.other) for row in ends) / 1e6)
    unrecorded = sum(breakdown.attempt.unrecorded for breakdown in inputs.account.breakdowns) / 1e6
    avoidable = other - unrecorded - c.FRAMEWORK_SECONDS_PER_STEP * inputs.spent.steps
    waited, ranks = waits_between_steps(inputs)
    if inputs.spent.steps and inputs.matters(seconds := max(0.0, avoidable) + waited, leniency=2):
        evidence = (
            f"Outside steps, input and every known phase lie {inputs.share(other)}{inputs.per_step(other)}."
        )
        if ranks and waited > seconds / 10:
            evidence += f" Most is on {name_ranks(ranks)}, for which the others waited {duration(waited)}."
        yield Finding(c.OTHER, seconds, "Time passes between steps", evidence, on_other(inputs))


def on_other(inputs: FindingInputs) -> str:
    return f"Look at {inputs.words.between_steps}.{inputs.words.time_a_suspect}"
