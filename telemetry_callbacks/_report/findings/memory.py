"""The findings on memory that ran out, or keeps growing. They promise no seconds."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.text import byte_size, duration
from ..._ledger.memory import Leak
from ..schema import Finding
from .finding_inputs import FindingInputs


def memory_findings(inputs: FindingInputs) -> Iterator[Finding]:
    leaks = [leak for each in inputs.account.breakdowns for leak in each.attempt.measurements.memory.leaks()]
    leak = max(leaks, key=lambda leak: leak.growth, default=None)
    yield from _out_of_memory(inputs, leak)
    if leak is not None:
        yield _creep(inputs, leak)


def _out_of_memory(inputs: FindingInputs, leak: Leak | None) -> Iterator[Finding]:
    breakdowns = inputs.account.breakdowns
    ended = [
        (breakdown, attempt.cause)
        for breakdown, attempt in zip(breakdowns, inputs.report.attempts[-len(breakdowns) :], strict=True)
        if attempt.cause and attempt.cause.kind == "out_of_memory"
    ]
    if not ended:
        return
    breakdown, cause = ended[-1]
    who = "A rank" if cause.rank is None else f"Rank {cause.rank}"
    who += f" on {cause.host}" if cause.host else ""
    how = (
        f"raised {cause.error}"
        if cause.error
        else "or one of its workers was killed, most likely by the kernel,"
    )
    evidence = f"{who} {how} after step {breakdown.end_step or 0:,}."
    readings = breakdown.attempt.measurements.memory.last_readings(cause.host or "")
    fullest = sorted(readings.items(), key=lambda item: -item[1].used / item[1].limit)[:2]
    if fullest:
        parts = [
            f"{device or 'the host'} at {byte_size(used)} of {byte_size(limit)}"
            for device, (_, used, limit) in fullest
        ]
        evidence += f" The last readings had {' and '.join(parts)}."
    if ended[1:]:
        evidence += f" Memory ended {len(ended)} attempts in all."
    if leak is not None:
        advice = "Memory grew steadily before that, so mend the growth first."
    elif cause.error in (None, "MemoryError"):
        advice = "Give the job more host memory, or hold fewer batches ahead in the loader."
    else:
        advice = inputs.words.less_device_memory
    yield Finding("out_of_memory", None, "The job ran out of memory", evidence, advice)


def _creep(inputs: FindingInputs, leak: Leak) -> Finding:
    what = f"The {inputs.words.work} process and its workers on {leak.host}"
    advice = "Look for tensors that are kept from step to step, such as losses stored without .detach()."
    if leak.device:
        what = f"Tensors on {leak.device} of {leak.host}"
    elif inputs.setting("num_workers"):
        advice += (
            f" Each of the {inputs.settings['num_workers']} loader workers also copies the Python objects "
            "of the dataset as it reads them: keep those in arrays."
        )
    evidence = (
        f"{what} grew from {byte_size(leak.first)} to {byte_size(leak.first + leak.growth)} in "
        f"{duration(leak.seconds)}, or {byte_size(leak.growth / leak.seconds * 3600)} an hour."
    )
    if leak.seconds_left is not None:
        evidence += f" At that pace, memory runs out {duration(leak.seconds_left)} after the last reading."
    return Finding("memory_creep", None, "Memory keeps growing", evidence, advice)
