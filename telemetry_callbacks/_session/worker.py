"""The thread that owns the recorder and the ledger: timeline to journal, to rank zero, to ledger, to sinks.

Other threads post it messages and read its snapshot. It does no I/O and reads no tensor, so the heartbeat
goes on whatever a folder, a store, a sink or a device does.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from .._core import row_math
from .._core.alert_names import SUSPENSION
from .._core.guard import Guard
from .._core.records import FIT, Beat, Dropped, End, Event, JournalRecord
from .._core.text import duration
from .._ledger.reduction.hosts import HostSamples
from ..sinks import Record
from .causes.scheduler import BurstScheduler
from .causes.search import CauseSearch
from .causes.survey_plan import SurveyPlan
from .hangs import HangWatch
from .host_time import ProcessorTime, WallClockWatch
from .journal import Journal
from .live_run import LiveRun
from .messages import Close, Launch, Message, Refresh, Snapshot, Wake
from .options import Options
from .peers import DROPPED_MESSAGES, Alone, Peers, Stuck
from .recording.recorder import Recorder
from .recording.timeline import Timeline
from .recording.values import ValueReader
from .traces.desk import TraceDesk

TICK_SECONDS = 0.5
_BEAT_AFTER = 100_000  # a shorter open row is not worth a line
_POLL_SECONDS = 0.002
_REFRESH_SECONDS = 0.5
_SUSPENSION_SECONDS = 2.0


class Worker:
    """Runs the thread that drains the timeline, feeds the journal and the ledger, and watches for hangs.

    Its public methods are for other threads. `on_standstill` is called after a tick with no progress.
    """

    def __init__(
        self,
        options: Options,
        timeline: Timeline,
        origin_ns: int,
        journal: Journal,
        inbox: queue.SimpleQueue[Message],
        rank: int,
        on_standstill: Callable[[], None],
        guard: Guard,
    ) -> None:
        self.snapshot = Snapshot()
        self.summary = ""  # rank zero's, to be printed once it is closed
        self._options, self._timeline, self._journal, self._inbox = options, timeline, journal, inbox
        self._rank, self._on_standstill, self._guard = rank, on_standstill, guard
        self._reader = ValueReader(guard)
        self.free_read_values = self._reader.finished.clear
        self._recorder = Recorder(timeline.events, origin_ns, options.timer_log_level, self._reader, guard)
        self.bursts = BurstScheduler(timeline, options.find_causes, guard)
        self._causes = CauseSearch(timeline, self._recorder, self.bursts, guard, options.patch_torch)
        self.traces = TraceDesk(timeline, journal, guard)
        self.surveys = SurveyPlan(timeline, self._recorder, self.bursts, guard, options.patch_torch)
        self._peers: Peers = Alone()
        self._hosts = HostSamples()
        self._wall_clock, self._processor_time = WallClockWatch(), ProcessorTime(timeline)
        self._launch: Launch | None = None
        self._run: LiveRun | None = None  # rank zero's
        self._posted: list[JournalRecord] = []
        self._before_launch: list[JournalRecord] = []
        self._requests: list[Refresh] = []
        self._closing: Close | None = None
        self._dropped: dict[str, int] = {}
        self._is_named = self._moved = False
        timeout = options.hang_timeout_seconds
        self._hangs = None if timeout is None else HangWatch(timeout, options.on_hang, guard)
        self._pause = min(TICK_SECONDS, options.upload_interval_seconds / 2, (timeout or 9.0) / 4)
        self._thread = threading.Thread(target=self._work, name="telemetry-worker", daemon=True)

    @property
    def slowdowns(self) -> int:
        return self._peers.bulletin.slowdowns

    def start(self) -> None:
        self._journal.start()
        self._reader.start()
        self._thread.start()

    def refreshed(self, *, with_totals: bool = False) -> Snapshot:
        """A snapshot of the present, or the last one if the worker cannot make it at once."""
        request = Refresh(with_totals)
        self._inbox.put(request)
        deadline = time.monotonic() + _REFRESH_SECONDS
        while self._thread.is_alive() and not self._reader.is_slow and time.monotonic() < deadline:
            if request.done.wait(0.02):
                break
        return self.snapshot

    def summary_so_far(self, timeout: float) -> Record | None:
        """Publish all that has happened, and give a summary of the run as it stands."""
        request = Refresh(with_totals=True, with_summary=True)
        self._inbox.put(request)
        return self.snapshot.summary if request.done.wait(timeout) else None

    def close(self, closing: Close) -> None:
        """End the attempt, and wait for the worker.

        It is safe in a signal handler, and more than once: the first call decides.
        """
        self._reader.deadline = min(self._reader.deadline, closing.until(closing.device_share))
        self._inbox.put(closing)
        self._thread.join(closing.left() + 0.1)

    # On the worker's thread

    def _work(self) -> None:
        while (closing := self._await_tick()) is None:
            with self._guard("Accounting"):
                self._tick()
        with self._guard("Closing"):
            self._causes.close()
        if closing.discard:
            self._journal.discard()
        else:
            with self._guard("Closing"):
                self._finish(closing)
        self._reader.close()
        self._on_standstill = lambda: None  # a summary that is put off must not keep the session
        if self._run is not None:
            self._run.stop()
        if not self._journal.close(closing.left()):
            late = "The HTML report" if self._journal.is_written and closing.page else "The journal"
            self._guard.warn("late", f"{late} was not written within close_timeout_seconds.")
        if self._run is not None:
            self._run.join(min(closing.left(), 0.1))

    def _await_tick(self) -> Close | None:
        """Wait for the next tick, and give the order to close if one has come.

        Posted records wait for the tick; any other message brings it forward.
        """
        due, worked = time.monotonic() + self._pause, time.process_time()
        while not self._read_inbox(due - time.monotonic()) and time.monotonic() < due:
            pass
        # A thread that kept the interpreter to itself would have used the processor meanwhile.
        if (late := time.monotonic() - due) > max(_SUSPENSION_SECONDS, 5 * (time.process_time() - worked)):
            self._note_suspension(late + self._pause / 2)
        return self._closing

    def _read_inbox(self, timeout: float = 0.0) -> bool:
        """Take the messages that are waiting, and give whether one was urgent."""
        urgent = False
        while True:
            try:
                message = self._inbox.get(timeout=max(0.0, timeout))
            except queue.Empty:
                return urgent
            timeout, urgent = 0.0, urgent or isinstance(message, Launch | Wake | Refresh | Close)
            if isinstance(message, Launch):
                with self._guard("Starting"):
                    self._take_launch(message)
            elif isinstance(message, Refresh):
                self._requests.append(message)
            elif isinstance(message, Close):
                self._closing = self._closing or message
            elif not isinstance(message, Wake):
                self._posted.append(message)

    def _note_suspension(self, seconds: float) -> None:
        self._moved = True  # no hang, since nothing could have run
        message = (
            f"The process was suspended for about {duration(seconds)}, as by SIGSTOP, Ctrl-Z or a paused "
            "container."
        )
        self._posted.append(Event(*self._where(), SUSPENSION, message, self._rank, seconds=seconds))

    def _tick(self) -> None:
        self._drain()
        self._exchange()
        self._answer_requests()
        self._find_causes()
        with self._guard("Following a trace"):
            self._follow_traces()
        moved, self._moved = self._moved, False
        if self._hangs is not None:
            state = self._timeline.stack[-1][0] if self._timeline.is_held else self._recorder.state
            here = Stuck(self._recorder.step, state)
            is_first = self._launch is not None and here.step == self._launch.start_step
            at = self._where()[0]
            is_fine = self.traces.explains_standstill(moved) or moved
            hang = self._hangs.check(
                is_fine, at, self._rank, here, self._peers, is_first_step=is_first, part=self._timeline.part
            )
            if hang:
                self._keep_own([hang])
        if not moved:
            self._on_standstill()
        self._keep_own(self._new_drops())
        if self._run is not None:
            self._run.upload_if_due(self._pause)

    def _find_causes(self, *, is_last: bool = False) -> None:
        if self._run is not None and self._run.slowdowns != self._peers.bulletin.slowdowns:
            self._peers.announce(slowdowns=self._run.slowdowns)
        with self._guard("Finding causes"):
            self._keep_own(self._causes.update(self._rank, self.slowdowns, is_last=is_last))
        with self._guard("Surveying the step"):
            self._keep_own(self.surveys.update(self._rank, is_last=is_last))

    def _follow_traces(self) -> None:
        launch, run = self._launch, self._run
        if launch is None:
            return
        if run is not None:
            slowdowns = run.slowdowns if self._options.trace_on_slowdown else 0
            if order := self.traces.next_order(launch.start, slowdowns, lambda: run.earlier_traces):
                self._peers.announce(trace=order)
        self._keep_own(self.traces.follow(self._peers, launch.start, self._where()[0]))

    def _where(self) -> tuple[int, int]:
        return self._recorder.at(self._timeline.now_ns()), self._recorder.step

    def _drain(self, *, without_device: bool = False) -> None:
        now = self._timeline.now_ns()
        records = self._recorder.drain(without_device=without_device)
        self.traces.see_rows(records)
        self._moved |= self._recorder.moved
        records, self._posted = records + self._posted + self._wall_clock.check(self._recorder.step), []
        if self._recorder.first_step is None:
            self._processor_time.restart()
        if self._closing is None:
            open_row = self._recorder.open_row(now)
            # A reader looks only at a journal's end, so a shift is said again and again.
            if row_math.length(open_row) >= _BEAT_AFTER or open_row.phases or self._wall_clock.shift:
                records.append(Beat(open_row, self._wall_clock.shift))
        self._keep_own(records)

    def _exchange(self) -> None:
        self._keep(self._peers.poll(*self._where()))
        self._agree_on_name()
        if self._run is not None:
            self._run.open_if_ready()

    def _keep_own(self, records: list[JournalRecord]) -> None:
        self._keep(self._peers.share(records))

    def _keep(self, records: list[JournalRecord]) -> None:
        self._journal.append(
            self._hosts.thinned(records) if self._rank == 0 else records, always=self._closing is not None
        )
        if self._launch is None:
            self._before_launch += [record for record in records if not isinstance(record, Beat)]
        elif self._run is not None:
            self._run.add(records)
        for record in records:
            if isinstance(record, Event) and record.name == self._peers.hang_event and self._hangs:
                self._hangs.tell_user(record.message)

    def _take_launch(self, launch: Launch) -> None:
        self._launch, self._peers, self._rank = launch, launch.peers, launch.start.rank
        early, self._before_launch = self._peers.share(self._before_launch), []
        self._agree_on_name()
        if self._rank == 0:
            self._run = LiveRun(launch, self._journal, self._options, self._wake, self._guard)
            self._run.add(early)

    def _wake(self) -> None:
        self._inbox.put(Wake())

    def _agree_on_name(self) -> None:
        """Settle the run's name.

        Rank zero chooses it, which may need the log folder. The others follow, unless it was given.
        """
        launch, peers, journal = self._launch, self._peers, self._journal
        if launch is not None and not self._is_named and (self._options.run_name or not peers.awaits_name):
            self._is_named, identity = True, launch.identity
            if self._rank:
                name = self._options.run_name or peers.bulletin.run_name or identity.name or identity.family
                identity = replace(identity, name=name)
            journal.confirm(identity, launch.start, launch.start_step, launch.carried)
        if journal.confirmed and journal.place is not None and peers.bulletin.run_name is None:
            peers.announce(run_name=journal.place.name)

    def _answer_requests(self) -> None:
        run, carried = self._run, self.snapshot.carried
        if run is not None and any(request.with_totals for request in self._requests):
            if run.is_opening:
                return
            carried = run.carried()
            if any(request.with_summary for request in self._requests):
                self.snapshot = replace(self.snapshot, summary=run.summary_so_far())
        self.snapshot = replace(self.snapshot, timer_seconds=self._recorder.timer_seconds(), carried=carried)
        while self._requests:
            self._requests.pop().done.set()

    def _new_drops(self) -> list[JournalRecord]:
        dispatcher = self._launch.dispatcher if self._launch else None
        counts = dispatcher.dropped() if dispatcher else {}
        counts |= {"journal": self._journal.dropped, DROPPED_MESSAGES: self._peers.dropped}
        counts = {name: count for name, count in counts.items() if count}
        if counts == self._dropped:
            return []
        self._dropped = counts
        return [Dropped(counts)]

    def _finish(self, closing: Close) -> None:
        """Record the attempt's end, make the report and close the sinks.

        A fault in one part leaves the later ones to run, so that no sink or thread stays open.
        """
        end: list[JournalRecord] = []
        with self._guard("Recording the end"):
            end.append(self._record_end(closing))
        with self._guard("The last exchange"):
            self._finish_exchange(closing)
        run = self._run
        if run is not None:
            with self._guard("Making the report"):
                run.await_history(closing.until(0.55))
                self._keep_notes()
                run.finish(closing)
            run.close_sinks(closing.left(0.85))
        self._keep_notes()
        # Said again, so that a reader finds it in the journal's last line.
        self._journal.append(end, always=True)
        if closing.awaits_exit_code:
            self._journal.keep_exit_code()
        self.snapshot = Snapshot(self._recorder.timer_seconds(), run.carried() if run else None)
        if run is not None:
            with self._guard("Making the summary"):
                self.snapshot = replace(self.snapshot, stage=run.stage_totals())
                self.summary = run.sum_up(closing)

    def _record_end(self, closing: Close) -> End:
        self._journal.hurry()
        if closing.exit is not None:
            self._keep_own([closing.exit])  # first, as the launcher may soon kill this process
            if closing.exit.kind in ("lost_peer", "preempted"):
                self._peers.call_roll()
        if self._run is not None:
            self._run.hurry()
        self._drain()
        while self._timeline.events and closing.left(closing.device_share):
            time.sleep(_POLL_SECONDS)
            self._drain()
        if self._timeline.events:
            self._guard.note("The device had not finished its queued work at the end, which has host times.")
        self._guard.note_repeated_faults()
        self._read_inbox()
        self._drain(without_device=True)
        self._find_causes(is_last=True)
        patience = 0.3 if closing.status == "completed" else 0.0
        self._keep_own(self.traces.finish(self._where()[0], closing.until(patience)))
        is_stage = self._launch is not None and self._launch.start.stage != FIT
        cpu_busy, cpu_wait = self._processor_time.shares()
        end = End(
            "exited" if closing.awaits_exit_code else closing.status,
            self._recorder.open_row(0),
            closing.error,
            self._wall_clock.shift,
            cpu_wait,
            amounts=self._recorder.windows.totals() if is_stage else {},
            cpu_busy=cpu_busy,
        )
        self._keep_own([*self._new_drops(), end])
        return end

    def _finish_exchange(self, closing: Close) -> None:
        peers = self._peers
        peers.hurry()
        # After a failure the other ranks are mostly stuck in a collective until this one leaves.
        share = 0.5 if closing.status == "completed" else 0.15
        self._exchange()
        while (closing.left(0.5) and peers.awaits_roll) or (
            closing.left(share) and (peers.is_waiting or (peers.awaits_name and not self._is_named))
        ):
            time.sleep(_POLL_SECONDS)
            self._exchange()
        self._keep(peers.close(max(0.2, closing.left(share))))
        self._agree_on_name()

    def _keep_notes(self) -> None:
        self._read_inbox()
        notes, self._posted = self._posted, []
        self._keep(notes + self._new_drops())
