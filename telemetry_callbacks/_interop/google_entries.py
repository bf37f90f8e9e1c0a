"""Sorts goodput entries, given as JSON in any order, into each job's steps and events."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any

import msgspec

from .._core import categories as c
from .._core import records as r
from .google_names import event_category

# Stands for Google's own `data_loading` pair, which unlike the category may overlap compute.
LOAD = "load"

_LATEST_TIME = 1e11
_LAST_STEP = 2**53
_MAX_NAMES = 1000
_PAIRS = {
    "tpu_init": c.DEVICE_INIT,
    "training_prep": c.TRAINING_PREPARATION,
    "data_loading": LOAD,
    "elastic_wait": c.CUSTOM_PREFIX + "elastic_wait",
    "elastic_reinit": c.CUSTOM_PREFIX + "elastic_reinit",
}
_EDGES = {
    f"{name}_{edge}_time": (edge == "start", category)
    for name, category in _PAIRS.items()
    for edge in ("start", "end")
}
_CHECKPOINTS = {
    "save": (c.CHECKPOINT_SAVE, "checkpoint_manager_blocking"),
    "restore": (c.CHECKPOINT_RESTORE, "checkpoint_manager"),
    "emergency_restore": (c.CHECKPOINT_RESTORE, "checkpoint_manager"),
}
_ENDINGS: dict[str, r.Ending] = {"failed": "failed", "preempted": "preempted", "interrupted": "interrupted"}


class _Frequent(msgspec.Struct, gc=False):
    """The fields of the entries that come every step. The rest are read from their dicts."""

    job_name: str = ""
    step_count: float | None = None  # gRPC makes every number a double
    step_start_time: float | None = None
    custom_badput_event_type: str = "unknown"
    custom_badput_event_start_time: float | None = None
    custom_badput_event_end_time: float | None = None
    payload: _Frequent | None = msgspec.field(default=None, name="jsonPayload")


@dataclass
class JobEntries:
    """One job's entries, unsorted and with any repeats. Times are whole Unix microseconds."""

    step_times: array[int] = field(default_factory=lambda: array("q"))
    step_counts: array[int] = field(default_factory=lambda: array("q"))
    starts: set[int] = field(default_factory=set)
    ends: dict[int, r.Ending] = field(default_factory=dict)
    # By category: the times at which it opened, and those at which it closed.
    edges: dict[str, tuple[array[int], array[int]]] = field(default_factory=dict)
    checkpoints: set[tuple[int, int, str]] = field(default_factory=set)

    def add_edge(self, category: str, opens: bool, time: int) -> None:
        if category not in self.edges and len(self.edges) >= _MAX_NAMES:
            category = c.CUSTOM_PREFIX + "further names"
        if category not in self.edges:
            self.edges[category] = array("q"), array("q")
        self.edges[category][not opens].append(time)

    def latest(self) -> int:
        """The time of its last entry, or -1 if it has none."""
        groups = [self.step_times, self.starts, self.ends, [end for _, end, _ in self.checkpoints]]
        groups += [times for pair in self.edges.values() for times in pair]
        return max(max(times, default=-1) for times in groups)


class EntrySorter:
    """Sorts goodput entries by job as they come, and counts the unreadable ones."""

    def __init__(self) -> None:
        self.jobs: dict[str, JobEntries] = {}
        self.unreadable = 0
        self._categories: dict[str, str] = {}

    def add(self, fields: Any) -> None:
        """Take an entry or its payload, if it is about goodput. None is a damaged one."""
        try:
            entry = msgspec.convert(fields, _Frequent, strict=False)
            entry = entry.payload or entry
            job = self.jobs.get(entry.job_name) or self.jobs.setdefault(entry.job_name, JobEntries())
            if entry.step_start_time is not None:
                time, step = _micros(entry.step_start_time), entry.step_count
                if step is None or not 0 <= step < _LAST_STEP:
                    raise ValueError("not a step number")
                job.step_times.append(time)
                job.step_counts.append(int(step))
            elif (start := entry.custom_badput_event_start_time) is not None:
                job.add_edge(self._category(entry.custom_badput_event_type), True, _micros(start))
            elif (end := entry.custom_badput_event_end_time) is not None:
                job.add_edge(self._category(entry.custom_badput_event_type), False, _micros(end))
            else:
                if isinstance(page := fields.get("entries"), list):  # a saved answer of the API
                    for each in page:
                        self.add(each)
                _add_rare(job, fields.get("jsonPayload") or fields)
        except (msgspec.DecodeError, ValueError, TypeError, OverflowError):
            self.unreadable += 1

    def _category(self, name: str) -> str:
        if (category := self._categories.get(name)) is None:
            category = event_category(name[:256])
            if len(self._categories) < _MAX_NAMES:
                self._categories[name] = category
        return category


def _add_rare(job: JobEntries, payload: dict[str, Any]) -> None:
    for key in payload.keys() & _EDGES.keys():
        opens, category = _EDGES[key]
        job.add_edge(category, opens, _micros(float(payload[key])))
    if "job_start_time" in payload:
        job.starts.add(_micros(float(payload["job_start_time"])))
    elif "job_end_time" in payload:
        job.ends[_micros(float(payload["job_end_time"]))] = "completed"
    elif "attempt_end_time" in payload:
        status = _ENDINGS.get(payload.get("attempt_status", ""), "failed")
        job.ends[_micros(float(payload["attempt_end_time"]))] = status
    elif checkpoint := _CHECKPOINTS.get(payload.get("event_type", "")):
        category, prefix = checkpoint
        start, seconds = payload.get(f"{prefix}_start_time"), payload.get(f"{prefix}_duration_secs")
        # Orbax also logs the checkpointer's own statistics, which have neither.
        if start is not None and seconds is not None and float(seconds) > 0:
            job.checkpoints.add((_micros(float(start)), _micros(float(start) + float(seconds)), category))


def _micros(seconds: float) -> int:
    if not 0 <= seconds < _LATEST_TIME:
        raise ValueError("not a Unix time")
    return round(seconds * 1e6)
