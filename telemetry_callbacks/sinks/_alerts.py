"""Turns events into messages for people: one for each problem, and not too many."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._core import alert_names
from .._core.text import printable
from ._base import Record, RunInfo

QUIET_SECONDS = 900.0  # after a message, for alerts of its kind
VERDICT_SECONDS = 5.0  # how long an alert waits for the fuller one that may replace it
RESULT = "result"
_LONGEST_MESSAGE = 2000

# One problem can raise two events, of which the second says more.
_FULLER = {alert_names.HANG: alert_names.HANG_RANKS, alert_names.RESTART: alert_names.CRASH_LOOP}
_FIRST_ATTEMPT_OF_A_LOOP = 3
_DOWN = frozenset({alert_names.FAILURE, alert_names.CRASH_LOOP, alert_names.PREEMPTION})


class Alert(NamedTuple):
    """One message for people about a problem, or about the run's result."""

    name: str
    step: int
    message: str  # on one line; empty for a result that comes alone
    report: Mapping[str, Any] | None = None  # where the message also gives the fit's result


class AlertFilter:
    """Picks the alerts of one attempt that are worth a message, and merges and limits them.

    Whoever uses it must call `take` again at `due`, even with no new record.
    """

    def __init__(self, run: RunInfo) -> None:
        self._worth_holding = {
            alert_names.HANG: run.world_size > 1,
            alert_names.RESTART: run.attempt >= _FIRST_ATTEMPT_OF_A_LOOP,
        }
        self._held: dict[str, tuple[Record, float]] = {}
        self._limit = _RateLimit()
        self._tells_result: bool | None = None  # None until an alert has told of the attempt's end
        for name, raised_at in run.earlier_alerts:
            self._limit.admit(name, raised_at)

    @property
    def due(self) -> float | None:
        """When the first alert that is being held back must go out, by `time.monotonic`."""
        return min((until for _, until in self._held.values()), default=None)

    @property
    def unsent(self) -> int:
        """Alerts that the rate limit stopped, and that no later message has mentioned."""
        return self._limit.unsent.total()

    def take(self, records: Iterable[Record], *, last: bool = False) -> list[Alert]:
        """The messages to send now. With `last`, or with the summary among the records, none is held back."""
        now = time.monotonic()
        ready, summary = [], None
        for record in records:
            name = record.values.get("name") if record.kind == "event" else None
            if record.kind == "summary":
                summary = record
            elif name in alert_names.ALERTS:
                self._held = {key: held for key, held in self._held.items() if _FULLER.get(key) != name}
                # The alert of an attempt's end waits for the result, so that the two are one message.
                if self._worth_holding.get(name) or "ending" in record.labels:
                    self._held.setdefault(name, (record, now + VERDICT_SECONDS))
                else:
                    ready.append(record)
        for name, (record, until) in list(self._held.items()):
            if last or summary is not None or until <= now:
                ready.append(record)
                del self._held[name]
        ready.sort(key=lambda record: ("ending" in record.labels, record.time))
        alerts = [alert for record in ready if (alert := self._limited(record))]
        if summary is not None:
            self._add_result(summary, alerts, merge=bool(ready) and "ending" in ready[-1].labels)
        return alerts

    def _limited(self, record: Record) -> Alert | None:
        name = record.values["name"]
        more = self._limit.admit(name, record.time)
        if "ending" in record.labels or name == alert_names.PREEMPTION:
            self._tells_result = more is not None
        if more is None:
            return None
        message = printable(str(record.values.get("message") or name)[:_LONGEST_MESSAGE])
        if more:
            message += f" ({more:,} more like it since the last message.)"
        return Alert(_kind_of(name), record.step, message)

    def _add_result(self, summary: Record, alerts: list[Alert], *, merge: bool) -> None:
        """Add the run's result to the alerts, unless it would repeat one that was held back.

        A bad result shares the fate of the alert that it would repeat.
        """
        report = summary.values.get("report") or {}
        if self._tells_result is None and report.get("status") == "preempted":
            self._tells_result = self._limit.admit(alert_names.PREEMPTION, summary.time) is not None
        if self._tells_result and merge:
            alerts[-1] = alerts[-1]._replace(report=report)
        elif self._tells_result is not False or report.get("status") == "completed":
            alerts.append(Alert(RESULT, summary.step, "", report))


class _RateLimit:
    """Lets one alert of a kind through in each quiet period.

    It goes by the alerts' own times, so that a later attempt, or `sync`, can work out what has been sent.
    """

    def __init__(self) -> None:
        self.unsent: Counter[str] = Counter()
        self._sent_at: dict[str, float] = {}
        self._has_said_restart = False  # and nothing since about the job being down

    def admit(self, name: str, raised_at: float) -> int | None:
        """Give the number of like alerts that were stopped before this one, or None if it is stopped too."""
        kind = _kind_of(name)
        if kind == alert_names.RESTART and self._is_quiet(alert_names.CRASH_LOOP, raised_at):
            return None
        # A channel's last word on a job that is dead must not be that it has resumed.
        is_correction = kind in _DOWN and self._has_said_restart
        if self._is_quiet(kind, raised_at) and not is_correction:
            self.unsent[kind] += 1
            return None
        self._sent_at[kind] = raised_at
        if kind in _DOWN or kind == alert_names.RESTART:
            self._has_said_restart = kind == alert_names.RESTART
        return self.unsent.pop(kind, 0)

    def _is_quiet(self, kind: str, now: float) -> bool:
        return kind in self._sent_at and abs(now - self._sent_at[kind]) < QUIET_SECONDS


def _kind_of(name: str) -> str:
    return alert_names.HANG if name == alert_names.HANG_RANKS else name


def slack_text(line: str) -> str:
    """Escape text so that it cannot mention anyone, or disguise a link, in Slack and its relatives."""
    return without_mentions(line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"))


def without_mentions(line: str) -> str:
    return re.sub(r"@(?=\w)", "@\N{ZERO WIDTH SPACE}", line)
