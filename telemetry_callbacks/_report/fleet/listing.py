"""Reads a row for every run under some folders. It needs no write access."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..._core import clock
from ..._core.errors import InputError
from ..._core.guard import Guard, log
from ..._core.text import printable, without_password
from ..._journal import storage
from ..._journal.loading import Run, open_runs
from ..build import report_on
from .export import as_dicts
from .folders import is_folder, reading, run_folders
from .labels import PackedLabels
from .row import DAMAGED, RunRow, row_of
from .stored import stored_row

MAX_OTHER_FOLDERS = 200_000

_Path = str | os.PathLike[str]


def list_runs(
    log_dir: _Path | Iterable[_Path] = storage.DEFAULT_LOG_DIR,
    *more_log_dirs: _Path,
    last_seconds: float | None = None,
) -> list[dict[str, Any]]:
    """A plain dict for each run, as in `telemetry-callbacks runs --json`, ready for `pandas.DataFrame`.

    The run that was alive most recently comes last. A run that cannot be read has the status "damaged",
    and a `reason`.

    Args:
        log_dir: A folder that holds runs, as a path or an fsspec URL, or a list of them.
        more_log_dirs: Further such folders.
        last_seconds: Keep only the runs that were alive at some moment in this much time before now.

    Raises:
        ValueError: One of the folders does not exist.
    """
    log_dirs = [log_dir] if isinstance(log_dir, str | os.PathLike) else list(log_dir)
    return as_dicts(read_rows([*log_dirs, *more_log_dirs], last_seconds))


def read_rows(
    log_dirs: Sequence[_Path],
    last_seconds: float | None = None,
    track: Callable[[Iterable[list[RunRow]], int], Iterable[list[RunRow]]] = lambda folders, total: folders,
    *,
    may_fork: bool = False,
) -> list[RunRow]:
    """Read a row for each run under `log_dirs`, the most recently alive last.

    `track` wraps the reading of the folders, to show its progress.
    """
    if last_seconds is not None and not last_seconds > 0:
        raise InputError(f"last_seconds must be above 0, not {last_seconds!r}.")
    names = _folder_names(log_dirs)
    with reading(_folder_rows, list(names), may_fork) as read:
        rows = [_compact(row) for found in track(read, len(names)) for row in found]
    for row in rows:
        row.run_name = row.run_name or names.get(row.run_dir, "")
        row.run_dir = without_password(row.run_dir)
    if last_seconds is not None:
        since = clock.current.wall() - last_seconds
        # Nothing says when a damaged run was alive, so it stays in view.
        rows = [row for row in rows if row.last_seen is None or row.last_seen >= since]
    return sorted(rows, key=lambda row: (row.last_seen or 0.0, row.run_dir, row.run or 0))


def _compact(row: RunRow) -> RunRow:
    """Shrink a row as it comes in: what many runs repeat is kept once."""
    row.labels = PackedLabels(row.labels)
    row.seconds = {sys.intern(name): time for name, time in row.seconds.items()}
    row.device_seconds_by_category = {
        sys.intern(name): time for name, time in row.device_seconds_by_category.items()
    }
    for fix in row.findings:
        fix.category, fix.title, fix.advice = map(sys.intern, (fix.category, fix.title, fix.advice))
    return row


def _folder_names(log_dirs: Sequence[_Path]) -> dict[str, str]:
    """Each run's folder once, however many paths and links lead to it, with its name under its log_dir."""
    found: dict[str, tuple[str, str]] = {}
    for given in log_dirs:
        if not os.fspath(given):
            raise InputError("The path is empty.")
        log_dir = storage.absolute(given)
        if not is_folder(log_dir):
            raise InputError(f"{log_dir} is a file. Give a folder that holds runs.")
        for folder in run_folders(log_dir, MAX_OTHER_FOLDERS):
            real = folder if storage.is_url(folder) else os.path.realpath(folder)
            if real not in found or folder == real != found[real][0]:
                name = folder[len(log_dir) :].lstrip("/" + os.sep).replace(os.sep, "/")
                found[real] = folder, name or os.path.basename(folder)
    return dict(found.values())


def _folder_rows(folder: str) -> list[RunRow]:
    return _unless_damaged(lambda: _read_folder(folder), RunRow("", folder, DAMAGED))


def _read_folder(folder: str) -> list[RunRow]:
    files = storage.journal_files(folder)
    if not files:
        raise InputError("Rank zero's journal is missing.")
    if (whole := stored_row(folder, files)) is not None:
        whole.run = 1
        return [whole]
    unread = {file.token: file for file in files}
    rows = []
    for run in open_runs(folder, clock.current.wall()):
        own = [unread.pop(source.start.token, None) for source in run.sources]
        if all(own) and (kept := stored_row(folder, list(filter(None, own)))) is not None:
            kept.run = run.number
            rows.append(kept)
        else:
            damaged = RunRow(run.name, folder, DAMAGED, run=run.number)
            rows += _unless_damaged(functools.partial(_read_run, run), damaged)
    if not rows:
        empty = not any(file.size for file in files)
        raise InputError("Its journal is empty." if empty else "Its journal has no readable first line.")
    if unread and rows[-1].reason is None:
        numbers = ", ".join(str(file.number) for file in unread.values())
        rows[-1].reason = f"The journal of attempt {numbers} has no readable first line, and is left out."
    return rows


def _read_run(run: Run) -> list[RunRow]:
    return [row_of(report_on(run))]


class _ListingGuard(Guard):
    """A guard that logs no warning, since a fault is told in its run's row."""

    def fault(self, what: str, error: BaseException) -> None:
        log.debug("%s failed", what, exc_info=error)


def _unless_damaged(read: Callable[[], list[RunRow]], damaged: RunRow) -> list[RunRow]:
    with _ListingGuard().outside(f"Reading {damaged.run_dir}") as shield:
        return read()
    error = shield.error
    if isinstance(error, InputError):
        reason = str(error).replace(storage.join(damaged.run_dir, ""), "")
    elif isinstance(error, OSError) and error.strerror:
        reason = f"It cannot be read: {error.strerror}."
    else:
        # A storage client's own message may hold a signed URL.
        reason = f"Reading it failed with {type(error).__name__}."
    damaged.reason = printable(reason)
    return [damaged]
