"""One burst of samples, on a thread of its own."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque

from ..._core.categories import EVALUATION
from ..._core.guard import Guard
from ..recording import timeline as tl
from ..recording.owners import CodeLocation, Sample, Span
from .loader_workers import LoaderWorkers
from .sampler import Look, looks
from .stacks import Stacks, current_frames

_LOOKS = 800
_READ_SECONDS = 0.2


class Burst:
    """A longer one looks less often, so each costs the same. `in_workers` is for a wait for input."""

    def __init__(
        self, timeline: tl.Timeline, stacks: Stacks, seconds: float, in_workers: bool, guard: Guard
    ) -> None:
        self.seconds = seconds
        # The lines of those who make batches, with ns.
        self.produced: deque[tuple[CodeLocation, int]] = deque()
        self.ended_ns: int | None = None
        self._timeline, self._stacks = timeline, stacks
        self._in_workers, self._guard = in_workers, guard
        self._stop = threading.Event()
        self._unstarted = [threading.Thread(target=self._run, name="telemetry-burst", daemon=True)]
        self._thread = self._unstarted[0]

    @property
    def has_started(self) -> bool:
        return not self._unstarted

    def start(self) -> None:
        """From any thread, any number of times."""
        with self._guard.outside("Starting a burst"), contextlib.suppress(IndexError):
            self._unstarted.pop().start()

    def stop(self, timeout: float) -> None:
        self._unstarted.clear()
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        interval, workers, due = self.seconds / _LOOKS, None, 0.0
        moments = looks(self._see, self._timeline.native_id, interval, self.seconds, self._stop)
        try:
            with self._guard("Sampling"), contextlib.closing(moments):
                if self._in_workers:
                    workers = LoaderWorkers(interval, self.seconds, self._is_training, self._guard)
                for look in moments:
                    self._keep(look)
                    if workers is not None and time.monotonic() >= due:
                        due = time.monotonic() + _READ_SECONDS
                        self.produced += workers.take()
                if workers is not None:
                    self.produced += workers.take()
        finally:
            if workers is not None:
                workers.close()
            self.ended_ns = self._timeline.now_ns()

    def _is_training(self) -> bool:
        return not any(frame[0] == EVALUATION for frame in self._timeline.stack[:])

    def _see(self) -> tuple[int, Sample, list[CodeLocation]]:
        timeline, stacks = self._timeline, self._stacks
        now, hooks, state = timeline.now_ns(), timeline.hooks[-1:], timeline.stack[-1]
        frames = current_frames()
        del frames[threading.get_ident()]  # it leads back here, and a cycle would keep the job's tensors
        line, may_wait = stacks.of_training(frames.pop(timeline.thread, None))
        # A phase inside a hook, such as a save, is not the hook's time.
        hook = hooks[0][0] if hooks and hooks[0][1] is state else None
        producers = []
        if self._in_workers and may_wait and self._is_training():
            producers = [found for frame in frames.values() if (found := stacks.of_producer(frame))]
        return now, Sample(line, hook, may_wait, 0), producers

    def _keep(self, look: Look) -> None:
        now, (line, hook, may_wait, _), producers = look.seen
        for collector, ns in look.parts:
            self._timeline.spans.append(Span(Sample(line, collector or hook, may_wait, ns), now, now))
        for producer in producers:
            self.produced.append((producer, look.elapsed_ns))
