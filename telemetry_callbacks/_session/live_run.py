"""The run as rank zero knows it while it goes on: the earlier attempts, and this one's ledger.

Only the worker's thread may call it. What touches the log folder is handed to the journal's thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from .._core import alert_names, clock, metrics
from .._core.guard import DEVICE_ERROR_NOTE, Guard, log
from .._core.records import FIT, Begin, Carried, JournalRecord, StageTotals
from .._core.streams import print_harmlessly
from .._core.text import printable
from .._journal import storage
from .._journal.loading import Run
from .._ledger.account import Account, build_account, carry, judge_all
from .._ledger.attempt import Attempt
from .._report.build import build_report, dropped_records
from .._report.fleet.stored import keep_row
from .._report.model import Report, render_html
from .._report.publishing.publisher import Publisher, run_info, summary_record
from .._report.stages import stage_totals
from ..sinks import Record, TensorBoardSink, _details
from .history import History, HistoryReader
from .journal import Journal, RunFolder
from .live_page import LivePage
from .messages import Close, Launch
from .options import Options
from .pacing import unhurried_pause
from .page import mark_out_of_date, read_page
from .repeats import EVERY_SECONDS, Repeats, repeats_in

_HISTORY_WAIT_SECONDS = 20.0
_SUMMARISER_WAIT_SECONDS = 1.5  # at the end of a fit
_USUAL_OPENING_SECONDS = 1.0
_NOTICE = (
    f"telemetry: these fits are short, so the summary now comes at most every {EVERY_SECONDS:.0f} s, "
    "and at exit."
)


class LiveRun:
    """Folds rank zero's records as they come, feeds the sinks, and makes the report at the end.

    Records wait a while for the run's history, so that the first figure sent is cumulative.
    """

    def __init__(
        self, launch: Launch, journal: Journal, options: Options, wake: Callable[[], None], guard: Guard
    ) -> None:
        self._launch, self._journal, self._options, self._guard = launch, journal, options, guard
        self._dispatcher = launch.dispatcher
        self._details = self._dispatcher.details if self._dispatcher else frozenset()
        self._attempt = Attempt(launch.start)
        self._run: Run | None = None  # once open
        self._reader = HistoryReader(journal, _details.TOTALS in self._details, wake, guard)
        self._history: History | None = None
        self._backlog: list[JournalRecord] = []
        self._publisher: Publisher | None = None
        self._repeats = Repeats()
        self._is_due = True  # false for a short repeated fit, whose summary and page are put off
        self._report: Report | None = None
        self._page = LivePage(self._attempt, self._reader, guard)
        self._notes_in_report = 0
        self._made_at = time.monotonic()
        journal.submit(self._enter_folder)

    @property
    def is_opening(self) -> bool:
        """Whether the history is worth waiting for, as it usually comes at once."""
        return self._run is None and time.monotonic() - self._made_at < _USUAL_OPENING_SECONDS

    @property
    def slowdowns(self) -> int:
        return self._attempt.measurements.event_counts[alert_names.SLOWDOWN]

    @property
    def earlier_traces(self) -> int:
        breakdowns = self._history.breakdowns if self._history else []
        return sum(each.attempt.measurements.event_counts[alert_names.TRACE] for each in breakdowns)

    def open_if_ready(self) -> None:
        if self._run is not None:
            self._take_late_history()
        elif any(isinstance(record, Begin) for record in self._backlog):
            overdue = time.monotonic() - self._made_at > _HISTORY_WAIT_SECONDS
            if overdue or self._reader.is_done.is_set():
                self._open()

    def hurry(self) -> None:
        self._reader.hurry()

    def await_history(self, deadline: float) -> None:
        """Wait for the run's history, and go on without it at the deadline.

        Another process may need hours for it, so that one gets only a moment.
        """
        patience = time.monotonic() + _SUMMARISER_WAIT_SECONDS
        while not self._reader.is_done.wait(0.02) and time.monotonic() < deadline:
            if self._reader.awaits_summariser and time.monotonic() > patience:
                break
        if self._run is None:
            self._open()
        self._take_late_history()
        if self._history is None and self._journal.outline is not None and self._journal.previous is None:
            self._history = History()  # the folder was empty before it hung

    def add(self, records: Sequence[JournalRecord]) -> None:
        if self._run is None:
            self._backlog += records
        else:
            for record in records:
                self._attempt.add(record)

    def upload_if_due(self, next_tick: float) -> None:
        if self._publisher is not None and self._dispatcher is not None:
            interval = self._options.upload_interval_seconds
            self._publisher.send_goodput_if_older(interval - next_tick)
            self._dispatcher.gather(min(unhurried_pause(time.monotonic() - self._made_at), interval / 4))

    def carried(self) -> Carried | None:
        """Give the totals for a checkpoint, and send the sinks all that precedes it."""
        if self._run is None:
            return None
        if self._dispatcher is not None:
            self._dispatcher.gather(0.0)
        return carry(self._account(), clock.current.wall())

    def stage_totals(self) -> StageTotals | None:
        """Give this stage's totals, for a fit that may follow, or None if this is no stage."""
        if self._attempt.start.stage == FIT:
            return None
        return stage_totals(self._account(), self._launch.before_call)

    def summary_so_far(self) -> Record | None:
        """Send the goodput as of now, and give a summary that goes with it."""
        if self._run is None or self._publisher is None:
            return None
        self._publisher.send_goodput_if_older(0.0)
        account = self._account(afresh=True)
        return summary_record(account, build_report(self._run, account))

    def finish(self, closing: Close) -> None:
        """Make the report, from memory so that it needs no readable folder, and send the last records."""
        assert self._publisher is not None
        self._attempt.finish()
        if self._history is None:
            self._guard.warn("history", _lacking_history(self._launch.carried), noted=False)
        account = self._account()
        self._publisher.alert_of_end(account)
        self._is_due = self._repeats.is_due(
            self._attempt.status == "completed", account.breakdowns[-1].length
        )
        # TensorBoard only shows the summary's text. Other sinks make use of the report.
        sinks = self._options.sinks or ()
        if self._is_due or not all(
            sink == "tensorboard" or isinstance(sink, TensorBoardSink) for sink in sinks
        ):
            self._make_report()
        if self._dispatcher is not None:
            self._publisher.finish(account, self._report)
            if closing.page and (report := self._report) is not None:
                self._publisher.offer_page(lambda: self._page_for_sink(report, closing))
        self._attempt.listener = None

    def close_sinks(self, timeout: float) -> None:
        if self._dispatcher is not None:
            self._dispatcher.close(timeout)

    def sum_up(self, closing: Close) -> str:
        """Have the page written, and give the text to print, with what the sinks lost or said at the end."""
        self.stop()
        if not self._is_due:
            self._journal.submit(lambda: self._repeats.put_off(lambda: self._sum_up_late(closing)))
            return _NOTICE if self._repeats.is_first_without and self._options.print_summary else ""
        if (report := self._report) is None:
            return ""
        notes = [*report._figures.notes, *self._attempt.measurements.notes[self._notes_in_report :]]
        report._figures = structs.replace(
            report._figures, notes=notes, dropped_records=dropped_records(report._account)
        )
        self._journal.submit(lambda: self._leave_folder(report, closing.page))
        return f"\n{report}" if self._options.print_summary else ""

    def stop(self) -> None:
        self._reader.stop()

    def join(self, timeout: float) -> None:
        self._reader.join(timeout)

    def _open(self) -> None:
        identity, reader = self._launch.identity, self._reader
        name = identity.likely_name
        place = self._journal.place or RunFolder(
            name, storage.join(storage.absolute(self._options.log_dir), name)
        )
        self._history, number = reader.history, reader.run_number
        history = self._history or History()
        self._run = Run(place.name, [], place.run_dir, number=number, runs_in_folder=number)
        backlog, self._backlog = self._backlog, []
        if self._launch.carried is not None and not place.is_branch:
            backlog.insert(0, self._launch.carried)
        if self._dispatcher is not None:
            # What precedes the first step tells the sinks which run this is.
            head = next(
                (index + 1 for index, record in enumerate(backlog) if isinstance(record, Begin)), None
            )
            preview = Attempt(self._attempt.start)
            for record in backlog[:head]:
                preview.add(record)
            info = run_info(place.name, place.run_dir, self._account(preview))
            if self._history is None and reader.sources and preview.carried is None:
                info = replace(info, attempt=len(reader.sources) + 1, run_id=reader.sources[0].start.token)
            self._dispatcher.start(info)
        self._publisher = Publisher(
            self._attempt, history.breakdowns, self._details, self._publish, history.rolling
        )
        self._publisher.has_readers = self._dispatcher is not None
        self.add(backlog)

    def _take_late_history(self) -> None:
        if self._history is None and (history := self._reader.history) is not None:
            assert self._run is not None and self._publisher is not None
            self._history, self._run.number = history, self._reader.run_number
            self._run.runs_in_folder = self._run.number
            self._publisher.take_history(history.breakdowns, history.rolling)

    def _account(self, attempt: Attempt | None = None, *, afresh: bool = False) -> Account:
        """Build the run's account so far.

        `afresh` judges earlier attempts again, so that a very short one can use our typical step.
        """
        known = self._history.breakdowns if self._history else []
        attempts = [*(breakdown.attempt for breakdown in known), attempt or self._attempt]
        return build_account(judge_all(attempts, True, () if afresh else known))

    def _make_report(self) -> Report:
        assert self._run is not None
        account = self._account(afresh=True)
        if self._history is None:
            # In place of the note that the journals are gone.
            account.notes[: account.carried is not None] = [_lacking_history(account.carried)]
        self._report = build_report(self._run, account)
        self._notes_in_report = len(self._attempt.measurements.notes)
        return self._report

    def _publish(self, records: Sequence[Record]) -> None:
        for record in records:
            values = record.values
            # A rank logs its own hang, with its stacks.
            if record.kind == "event" and values["name"] in alert_names.ALERTS - {alert_names.HANG}:
                # Beside a device's error, a warning of ours would look like its cause.
                if not self._guard.has_noted(DEVICE_ERROR_NOTE):
                    log.warning("telemetry: %s", printable(values["message"]))
            elif record.kind == "metrics" and (mfu := values.get(metrics.MFU, 0)) > 1:
                message = f"MFU is {mfu:.0%}: check flops_per_batch and peak_flops_per_second."
                self._guard.warn("mfu", message, noted=False)
        if self._dispatcher is not None:
            self._dispatcher.publish(records)

    def _page_for_sink(self, report: Report, closing: Close) -> str | None:
        """Have the page written before the sinks close, and give it. It runs on a sink's thread."""
        is_done = threading.Event()
        self.stop()
        self._journal.submit(lambda: self._leave_folder(report, page=True))
        self._journal.submit(is_done.set)
        if is_done.wait(closing.left(0.7)) and self._page.is_written:
            return read_page(report)
        return render_html(report)  # with no folder to read the charts from

    # On the journal's thread, or at exit

    def _enter_folder(self) -> None:
        place, is_marked = self._journal.place, False
        if place is not None:
            self._repeats = repeats_in(place.run_dir)
            is_marked = self._repeats.take_over()
        self._reader.start()
        if place is not None and self._journal.previous is not None and not is_marked:
            mark_out_of_date(place.run_dir)

    def _leave_folder(self, report: Report, page: bool) -> None:
        if not self._journal.written_bytes:
            return  # the journal has already warned that the folder cannot be written to
        with self._guard.outside("Keeping the run's row for `runs`"):
            if self._history is not None:
                keep_row(report)
        if page:
            self._page.write_if_changed(report)

    def _sum_up_late(self, closing: Close) -> None:
        with self._guard("Making the summary"):
            report = self._make_report()
            if self._options.print_summary:
                with self._guard.outside("Printing the summary"):
                    print_harmlessly(f"\n{report}", self._options.summary_stream)
            if self._run is not None and storage.entry(self._run.folder or ""):
                self._leave_folder(report, closing.page)


def _lacking_history(carried: Carried | None) -> str:
    stand_in = (
        "leave them out" if carried is None else f"take the checkpoint's totals up to step {carried.step}"
    )
    return (
        f"Any earlier attempts in the log folder had not been read by now, so these figures {stand_in}. "
        "`telemetry-callbacks report` gives the whole run."
    )
