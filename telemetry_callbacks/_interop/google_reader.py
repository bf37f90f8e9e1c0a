"""Reads the goodput entries that MaxText or `CloudLoggingSink` wrote, from a file or from Cloud Logging."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import msgspec

from .._core import clock
from .._core.errors import InputError
from .._core.extras import require
from .._core.records import JournalRecord, Steps
from .._core.text import printable, well_formed
from . import google_client
from .google_attempts import split_attempts
from .google_entries import EntrySorter
from .google_names import goodput_log, log_path
from .google_rows import journal_records
from .json_objects import json_objects
from .text_files import EXPECTED_FORM, CutShortError, read_blocks

# A project may make 60 list requests a minute.
_REQUEST_SECONDS = 1.05
_BACK_OFF_SECONDS = (2, 4, 8, 16, 32)
# Google's own goodput library asks for more than the first, and the REST reference sets no limit.
# The gRPC reference says that a request for more than the second is rejected.
_LARGE_PAGE, _SAFE_PAGE = 100_000, 1000


@dataclass(frozen=True)
class GoogleRun:
    """A job read from Google's entries, as the journal records of each attempt."""

    name: str
    notes: list[str]
    attempts: list[list[JournalRecord]]


def read_entries_file(path: str, progress: Callable[[int], None] | None = None) -> GoogleRun:
    """Read a file of entries or of their payloads. `progress` gets each read's size."""
    sorter, notes = EntrySorter(), []
    try:
        for entry in json_objects(read_blocks(path, progress), path):
            sorter.add(entry)
    except CutShortError:
        notes.append("The file is cut short, so later entries are missing.")
    return _run(sorter, notes, f"{printable(path)}: holds no Google goodput entries; {EXPECTED_FORM}")


def fetch_entries(
    run_name: str,
    *,
    project: str | None = None,
    log_name: str | None = None,
    days: float = 30,
    client: Any = None,
) -> GoogleRun:
    """Fetch the last `days` of a job's entries. `client` is a Logging client or makes one."""
    if not days > 0:
        raise InputError(f"days must be above 0, not {days}")
    try:
        require("google.cloud.logging_v2", "Reading Cloud Logging", "gcp")
    except ImportError as error:
        raise InputError(str(error)) from error
    client = google_client.logging_client(client, project)
    project = project or client.project
    log = log_path(project, log_name or goodput_log(run_name))
    since = datetime.fromtimestamp(max(0.0, clock.current.wall() - days * 86400), timezone.utc)
    query = (
        f"logName={_quoted(log)} AND jsonPayload.job_name={_quoted(run_name)} "
        f'AND timestamp>="{since:%Y-%m-%dT%H:%M:%SZ}"'
    )
    sorter = EntrySorter()
    for entry in _fetched(client, project, query):
        sorter.add(entry)
    nothing = f"{log} has no goodput entries for the job '{run_name}' from the last {days:g} days"
    return _run(sorter, [], printable(nothing))


def _run(sorter: EntrySorter, notes: list[str], nothing: str) -> GoogleRun:
    latest = {name: at for name, job in sorter.jobs.items() if (at := job.latest()) >= 0}
    if not latest:
        if sorter.unreadable:
            nothing += f" ({sorter.unreadable:,} are damaged, or their times are not Unix seconds)"
        raise InputError(nothing)
    name = max(latest, key=latest.__getitem__)
    if len(latest) > 1:
        notes.append(f"The entries are of {len(latest)} jobs. This is the one that ran last.")
    if sorter.unreadable:
        notes.append(f"{sorter.unreadable} entries could not be read, and are left out.")
    attempts, typical = [], 0
    parts = split_attempts(sorter.jobs.pop(name), notes)
    name = name or "unnamed"
    for attempt in parts:
        records, typical = journal_records(name, attempt, typical)
        attempts.append(records)
    if any(attempt.times and attempt.ending is None for attempt in parts):
        notes.append("Google's entries give no end for the last step before a crash. It counts as typical.")
    if any(isinstance(record, Steps) and record.stride > 1 for record in itertools.chain(*attempts)):
        notes.append("Some steps have no entry. The time up to the next entry is shared among them.")
    return GoogleRun(name, notes, attempts)


def _quoted(text: str) -> str:
    return msgspec.json.encode(well_formed(text)).decode()


def _fetched(client: Any, project: str, query: str) -> Iterator[Any]:
    token, pauses, size = "", iter(_BACK_OFF_SECONDS), _LARGE_PAGE
    while True:
        asked = time.monotonic()
        try:
            entries, token = google_client.list_page(client, project, query, token, size)
        except msgspec.DecodeError as error:
            raise InputError("Cloud Logging's answer could not be read") from error
        except google_client.service_errors() as error:
            status = google_client.status_of(error)
            if status == 400 and size > _SAFE_PAGE:
                size = _SAFE_PAGE
                continue
            if not google_client.is_transient(status) or (pause := next(pauses, None)) is None:
                raise InputError(_explained(status, project)) from error
            time.sleep(pause)
            continue
        yield from entries
        if not token:
            return
        pauses = iter(_BACK_OFF_SECONDS)
        time.sleep(max(0.0, asked + _REQUEST_SECONDS - time.monotonic()))


def _explained(status: int, project: str) -> str:
    if status == 401:
        return google_client.NO_CREDENTIALS
    if status in (403, 404):
        return (
            f"Cannot read the logs of '{printable(project)}'. Check its name, and grant roles/logging.viewer."
        )
    if status == 429:
        return "The project's quota of 60 log reads a minute is used up. Try again later."
    return f"Cloud Logging is unreachable or refused the query (status {status})"
