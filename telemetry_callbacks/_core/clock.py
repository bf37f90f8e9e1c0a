"""The one source of time. Tests replace `current` with a scripted clock."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Protocol


class Clock:
    """Reads the time. Durations come from `now_ns`. `wall` only places an attempt in the calendar."""

    now_ns: Callable[[], int] = staticmethod(time.perf_counter_ns)

    def wall(self) -> float:
        return time.time()

    def process_age(self) -> float:
        """Seconds since this process started."""
        try:
            with open("/proc/self/stat", "rb") as stat:
                ticks = int(stat.read().rpartition(b")")[2].split()[19])
            return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))
        except (OSError, AttributeError, ValueError, IndexError):
            # Second choice: on Linux psutil counts from a boot time in whole seconds.
            import psutil

            return max(0.0, time.time() - psutil.Process().create_time())

    def processor_ns(self, native_id: int) -> tuple[int, int]:
        """Give how long a thread of this process has run, and how long it has waited for a free processor.

        Both are 0 outside Linux.
        """
        try:
            with open(f"/proc/self/task/{native_id}/schedstat", "rb") as statistics:
                running, waiting = statistics.read().split()[:2]
            return int(running), int(waiting)
        except (OSError, ValueError):
            return 0, 0


class Marker(Protocol):
    """A point in a device's queue of work."""

    def reached_ns(self) -> int | None:
        """When the device got here, on the `now_ns` scale, or None if it has not yet. Never blocks."""

    def wait(self) -> None:
        """Block until the device gets here."""


class DeviceClock(Protocol):
    """Stamps an asynchronous device's progress without waiting for it."""

    def mark(self) -> Marker | None:
        """Mark the end of the work queued so far, or give None where that cannot be done now."""

    def synchronize(self) -> None:
        """Block until the device is idle."""


current = Clock()
