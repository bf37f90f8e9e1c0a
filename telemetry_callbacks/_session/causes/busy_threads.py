"""Tells whether the job has Python threads at work beside the one that trains.

The short switch interval of a burst makes such a job's steps quicker, since they get the GIL back sooner.
The return to its usual pace would then look like a slowdown.
"""

from __future__ import annotations

import contextlib
import threading
import time

from .thread_probe import clock_of

_BUSY_SHARE = 0.1
_SHORTEST_WATCH_NS = 20_000_000  # a few turns with the GIL; in less, a busy thread may have had none
_HARMLESS = ("telemetry-", "Dummy-", "_pin_memory_loop")  # ours, autograd's, and one that only copies


class BusyThreads:
    """Follows the processor time of the job's other threads, which only Linux tells."""

    def __init__(self) -> None:
        self._read_at_ns = time.monotonic_ns()
        self._worked_ns = _worked_ns()

    @property
    def can_tell(self) -> bool:
        """Whether the threads have been followed for long enough."""
        return time.monotonic_ns() - self._read_at_ns >= _SHORTEST_WATCH_NS

    def were_at_work(self, training_thread: int) -> bool:
        """Whether they have used a tenth of a core since the last call. The argument is a native id."""
        now, worked = time.monotonic_ns(), _worked_ns()
        used = sum(
            ns - self._worked_ns.get(each, 0) for each, ns in worked.items() if each != training_thread
        )
        elapsed, self._read_at_ns, self._worked_ns = now - self._read_at_ns, now, worked
        return used > _BUSY_SHARE * elapsed


def _worked_ns() -> dict[int, int]:
    worked = {}
    for thread in threading.enumerate():
        if any(name in thread.name for name in _HARMLESS) or thread.native_id is None:
            continue
        if (clock := clock_of(thread.native_id)) is not None:
            with contextlib.suppress(OSError):  # it has just ended
                worked[thread.native_id] = time.clock_gettime_ns(clock)
    return worked
