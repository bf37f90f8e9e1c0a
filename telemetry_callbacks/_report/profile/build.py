"""Puts the summaries of one or more traces together."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import astuple

from ..._core.text import duration, without_password
from ..._interop.traces import idle as idleness
from ..._interop.traces.collectives import CollectiveWaits, collective_waits
from ..._interop.traces.frames import Function
from ..._interop.traces.summary import CallTotals, DeviceSummary, TraceSummary
from .findings import IDLE_SHARE, trace_findings
from .model import CallTime, DeviceTimes, IdleCause, TraceFacts, TraceProfile, computing, mean_split

_JAX_EVENT_LIMIT = 1_000_000
_NO_DEVICE_EVENTS = (
    "{} no device events, so nothing can be said of a device's time. Either the job ran on a CPU, or the "
    "profiler did not record the device: CUDA was not among its activities, CUPTI was missing or of "
    "another version, the user may not profile the GPU, or another profiler was attached."
)


def build_profile(traces: Sequence[TraceSummary], notes: Iterable[str] = ()) -> TraceProfile:
    named = list(named_devices(traces))
    devices = [
        DeviceTimes(*astuple(device.whole), name, device.model, trace.rank, device.steps)  # type: ignore[call-arg]
        for name, trace, device in named
    ]
    judged = {device.name for device in computing(devices)}
    idle = _idle_causes([device for name, _, device in named if name in judged])
    copies = _largest_first(trace.copies for trace in traces)
    ranks = _waits(traces)
    return TraceProfile(
        traces=[
            TraceFacts(
                without_password(each.location),
                each.rank,
                each.event_count,
                each.step_numbers,
                each.step_seconds or None,
            )
            for each in traces
        ],
        devices=devices,
        idle=idle,
        kernels=_largest_first(trace.kernels for trace in traces),
        copies=copies,
        operators=_largest_first(trace.operators for trace in traces),
        ranks=ranks,
        findings=trace_findings(devices, idle, copies, ranks, is_jax=traces[0].is_jax),
        notes=[*_notes(traces, devices, idle, ranks), *notes],
    )


def trace_names(traces: Sequence[TraceSummary]) -> list[str]:
    """Tell several traces apart by their ranks, or else by their files."""
    names = [f"rank {trace.rank}" for trace in traces]
    if len(set(names)) < len(names) or any(trace.rank is None for trace in traces):
        names = [
            posixpath.basename(trace.location).removesuffix(".gz").removesuffix(".json") for trace in traces
        ]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({place})" for place, name in enumerate(names, 1)]


def named_devices(traces: Sequence[TraceSummary]) -> Iterator[tuple[str, TraceSummary, DeviceSummary]]:
    for name, trace in zip(trace_names(traces), traces, strict=True):
        for device in trace.devices:
            yield f"{name}, {device.name}" if len(traces) > 1 else device.name, trace, device


def _largest_first(parts: Iterable[CallTotals]) -> list[CallTime]:
    totals = CallTotals()
    for part in parts:
        totals.add(part)
    calls = (CallTime(name, totals.seconds[name], count) for name, count in totals.calls.items())
    return sorted(calls, key=lambda call: (-call.seconds, call.name))


def _idle_causes(devices: Sequence[DeviceSummary]) -> list[IdleCause]:
    totals: dict[tuple[idleness.Activity, Function | None], float] = defaultdict(float)
    for device in devices:
        for key, seconds in device.idle.items():
            totals[key] += seconds / len(devices)
    causes = []
    for ((kind, name), function), seconds in totals.items():
        caller, file, line = function[:3] if function else (None, None, None)
        causes.append(IdleCause(kind, name or None, caller, file, line, seconds))
    return sorted(causes, key=lambda cause: -cause.seconds)


def _waits(traces: Sequence[TraceSummary]) -> list[CollectiveWaits]:
    members = []
    for name, trace in zip(trace_names(traces), traces, strict=True):
        # Several traces of one rank, from several cycles of a profiler, are one member.
        owner = name if trace.rank is None else f"rank {trace.rank}"
        members.append(((owner, trace.rank), trace.host_collectives))
        for device in trace.devices:
            full_name = owner if len(trace.devices) == 1 else f"{owner}, {device.name}"
            members.append(((full_name if len(traces) > 1 else device.name, trace.rank), device.collectives))
    return collective_waits(members)


def _notes(
    traces: Sequence[TraceSummary],
    devices: list[DeviceTimes],
    idle: list[IdleCause],
    ranks: list[CollectiveWaits],
) -> Iterator[str]:
    bare = [name for name, trace in zip(trace_names(traces), traces, strict=True) if not trace.devices]
    if bare:
        subject = "The trace has" if len(traces) == 1 else "The traces have"
        yield _NO_DEVICE_EVENTS.format(f"{', '.join(bare[:8])}: there are" if devices else subject)
    if any(trace.is_jax and trace.event_count >= _JAX_EVENT_LIMIT for trace in traces):
        yield (
            "JAX keeps a million events at most, so work may be missing and look like idle time. Trace less."
        )
    if not devices:
        return
    window = mean_split(devices).window_seconds
    queued = sum(cause.seconds for cause in idle if cause.kind == idleness.QUEUED)
    on_host = sum(cause.seconds for cause in idle if cause.kind in idleness.HOST_KINDS)
    if queued > IDLE_SHARE * window:
        yield (
            f"For {duration(queued)} the device was idle though work was queued, so the host is not "
            "to blame. "
            "Streams may have waited for each other, another process may share the device, or the trace "
            "lacks events."
        )
    if not any(trace.has_launches for trace in traces) and on_host > IDLE_SHARE * window:
        yield (
            "The trace has no launch calls, so all idle time is charged to the host, even if work was queued."
        )
    if not any(trace.step_numbers for trace in traces):
        yield "No steps are marked, so idle time before the first kernel and after the last is not counted."
    if on_host > IDLE_SHARE * window:
        if any(trace.has_stacks for trace in traces):
            yield "Recording Python stacks slows the host, so the device is less idle without the profiler."
        else:
            yield (
                "To see your own functions, record Python stacks: with_stack=True, or --stacks for "
                "a live job."
            )
    if (
        len({trace.rank for trace in traces}) > 1
        and not ranks
        and any(d.communication_seconds for d in devices)
    ):
        yield "The ranks' collectives could not be matched. Trace the same steps on each rank."
