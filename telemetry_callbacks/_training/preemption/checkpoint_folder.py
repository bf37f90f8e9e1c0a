"""Writes a checkpoint so that it is whole or plainly unfinished, whenever the job is killed.

It is written in a hidden folder, flushed and renamed. Where the folder cannot rename, as on a mounted bucket,
it is written under its final name, between a start marker and an end marker.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from ..._core.guard import Guard
from ..._journal import storage
from ..._platform.ranks import barrier
from ..._platform.ranks.meeting import Combine

_SAVE_SECONDS = 900.0
_STAGING = ".unfinished-"
_STARTED, _FINISHED = ".started", ".finished"


def is_unfinished(checkpoint: str | os.PathLike[str]) -> bool:
    """Whether a checkpoint was begun under its final name, and never finished."""
    path = os.fspath(checkpoint).rstrip("/")
    return os.path.exists(path + _STARTED) and not os.path.exists(path + _FINISHED)


class _RanksAreMissingError(Exception):
    """Raised when a meeting went on without some of the ranks."""


class CheckpointFolder:
    """The folder that `save_on_preemption` names, as one rank of a job sees it."""

    def __init__(self, folder: str | os.PathLike[str], rank: int, ranks: int, guard: Guard) -> None:
        self.path = Path(storage.absolute(folder))
        self._rank, self._ranks, self._guard = rank, ranks, guard

    def is_writable(self) -> bool:
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        return nearest.is_dir() and os.access(nearest, os.W_OK)

    def save(self, name: str, write: Callable[[str], object], *, replaces: bool) -> None:
        """Have `write` make a whole checkpoint at the path that it is given. All ranks call it together.

        One that has the name already may be another job's, so it is kept, unless this one `replaces` it.
        No rank returns before the checkpoint is whole, since a launcher ends the others once one exits.
        """
        try:
            own_choice = self._choose_folder(name, replaces) if self._rank == 0 else ""
            if not (folder := self._meet("folder", own_choice, lambda posts: posts.get(0, b""))):
                return
            written = self.path / folder / name
            written.parent.mkdir(parents=True, exist_ok=True)
            write(str(written))
            leads_host = str(self._rank) in self._meet("written", socket.gethostname(), _host_leaders).split()
            if leads_host or self._ranks == 1:
                for path in (*written.rglob("*"), written):
                    _flush(path)
            self._meet("flushed")
            if self._rank == 0:
                self._publish(written, replaces)
            self._meet("published")
        except _RanksAreMissingError as error:
            self._guard.warn("last save", f"{error} It may be incomplete, and stays marked as unfinished.")
            return
        if leads_host and written.parent.name.startswith(_STAGING):
            # Where hosts have disks of their own, each has written a part.
            with contextlib.suppress(OSError):
                written.rename(self.path / name)
            with contextlib.suppress(OSError):
                written.parent.rmdir()

    def _meet(self, name: str, payload: str = "", combine: Combine | None = None) -> str:
        if self._ranks == 1:  # a fit on one device may be one of many under the same launcher
            return payload
        outcome = barrier.meet(f"last save {name}", _SAVE_SECONDS, None, payload.encode(), combine)
        if problem := barrier.complaint(outcome, "The last save", _SAVE_SECONDS):
            raise _RanksAreMissingError(problem)
        return (outcome.result or b"").decode()

    def _choose_folder(self, name: str, replaces: bool) -> str:
        """Prepare the place for the checkpoint, and give its folder relative to this one, or "" for none."""
        token = os.urandom(6).hex()
        self.path.mkdir(parents=True, exist_ok=True)
        if not storage.is_bucket(str(self.path)) and self._make_by_renaming(_STAGING + token):
            return _STAGING + token
        final = self.path / name
        if replaces and final.exists() and not is_unfinished(final):
            return ""  # it has the same weights, and a kill while writing over it would leave neither
        if _claim(final):
            return "."
        beside = self.path / f"saved-{token}"
        beside.mkdir()
        _claim(beside / name)
        self._guard.warn(
            "name taken", f"{name} is taken and cannot be moved, so this one is in {beside.name}."
        )
        return beside.name

    def _make_by_renaming(self, name: str) -> bool:
        """Make a folder in a way that shows whether the file system can rename one."""
        draft = self.path / f"{name}-draft"
        draft.mkdir()
        try:
            draft.rename(self.path / name)
        except OSError:
            _remove(draft)
            return False
        return True

    def _publish(self, written: Path, replaces: bool) -> None:
        if not written.parent.name.startswith(_STAGING):
            _mark_finished(written)
            return
        final, staging = self.path / written.name, written.parent
        aside = self.path / f"replaced-{staging.name.removeprefix(_STAGING)}"
        moved = 0
        while not _rename_to_free_name(written, final):
            # Another job may take the name again at any moment.
            aside.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                final.rename(aside / (f"{moved}-{final.name}" if moved else final.name))
                moved += 1
        _flush(self.path)
        _remove(staging)
        if replaces or not moved:
            _remove(aside)
        else:
            self._guard.warn("name taken", f"{final.name} was there already, and has moved to {aside.name}.")


def _host_leaders(hosts: dict[int, bytes]) -> bytes:
    """Give the lowest rank of each host."""
    lowest = {host: rank for rank, host in sorted(hosts.items(), reverse=True)}
    return " ".join(map(str, lowest.values())).encode()


def _rename_to_free_name(written: Path, final: Path) -> bool:
    """Rename, unless the name is taken. A folder cannot land on a full one, but a file would on a file."""
    if written.is_file():
        with contextlib.suppress(OSError):  # the name is taken, or the file system has no links
            os.link(written, final)
            return True
    if os.path.lexists(final):
        return False
    try:
        written.rename(final)
    except OSError:
        if os.path.lexists(final):
            return False
        raise
    return True


def _claim(checkpoint: Path) -> bool:
    """Write the start marker, unless the name is taken. Of two jobs, only one can."""
    if checkpoint.exists() or os.path.exists(f"{checkpoint}{_FINISHED}"):
        return False
    try:
        open(f"{checkpoint}{_STARTED}", "x").close()
    except FileExistsError:
        return False
    return True


def _mark_finished(checkpoint: Path) -> None:
    """Write the end marker, and then remove both where the mount allows it."""
    open(f"{checkpoint}{_FINISHED}", "w").close()
    with contextlib.suppress(OSError):
        os.remove(f"{checkpoint}{_STARTED}")
        os.remove(f"{checkpoint}{_FINISHED}")
    _flush(checkpoint.parent)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        storage.remove(str(path))


def _flush(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk before the host shuts down."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
