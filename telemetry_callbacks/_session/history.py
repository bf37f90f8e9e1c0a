"""Rank zero's reading of the log folder: the run's earlier attempts, then summaries of this one as it goes.

While a thread runs Python, training hardly moves. So this one works for a fortieth of the time at most, and
leaves anything long to another process.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._core import clock
from .._core.guard import Guard
from .._journal import runs, storage
from .._journal.intervals import recent_history
from .._journal.loading import JournalSource, Run, kept_steps, sources_of
from .._journal.reader import Outline, outline
from .._journal.summaries import TAIL_BYTES, StoredAttempt, Summaries
from .._ledger.account import Breakdown, build_account, judge_all
from .._ledger.curve import Rolling
from . import summariser
from .journal import Journal

_REST_PER_WORK = 40
_UNPACED_SECONDS = 0.03  # enough for most runs, whose figures then come at once
_SLICE_SECONDS = 0.002
_REQUEST_SECONDS = 0.002  # a store's client works on a thread of its own, where this one cannot time it
_MAX_BYTES_HERE = 2 * TAIL_BYTES
_SUMMARY_CHECK_SECONDS = 10.0
_STOP_SECONDS = 0.5


@dataclass
class History:
    """The run's earlier attempts."""

    breakdowns: list[Breakdown] = field(default_factory=list)
    rolling: Rolling | None = None


class _Remembered(NamedTuple):
    """What the last fit of this process read, so that the next need not read it again."""

    own: JournalSource
    sources: Sequence[JournalSource]
    run_number: int
    breakdowns: list[Breakdown]


_remembered: dict[str, _Remembered] = {}


class _Stopped(BaseException):
    """Raised to end the reading from its innermost loop. It is no fault."""


class HistoryReader:
    """Reads the run's earlier attempts on a thread of its own, and then keeps this one's summaries.

    `start` follows the journal's `confirm`. Other threads only read the attributes, and call the rest.
    """

    def __init__(self, journal: Journal, wants_rolling: bool, wake: Callable[[], None], guard: Guard) -> None:
        self.sources: Sequence[JournalSource] = ()  # the earlier attempts, known well before they are read
        self.run_number, self.awaits_summariser = 1, False
        self.history: History | None = None
        self.is_done = threading.Event()  # with or without a history
        self._journal, self._wants_rolling, self._wake, self._guard = journal, wants_rolling, wake, guard
        self._own: JournalSource | None = None
        self._hurried, self._stopped = threading.Event(), threading.Event()
        self._owed = -_UNPACED_SECONDS  # work that has not been rested for
        self._worked = self._per_pause = 0.0
        self._thread = threading.Thread(target=self._run, name="telemetry-history", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:  # the process is exiting, so the attempt is about to end
            self._run()

    def hurry(self) -> None:
        """Read at full speed from now on: training is over, so there is nothing to make way for."""
        self._hurried.set()

    def stop(self) -> None:
        self._stopped.set()
        self._hurried.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def all_sources(self) -> list[JournalSource] | None:
        """Give the sources of all attempts with this one, or None if they could not all be found.

        Call it after `stop` and the journal's last write.
        """
        if self.history is None or self._own is None:
            return None
        self.join(_STOP_SECONDS)
        if self._thread.is_alive():
            return None
        written = self._written(self._own)
        return None if written is None else [*self.sources, JournalSource(self._own.summaries, written)]

    def _run(self) -> None:
        place, own = self._journal.place, self._journal.outline
        if place is None or own is None:
            self.is_done.set()
            return
        before = _remembered.pop(place.run_dir, None)
        _remembered.clear()
        summaries = before.own.summaries if before else Summaries(place.run_dir)
        summaries.pause = self._pause
        self._per_pause = _REQUEST_SECONDS if storage.is_url(place.run_dir) else 0.0
        with contextlib.suppress(_Stopped):
            with self._guard.outside("Reading the run's earlier attempts"):
                self.history = self._read_history(summaries, own, before)
            self.is_done.set()
            self._wake()
            self._summarise_own()
        self.is_done.set()
        summaries.pause = lambda: None
        if self._own is not None and self.history is not None:
            breakdowns = self.history.breakdowns
            _remembered[place.run_dir] = _Remembered(self._own, self.sources, self.run_number, breakdowns)

    def _read_history(self, summaries: Summaries, own: Outline, before: _Remembered | None) -> History:
        known = self._go_on_from(before, own)
        if known is None:
            sources, self.run_number = summariser.sources_up_to(summaries, own)
            self.sources, self._own, known = sources[:-1], sources[-1], []
        unread = self.sources[len(known) :]
        pairs = list(zip(unread, kept_steps(unread, own.resumed_step), strict=True))
        if sum(source.unread_bytes(kept) for source, kept in pairs) > _MAX_BYTES_HERE:
            # If that leaves no summaries, as in a folder that takes no writes, it is all read here, slowly.
            self.awaits_summariser = True
            with contextlib.suppress(OSError):
                summariser.summarise_earlier(summaries.run_dir, own).wait()
            self.awaits_summariser = False
            summaries.list_again()
        attempts = [breakdown.attempt for breakdown in known]
        for source, kept in pairs:
            attempts.append(source.fold(kept))
            judge_all(attempts[-1:], False)  # which is remembered, and so can be paced
            self._pause()
        history = History(judge_all(attempts, False, known))
        if self._wants_rolling and attempts:
            run, account = Run("", self.sources), build_account(history.breakdowns)
            history.rolling = recent_history(run, account, clock.current.wall(), self._pause)
        return history

    def _go_on_from(self, before: _Remembered | None, own: Outline) -> list[Breakdown] | None:
        """What still holds of the last fit's history, if this one simply follows it."""
        last = self._journal.previous
        if before is None or last is None or last.start != before.own.start or last.ending != "completed":
            return None
        if last.start.automatic_labels != own.start.automatic_labels:
            return None
        summaries = before.own.summaries
        if len(runs.split_runs([last, own])) > 1:
            [self._own], self.run_number = (
                sources_of(summaries.run_dir, [own], summaries),
                before.run_number + 1,
            )
            return []
        if last.start_step is None or own.start_step is None or own.start_step < last.start_step:
            return None
        previous, self._own = sources_of(
            summaries.run_dir, [last, own], summaries, earlier=before.own.stored.earlier
        )
        self.sources, self.run_number = [*before.sources, previous], before.run_number
        return before.breakdowns

    def _summarise_own(self) -> None:
        summarised, is_possible = 0, True
        while is_possible and self._own is not None and not self._stopped.wait(_SUMMARY_CHECK_SECONDS):
            if (size := self._journal.written_bytes) - summarised >= TAIL_BYTES:
                summarised = size
                with self._guard.outside("Summarising the journal"):
                    written = self._written(self._own)
                    is_possible = written is None or self._own.summaries.advance(written)

    def _written(self, own: JournalSource) -> StoredAttempt | None:
        so_far = self._journal.outline
        found = None if so_far is None else outline(so_far.file)
        return None if found is None else StoredAttempt(found, own.stored.earlier)

    def _pause(self) -> None:
        if self._stopped.is_set():
            raise _Stopped
        worked, self._worked = self._worked, time.thread_time()
        self._owed += self._worked - worked + self._per_pause
        if self._owed >= _SLICE_SECONDS:
            self._hurried.wait(self._owed * _REST_PER_WORK)
            self._owed = 0.0
