"""The sink that posts alerts and the run's result to a chat service, or to the user's own."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from .._core.text import counted, duration, printable
from ._alerts import Alert, AlertFilter
from ._base import PartlyDropped, Record, RetryableError, RunInfo, SetupError, Sink
from ._scalars import number
from ._webhook_bodies import Format, body_for, format_for
from ._webhook_http import is_address, post

if TYPE_CHECKING:
    # LightningCLI resolves this import, and masks a value of this type in the configuration that it saves.
    from jsonargparse.typing import SecretStr

URL_VARIABLE = "TELEMETRY_WEBHOOK_URL"
_LONGEST_TITLE = 500

# An address is a secret, and a callback may be pickled into a checkpoint. So a sink holds only a key to this.
_addresses: dict[str, str] = {}


class WebhookSink(Sink):
    """Posts each alert, and one line when the fit ends, to Slack, Discord, Google Chat, Teams or your own.

    Args:
        url: The webhook's address. By default TELEMETRY_WEBHOOK_URL, as it is when training starts.
            It is left out of pickles, except those that start a child process.
        format: The service whose body to send. By default it follows from the address's host.
    """

    _only_kinds_wanted = frozenset({"event", "summary"})
    _modules_to_preload = ("urllib.request", "encodings.idna")

    def __init__(self, url: SecretStr | str | None = None, *, format: Format | None = None) -> None:
        if format is not None and format not in get_args(Format):
            raise ValueError(f"format must be one of {', '.join(get_args(Format))} or None, not {format!r}")
        self._format = format
        self._key: str | None = None
        self._messages: _Messages | None = None
        if url is not None and hasattr(url, "get_secret_value"):
            url = url.get_secret_value()
        # A saved configuration has asterisks in place of the address, which the variable then gives.
        if url is not None and url != "*" * 10:
            if not isinstance(url, str) or not is_address(url.strip()):
                raise ValueError("url must be an http:// or https:// address, or None for " + URL_VARIABLE)
            self._key = os.urandom(16).hex()
            _addresses[self._key] = url.strip()

    def __getstate__(self) -> dict[str, Any]:
        context = sys.modules.get("multiprocessing.context")
        is_for_a_child = context is not None and context.get_spawning_popen() is not None
        address = _addresses.get(self._key or "") if is_for_a_child else None
        return {**vars(self), "_messages": None, "_empty_write_due": None, "address": address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if address := vars(self).pop("address"):
            _addresses[state["_key"]] = address

    def open(self, run: RunInfo) -> None:
        if not self._address():
            lost = " An address passed as url= does not survive pickling." if self._key else ""
            raise SetupError(f"The webhook sink is off: set {URL_VARIABLE} on rank zero's host.{lost}")
        if not is_address(self._address()):
            raise SetupError(f"The webhook sink is off: {URL_VARIABLE} is no http:// or https:// address.")
        self._messages = _Messages(run, self._format or format_for(self._address()))

    def write(self, records: Sequence[Record]) -> None:
        messages = self._messages
        assert messages is not None, "open comes first"
        if records is not messages.batch:  # or else this is a retry, which sends only what is left
            messages.batch = records
            messages.outbox.clear()
            messages.add(records)
        self._empty_write_due = messages.alerts.due
        self._send(messages)
        messages.batch = None

    def close(self) -> None:
        if (messages := self._messages) is None:
            return
        if messages.batch is not None:  # it was given up, and counted as dropped
            messages.batch = None
            messages.outbox.clear()
        messages.add([], last=True)
        self._send(messages)
        self._messages = self._empty_write_due = None

    def _address(self) -> str:
        return _addresses.get(self._key or "") or os.environ.get(URL_VARIABLE, "").strip()

    def _send(self, messages: _Messages) -> None:
        refused = []
        while messages.outbox:
            if time.monotonic() < messages.not_before:
                raise RetryableError("the webhook asked for a pause")
            answer = post(self._address(), messages.outbox[0])
            if answer.is_transient:
                messages.not_before = time.monotonic() + answer.retry_after
                raise RetryableError(f"the webhook is unreachable or busy: {answer.reason}")
            if answer.status in (400, 413, 422):  # about this message alone
                refused.append(answer.reason)
            elif not 200 <= answer.status < 300:
                raise SetupError(
                    f"The webhook sink is off ({answer.reason}). Check that the address is whole, "
                    "and that the webhook and its channel still exist."
                )
            messages.outbox.popleft()
        if refused:
            messages.batch = None
            raise PartlyDropped(len(refused), f"The webhook refused a message ({refused[0]}).")


class _Messages:
    """One attempt's messages, from records to the bodies that wait to be posted."""

    def __init__(self, run: RunInfo, service: Format) -> None:
        self.alerts = AlertFilter(run)
        self.outbox: deque[bytes] = deque()
        self.batch: Sequence[Record] | None = None  # the one that the outbox was filled from
        self.not_before = 0.0
        self._run, self._service = run, service

    def add(self, records: Sequence[Record], *, last: bool = False) -> None:
        for alert in self.alerts.take(records, last=last):
            facts = {"event": alert.name, "step": alert.step, "attempt": self._run.attempt}
            if alert.report is not None:
                facts["status"] = alert.report.get("status")
            body = body_for(self._service, printable(self._text(alert)), facts)
            self.outbox.append(msgspec.json.encode(body))

    def _text(self, alert: Alert) -> str:
        text = f"Run {self._run.name}"
        if alert.message:
            text += f", step {alert.step:,}: {alert.message}"
        if alert.report is not None:
            text += f"{' Result' if alert.message else ''}: {_result(alert.report, alert.step)}"
            if self.alerts.unsent:
                text += f" Held back by the rate limit: {counted(self.alerts.unsent, 'alert')}."
        return text


def _result(report: Mapping[str, Any], step: int) -> str:
    total = number((report.get("progress") or {}).get("total_steps"))
    line = f"{report.get('status', 'ended')} at step {step:,}"
    line += f" of {total:,.0f}." if total and step < total else "."
    goodput, wall = number(report.get("goodput")), number(report.get("wall_seconds"))
    if goodput is not None and wall is not None:
        line += f" Goodput {goodput:.1%} of {duration(wall)}."
    if findings := report.get("findings"):
        line += f" First finding: {str(findings[0].get('title'))[:_LONGEST_TITLE].rstrip('.')}."
    return line
