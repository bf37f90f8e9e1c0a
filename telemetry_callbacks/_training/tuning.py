"""Books a search for a setting, such as the learning rate, as one stretch of preparation."""

from __future__ import annotations

import threading

from .._core.categories import TRAINING_PREPARATION, TUNING
from .._core.guard import Guard, guarded
from .._session.recording.events import Occurrence
from .._session.recording.timeline import Frame, Timeline


class Tuning:
    """Books a search for a setting as preparation.

    While a search `is_on`, its trial batches, saves and restores are none of the job's own.
    """

    def __init__(self, timeline: Timeline, guard: Guard) -> None:
        self.is_on = False
        self.total_ns = 0
        self._timeline, self._guard = timeline, guard
        self._frame: Frame = []
        self._began_ns = 0

    @guarded
    def start(self) -> None:
        if not self.is_on and threading.get_ident() == self._timeline.thread:
            self.is_on, self._began_ns = True, self._timeline.now_ns()
            self._frame = self._timeline.enter(TRAINING_PREPARATION)

    @guarded
    def stop(self, what: str) -> None:
        """End a search, and report its time. `what` names the search, as in "the learning-rate finder"."""
        if self.is_on:
            self.is_on = False
            self._timeline.leave(self._frame)
            self.report(what, self._timeline.now_ns() - self._began_ns)

    def report(self, what: str, ns: int) -> None:
        """Name `ns` of preparation as tuning."""
        self.total_ns += ns
        self._timeline.append(Occurrence(TUNING, f"Tuning: {what} ran.", what, ns / 1e9))
