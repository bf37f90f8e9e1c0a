"""The sink for Google Cloud Logging."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._core.extras import require
from .._interop.google_client import LogEntry
from .._interop.google_names import goodput_log
from .._interop.google_writer import GoodputWriter
from ._base import Record, RunInfo
from ._details import ENDING, TIMELINE
from ._google_delivery import Delivery, GoogleSink, check_client, check_text
from ._google_log import LogConnection, utc
from ._google_values import plain, split

_KINDS = frozenset({"metrics", "epoch", "goodput", "system", "event", "summary"})
_GOODPUT_ENTRY_BYTES = 1000  # at most, with long names


class _LoggingConnection(NamedTuple):
    run: RunInfo
    log: LogConnection
    goodput: GoodputWriter


class CloudLoggingSink(GoogleSink):
    """Writes records to the log `telemetry_<run_name>`, and Google's goodput entries to `goodput_<run_name>`.

    Args:
        project: Where the logs go. By default the client's project.
        client: A `google.cloud.logging.Client`, or a function that makes one (a client does not pickle).
            By default one is made from the default credentials when training starts.
        resource: A `google.cloud.logging.Resource`, or a mapping with "type" and "labels". By default
            `global`: the resource is never detected.
    """

    _private_kinds_wanted = frozenset({TIMELINE, ENDING})
    _service = "Cloud Logging"
    _role = "roles/logging.logWriter"
    _connection: _LoggingConnection

    def __init__(self, *, project: str | None = None, client: Any = None, resource: Any = None) -> None:
        require("google.cloud.logging_v2", "CloudLoggingSink", "gcp")
        check_text(project=project)
        check_client(client, "logger")
        self._project, self._client = project, client
        self._resource = None if resource is None else _resource_fields(resource)

    def open(self, run: RunInfo) -> None:
        log = LogConnection(run, self._client, self._project, self._resource)
        self._connection = _LoggingConnection(
            run, log, GoodputWriter(run.name, run.start_step, run.start_time)
        )

    def _prepare(self, delivery: Delivery) -> None:
        run, log, _ = self._connection
        goodput: list[tuple[LogEntry, int, int]] = []
        own: list[tuple[LogEntry, int, int]] = []
        for index, record in enumerate(delivery.records):
            if record.kind in self._private_kinds_wanted:
                goodput += [(entry, index, _GOODPUT_ENTRY_BYTES) for entry in self._goodput_entries(record)]
            elif record.kind in _KINDS:
                own += [(entry, index, size) for entry, size in self._own_entries(record)]
        log.queue(delivery, goodput_log(run.name), goodput)
        log.queue(delivery, f"telemetry_{run.name}", own)

    def _goodput_entries(self, record: Record) -> Iterator[LogEntry]:
        _, log, writer = self._connection
        prefix = log.attempt_key + "-"
        if record.kind == ENDING:
            for key, payload in writer.ending(record.values["detail"], record.time):
                yield LogEntry(prefix + key, utc(record.time), "INFO", payload)
            return
        for step, stride, pieces in record.values["detail"]:
            # The row's end, not the record's time: how rows fall into records may differ in `sync`.
            stamp = utc(pieces[-1].end if pieces else record.time)
            for key, payload in writer.row(step, stride, pieces):
                # The start goes out with whichever row arrives first, so it takes its own time.
                own_stamp = utc(payload["job_start_time"]) if "job_start_time" in payload else stamp
                yield LogEntry(prefix + key, own_stamp, "INFO", payload)  # Google reads no other severity

    def _own_entries(self, record: Record) -> Iterator[tuple[LogEntry, int]]:
        run, log, _ = self._connection
        head = {"run_name": run.name, "attempt": run.attempt, "kind": record.kind, "step": record.step}
        head = plain({**record.labels, **head})
        record_id, severity = log.record_id(record), "WARNING" if record.kind == "event" else "INFO"
        for part, (values, size) in enumerate(split(plain(record.values))):
            yield (
                LogEntry(f"{record_id}-{part}", utc(record.time), severity, {**head, "values": values}),
                size,
            )


def _resource_fields(resource: Any) -> dict[str, Any]:
    if isinstance(resource, Mapping):
        kind, labels = resource.get("type"), resource.get("labels")
    else:
        kind, labels = getattr(resource, "type", None), getattr(resource, "labels", None)
    if not (kind and isinstance(kind, str) and isinstance(labels or {}, Mapping)):
        raise ValueError(f"resource must be a Resource or a mapping with a type and labels, not {resource!r}")
    return {"type": kind, "labels": {str(key): str(value) for key, value in (labels or {}).items()}}
