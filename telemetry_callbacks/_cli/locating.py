"""Finds the run that a path on the command line means, and reads it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from telemetry_callbacks._cli.terminal import reading, tell
from telemetry_callbacks._core import clock
from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._journal import runs, storage
from telemetry_callbacks._journal.loading import open_run
from telemetry_callbacks._journal.summaries import Summaries
from telemetry_callbacks._report.build import report_from_records, report_on
from telemetry_callbacks._report.fleet.folders import is_folder, run_folders
from telemetry_callbacks._report.model import Report

_MAX_OTHER_FOLDERS = 20_000


def default_folder() -> str:
    path = "." if storage.has_journal(os.getcwd()) else storage.DEFAULT_LOG_DIR
    if not os.path.isdir(path):
        raise InputError(f"There is no ./{path} here. Give a run's folder, or the log_dir that holds it.")
    return path


def locate(path: str | None) -> str:
    """Give the run's folder or the file that `path` means.

    Of several runs under it, that is the one that was last alive.
    """
    if path == "-":
        return path
    path = default_folder() if path is None else path
    if not path:
        raise InputError("The path is empty.")
    location = storage.absolute(path)
    if storage.has_journal(location):
        return location
    if not is_folder(location):
        if os.path.basename(os.path.dirname(os.path.dirname(location))) == "journal":
            raise InputError(f"{path} is one file of a journal. Give the run's folder, above journal/.")
        return location
    last_seen = {}
    for folder in run_folders(location, _MAX_OTHER_FOLDERS):
        with contextlib.suppress(PermissionError):
            if found := runs.outlines(folder):
                last_seen[folder] = max(outline.last_seen for outline in found)
    if not last_seen:
        raise InputError(f"{path} holds no run. Give a run's folder, or the log_dir that holds it.")
    latest = max(last_seen, key=last_seen.__getitem__)
    which = f"the latest of {len(last_seen)} runs" if len(last_seen) > 1 else "the latest run"
    tell(f"using {which} in {path}: {latest[len(location) :].lstrip('/' + os.sep)}")
    return latest


def reader(location: str, number: int | None) -> Callable[[], Report]:
    """Give a function that reports on a run's folder again and again. Each time only what is new is read."""
    summaries = Summaries(location)
    return lambda: report_on(open_run(location, clock.current.wall(), number, summaries=summaries))


def is_run_folder(location: str) -> bool:
    return location != "-" and storage.has_journal(location)


def read(location: str, number: int | None = None) -> Report:
    if not is_run_folder(location):
        from telemetry_callbacks._interop.google_reader import read_entries_file

        if number is not None:
            raise InputError("--run needs a run's folder, not a file.")
        with reading(os.path.getsize(location) if os.path.isfile(location) else None, "Reading") as progress:
            google = read_entries_file(location, progress)
        return report_from_records(google.name, google.attempts, google.notes)
    with reading(sum(file.size for file in storage.journal_files(location)), "Reading") as progress:
        return report_on(open_run(location, clock.current.wall(), number, progress))
