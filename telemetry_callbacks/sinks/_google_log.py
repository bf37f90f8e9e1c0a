"""Sends one attempt's entries to Cloud Logging, with stable insert ids and within the service's limits."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from .._core.errors import InputError
from .._interop import google_client
from .._interop.google_client import LogEntry
from .._interop.google_names import log_path
from ._base import Record, RunInfo, SetupError
from ._google_delivery import Delivery, Request

# The service takes 10 MB and 1,000 resources. Small requests also hold the GIL only briefly.
_REQUEST_ENTRIES = 1000
_REQUEST_BYTES = 2_000_000


class LogConnection:
    """One attempt's client for Cloud Logging, which packs its entries into requests."""

    def __init__(
        self, run: RunInfo, client: Any, project: str | None, resource: dict[str, Any] | None = None
    ) -> None:
        try:
            self._client = google_client.logging_client(client, project)
        except InputError as error:
            raise SetupError(str(error)) from error
        self.project: str = project or self._client.project
        self._resource = resource or {"type": "global", "labels": {"project_id": self.project}}
        self.attempt_key = _digest(run.name, run.attempt_id or (run.run_id, run.attempt, run.start_time))

    def record_id(self, record: Record) -> str:
        """Give an id that is the same whenever this record is sent, so that the service merges repeats."""
        content = dict(record.values) if record.kind == "event" else sorted(map(str, record.values))
        identity = _digest(record.kind, record.step, sorted(record.labels.items()), content)
        return f"{self.attempt_key}-{round(record.time * 1e6)}-{identity}"

    def queue(self, delivery: Delivery, log: str, entries: Sequence[tuple[LogEntry, int, int]]) -> None:
        """Add requests for (entry, its record's index, its rough size)."""
        path = log_path(self.project, log)
        first = size = 0
        for last, (_, _, entry_size) in enumerate(entries, 1):
            size += entry_size
            if last == len(entries) or last - first == _REQUEST_ENTRIES or size >= _REQUEST_BYTES:
                part, owners, _ = zip(*entries[first:last], strict=True)
                send = functools.partial(
                    google_client.write_entries, self._client, path, self._resource, part
                )
                delivery.requests.append(Request(send, owners))
                first, size = last, 0


def utc(time: float) -> datetime:
    return datetime.fromtimestamp(time, timezone.utc)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
