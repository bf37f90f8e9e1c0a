"""Sorts a trace's events into each device's work, each host thread's calls, and the steps."""

from __future__ import annotations

import functools
import math
import re
import statistics
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from . import SEVERAL_STEPS, UNFINISHED_STEP
from .decoding import EventArguments, TraceEvent, TracePiece
from .frames import frame_to_blame
from .spans import Spans

COMPUTE, MEMSET, COMMUNICATION, HOST_COPY, DEVICE_COPY = range(5)

_WORK_CATEGORIES = frozenset({"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"})
_RUNTIME_CATEGORIES = frozenset({"cuda_runtime", "cuda_driver", "runtime"})
_WITHOUT_ARGUMENTS = frozenset({"python_function", "cpu_op", "user_annotation"})
_COLLECTIVE_KERNEL = re.compile("nccl|rccl|cross_device_reduce", re.IGNORECASE)
_XLA_COLLECTIVE = re.compile("%?(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)")
_XLA_CONTROL_FLOW = re.compile(r"%?(while|conditional|call)\b")
_COPY_KERNELS = ("__amd_rocclr_copyBuffer", "MEMORY_COPY_")
_JAX_COPY = re.compile("Memcpy|Copy(Host|Device)To")
_JAX_RUNTIME_CALL = re.compile("(cu|cuda|hip)[A-Z]")
_TOUCHES_HOST = re.compile("HtoD|DtoH|H2D|D2H|host", re.IGNORECASE)
_STEP = re.compile(r"ProfilerStep#(\d{1,18})")
_SEVERAL_STEPS = re.compile(SEVERAL_STEPS + r"(\d{1,4})")
_LONGEST_MICROSECONDS = 1e19
# A profiler that is left just after `step()` records a last step with nothing in it.
_STUB_STEP_SHARE = 0.05


class Work(NamedTuple):
    """What a device ran. `group` is the process group of a collective, where the trace says."""

    name: str
    kind: int
    group: str = ""


@dataclass
class HostThread:
    """One host thread's operators, annotations, driver calls and Python frames in a trace."""

    operators: Spans[str] = field(default_factory=Spans)
    annotations: Spans[str] = field(default_factory=Spans)
    runtime_calls: Spans[str] = field(default_factory=Spans)
    frames: Spans[str] = field(default_factory=Spans)


@dataclass
class TracedDevice:
    """One device's work in a trace, in order of start.

    For each piece it also holds when its launch returned (or NaN), and on which thread.
    """

    name: str
    model: str | None = None
    work: Spans[Work] = field(default_factory=Spans)
    launched_at: array[float] = field(default_factory=lambda: array("d"))
    launched_by: list[str | None] = field(default_factory=list)


@dataclass
class Trace:
    """A trace's events, sorted into devices, host threads and steps.

    Times count from one of the file's events. `steps` are labelled with their numbers.
    """

    rank: int | None
    devices: list[TracedDevice]
    threads: dict[str, HostThread]
    main_thread: str | None
    steps: Spans[int]
    is_jax: bool
    event_count: int

    def step_numbers(self) -> list[int]:
        """List the numbers of the whole steps, of which a span may hold several."""
        counts = [1] * len(self.steps)
        for start, _, mark in self.threads[self.main_thread].annotations if self.main_thread else ():
            if (found := _SEVERAL_STEPS.fullmatch(mark)) and (
                index := self.steps.index_at(start)
            ) is not None:
                counts[index] = int(found[1])
        spans = zip(self.steps.labels, counts, strict=True)
        return [first + offset for first, count in spans for offset in range(count)]


class _Track(Spans[str]):
    """The spans of one category on one thread. What it is cannot be told until the whole file is read."""

    def __init__(self, category: str | None) -> None:
        super().__init__()
        self.has_arguments = category not in _WITHOUT_ARGUMENTS
        self.correlations: list[int | str | None] = []
        self.groups: dict[int, str] = {}
        self.stack_frames: Spans[str] = Spans()


def build_trace(pieces: Iterable[TracePiece]) -> Trace:
    builder = _TraceBuilder()
    for piece in pieces:
        builder.add(piece)
    return builder.finish()


class _TraceBuilder:
    def __init__(self) -> None:
        self._tracks: dict[tuple[int | str | None, int | str | None, str | None], _Track] = {}
        self._names: dict[str, str] = {}
        self._frame_to_blame = functools.lru_cache(maxsize=4096)(frame_to_blame)
        self._process_names: dict[str, str] = {}
        self._thread_names: dict[tuple[str, str], str] = {}
        self._models: dict[str, str | None] = {}
        self._rank: int | None = None
        self._origin: float | None = None
        self._event_count = 0

    def add(self, piece: TracePiece) -> None:
        if piece.distributed_info is not None:
            self._rank = piece.distributed_info.rank
        self._models.update((str(each.id), each.name or None) for each in piece.device_properties or ())
        tracks, shared_name, origin = self._tracks, self._names.setdefault, self._origin
        for event in piece.trace_events or ():
            if event.ph != "X":
                self._add_other(event)
            elif 0 <= event.dur < _LONGEST_MICROSECONDS and abs(event.ts) < _LONGEST_MICROSECONDS:
                if origin is None:
                    # Near the Unix epoch's microseconds, a float cannot hold the end of a short kernel.
                    origin = self._origin = event.ts
                key = event.pid, event.tid, event.cat
                if (track := tracks.get(key)) is None:
                    track = tracks[key] = _Track(event.cat)
                start = event.ts - origin
                track.starts.append(start)
                track.ends.append(start + event.dur)
                track.labels.append(shared_name(event.name, event.name))
                if track.has_arguments:
                    self._add_arguments(track, event.args)

    def _add_other(self, event: TraceEvent) -> None:
        if event.ph:
            self._event_count += 1
        if event.ph == "M" and event.args is not None and isinstance(event.args.name, str):
            if event.name == "process_name":
                self._process_names[str(event.pid)] = event.args.name
            elif event.name == "thread_name":
                self._thread_names[str(event.pid), str(event.tid)] = event.args.name

    def _add_arguments(self, track: _Track, arguments: EventArguments | None) -> None:
        if arguments is None:
            track.correlations.append(None)
            return
        correlation = arguments.correlation
        track.correlations.append(arguments.correlation_id if correlation is None else correlation)
        if arguments.group is not None:
            track.groups[len(track) - 1] = str(arguments.group)
        if isinstance(arguments.call_stack, str) and (frame := self._frame_to_blame(arguments.call_stack)):
            track.stack_frames.add(track.starts[-1], track.ends[-1], frame)
        if arguments.step_num is not None and re.fullmatch(r"\d{1,18}", str(arguments.step_num)):
            track.labels[-1] = f"ProfilerStep#{arguments.step_num}"

    def finish(self) -> Trace:
        self._event_count += sum(map(len, self._tracks.values()))
        is_jax = any(name.startswith(("/host:", "/device:")) for name in self._process_names.values())
        work: dict[str, list[tuple[_Track, str]]] = defaultdict(list)
        threads: dict[str, HostThread] = defaultdict(HostThread)
        launches: dict[int | str | None, tuple[float, str]] = {}
        while self._tracks:
            (pid, tid, category), track = self._tracks.popitem()
            category, thread = (category or "").lower(), f"{pid}/{tid}"
            process = self._process_names.get(str(pid), "")
            if category in _WORK_CATEGORIES:
                work[f"GPU:{pid}"].append((track, category))
            elif "/device:" in process:
                device, line = (
                    process.partition("/device:")[2],
                    self._thread_names.get((str(pid), str(tid)), ""),
                )
                if line.startswith("Stream #") or (line == "XLA Ops" and device.startswith("TPU")):
                    work[device.partition(" ")[0]].append((track, "stream" if line != "XLA Ops" else "xla"))
            elif (category or is_jax or pid == "CPU functions") and _sort_host_track(
                track, category, threads, thread
            ):
                ends = ((end, thread) for end in track.ends)
                launches.update(zip(track.correlations, ends, strict=True))
        launches.pop(None, None)
        devices = [self._device(name, work.pop(name), launches) for name in sorted(work, key=_natural_order)]
        devices = [device for device in devices if device.work]
        main_thread, steps = _steps(threads)
        if is_jax and steps and devices:
            # JAX only queues a step, so the device may be many steps behind when the last one returns.
            steps.ends[-1] = max(steps.ends[-1], *(max(device.work.ends) for device in devices))
        return Trace(self._rank, devices, dict(threads), main_thread, steps, is_jax, self._event_count)

    def _device(
        self, name: str, tracks: list[tuple[_Track, str]], launches: dict[int | str | None, tuple[float, str]]
    ) -> TracedDevice:
        work: Spans[Work] = Spans()
        correlations: list[int | str | None] = []
        for track, category in tracks:
            known = {label: Work(label, _kind_of_work(label, category)) for label in set(track.labels)}
            first = len(work)
            work.starts.extend(track.starts)
            work.ends.extend(track.ends)
            work.labels.extend(map(known.__getitem__, track.labels))
            for index, group in track.groups.items():
                work.labels[first + index] = work.labels[first + index]._replace(group=group)
            correlations.extend(track.correlations)
        order = work.order()
        if name.startswith("TPU"):
            order = [index for index in order if not _XLA_CONTROL_FLOW.match(work.labels[index].name)]
        device = TracedDevice(name, self._models.get(name.partition(":")[2]), work.picked(order))
        for index in order:
            launched_at, thread = launches.get(correlations[index], (math.nan, None))
            device.launched_at.append(launched_at)
            device.launched_by.append(thread)
        return device


def _natural_order(name: str) -> tuple[int, str]:
    return len(name), name


def _kind_of_work(name: str, category: str) -> int:
    is_stream = category == "stream"
    if "memcpy" in category or name.startswith(_COPY_KERNELS) or (is_stream and _JAX_COPY.match(name)):
        return HOST_COPY if _TOUCHES_HOST.search(name) else DEVICE_COPY
    if "memset" in category or (is_stream and name.startswith("Memset")):
        return MEMSET
    is_collective = _COLLECTIVE_KERNEL.search(name) or (category == "xla" and _XLA_COLLECTIVE.match(name))
    return COMMUNICATION if is_collective else COMPUTE


def _sort_host_track(track: _Track, category: str, threads: dict[str, HostThread], name: str) -> bool:
    """Add a track's spans to its thread, and say whether it may hold launches."""
    if category == "python_function":
        threads[name].frames.extend(track)
    elif category == "cpu_op" and not any(map(_STEP.fullmatch, set(track.labels))):
        threads[name].operators.extend(track)
    elif category == "user_annotation":
        threads[name].annotations.extend(track)
    elif category in _RUNTIME_CATEGORIES:
        threads[name].runtime_calls.extend(track)
        return True
    elif category in ("operator", "cpu_op", ""):
        # Here one category holds every kind of span, and only the names tell them apart.
        thread = threads[name]
        places = {label: _place_by_name(label, thread) for label in set(track.labels)}
        for start, end, label in track:
            places[label].add(start, end, label)
        thread.frames.extend(track.stack_frames)
        return not category
    return False


def _place_by_name(name: str, thread: HostThread) -> Spans[str]:
    if name.startswith("$"):
        return thread.frames
    if "#" in name or name.startswith(("nccl:", "gloo:")):
        return thread.annotations
    return thread.runtime_calls if _JAX_RUNTIME_CALL.match(name) else thread.operators


def _steps(threads: dict[str, HostThread]) -> tuple[str | None, Spans[int]]:
    """The thread that runs the steps, and its whole steps. It takes their marks out of the annotations."""
    marked: dict[str, Spans[int]] = {}
    for name, thread in threads.items():
        numbers = {
            mark: int(found[1]) for mark in set(thread.annotations.labels) if (found := _STEP.fullmatch(mark))
        }
        marked[name] = Spans(
            (start, end, numbers[mark]) for start, end, mark in thread.annotations if mark in numbers
        )
        thread.annotations = Spans(span for span in thread.annotations if span[2] not in numbers)

    def weight(name: str) -> tuple[int, int, int, str]:
        thread = threads[name]
        return len(marked[name]), len(thread.frames), len(thread.operators) + len(thread.runtime_calls), name

    if not threads:
        return None, Spans()
    main_thread = max(threads, key=weight)
    steps: Spans[int] = Spans()
    for start, end, number in marked[main_thread].in_order():
        if end > start and (not steps or end > steps.ends[-1]):
            if steps and (number == steps.labels[-1] + 1 or start < steps.ends[-1]):
                steps.ends[-1] = start  # the time between two steps in a row belongs to the first
            steps.add(start, end, number)
    lengths = [end - start for start, end, _ in steps]
    is_stub = len(steps) > 1 and lengths[-1] < _STUB_STEP_SHARE * min(
        lengths[-2], statistics.median(lengths[:-1])
    )
    if is_stub or UNFINISHED_STEP in threads[main_thread].annotations.labels:
        steps = steps.picked(range(len(steps) - 1))
    return main_thread, steps
