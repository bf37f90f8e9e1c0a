"""Turns an attempt's journal into records for sinks. The same code serves a live job and `sync`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, Protocol

from ..._core import alert_names, categories, metrics, row_math
from ..._core import records as _records
from ..._core.records import JournalRecord, Steps, TimerRange, Window
from ..._interop import google_steps
from ..._ledger.account import Account, Breakdown, build_account, judge
from ..._ledger.attempt import Attempt, Listener
from ..._ledger.curve import Rolling
from ..._ledger.measurements import combine_pipelines
from ..._ledger.stalls_and_slowdowns.stall_rules import StepRules
from ...sinks import Record, RunInfo, _details
from ..progress import remaining_time
from . import alerts
from .window_metrics import window_metrics, with_guesses_marked

_ROWS_BEFORE_A_TIMELINE = 5  # by then warm-up can be told from a typical step


class _FinalReport(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


class Publisher(Listener):
    """Listens to an attempt's fold, and publishes its metrics, goodput, events and alerts as
    sinks' records.
    """

    def __init__(
        self,
        attempt: Attempt,
        earlier: Sequence[Breakdown],
        details: frozenset[str],
        publish: Callable[[Sequence[Record]], None],
        rolling: Rolling | None = None,
    ) -> None:
        self._attempt, self._earlier, self._publish = attempt, list(earlier), publish
        self._details = details - {_details.PAGE}  # the others all need each row to be placed
        self._lenders = [breakdown.attempt for breakdown in reversed(earlier)]
        self._rolling = rolling or Rolling()
        self._step_times: list[int] = []
        self._recent_steps: deque[int] = deque(maxlen=google_steps.STEPS_NEEDED)  # without warm-up
        self._rows_seen = 0
        self._owes_restart_alert = True
        self._last_step_time: float | None = None
        self._unplaced: list[Steps] = []
        self._position: int | None = None
        # A window's goodput waits for the next step: if none comes, the final figure takes its place.
        self._held: list[Record] = []
        self._goodput_sent_at = monotonic()
        self.has_readers = True  # without sinks, only what may be a warning is worked out
        attempt.listener = self

    def take_history(self, earlier: Sequence[Breakdown], rolling: Rolling | None) -> None:
        """Take the earlier attempts, if they come only after figures have been sent without them."""
        self._earlier, self._lenders = list(earlier), [breakdown.attempt for breakdown in reversed(earlier)]
        self._owes_restart_alert = bool(earlier)
        if rolling is not None:
            downtime = self.account(final_only=True).breakdowns[-1].downtime_before
            if downtime and self._position is not None:
                rolling.add_downtime(round(self._attempt.start_time * 1e6), downtime)
            self._rolling.put_before(rolling)
        self._alert_of_crash_loop()

    def account(self, *, final_only: bool = False, status: str | None = None) -> Account:
        breakdown = judge(self._attempt, status or self._attempt.status, self._lenders, final_only=final_only)
        return build_account([*self._earlier, breakdown])

    def rows(self, block: Steps) -> None:
        if self._owes_restart_alert and block.stride:
            self._owes_restart_alert = False
            if self._earlier or self._attempt.carried is not None:
                account = self.account(final_only=True)
                self._alert(alerts.on_restart(account), account)
        if not self.has_readers:
            return
        self._release()
        times = row_math.step_times(block)
        if block.stride != 1 and not row_math.times_whole_rows(self._attempt.start.framework):
            times = [time // block.stride for time in times]
        self._step_times += times
        del self._step_times[:-10_000]
        if self._details:
            self._recent_steps += times[max(0, _ROWS_BEFORE_A_TIMELINE - self._rows_seen) :]
            self._rows_seen += len(times)
            if block.stride:
                self._last_step_time = self._attempt.wall_time(block.at + row_math.length(block))
            self._unplaced.append(block)
            if self._attempt.ledger.rows >= _ROWS_BEFORE_A_TIMELINE:
                self._place(judge(self._attempt, "running", self._lenders, final_only=True).rules)

    def window(self, window: Window, timers: Mapping[str, TimerRange], ranks: int) -> None:
        if not (self.has_readers or window.flops):
            return
        attempt, time = self._attempt, self._attempt.wall_time(window.at)
        account = self.account(final_only=True)
        rules = account.breakdowns[-1].rules
        start_up = attempt.ledger.start_up_excess(rules, window.step - window.steps, window.step)
        several = attempt.start.world_size > 1
        cycles = attempt.ledger.parts.last_window
        values = window_metrics(window, timers, attempt.measurements, start_up, several, cycles)
        if not window.steps:
            # What trails the last step would repeat that step's keys with a sliver of their time.
            values = {k: v for k, v in values.items() if not k.startswith(("timers/train/", "data/train/"))}
        elif times := sorted(self._step_times):
            if metrics.STEP_TIME in values and row_math.times_whole_rows(attempt.start.framework):
                values[metrics.STEP_TIME] *= attempt.ledger.steps / attempt.ledger.rows
            middle = times[(len(times) - 1) // 2]
            values[metrics.STEP_DEVIATION] = sum([abs(each - middle) for each in times]) / len(times) / 1e6
            if (remaining := remaining_time(account)) is not None:
                values[metrics.REMAINING_SECONDS] = sum(remaining)
            if several:
                values["ranks/reporting"] = float(ranks)
            self._held = self._goodput(account, window.step, time)
        self._step_times = []
        if values:
            self._publish([Record("metrics", window.step, time, values)])

    def record(self, record: JournalRecord) -> None:
        if isinstance(record, _records.Scalars):
            values = dict(record.values)
            if metrics.EPOCH_SAMPLES in values:
                values[metrics.EPOCH_SAMPLES] *= self._attempt.measurements.data_parallel_size
                values = with_guesses_marked(values, self._attempt.measurements)
            self._send("epoch" if record.epoch else "metrics", record.step, record.at, values)
        elif isinstance(record, _records.System):
            values = dict(record.values)
            for device in record.devices:
                values.update(metrics.device_keys(device.kind, device.index, device.values))
            self._send(
                "system", record.step, record.at, values, {"host": record.host, "rank": str(record.rank)}
            )
        elif isinstance(record, _records.Pipeline) and record.rank == 0:
            self._send(
                "metrics", record.step, record.at, combine_pipelines(self._attempt.measurements.pipelines)
            )
        elif isinstance(record, _records.Survey) and record.rank == 0 and record.method and record.time > 0:
            share = {metrics.HOST_PERCENT: 100 * record.host / record.time}
            self._send("metrics", record.step, record.at, share)
        elif isinstance(record, _records.Begin):
            self._alert_of_crash_loop()
        elif isinstance(record, _records.Event):
            self._send("event", record.step, record.at, {"name": record.name, "message": record.message})

    def send_goodput_if_older(self, seconds: float) -> None:
        """Send the goodput if the last was sent over `seconds` ago.

        It is as of the latest record, whatever step that falls in.
        """
        if monotonic() - self._goodput_sent_at < seconds:
            return
        account = self.account()
        last = account.breakdowns[-1]
        self._held = self._goodput(account, last.end_step or 0, last.last_seen)
        self._release()

    def alert_of_end(self, account: Account) -> None:
        self._alert(alerts.on_end(account), account, ending=account.breakdowns[-1].status)

    def finish(self, account: Account, report: _FinalReport | None) -> None:
        """Publish the attempt's last records.

        `account` ends with this attempt. Only the run's last attempt comes with a report.
        """
        last = account.breakdowns[-1]
        step, time = last.end_step or 0, last.last_seen
        if self._details:
            self._unplaced += [last.open_row] if last.open_row is not None else []
            self._place(last.rules)
            if self._attempt.status != "running":
                self._publish([Record(_details.ENDING, step, time, {"detail": self._attempt.status})])
        if self._held and self._held[0].step != step:
            self._release()
        self._held = self._goodput(account, step, time, open_is_placed=True)
        self._release()
        if report is not None:
            self._publish([summary_record(account, report)])

    def offer_page(self, make: Callable[[], str | None]) -> None:
        """Offer the page to sinks, after `finish`. A sink that wants it calls `make`, on its own thread."""
        self._publish([Record(_details.PAGE, 0, self._attempt.start_time, {"detail": make})])

    def _alert_of_crash_loop(self) -> None:
        """Send the alert for a crash loop, if this attempt is in one.

        It does not wait for a step, as the next kill may come first.
        """
        if self._owes_restart_alert and self._earlier and self._attempt.start_step is not None:
            alert = alerts.on_restart(account := self.account(final_only=True))
            if alert is not None and alert[0] == alert_names.CRASH_LOOP:
                self._owes_restart_alert = False
                self._alert(alert, account)

    def _alert(self, alert: alerts.NamedMessage | None, account: Account, **labels: str) -> None:
        if alert is not None:
            last, values = account.breakdowns[-1], {"name": alert[0], "message": alert[1]}
            self._publish([Record("event", last.end_step or 0, last.last_seen, values, labels)])

    def _send(
        self, kind: str, step: int, at: int, values: dict[str, Any], labels: dict[str, str] | None = None
    ) -> None:
        self._publish([Record(kind, step, self._attempt.wall_time(at), values, labels or {})])

    def _release(self) -> None:
        if self._held:
            self._publish(self._held)
            self._held = []
            self._goodput_sent_at = monotonic()

    def _goodput(
        self, account: Account, step: int, time: float, *, open_is_placed: bool = False
    ) -> list[Record]:
        wall, last = account.wall, account.breakdowns[-1]
        if not wall:
            return []
        totals = {categories.OTHER: 0, **+account.totals}
        values = {f"badput/{name}": 100 * part / wall for name, part in totals.items()}
        values[metrics.GOODPUT] = values.pop(f"badput/{categories.PRODUCTIVE}", 0.0)
        values[metrics.DROPPED] = float(self._attempt.measurements.dropped.total())
        records = [Record("goodput", step, time, values)]
        if _details.TOTALS in self._details:
            open_totals = last.rules.totals(last.open_row) if last.open_row and not open_is_placed else {}
            detail = _details.Totals(
                {name: part / 1e6 for name, part in totals.items()},
                account.failures,
                None if last.rules.typical is None else last.rules.typical / 1e6,
                google_steps.step_deviation([time / 1e6 for time in self._recent_steps]),
                self._rolling.seconds(open_totals),
                self._attempt.measurements.devices,
                self._attempt.measurements.number("total_steps"),
                self._last_step_time,
            )
            records.append(Record(_details.TOTALS, step, time, {"detail": detail}))
        return records

    def _place(self, rules: StepRules) -> None:
        """Lay the waiting rows out in the calendar, for the sinks that need each step."""
        if self._position is None:
            self._position = round(self._attempt.start_time * 1e6)
            if downtime := self.account(final_only=True).breakdowns[-1].downtime_before:
                self._rolling.add_downtime(self._position, downtime)
        for block in self._unplaced:
            start, self._position = self._position, self._position + row_math.length(block)
            if _details.TOTALS in self._details:
                self._rolling.add(block, start, self._position, rules)
            if _details.TIMELINE in self._details:
                rows = [
                    _details.Row(
                        block.step + index * block.stride,
                        block.stride,
                        [
                            _details.Piece(name, self._shown(first), self._shown(last))
                            for name, first, last in row
                        ],
                    )
                    for index, row in enumerate(rules.stretches(block, start))
                ]
                end = row_math.end_step(block)
                self._publish([Record(_details.TIMELINE, end, self._shown(self._position), {"detail": rows})])
        self._unplaced = []

    def _shown(self, position: int) -> float:
        """Give what the wall clock showed at a position in the calendar, which ignores its jumps."""
        if not self._attempt.clock_jumps:
            return position / 1e6
        return self._attempt.wall_time(position - round(self._attempt.start.origin * 1e6))


def summary_record(account: Account, report: _FinalReport) -> Record:
    last = account.breakdowns[-1]
    values = {"report": report.to_dict(), "text": str(report)}
    return Record("summary", last.end_step or 0, last.last_seen, values)


def run_info(name: str, folder: str, account: Account) -> RunInfo:
    attempt = account.breakdowns[-1].attempt
    stage = attempt.start.stage
    return RunInfo(
        name=name if stage == _records.FIT else f"{name}/{stage}",
        folder=folder,
        attempt=account.attempts,
        start_step=attempt.start_step or 0,
        world_size=attempt.start.world_size,
        run_id=account.run_id,
        attempt_id=attempt.start.token,
        start_time=attempt.start.origin,
        host=attempt.start.host,
        device=str(attempt.measurements.settings.get("device") or ""),
        earlier_alerts=alerts.raised_earlier(account),
        stage=stage,
    )
