"""Tells whether a device's queue was empty at a look, and how often the look itself emptied it.

To ask, we need the GIL, and the job launches nothing from the moment that it gives that up. Our thread wakes
some tens of microseconds later, and a queue of short kernels can drain meanwhile. So a look that finds work
waits as long again and asks once more. The share that drains in this second wait tells that of the first.
"""

from __future__ import annotations

import time

from ..._platform.probes.queues import CudaQueue, JaxQueue
from .frames import LazyAction, call, run_and_drop
from .thread_probe import count_sleeps

# A look wakes when it is due, again to ask for the GIL, and again when it gets it. The job stands still for
# the last and quickest of these, which is about this share of the look's lateness, by the job's own clock.
_STANDING_STILL = 0.2
_TELLING_LATENESS_NS = 400_000  # a later look has waited for something else, such as a core


class CudaProbe:
    """Asks a GPU's queue at each look, and with `asks_twice` again. It is for the sampling thread."""

    def __init__(self, queue: CudaQueue, asks_twice: bool) -> None:
        self.was_empty: bool | None = None  # None once the queue may no longer be asked
        self.drained_soon: bool | None = None  # None if it was not asked again in good time
        self._is_empty, self._asks_twice = queue.is_empty, asks_twice

    def actions(self, due_ns: int) -> tuple[list[LazyAction], list[LazyAction]]:
        """Give what the look at `due_ns` does before and after it reads stacks. The question comes first."""
        return [call(self._ask, due_ns)], []

    def _ask(self, due_ns: int) -> None:
        began = time.perf_counter_ns()
        self.was_empty, self.drained_soon = self._is_empty(), None
        asked = time.perf_counter_ns()
        if self.was_empty is not False or not self._asks_twice or began - due_ns > _TELLING_LATENESS_NS:
            return
        stood_still = _STANDING_STILL * (began - due_ns) + asked - began
        sleeps, again = count_sleeps(), asked + min(stood_still, _TELLING_LATENESS_NS / 2)
        while time.perf_counter_ns() < again:
            pass
        is_empty = self._is_empty()
        if count_sleeps() == sleeps:  # or else the job has had the GIL in between
            self.drained_soon = bool(is_empty)


class JaxProbe:
    """Asks at each look whether JAX's arrays are ready. It is for the sampling thread."""

    drained_soon = None

    def __init__(self, queue: JaxQueue) -> None:
        self._queue = queue
        self._answers: list[bool] = []
        self._arrays_seen: set[frozenset[int]] = set()

    @property
    def was_empty(self) -> bool:
        return self._answers == [True]  # a question that raises leaves no answer

    @property
    def has_seen_work(self) -> bool:
        """Whether arrays have come or gone between looks, as they do in a loop that runs on JAX."""
        return len(self._arrays_seen) > 1

    def actions(self, due_ns: int) -> tuple[list[LazyAction], list[LazyAction]]:
        """Give what a look does before and after it reads stacks.

        The question comes after. It takes so long that the job asks for the GIL back, and would get it in any
        audit hook that the reading of stacks calls.
        """
        self._answers = []
        after = [run_and_drop(self._answers.append, all, self._queue.readiness())]
        if not self.has_seen_work:
            after.append(run_and_drop(self._arrays_seen.add, frozenset, self._queue.identities()))
        return [], after
