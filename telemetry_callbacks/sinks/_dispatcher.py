"""Hands records to sinks. Each has its own queue and worker, so none delays training or another sink."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from .._core.guard import Guard
from ._base import Record, RunInfo, Sink
from ._details import ENDING, PAGE, TIMELINE, TOTALS
from ._queue import SinkQueue, size_of
from ._registry import name_of

_PRIVATE_KINDS = frozenset({TIMELINE, TOTALS, ENDING, PAGE})
_FLUSH_AT_EXIT_SECONDS = 10.0
_OPENING_SECONDS = 10.0


class Dispatcher:
    """Hands one attempt's records to each sink's queue. In a forked child every call does nothing.

    With `lossless`, `publish` waits for room instead of dropping. If the process exits before `close`,
    `on_exit` runs ahead of any exit hook by which a sink's SDK would shut itself down.
    """

    def __init__(
        self,
        sinks: Sequence[Sink],
        guard: Guard,
        *,
        lossless: bool = False,
        on_exit: Callable[[], None] | None = None,
    ) -> None:
        self.details: frozenset[str] = frozenset().union(*(sink._private_kinds_wanted for sink in sinks))
        self._private = _PRIVATE_KINDS | self.details
        self._queues: list[SinkQueue] = []
        seen: Counter[str] = Counter()
        for sink in sinks:
            name = name_of(sink)
            seen[name] += 1
            unique = name if seen[name] == 1 else f"{name}#{seen[name]}"
            self._queues.append(SinkQueue(unique, sink, guard, lossless, self._precede_exit_hooks))
        self._inline = [queue for queue in self._queues if queue.sink._needs_training_thread]
        self._threaded = [queue for queue in self._queues if not queue.sink._needs_training_thread]
        self._on_exit = on_exit
        self._pid = os.getpid()
        self._run: RunInfo | None = None
        self._training_thread: int | None = None
        self._closed = False
        self._opening_watch: threading.Thread | None = None
        # A short script may begin to exit while sinks are still opening. Python then refuses to import these
        # two, which the vendors' packages need.
        if self._threaded:
            with contextlib.suppress(RuntimeError):
                importlib.import_module("concurrent.futures.thread")
                importlib.import_module("concurrent.futures.process")

    def start(self, run: RunInfo) -> None:
        if os.getpid() != self._pid or self._run is not None or self._closed:
            return
        self._run = run
        if not self._threaded:
            return
        for queue in self._threaded:
            queue.start(run)
        # From 3.12 Python starts no thread once only daemons are left, and opening a sink may start some.
        with contextlib.suppress(RuntimeError):
            watch = threading.Thread(target=self._await_opening, name="telemetry-opening", daemon=False)
            watch.start()
            self._opening_watch = watch

    def publish(self, records: Sequence[Record]) -> None:
        if os.getpid() != self._pid or not self._queues:
            return
        sized = [(record, size_of(record)) for record in records]
        for queue in self._queues:
            hidden = self._private - queue.sink._private_kinds_wanted
            only = queue.sink._only_kinds_wanted
            shown = [pair for pair in sized if pair[0].kind not in hidden]
            if wanted := shown if only is None else [pair for pair in shown if pair[0].kind in only]:
                queue.put(wanted)

    def gather(self, seconds: float) -> None:
        """Have the sinks that allow it write figures at most every `seconds`. Call it at every tick."""
        for queue in self._threaded:
            queue.gather(seconds)

    def write_inline(self) -> None:
        """Write, on this thread, to the sinks that only the training thread may use. Works after `close`."""
        for queue in self._threaded:
            queue.sink._look_around()
        if not self._inline or os.getpid() != self._pid:
            return
        self._training_thread = threading.get_ident()
        if self._run is not None:
            for queue in self._inline:
                queue.write_here(self._run)

    def flush(self, timeout: float, kind: type[Sink] = Sink) -> None:
        """Wait until the sinks of that class have been given all that is queued for them."""
        deadline = time.monotonic() + timeout
        for queue in self._threaded:
            if isinstance(queue.sink, kind):
                queue.flush(deadline)

    def dropped(self) -> dict[str, int]:
        """Records lost so far, for the sinks that lost any."""
        return {queue.name: queue.dropped for queue in self._queues if queue.dropped}

    def failed(self) -> list[str]:
        return [queue.name for queue in self._queues if queue.failed]

    def close(self, timeout: float | None) -> None:
        """Close all sinks, within `timeout` seconds together. What is undelivered then counts as dropped."""
        if os.getpid() != self._pid or self._closed:
            return
        self._closed = True
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        for queue in self._queues:
            queue.begin_close(deadline)
        if threading.get_ident() == self._training_thread:
            self.write_inline()
        for queue in self._threaded:
            queue.finish_close(deadline)
        if self._opening_watch is not None:
            self._opening_watch.join()  # at once, since every queue has stopped
        atexit.unregister(self._at_exit)

    def _await_opening(self) -> None:
        deadline = time.monotonic() + _OPENING_SECONDS
        for queue in self._threaded:
            queue.await_opening(deadline)

    def _precede_exit_hooks(self) -> None:
        # Exit hooks run newest first.
        if not self._closed:
            atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or self._closed:
            return
        if self._on_exit is not None:
            self._on_exit()
            return
        self.flush(_FLUSH_AT_EXIT_SECONDS)
