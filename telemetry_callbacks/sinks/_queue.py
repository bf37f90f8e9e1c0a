"""One sink's bounded queue, and the loop that empties it and retries failed writes."""

from __future__ import annotations

import copy
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from .._core.guard import Guard, log
from ._base import PartlyDropped, Record, RetryableError, RunInfo, SetupError, Sink
from ._scalars import KINDS

# Sizes count values, at roughly 100 bytes each, because one record may hold thousands.
QUEUE_SIZE = 200_000
BATCH_SIZE = 10_000
_RECORD_SIZE = 10

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 30.0
LONGEST_PAUSE_AT_CLOSE = 2.0
RETRY_SECONDS = 600.0
LOSSLESS_RETRY_SECONDS = 120.0

# Jitter from the global generator would change the user's seeded run.
_jitter = random.SystemRandom()

# Workers that outlived their deadline, by their sink's id: a later fit must not overlap their calls.
_overdue: dict[int, threading.Thread] = {}


def size_of(record: Record) -> int:
    size = _RECORD_SIZE + len(record.values)
    for value in record.values.values():
        if isinstance(value, (str, bytes)):
            size += len(value) // 100
        elif isinstance(value, list):
            size += 5 * len(value)
    return size


def _own_copy(record: Record) -> Record:
    """Copy a record for a user's sink, which may change it while others read theirs."""
    values = copy.deepcopy(record.values) if record.kind == "summary" else dict(record.values)
    return Record(record.kind, record.step, record.time, values, dict(record.labels))


class SinkQueue:
    """Queues one sink's records, writes them on the sink's thread, and retries after an outage.

    A full queue sheds its oldest records, so that the newest figures and the summary survive.
    """

    def __init__(
        self, name: str, sink: Sink, guard: Guard, lossless: bool, on_exit_hook: Callable[[], None]
    ) -> None:
        self.name, self.sink = name, sink
        self.dropped = 0
        self.failed = False
        self._guard, self._lossless, self._on_exit_hook = guard, lossless, on_exit_hook
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Record, int]] = deque()
        self._size = 0
        self._in_flight = 0
        self._opened = False
        self._stopped = False  # nothing more will be written
        self._deadline: float | None = None  # set by close
        self._worker: threading.Thread | None = None
        self._gathering = 0.0  # seconds
        self._woken_for: dict[str, float] = {}  # by kind of record, when that last woke the thread
        self._unannounced: set[str] = set()  # the kinds that wait for the thread to be woken

    def put(self, sized: Iterable[tuple[Record, int]]) -> None:
        shed = 0
        with self._changed:
            for record, size in sized:
                while self._waiting and self._size + size > QUEUE_SIZE:
                    if self._lossless and self._worker is not None:
                        self._changed.notify_all()
                        self._changed.wait()
                    else:
                        self._size -= self._waiting.popleft()[1]
                        shed += 1
                if self._stopped or self._deadline is not None:
                    self.dropped += 1
                else:
                    self._waiting.append((record, size))
                    self._size += size
                    self._unannounced.add(record.kind)
            self.dropped += shed
            self._wake_if_due()
        if shed:
            self._warn_behind("is not keeping up, so its oldest records are being dropped")

    def gather(self, seconds: float) -> None:
        """Let figures wait until `seconds` have passed since the last of their kind were written.

        One large write takes far less from training than many small ones. Call it again and again, since
        nothing else wakes the thread for what has waited long enough.
        """
        with self._changed:
            self._gathering = seconds if self.sink._may_gather_figures() else 0.0
            self._wake_if_due()

    def _wake_if_due(self) -> None:
        now, kinds = time.monotonic(), self._unannounced
        is_due = any(now - self._woken_for.get(kind, -math.inf) >= self._gathering for kind in kinds)
        if is_due or not kinds <= KINDS or self._size >= BATCH_SIZE:
            self._woken_for.update(dict.fromkeys(kinds, now))
            kinds.clear()
            self._changed.notify_all()

    def start(self, run: RunInfo) -> None:
        worker = threading.Thread(target=self._work, args=(run,), name=f"telemetry-{self.name}", daemon=True)
        with self._guard.outside(f"starting the {self.name} sink"):
            worker.start()
            self._worker = worker
            return
        self.failed = True
        self._stop()

    def write_here(self, run: RunInfo) -> None:
        """Do the worker's job on this thread, for what is queued now."""
        if not self._waiting and (self._deadline is None or self._stopped):
            return
        if not self._opened and not self._open(run):
            return
        for _ in range(len(self._waiting)):
            if not self._write_next():
                break
        if self._deadline is not None and not self._waiting:
            self._close()

    def await_opening(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._opened or self._stopped, max(0.0, deadline - time.monotonic())
            )

    def flush(self, deadline: float) -> None:
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: not self._waiting and not self._in_flight, max(0.0, deadline - time.monotonic())
            )

    def begin_close(self, deadline: float) -> None:
        with self._changed:
            self._deadline = deadline
            self._changed.notify_all()

    def finish_close(self, deadline: float) -> None:
        if self._worker is not None:
            self._worker.join(None if deadline == math.inf else max(0.0, deadline - time.monotonic()))
            if self._worker.is_alive():
                _overdue[id(self.sink)] = self._worker
                if not self.failed:
                    self._warn_behind("did not finish in time and was left behind")
        self._stop()

    def _work(self, run: RunInfo) -> None:
        try:
            if (earlier := _overdue.get(id(self.sink))) is not None:
                earlier.join()
            if not self._stopped and self._open(run):
                while self._wait_for_work():
                    if not self._write_next() and self.sink._empty_write_due is not None:
                        self._write_held()
                self._close()
        except BaseException as error:  # such as SystemExit or a cancellation, which the guard lets through
            self.failed = True
            if self._guard.strict and isinstance(error, Exception):
                raise  # our own fault: the sink's have stopped in `_call`
            self._guard.fault(f"the {self.name} sink", error)
        finally:
            self._stop()
            if _overdue.get(id(self.sink)) is threading.current_thread():
                del _overdue[id(self.sink)]

    def _wait_for_work(self) -> bool:
        """Wait until there are records, or the sink's own time has come.

        Give False once it is time to close.
        """
        due = self.sink._empty_write_due
        with self._changed:
            woken = self._changed.wait_for(
                lambda: self._waiting or self._stopped or self._deadline is not None,
                None if due is None else due - time.monotonic(),
            )
            return bool(self._waiting) or not woken

    def _write_held(self) -> None:
        self.sink._empty_write_due = None
        nothing: list[Record] = []  # one list for all tries, by which a sink knows a retry
        lost = self._call("writing to", lambda: self.sink.write(nothing))
        with self._changed:
            self.dropped += 1 if lost is None else lost

    def _open(self, run: RunInfo) -> bool:
        opened = self._call("opening", lambda: self.sink.open(run)) is not None
        with self._changed:
            self._opened = opened
            self._changed.notify_all()
        if not self._opened:
            self.failed = True
            self._stop()
        return self._opened

    def _write_next(self) -> bool:
        batch: list[Record] = []
        with self._changed:
            room = BATCH_SIZE
            while self._waiting and room > 0:
                record, size = self._waiting.popleft()
                batch.append(record)
                room -= size
                self._size -= size
            self._in_flight = len(batch)
            self._changed.notify_all()
        if not batch:
            return False
        if not type(self.sink).__module__.startswith(f"{__package__}."):
            batch = list(map(_own_copy, batch))
        lost = self._call("writing to", lambda: self.sink.write(batch))
        with self._changed:
            # After `_stop` nothing is in flight: the batch has been counted already.
            self.dropped += self._in_flight if lost is None else min(lost, self._in_flight)
            self._in_flight = 0
            self._changed.notify_all()
        return True

    def _close(self) -> None:
        lost = self._call("closing", self.sink.close)
        with self._changed:
            self.dropped += lost or 0
        self._stop()

    def _call(self, doing: str, call: Callable[[], None]) -> int | None:
        """Call a method of the sink, and retry it after each `RetryableError`, with a growing pause.

        Give the number of records that the sink says it lost, or None if the call failed.
        """
        give_up = time.monotonic() + (LOSSLESS_RETRY_SECONDS if self._lossless else RETRY_SECONDS)
        pause = FIRST_PAUSE
        with self._guard.outside(f"{doing} the {self.name} sink"):
            while True:
                try:
                    call()
                    return 0
                except PartlyDropped as error:
                    self._guard.warn(f"{self.name} sink: {error.kind}", error.message)
                    return error.count
                except SetupError as error:
                    self._guard.warn(f"{self.name} sink set-up", str(error))
                    self.failed = True
                    self._stop()
                    break
                except RetryableError as error:
                    log.debug("%s the %s sink will be tried again", doing, self.name, exc_info=error)
                    if self._stopped and doing != "closing":
                        break
                    if time.monotonic() >= give_up or not self._pause(pause * _jitter.uniform(1, 1.25)):
                        if self._lossless:
                            self._stop()  # or every batch of a long journal would wait as long
                        raise
                    pause = min(2 * pause, LONGEST_PAUSE)
                finally:
                    if self.sink._sdk_added_exit_hook:
                        self.sink._sdk_added_exit_hook = False
                        self._on_exit_hook()
        return None

    def _pause(self, seconds: float) -> bool:
        """Wait before a retry. False if there is no time for one."""
        if self.sink._needs_training_thread:
            return False
        began = time.monotonic()
        with self._changed:
            while True:
                end = began + seconds
                if self._deadline is not None and self._deadline != math.inf:
                    end = min(end, began + LONGEST_PAUSE_AT_CLOSE)
                    if max(end, time.monotonic()) >= self._deadline:
                        return False
                if (left := end - time.monotonic()) <= 0:
                    return True
                self._changed.wait(left)

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self.dropped += len(self._waiting) + self._in_flight
            self._waiting.clear()
            self._size = self._in_flight = 0
            self._changed.notify_all()

    def _warn_behind(self, how: str) -> None:
        self._guard.warn(
            f"{self.name} sink behind",
            # The same outage may have hit the journal, so this promises nothing about it.
            f"The {self.name} sink {how}. `telemetry-callbacks sync` can send whatever reached the journal.",
        )
