"""Decides when ranks take a trace, and follows each one until it is stored and its cost is booked."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from ..._core import alert_names, categories
from ..._core.guard import Guard
from ..._core.records import Event, JournalRecord, Start, Steps, TraceNews
from ..._core.text import fine_duration
from ..._journal import storage
from ..._journal.trace_request import DEFAULT_STEPS, TraceRequest, read_request
from ..._platform.ranks.mailbox import round_trip_seconds
from ..journal import Journal
from ..peers import Alone, Peers
from ..recording.timeline import Timeline
from .keeping import Keeping
from .orders import Exported, Refused, TraceOrder
from .pace import RecentPace, TracedRows

_MAX_SLOWDOWN_TRACES = 3  # in a run
_LOOK_SECONDS, _BUCKET_LOOK_SECONDS = 1.0, 10.0
_POLL_SECONDS = 0.02
# CUPTI detaches in the background, and a trace that starts meanwhile can crash the process.
_REST_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 900.0
_LONG_STEP_SECONDS = 2.0
# Rows after the last traced one that may still hold a wait for a rank's export, or a start put off.
_SPARE_ROWS = 3
_NO_STORE = "The ranks have no store to meet in, so only rank 0 hears of a request."


class TraceDesk:
    """Gives and takes the orders for traces on one rank, and follows each trace to its end.

    It is for the worker's thread. The training thread reads `order`, and appends to `answers`.
    """

    def __init__(self, timeline: Timeline, journal: Journal, guard: Guard) -> None:
        self.order: TraceOrder | None = None  # until this rank's training thread has answered it
        self.answers: deque[Exported | Refused] = deque()
        self._timeline, self._journal, self._guard = timeline, journal, guard
        self._recent = RecentPace()
        self._latest: TraceOrder | None = None
        self._rows: TracedRows | None = None  # of the latest order
        self._keeping: list[Keeping] = []
        self._to_compare: TraceNews | None = None
        self._news: list[JournalRecord] = []
        self._rank, self._world_size = 0, 1
        self._rest_until = self._moved_at = 0.0
        # Rank zero's
        self._request: TraceRequest | None = None  # which the journal's thread sets
        self._look_at = 0.0
        self._answered_request = self._slowdowns = self._slowdown_traces = 0

    def see_rows(self, records: list[JournalRecord]) -> None:
        """Take this rank's new records before anyone else does, as those of a trace are corrected."""
        rows = self._rows
        for record in records:
            is_traced = rows is not None and rows.rows_left
            if rows is not None:
                rows.correct(record)
            if type(record) is Steps and not is_traced:
                self._recent.add(record)

    def explains_standstill(self, moved: bool) -> bool:
        """Whether the job may be waiting for a profiler to start or export, on this rank or another."""
        if moved:
            self._moved_at = time.monotonic()
        if self._latest is None or time.monotonic() - self._moved_at > _LONGEST_PAUSE_SECONDS:
            return False
        is_in_trace = bool(self._rows and self._rows.rows_left) and self._timeline.step >= self._latest.start
        return self._timeline.stack[-1][0] in categories.TRACES or (is_in_trace and self._world_size > 1)

    def next_order(
        self, start: Start, slowdowns: int, earlier_traces: Callable[[], int]
    ) -> TraceOrder | None:
        """Give a new order for all ranks, if one is due.

        Only rank zero calls it. `slowdowns` are those to be traced.
        """
        self._look_for_request()
        request = self._request
        if request and (request.id == self._answered_request or request.attempt != int(start.token, 16)):
            request = None
        if (request is None and slowdowns == self._slowdowns) or self._is_busy() or not self._recent.rows():
            return None
        rate = self._recent.steps_per_second()
        lead = 1.5 * (round_trip_seconds(start.world_size) + 0.5) * rate if start.world_size > 1 else 0
        first = self._timeline.step + 1 + math.ceil(lead)
        warm_up = int(rate * _LONG_STEP_SECONDS > 1)
        if request is not None:
            self._answered_request = request.id
            return TraceOrder(request.id, request.ranks, first, warm_up, request.steps, bool(request.stacks))
        self._slowdowns = slowdowns
        if self._slowdown_traces + earlier_traces() >= _MAX_SLOWDOWN_TRACES:
            return None
        self._slowdown_traces += 1
        return TraceOrder(0, [0], first, warm_up, DEFAULT_STEPS)

    def follow(self, peers: Peers, start: Start, at: int) -> list[JournalRecord]:
        """Take rank zero's latest order, and give the records of what has happened since.

        Every rank calls it.
        """
        order = peers.bulletin.trace
        if order is not None and order != self._latest and self.order is None:
            self._rank, self._world_size = start.rank, start.world_size
            self._take_order(order)
            for rank in filter(None, order.ranks) if isinstance(peers, Alone) else ():
                self._news.append(TraceNews(0, "refused", order.request, rank, reason=_NO_STORE))
        return [] if self._latest is None else self._progress(at)

    def finish(self, at: int, deadline: float) -> list[JournalRecord]:
        """Wait for the traces that are being stored as the fit ends, and give the last records.

        A child that is not done by the deadline still stores its trace.
        """
        records = self._progress(at)
        while self._keeping and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            records += self._progress(at)
        for keeping in self._keeping:
            self._tell_of_file(keeping)
        self._keeping = []
        if self.order is not None:
            self.answers.append(Refused(self.order, "The fit ended before the trace began."))
        return records + self._progress(at, is_last=True)

    def _look_for_request(self) -> None:
        place = self._journal.place
        if place is not None and time.monotonic() >= self._look_at:
            self._look_at = math.inf  # until the journal's thread has looked, as a folder can hang
            self._journal.submit(functools.partial(self._read_request, place.run_dir))

    def _read_request(self, run_dir: str) -> None:
        self._request = read_request(run_dir)
        self._look_at = time.monotonic() + _seconds_between_looks(run_dir)

    def _is_busy(self) -> bool:
        if self.order is not None or self._keeping or (self._rows is not None and self._rows.rows_left):
            self._rest_until = time.monotonic() + _REST_SECONDS
        return time.monotonic() < self._rest_until

    def _take_order(self, order: TraceOrder) -> None:
        self._latest, self._to_compare = order, None
        before, count = self._recent.rows(), order.warm_up + order.steps + _SPARE_ROWS
        self._rows = TracedRows(before, order.start, count, order.category) if before else None
        if self._rank == 0:
            first = order.start + order.warm_up
            self._news.append(TraceNews(0, "ordered", order.request, first_step=first, steps=order.steps))
        if self._rank not in order.ranks:
            return
        if self._rank and self._timeline.step >= order.start:
            self.answers.append(Refused(order, "It heard of the trace too late for the same steps."))
        else:
            self.order = order

    def _progress(self, at: int, *, is_last: bool = False) -> list[JournalRecord]:
        while self.answers:
            self._take_answer(self.answers.popleft())
        for keeping in list(self._keeping):
            if not keeping.is_over:
                self._journal.submit(keeping.poll)
                continue
            self._keeping.remove(keeping)
            if keeping.kept is None:
                self._refuse(keeping.exported.order, "The trace could not be stored in the run's folder.")
            else:
                self._tell_of_file(keeping)
        self._compare_pace(is_last)
        if self._rows and self._rows.is_booked and not (self.order or self._keeping or self._to_compare):
            self._rows = None
        news, self._news = self._news, []
        return [replace(record, at=at) for record in news]

    def _take_answer(self, answer: Exported | Refused) -> None:
        self.order = None
        self._rest_until = time.monotonic() + _REST_SECONDS
        if isinstance(answer, Refused):
            self._refuse(answer.order, answer.reason)
            return
        part = f"/rank-{self._rank:05d}" if answer.order.request else ""
        keeping = Keeping(answer, f"traces/step-{answer.first_step}{part}.json.gz")
        self._keeping.append(keeping)
        self._journal.submit(functools.partial(self._start_keeping, keeping))

    def _start_keeping(self, keeping: Keeping) -> None:
        assert self._journal.place is not None
        with self._guard.outside("Storing a trace"):
            keeping.start(self._journal.place.run_dir)

    def _refuse(self, order: TraceOrder, reason: str) -> None:
        self._news.append(TraceNews(0, "refused", order.request, self._rank, reason=reason))
        if not order.request:
            self._guard.note(f"trace_on_slowdown kept no trace. {reason}")

    def _tell_of_file(self, keeping: Keeping) -> None:
        order, _, first, steps, _ = keeping.exported
        news = TraceNews(0, "kept", order.request, self._rank, first, steps, keeping.file)
        figures = keeping.kept.figures if keeping.kept else None
        usual = self._rows.untraced_compute(first, steps) if self._rows else 0
        self._news.append(replace(news, figures=figures, usual=usual))
        if not order.request:
            message = f"A trace of steps {first + 1:,} to {first + steps:,} is in {keeping.file}."
            self._news.append(Event(0, first + steps, alert_names.TRACE, message, detail=keeping.file))
        elif self._rows is not None:
            # Only now, since the child competed for the processor. In a slowdown there is no pace to hold.
            self._rows.time_the_rest()
            self._to_compare = news

    def _compare_pace(self, is_last: bool) -> None:
        if self._to_compare and self._rows and (found := self._rows.comparison(is_last=is_last)):
            before, after, is_slower = found
            news, self._to_compare = self._to_compare, None
            self._news.append(replace(news, state="timed", before=before, after=after, is_slower=is_slower))
            if is_slower:
                self._guard.note(
                    f"After the trace at step {news.first_step:,}, a step took {fine_duration(after / 1e6)}, "
                    f"against {fine_duration(before / 1e6)} before. On CUDA, a profiler can slow a process "
                    "until it restarts."
                )


@functools.lru_cache(maxsize=8)
def _seconds_between_looks(run_dir: str) -> float:
    return _BUCKET_LOOK_SECONDS if storage.is_bucket(run_dir) else _LOOK_SECONDS
