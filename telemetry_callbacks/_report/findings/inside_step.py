"""The finding on a step that waits for Python, or for the launches of many small operators."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from ..._core import speed_settings
from ..._core.categories import PRODUCTIVE
from ..._core.text import duration
from ..progress import steps_gained
from ..schema import Finding
from ..step_breakdown import (
    BLAMED_SECONDS,
    BLAMED_SHARE,
    LAUNCH_SECONDS,
    LineKey,
    SurveyedSeconds,
    batches_in,
    surveyed_seconds,
)
from .causes import as_causes
from .finding_inputs import FindingInputs
from .pace import PERIODIC_STEPS, SLOWDOWN, STEP_TIME_CREEP
from .slow_settings import slow_setting_findings

HOST_BOUND = "host_bound"
TITLE = "The step waits for Python"
_LAUNCH_SHARE = 0.3
_CHANGES_OF_PACE = (SLOWDOWN, PERIODIC_STEPS, STEP_TIME_CREEP)


def with_inside_step_findings(
    inputs: FindingInputs, others: list[Finding], claiming: list[Finding]
) -> list[Finding]:
    """Add `host_bound` and `slow_setting` to the other findings, which keep the seconds they promise."""
    found = surveyed_seconds(inputs.account)
    settings = list(slow_setting_findings(inputs, found))
    if not found.method or not inputs.spent.steps:
        return others + settings
    lines, others = _unpromised_lines(inputs, found, others)
    host_bound = _slow_lines(inputs, found, lines)
    if host_bound is None and not _is_on(inputs, *speed_settings.SLOWING_EVERY_OPERATOR):
        host_bound = _many_launches(inputs, found, [*others, *claiming, *settings])
    return others + settings + ([host_bound] if host_bound else [])


def _unpromised_lines(
    inputs: FindingInputs, found: SurveyedSeconds, others: list[Finding]
) -> tuple[dict[LineKey, float], list[Finding]]:
    """The slow lines' seconds, less what a change of pace promises. Heavy steps get the lines as causes."""
    lines: dict[LineKey, float] = dict(found.excess_by_line)
    for place in () if inputs.collector_is_blamed else lines:
        lines[place] += found.collecting_by_line[place]
    productive, explained = inputs.account.totals[PRODUCTIVE] / 1e6, []
    for other in others:
        if other.category in _CHANGES_OF_PACE and other.seconds and lines:
            # A line that came with the change is a part of it. One from before grew with the whole step.
            is_periodic, start = other.category == PERIODIC_STEPS, other.start_step or 0
            new = {
                place: lines[place]
                for place in lines
                if is_periodic or found.slow_since.get(place, 0) >= start
            }
            taken = min(1.0, other.seconds / max(1e-9, sum(new.values())))
            grown = min(1.0, other.seconds / productive)
            lines = {place: time * (1 - (taken if place in new else grown)) for place, time in lines.items()}
            if is_periodic:
                causes = as_causes({place: time * taken for place, time in new.items()}, other.seconds)
                other = structs.replace(other, causes=causes)
        explained.append(other)
    return lines, explained


def _slow_lines(inputs: FindingInputs, found: SurveyedSeconds, lines: dict[LineKey, float]) -> Finding | None:
    if inputs.backend != "torch" and _is_on(inputs, speed_settings.RUN_EAGERLY, speed_settings.JIT_DISABLED):
        return None  # compiled, those lines would run once
    seconds, productive = sum(lines.values()), inputs.account.totals[PRODUCTIVE] / 1e6
    if seconds < max(
        BLAMED_SHARE * productive, BLAMED_SECONDS * batches_in(inputs.account)
    ) or not inputs.matters(seconds):
        return None
    causes = as_causes(lines, seconds)
    advice = (
        "Make that code cheaper, or run it less often. In place of a loop over samples, use one operation on "
        "the whole batch. Work that needs no model can move into the data loader."
    )
    if found.method == "cuda":
        advice += (
            " Reading a tensor's value, as .item() and .cpu() do, empties the GPU's queue: read it later."
        )
    return Finding(HOST_BOUND, seconds, TITLE, _evidence(inputs, found), advice, causes=causes)


def _many_launches(
    inputs: FindingInputs, found: SurveyedSeconds, others: Sequence[Finding]
) -> Finding | None:
    """Report a step that waits for the launches of many small operators.

    No line answers for it, so none is named.
    """
    promised = (*_CHANGES_OF_PACE, "callbacks", "garbage_collection", "slow_setting", "straggler_wait")
    launching = found.host - sum(f.seconds or 0 for f in others if f.category in promised)
    seconds = launching - LAUNCH_SECONDS[found.method] * batches_in(inputs.account)
    if seconds < _LAUNCH_SHARE * inputs.account.totals[PRODUCTIVE] / 1e6 or not inputs.matters(seconds):
        return None
    evidence = f"{_evidence(inputs, found)} It is spread over the calls of many small operators."
    advice = f"Try {inputs.words.compile}"
    if inputs.report.compiler_ran:
        advice = "Look for graph breaks in the compiled model"
    if found.method == "cuda":
        advice += ', and CUDA graphs, which mode="reduce-overhead" turns on'
    advice += f". A larger batch costs little more time{inputs.words.if_batch_grows}."
    return Finding(HOST_BOUND, seconds, TITLE, evidence, advice)


def _evidence(inputs: FindingInputs, found: SurveyedSeconds) -> str:
    productive, steps = inputs.account.totals[PRODUCTIVE] / 1e6, max(1, steps_gained(inputs.report))
    what = "Python ran and no operator did for about"
    if found.method != "cpu":
        what = f"the {'GPU' if found.method == 'cuda' else 'device'} had no work queued for about"
    text = (
        f"Inside the steps, {what} {duration(found.host)}: {found.host / productive:.0%} of a step of "
        f"{duration(productive / steps)}."
    )
    if "utilization_percent" in found.gpu:
        text += f" NVML's utilisation was {found.gpu['utilization_percent']:.0f}%."
    return text


def _is_on(inputs: FindingInputs, *settings: str) -> bool:
    return any(inputs.settings.get(name) is True for name in settings)
