"""Tells whether a device's queue was empty at a look, and how often the look itself emptied it.

To ask, we need the GIL, and the job launches nothing from the moment that it gives that up. Our thread wakes
some tens of microseconds later, and a queue of short kernels can drain meanwhile. So a look that finds work
waits as long again and asks once more. The share that drains in this second wait tells that of the first.

A look asks only after it has read the stacks. A question takes so long that the job asks for the GIL back,
and it would get that in any audit hook that the reading of stacks calls, and run on to its next launch.
"""

from __future__ import annotations

import time
from itertools import chain, compress, cycle, islice, repeat, starmap, takewhile
from operator import not_, sub

from ..._platform.probes.queues import CudaQueue, JaxQueue
from .frames import LazyAction, call, keep, run_and_drop

# A look wakes when it is due, again to ask for the GIL, and again when it gets it. The job stands still for
# the last and quickest of these, which is about this share of the look's lateness, by the job's own clock.
_STANDING_STILL = 0.2
_TELLING_LATENESS_NS = 400_000  # a later look has waited for something else, such as a core
_RECENT_LOOKS = 4


class CudaProbe:
    """Asks a GPU's queue at each look, and with `asks_twice` again. It is for the sampling thread.

    The questions run no Python, so that the job cannot launch more before it is asked about.
    """

    def __init__(self, queue: CudaQueue, asks_twice: bool) -> None:
        self._queue, self.asks_twice = queue, asks_twice
        self._answers: list[bool] = []  # a question that raises leaves none
        self._times: list[int] = []  # when the look was due, when it began, and when it had an answer
        self._stands_still_ns = 0.0  # the recent mean

    @property
    def was_empty(self) -> bool | None:
        """None once the queue may no longer be asked."""
        return self._answers[0] if self._answers and self._queue.may_ask else None

    @property
    def drained_soon(self) -> bool | None:
        """None if the queue was not asked again, or the look was too late to tell."""
        return self._answers[1] if len(self._answers) == 2 and self._was_prompt() else None

    def actions(self, due_ns: int) -> tuple[list[LazyAction], list[LazyAction]]:
        """Give what the look at `due_ns` does before and after it reads stacks."""
        if len(self._times) == 3 and self._was_prompt():
            due, began, asked = self._times
            latest = min(_STANDING_STILL * (began - due) + asked - began, _TELLING_LATENESS_NS / 2)
            self._stands_still_ns += (latest - self._stands_still_ns) / _RECENT_LOOKS
        self._answers, self._times = [], [due_ns]
        after = [self._ask(), self._note_time()]
        if self.asks_twice:
            now = starmap(time.perf_counter_ns, repeat(()))
            waited = map(sub, now, cycle(islice(self._times, 2, 3)))
            again = chain(takewhile(self._stands_still_ns.__gt__, waited), self._ask())
            after.append(chain.from_iterable(compress([again], map(not_, self._answers))))
        return [self._note_time()], after

    def _was_prompt(self) -> bool:
        return self._times[1] - self._times[0] <= _TELLING_LATENESS_NS

    def _note_time(self) -> LazyAction:
        return keep(self._times, time.perf_counter_ns)

    def _ask(self) -> LazyAction:
        lock, question = self._queue.asking, keep(self._answers, all, self._queue.emptiness())
        return chain(call(lock.acquire), question, call(lock.release))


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
        """Give what a look does before and after it reads stacks."""
        self._answers = []
        after = [run_and_drop(self._answers.append, all, self._queue.readiness())]
        if not self.has_seen_work:
            after.append(run_and_drop(self._arrays_seen.add, frozenset, self._queue.identities()))
        return [], after
