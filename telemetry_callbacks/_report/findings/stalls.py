"""The finding on steps that stall. `_ledger/stalls_and_slowdowns/` decides which those are."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..._core.alert_names import HANG
from ..._core.text import duration
from ..schema import Finding
from .finding_inputs import FindingInputs
from .stragglers import slow_ranks_excess


def stall_findings(inputs: FindingInputs) -> Iterator[Finding]:
    stalled = inputs.spent.recurring[c.STALL] - slow_ranks_excess(inputs).in_stalls
    if inputs.matters(stalled):
        evidence = f"Steps that took over {c.STALL_RATIO} times the typical one cost {inputs.share(stalled)}."
        times = inputs.report.step_time
        if times.max_seconds and times.max_seconds > c.STALL_EXCESS / 1e6:
            longest, usual = duration(times.max_seconds), duration(times.median_seconds or 0)
            evidence += f" The longest took {longest}, against a median of {usual}."
        yield Finding(c.STALL, stalled, "Some steps stall", evidence, on_stalls(inputs))


def on_stalls(inputs: FindingInputs) -> str:
    hangs = [event for event in inputs.report.events if event.name == HANG]
    if hangs:
        return (
            f"A hang was reported at step {hangs[0].step} on rank {hangs[0].rank}. Its event in the "
            "journal has every thread's stack."
        )
    return (
        "Find those steps in `report --html`, and look for swapping, or for disk and network calls "
        "inside the step. With hang_timeout_seconds below a stall's length, its stacks are recorded."
    )
