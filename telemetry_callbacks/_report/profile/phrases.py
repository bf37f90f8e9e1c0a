"""Words that the text and the page of `profile` share."""

from __future__ import annotations

import posixpath

from ..._core.text import counted, duration
from ..._interop.traces import idle as idleness
from ..._interop.traces.collectives import CollectiveWaits
from ..schema import Cause
from .model import IdleCause, TraceProfile

IDLE_KINDS = {
    idleness.INPUT: "waiting for input",
    idleness.SYNC: "catching up after syncs",
    idleness.OPERATOR: "in operators",
    idleness.PYTHON: "in Python",
    idleness.QUEUED: "with work already queued",
    idleness.UNKNOWN: "with no host events",
}
EXAMINED = "waits for the host, exposed communication and copies are all small. Kernels were not judged."


def activity_in_words(kind: str, name: str | None) -> str:
    if kind == idleness.SYNC:
        return f"after the sync in {name}"
    if kind == idleness.OPERATOR:
        return name or "an operator"
    if kind == idleness.PYTHON:
        return f"Python in {name}" if name else "Python"
    return IDLE_KINDS[kind]


def place_in_words(cause: IdleCause) -> str:
    return f"{cause.file}:{cause.line} in {cause.function}" if cause.function else ""


def cause_in_words(cause: Cause) -> str:
    place = f"{cause.file}:{cause.line} in " if cause.file else ""
    return f"{place}{cause.name}, {duration(cause.seconds or 0)}"


def title(profile: TraceProfile) -> str:
    traces = profile.traces
    return posixpath.basename(traces[0].path) if len(traces) == 1 else counted(len(traces), "trace")


def extent(profile: TraceProfile) -> str:
    """Say how much was traced, such as "3 steps of 16.2 ms"."""
    stepped = [trace for trace in profile.traces if trace.step_seconds]
    if not stepped:
        return "no marked steps"
    count = sum(len(trace.steps) for trace in stepped)
    mean = sum(trace.step_seconds or 0 for trace in stepped) / count
    return f"{counted(len({step for trace in stepped for step in trace.steps}), 'step')} of {duration(mean)}"


def wait_in_words(late: CollectiveWaits | None, ranks: list[CollectiveWaits]) -> str:
    if late is None:
        waited = sum(rank.waited_seconds for rank in ranks) / len(ranks)
        return (
            f"No one rank holds up the collectives. Each waits {duration(waited)} for the others, on average."
        )
    return (
        f"The others wait for {late.name}: {duration(late.others_waited_seconds)} each. It came last in "
        f"{late.came_last:,} of {counted(late.collectives, 'collective')}."
    )
