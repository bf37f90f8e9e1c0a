"""Turns events into messages for people: one for each problem, and not too many."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .._core import alert_names
from .._core.text import printable
from ._base import Record, RunInfo

QUIET_SECONDS = 900.0  # after a message, for alerts of its kind
VERDICT_SECONDS = 5.0  # how long an alert waits for the fuller one that may replace it
_LONGEST_MESSAGE = 2000

# One problem can raise two events, of which the second says more.
_FULLER = {alert_names.HANG: alert_names.HANG_RANKS, alert_names.RESTART: alert_names.CRASH_LOOP}
_FIRST_ATTEMPT_OF_A_LOOP = 3


class Alert(NamedTuple):
    name: str
    step: int
    message: str  # safe to post in a chat


class AlertFilter:
    """Serves one attempt. Whoever uses it must call `take` again at `due`, even with no new record."""

    def __init__(self, run: RunInfo) -> None:
        self._worth_holding = {
            alert_names.HANG: run.world_size > 1,
            alert_names.RESTART: run.attempt >= _FIRST_ATTEMPT_OF_A_LOOP,
        }
        self._held: dict[str, tuple[Record, float]] = {}
        self._sent_at: dict[str, float] = {}
        self._unsent: Counter[str] = Counter()

    @property
    def due(self) -> float | None:
        """When the first alert that is being held back must go out, by `time.monotonic`."""
        return min((until for _, until in self._held.values()), default=None)

    @property
    def unsent(self) -> int:
        """Alerts that the rate limit stopped, and that no later message has mentioned."""
        return self._unsent.total()

    def take(self, records: Iterable[Record], *, last: bool = False) -> list[Alert]:
        """The alerts to send now. With `last`, none is held back."""
        now = time.monotonic()
        ready = []
        for record in records:
            name = record.values.get("name") if record.kind == "event" else None
            if name not in alert_names.ALERTS:
                continue
            self._held = {key: held for key, held in self._held.items() if _FULLER[key] != name}
            if self._worth_holding.get(name):
                self._held.setdefault(name, (record, now + VERDICT_SECONDS))
            else:
                ready.append(record)
        for name, (record, until) in list(self._held.items()):
            if last or until <= now:
                ready.append(record)
                del self._held[name]
        ready.sort(key=lambda record: record.time)
        return [alert for record in ready if (alert := self._limited(record))]

    def _limited(self, record: Record) -> Alert | None:
        name = record.values["name"]
        if name == alert_names.RESTART and alert_names.CRASH_LOOP in self._sent_at:
            return None
        name = alert_names.HANG if name == alert_names.HANG_RANKS else name
        # By the records' own times, so that `sync` sends what the live job would have sent.
        if name in self._sent_at and record.time - self._sent_at[name] < QUIET_SECONDS:
            self._unsent[name] += 1
            return None
        self._sent_at[name] = record.time
        message = chat_text(record.values.get("message") or name)
        if more := self._unsent.pop(name, 0):
            message += f" ({more:,} more like it since the last message.)"
        return Alert(name, record.step, message)


def chat_text(text: object) -> str:
    """On one line, and unable to mention anyone or to disguise a link in Slack and its relatives."""
    line = printable(str(text)[:_LONGEST_MESSAGE])
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@(?=\w)", "@\N{ZERO WIDTH SPACE}", line)
