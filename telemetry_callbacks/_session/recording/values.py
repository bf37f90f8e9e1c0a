"""Reads the values in timeline events into floats, on a thread of its own, since a read can block."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from ..._core.guard import Guard
from ..._platform.probes.scalars import to_floats
from .events import BatchEnd, Valued

_PATIENCE_SECONDS = 5.0
_SLOW_SECONDS = 0.1
_POLL_SECONDS = 0.02
_PLAIN = {float, type(None)}
_LARGEST_WHOLE = 2**63
_FIELDS = ("loss", "samples", "tokens", "flops", "positions")


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is int and abs(value) < _LARGEST_WHOLE)


def _with_hard_values(batches: Sequence[BatchEnd], name: str) -> Sequence[BatchEnd]:
    """Give the batches whose field `name` is not a plain number yet.

    A field mostly holds one type throughout, which one pass in C shows.
    """
    values = list(map(attrgetter(name), batches))
    kinds = set(map(type, values))
    if kinds <= _PLAIN or (kinds == {int} and max(map(abs, values)) < _LARGEST_WHOLE):
        return ()
    pairs = zip(batches, values, strict=True)
    return [batch for batch, value in pairs if type(value) is not float and not _is_plain(value)]


class ValueReader:
    """Reads tensors into floats on a thread of its own.

    The worker waits for a read, but never for long: values that do not come in time are left out.
    """

    def __init__(self, guard: Guard) -> None:
        self.deadline = math.inf  # on `time.monotonic`; any thread may bring it forward
        # For the training thread to clear. Freeing a tensor lets go of the GIL, which is dear to get back.
        self.finished: deque[list[Any]] = deque(maxlen=4)
        self._guard = guard
        self._jobs: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[list[float | None] | None] = queue.SimpleQueue()
        self._busy_since = math.inf
        self._thread = threading.Thread(target=self._run, name="telemetry-values", daemon=True)

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self._busy_since > _SLOW_SECONDS and self._results.empty()

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self.finished.clear()
        self._jobs.put(None)
        self._thread.join(0 if self.is_slow else _SLOW_SECONDS)

    def read_in_place(
        self, batches: Sequence[BatchEnd], others: Sequence[Valued], *, exist: bool = True
    ) -> None:
        """Replace each value in these events with a float, or None if it is no number.

        All of them take one trip to the thread.

        Tensors that do not `exist` yet, or that their device will not give up, are left out.
        """
        others = [event for event in others if set(map(type, event.values.values())) != {float}]
        fields = [(b, name) for name in _FIELDS for b in _with_hard_values(batches, name)]
        raw = [getattr(batch, name) for batch, name in fields]
        raw += [value for event in others for value in event.values.values()]
        hard = [*range(len(fields)), *(i for i in range(len(fields), len(raw)) if not _is_plain(raw[i]))]
        wanted = [raw[index] for index in hard]
        numbers = self._read(wanted) if hard and exist else None
        if hard:
            self.finished.append(wanted)
        unread = set()
        for index, number in zip(hard, numbers or [None] * len(hard), strict=True):
            if number is None and (numbers is None or getattr(raw[index], "is_cuda", False)):
                unread.add(index)
            raw[index] = number
        read = iter(raw)
        for (batch, name), number in zip(fields, read, strict=False):
            setattr(batch, name, number)
        numbered = enumerate(read, len(fields))
        for event in others:
            event.values = {
                name: None if value is None else float(value)
                for name, (index, value) in zip(event.values, numbered, strict=False)
                if index not in unread
            }

    def _read(self, values: list[Any]) -> list[float | None] | None:
        if not self._results.empty():
            self._results.get()  # it came too late
            self._busy_since = math.inf
        if self._busy_since == math.inf:
            began = self._busy_since = time.monotonic()
            self._jobs.put(values)
            while True:
                try:
                    numbers = self._results.get(timeout=_POLL_SECONDS)
                    self._busy_since = math.inf
                    return numbers
                except queue.Empty:
                    if time.monotonic() > min(
                        began + _PATIENCE_SECONDS, max(self.deadline, began + 2 * _SLOW_SECONDS)
                    ):
                        break
        self._guard.note("Some tensors took too long to read, so their losses, counts or metrics are absent.")
        return None

    def _run(self) -> None:
        while (values := self._jobs.get()) is not None:
            numbers = None
            try:
                with self._guard("Reading values"):
                    numbers = to_floats([value() if callable(value) else value for value in values])
            finally:
                del values  # so that no tensor is kept until the next read
                self._results.put(numbers)
