"""A burst that finds the lines behind a cost that is known already: input, a save, or a slowdown."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterable

from ..._core.categories import EVALUATION
from ..._core.guard import Guard
from ..recording import timeline as tl
from ..recording.owners import CodeLocation, Sample, Span
from .loader_workers import LoaderWorkers
from .sampler import Look
from .scheduler import Burst, Moment
from .stacks import Stacks, is_in_collective

_LOOKS = 800
_READ_SECONDS = 0.2


class CauseBurst(Burst):
    """Samples stacks for `seconds`. The number of looks is fixed, which bounds the cost.

    With `in_workers` it also samples the threads and processes that make batches.
    """

    def __init__(
        self, timeline: tl.Timeline, stacks: Stacks, seconds: float, in_workers: bool, guard: Guard
    ) -> None:
        super().__init__(seconds / _LOOKS)
        self.seconds = self._seconds_left = seconds
        self.produced: deque[tuple[CodeLocation, int]] = deque()  # the batch makers' lines, with ns
        self._timeline, self._stacks = timeline, stacks
        self._in_workers, self._guard = in_workers, guard
        self._workers: LoaderWorkers | None = None
        self._threads: list[int] = []
        self._read_at = 0.0

    def open(self, resources: contextlib.ExitStack) -> None:
        if self._in_workers:
            self._workers = LoaderWorkers(self.interval, self._seconds_left, self._is_training, self._guard)
            resources.callback(self._workers.close)
            resources.callback(self._read_workers)

    def other_threads(self) -> Iterable[int]:
        return self._threads if self._in_workers else ()

    def keep(self, look: Look) -> None:
        moment: Moment = look.seen
        stacks, training = self._stacks, self._timeline.thread
        stack = moment.stacks.get(training, [])
        line, may_wait = stacks.of_training(stack)
        if line is not None and line.kind == "library" and is_in_collective(stack):
            line, may_wait = None, False  # as where rank zero reads for all: its own line is the cause
        for collector, ns in look.parts:
            sample = Sample(line, collector or moment.hook, may_wait, ns)
            self._timeline.spans.append(Span(sample, moment.now_ns, moment.now_ns))
        if self._in_workers and may_wait and self._is_training():
            for thread, stack in moment.stacks.items():
                if thread != training and (producer := stacks.of_producer(stack)):
                    self.produced.append((producer, look.elapsed_ns))
        if time.monotonic() >= self._read_at:
            self._read_workers()
        self._threads = moment.threads
        self._seconds_left -= look.elapsed_ns / 1e9
        self.is_over |= self._seconds_left <= 0

    def _read_workers(self) -> None:
        self._read_at = time.monotonic() + _READ_SECONDS
        if self._workers is not None:
            self.produced += self._workers.take()

    def _is_training(self) -> bool:
        return not any(frame[0] == EVALUATION for frame in self._timeline.stack[:])
