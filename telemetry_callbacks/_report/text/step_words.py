"""The inside of the step in words, the same in the terminal and on the page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ..._core import categories
from ..._core.text import duration
from ..progress import steps_gained
from ..schema import Figures
from ..step_breakdown import UNCHECKED
from .phrases import cause_in_words

_LINES_IN_TEXT = 3


class StepShare(NamedTuple):
    """A part of the productive time. `tone` is its colour on the page."""

    label: str
    seconds: float
    share: float
    tone: str = ""


def step_facts(report: Figures, *, brief: bool) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of the summary's lines on the inside of the step."""
    if sentences := step_sentences(report):
        yield "In the step", " ".join(sentences)
    if lines := [] if brief else line_shares(report)[:_LINES_IN_TEXT]:
        yield "Step lines", "; ".join(f"{line.label}, {line.share:.0%}" for line in lines)


def step_sentences(report: Figures) -> list[str]:
    parts, productive = report.step_breakdown, _productive(report)
    if not productive:
        return []
    if parts.host_seconds is None:
        return [f"Not examined: {_why_unmeasured(report)}."] if parts.lines else []
    share, sentences = f"{parts.host_seconds / productive:.0%} of it", []
    if report.step_parts is not None:
        share += ", leaving aside its timed parts"
    if report.settings.get("backend") == "jax" and (steps := steps_gained(report)):
        outside = sum(report.seconds.get(name, 0) for name in (categories.OTHER, categories.DATA_LOADING))
        between = duration((parts.host_seconds + outside) / steps)
        sentences.append(f"The device had no work queued for about {share}.")
        sentences.append(f"Between dispatches it waits {between} a step.")
    elif parts.sources.get("host_seconds", "").endswith(UNCHECKED):
        sentences.append(f"The device had no work queued for about {share}{UNCHECKED}.")
    elif parts.on_device:
        sentences.append(f"The device had no work queued for about {share}, a lower bound on its idle time.")
    else:
        sentences.append(f"Python ran and no operator did for about {share}.")
    if parts.gpu_utilization is not None:
        sentences.append(f"NVML's utilisation was {parts.gpu_utilization:.0%}.")
    if parts.flop_utilization is not None:
        sentences.append(f"Tensor cores did {parts.flop_utilization:.0%} of what they could.")
    if parts.small_model:
        remedy = "Compiling it"
        if report.settings.get("backend") == "jax":
            remedy = "More steps_per_execution"
        elif "dispatched" in parts.sources["host_seconds"]:
            remedy = "More work in each jitted call"
        sentences.append(
            "The model is small for this device: much of the step goes to calling its operators. "
            f"{remedy}, or a larger batch, would use the device better."
        )
    return sentences


def step_shares(report: Figures) -> list[StepShare]:
    """The measured parts of the productive time, and then the rest. Empty if none was measured."""
    parts, productive = report.step_breakdown, _productive(report)
    on_device = parts.on_device
    named = [
        ("Device idle" if on_device else "Python", parts.host_seconds, "compilation"),
        ("Communication", parts.communication_seconds, "straggler"),
        ("Copies", parts.copy_seconds, "evaluation"),
    ]
    known = [(label, seconds, tone) for label, seconds, tone in named if seconds is not None]
    if not known or not productive:
        return []
    if report.step_parts is not None:
        in_parts = min(
            productive * (1 - report.step_parts.rest_share), productive - (parts.host_seconds or 0)
        )
        known.append(("Timed parts, such as rollouts", in_parts, "other"))
    rest = max(0.0, productive - sum(seconds for _, seconds, _ in known))
    known.insert(0, ("Device at work" if on_device else "Operators", rest, "productive"))
    return [StepShare(label, seconds, seconds / productive, tone) for label, seconds, tone in known]


def line_shares(report: Figures) -> list[StepShare]:
    productive = _productive(report)
    return [
        StepShare(cause_in_words(replace(line, seconds=None)), line.seconds, line.seconds / productive)
        for line in report.step_breakdown.lines
        if line.seconds and productive
    ]


def hidden_in_the_step(report: Figures) -> str:
    """Name the waits that could not be told from the step, and so make goodput an upper bound."""
    waits = {"hidden_input": "input", "hidden_waits": "a slower rank"}
    hidden = [wait for setting, wait in waits.items() if report.settings.get(setting)]
    return f"a wait for {' or '.join(hidden)}" if hidden else ""


def what_was_examined(report: Figures) -> str:
    """Say what was and was not examined.

    It follows "No findings", which is a claim about these things only.
    """
    parts = report.step_breakdown
    examined = ["input", "saves and evaluation", "stalls and slowdowns", "time between steps"]
    left_out = ["how fast the operators themselves are"]
    examined += ["restarts"] * (len(report.attempts) > 1) + ["slow ranks"] * (report.world_size > 1)
    if report.settings.get("hidden_input") or report.settings.get("host_times"):
        examined.remove("input")
        left_out.append("input, whose waits could not be told from the step")
    if parts.host_seconds is not None:
        examined.append("waits for Python and slow settings inside the step")
    elif parts.lines:
        left_out.insert(0, _why_unmeasured(report))
    else:
        left_out.insert(0, "the inside of the step, which was not surveyed")
    if parts.copy_seconds is not None:
        examined.append("copies and communication inside the step")
    elif parts.on_device:
        left_out.append("copies and communication inside the step, which `telemetry-callbacks profile` shows")
    return f"Examined: {', '.join(examined)}. Not examined: {'; '.join(left_out)}."


def _why_unmeasured(report: Figures) -> str:
    """Name what a survey that found lines could not tell, with the reason."""
    reason = "no work of torch's, JAX's or Keras's was seen there"
    if report.step_breakdown.on_device:
        reason = "its queue could not be asked"
    return f"whether the device waits for Python inside the step, since {reason}"


def _productive(report: Figures) -> float:
    """Give the productive seconds that the step's breakdown is of, or 0 in a report on an interval.

    That has the interval's seconds, and the whole run's breakdown.
    """
    return 0.0 if report.interval else report.seconds[categories.PRODUCTIVE]
