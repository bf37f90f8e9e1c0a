"""Ray's job-wide figures: producer throughput and object-store spill. Each needs a remote call."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..._core import clock
from ..._core.guard import Guard
from ..._core.text import well_formed

_CALL_TIMEOUT_SECONDS = 10.0
# A poll makes the cluster work too, so the next one waits this many times as long as the last one took.
_REST_FACTOR = 50
# Ray spills in bursts. Over less time than this, a rate says more about the polling than about the job.
_PEAK_INTERVAL_SECONDS = 10.0
_OPERATORS, _LONGEST_NAME = 5, 150
_GIB_PER_MINUTE = 2**30 / 60


class Spill:
    """Folds readings of the cluster's lifetime counter into this run's figures."""

    def __init__(self) -> None:
        self._last: tuple[float, int] | None = None
        self._seconds = self._bytes = self._peak = 0.0
        self._stretch_seconds = self._stretch_bytes = 0.0

    def add(self, at_seconds: float, spilled_bytes: int) -> dict[str, float]:
        last, self._last = self._last, (at_seconds, spilled_bytes)
        # The sum over nodes falls when one leaves. Nothing is known about that interval.
        if last is not None and spilled_bytes >= last[1]:
            self._seconds += at_seconds - last[0]
            self._bytes += spilled_bytes - last[1]
            if (stretch := self._seconds - self._stretch_seconds) >= _PEAK_INTERVAL_SECONDS:
                self._peak = max(self._peak, (self._bytes - self._stretch_bytes) / stretch)
                self._stretch_seconds, self._stretch_bytes = self._seconds, self._bytes
        if not self._seconds:
            return {}
        average = self._bytes / self._seconds
        unfinished = (self._bytes - self._stretch_bytes) / _PEAK_INTERVAL_SECONDS
        return {
            "data/ray/spilled_bytes": self._bytes,
            "data/ray/spill_avg_gib_per_minute": average / _GIB_PER_MINUTE,
            "data/ray/spill_peak_gib_per_minute": max(self._peak, unfinished, average) / _GIB_PER_MINUTE,
        }


class Poll:
    """Runs a call that may block on a short-lived thread, one at a time, and keeps its last answer."""

    def __init__(self, guard: Guard, what: str, read: Callable[[], dict[str, float]]) -> None:
        self._guard, self._what, self._read = guard, what, read
        self._thread: threading.Thread | None = None
        self._due = 0.0
        self.values: dict[str, float] = {}

    def start(self, at_once: bool) -> None:
        busy = self._thread is not None and self._thread.is_alive()
        if not busy and (at_once or time.monotonic() >= self._due):
            self._thread = threading.Thread(target=self._run, name="telemetry-ray", daemon=True)
            self._thread.start()

    def wait(self, deadline: float) -> None:
        if self._thread is not None:
            self._thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self) -> None:
        began = time.monotonic()
        with self._guard.outside(self._what):
            # Most of Ray's calls would start a new cluster once this one is shut down.
            if "ray" in sys.modules and sys.modules["ray"].is_initialized():
                self.values = {**self.values, **self._read()}
        # A first call also pays for imports and connections.
        rest = _REST_FACTOR * (time.monotonic() - began) if self._due else 0.0
        self._due = time.monotonic() + min(rest, 60.0)


class SpillReader:
    """Reads the cluster's spill counter at each call, and gives this run's spill figures."""

    def __init__(self) -> None:
        self._spill = Spill()

    def __call__(self) -> dict[str, float]:
        from ray._private import internal_api, state

        reply = internal_api.get_memory_info_reply(state.state, timeout_seconds=_CALL_TIMEOUT_SECONDS)
        return self._spill.add(clock.current.now_ns() / 1e9, reply.store_stats.spilled_bytes_total)


def producer_throughput(dataset: Any) -> dict[str, float]:
    """The pipeline's rows a second, and its slowest operators, in the current or latest pass."""
    import ray

    if hasattr(dataset, "get_stats_summary"):
        summary = dataset.get_stats_summary()
    else:
        stats = ray.get(dataset._coord_actor.stats.remote(), timeout=_CALL_TIMEOUT_SECONDS)
        # The last operator only deals blocks out to the ranks, and keeps no statistics of its own.
        summary = stats.to_summary()
        summary = summary.parents[0] if summary.parents else summary
    values = _slowest_operators(summary)
    rows = summary.operators_stats[-1].output_num_rows if summary.operators_stats else None
    if rows and rows.sum and (seconds := summary.get_total_wall_time()) > 0:
        values["data/ray/producer_rows_per_sec"] = rows.sum / seconds
    return values


def _slowest_operators(summary: Any) -> dict[str, float]:
    """The seconds that the busiest operators' tasks took, added up."""
    seconds: Counter[str] = Counter()
    pending = [summary]
    while pending:
        summary = pending.pop()
        pending += summary.parents
        for operator in summary.operators_stats:
            if operator.wall_time is not None and operator.wall_time.sum:
                seconds[well_formed(operator.operator_name)[:_LONGEST_NAME]] += operator.wall_time.sum
    return {
        f"data/ray/operators/{name}/task_seconds": float(time)
        for name, time in seconds.most_common(_OPERATORS)
    }
