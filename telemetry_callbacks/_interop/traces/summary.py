"""Adds up one trace: each device's time, the causes of its idleness, and the costliest calls."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from ..._core.text import printable
from .decoding import NotATraceError, read_pieces
from .frames import Function
from .idle import OPERATOR, Activity, HostActivity
from .spans import Spans, TraceWindow, innermost, union
from .step_picture import StepPicture, picture_of_a_step
from .trace import COMMUNICATION, DEVICE_COPY, HOST_COPY, MEMSET, Trace, TracedDevice, Work, build_trace

# The step, the process group and the name. Each rank's n-th collective under one key is the same one.
CollectiveKey = tuple[int | None, str, str]


class TimeSplit(msgspec.Struct, frozen=True):
    """A device's time in a window, split into compute, communication, copies and idleness.

    Each instant of the window goes to the first of these that is active: compute, communication, copies.

    `host_copy_seconds` is the part of `copy_seconds` that moved data to or from the host.
    """

    window_seconds: float
    compute_seconds: float
    communication_seconds: float
    copy_seconds: float
    idle_seconds: float
    host_copy_seconds: float


@dataclass
class CallTotals:
    """The seconds and the number of calls of each kernel, copy or operator, by name."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: Counter[str] = field(default_factory=Counter)

    def add(self, other: CallTotals) -> None:
        self.calls.update(other.calls)
        for name, seconds in other.seconds.items():
            self.seconds[name] += seconds


@dataclass
class DeviceSummary:
    """How one device's time in a trace went, and why it was idle.

    `idle` covers `steps`, or `whole` in a trace without steps.

    `steps_work` runs from the first to the last piece of work that the steps launched.
    """

    name: str
    model: str | None
    whole: TimeSplit
    steps: TimeSplit | None
    steps_work: TimeSplit | None
    idle: dict[tuple[Activity, Function | None], float]
    collectives: dict[CollectiveKey, list[float]]
    picture: StepPicture | None


@dataclass
class TraceSummary:
    """The sums of one trace file: its steps, its devices and its costliest calls."""

    location: str
    rank: int | None
    is_jax: bool
    event_count: int
    step_numbers: list[int]
    step_seconds: float
    has_stacks: bool
    has_launches: bool
    operator_seconds: float = 0.0  # of the main thread in the steps, without its waits for input
    devices: list[DeviceSummary] = field(default_factory=list)
    kernels: CallTotals = field(default_factory=CallTotals)
    copies: CallTotals = field(default_factory=CallTotals)
    operators: CallTotals = field(default_factory=CallTotals)
    host_collectives: dict[CollectiveKey, list[float]] = field(default_factory=dict)
    host_picture: StepPicture | None = None


def summarize_trace(
    location: str, progress: Callable[[int], None] | None = None, *, with_pictures: bool = False
) -> TraceSummary:
    trace = build_trace(read_pieces(location, progress))
    if not trace.event_count:
        raise NotATraceError(printable(f"{location}: it is JSON, but holds no events of a Chrome trace"))
    threads = trace.threads.values()
    step_windows = [(start, end) for start, end, _ in union(trace.steps)]
    summary = TraceSummary(
        location=location,
        rank=trace.rank,
        is_jax=trace.is_jax,
        event_count=trace.event_count,
        step_numbers=trace.step_numbers(),
        step_seconds=sum(end - start for start, end in step_windows) / 1e6,
        has_stacks=any(thread.frames for thread in threads),
        has_launches=any(thread.runtime_calls for thread in threads),
    )
    for thread in threads:
        summary.operators.add(_operator_totals(thread.operators.in_order()))
    host = HostActivity(trace, _extent(trace))
    for device in trace.devices:
        summary.devices.append(_summarize_device(trace, device, host, step_windows, with_pictures))
        _add_work(device, summary)
    if not trace.devices:
        calls = host.main.calls if host.main else ()
        operators = Spans(span for span in calls if span[2].kind == OPERATOR)
        summary.operator_seconds = operators.time_within(step_windows) / 1e6
        summary.host_collectives = _host_collectives(trace)
        summary.host_picture = picture_of_a_step(trace, None, host) if with_pictures else None
    return summary


def _extent(trace: Trace) -> TraceWindow:
    """Give the window from the first step to the last, or else from the devices' first work to their last."""
    spans = [trace.steps] if trace.steps else [device.work for device in trace.devices]
    return min((each.starts[0] for each in spans), default=0.0), max(
        (max(each.ends) for each in spans), default=0.0
    )


def _operator_totals(operators: Spans[str]) -> CallTotals:
    """Add up each operator's own time and calls. One that hands on to its own overload is called once."""
    totals = CallTotals(calls=Counter(operators.labels))
    for (_, outer_end, outer), (start, end, name) in itertools.pairwise(operators):
        if name == outer and start < outer_end and end <= outer_end:
            totals.calls[name] -= 1
    seconds = totals.seconds
    for start, end, name in innermost(operators):
        seconds[name] += (end - start) / 1e6
    return totals


def _add_work(device: TracedDevice, summary: TraceSummary) -> None:
    times: dict[Work, float] = defaultdict(float)
    for start, end, work in device.work:
        times[work] += end - start
    for work, calls in Counter(device.work.labels).items():
        if work.kind != MEMSET:
            totals = summary.copies if work.kind in (HOST_COPY, DEVICE_COPY) else summary.kernels
            totals.seconds[work.name] += times[work] / 1e6
            totals.calls[work.name] += calls


def _summarize_device(
    trace: Trace,
    device: TracedDevice,
    host: HostActivity,
    step_windows: list[TraceWindow],
    with_picture: bool,
) -> DeviceSummary:
    work = device.work
    whole = [(work.starts[0], max(work.ends))]
    split = _splitter(device)
    idle: dict[tuple[Activity, Function | None], float] = defaultdict(float)
    for start, end, activity, function in host.idle_spans(device, step_windows or whole):
        idle[activity, function] += (end - start) / 1e6
    collectives: dict[CollectiveKey, list[float]] = defaultdict(list)
    for (start, end, each), launched_at in zip(work, device.launched_at, strict=True):
        if each.kind == COMMUNICATION:
            step = _step_at(trace, start if math.isnan(launched_at) else launched_at)
            collectives[step, each.group, each.name].append((end - start) / 1e6)
    return DeviceSummary(
        name=device.name,
        model=device.model,
        whole=split(whole),
        steps=split(step_windows) if step_windows else None,
        steps_work=split([(_first_work_of_steps(trace, device), whole[0][1])]) if step_windows else None,
        idle=dict(idle),
        collectives=dict(collectives),
        picture=picture_of_a_step(trace, device, host) if with_picture else None,
    )


def _splitter(device: TracedDevice) -> Callable[[Sequence[TraceWindow]], TimeSplit]:
    """Give a function that splits a device's time in some windows by kind of work.

    What a kind of work leaves exposed is what it adds to the time that the kinds before it cover.
    """
    kinds = [work.kind for work in device.work.labels]
    present = set(kinds)
    covered = [union(device.work.where(map(MEMSET.__ge__, kinds)))]
    for kind in (COMMUNICATION, HOST_COPY, DEVICE_COPY):
        is_new = kind in present
        covered.append(union(device.work.where(map(kind.__ge__, kinds))) if is_new else covered[-1])

    def split(windows: Sequence[TraceWindow]) -> TimeSplit:
        times = (each.time_within(windows) / 1e6 for each in covered)
        compute, with_communication, with_host_copies, busy = itertools.accumulate(times, max)
        window = max(busy, sum(end - start for start, end in windows) / 1e6)
        return TimeSplit(
            window_seconds=window,
            compute_seconds=compute,
            communication_seconds=with_communication - compute,
            copy_seconds=busy - with_communication,
            idle_seconds=window - busy,
            host_copy_seconds=with_host_copies - with_communication,
        )

    return split


def _first_work_of_steps(trace: Trace, device: TracedDevice) -> float:
    for start, launched_at in zip(device.work.starts, device.launched_at, strict=True):
        if launched_at >= trace.steps.starts[0]:
            return start
    return min(trace.steps.starts[0], max(device.work.ends))


def _step_at(trace: Trace, time: float) -> int | None:
    index = trace.steps.index_at(time)
    return None if index is None else trace.steps.labels[index]


def _host_collectives(trace: Trace) -> dict[CollectiveKey, list[float]]:
    """Give the durations of Gloo's collectives, by step and name.

    Gloo's collectives run on host threads, and last until the slowest rank has joined.
    """
    spans = (span for thread in trace.threads.values() for span in thread.annotations)
    collectives: dict[CollectiveKey, list[float]] = defaultdict(list)
    for start, end, name in sorted(span for span in spans if span[2].startswith("gloo:")):
        collectives[_step_at(trace, start), "", name].append((end - start) / 1e6)
    return dict(collectives)
