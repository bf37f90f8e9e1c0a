"""A file that grows, on a disk or on an object store that cannot append."""

from __future__ import annotations

import contextlib
import importlib
import os
import time
from collections.abc import Iterator

from .._core.records import FIT
from .._journal import storage
from ._base import RetryableError, RunInfo

UPLOAD_SECONDS = 5.0  # Cloud Storage allows one update of an object a second
_UPLOAD_BYTES = 500_000  # a larger file is uploaded less often, in proportion


def path_for_stage(path: str | None, run: RunInfo) -> str | None:
    """Give a stage a place beside the one that the user chose, where it would replace the fit's figures."""
    if path is None or run.stage == FIT:
        return path
    stem, ending = os.path.splitext(path.rstrip("/"))
    return f"{stem}-{run.stage}{ending}"


def checked_path(option: str, path: object) -> str | None:
    if path is None:
        return None
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"{option} must be a path or a URL, not {type(path).__name__}")
    if not text:
        raise ValueError(f"{option} is empty: give a path or a URL, or None for the run's folder")
    return text


def preload_store(location: str | None) -> None:
    """Import what writing there will need, without connecting."""
    importlib.import_module("psutil")
    if location is not None and storage.is_url(location):
        storage.check_protocol(location)
        importlib.import_module("fsspec.implementations.chained")


class GrowingFile:
    """A file that a sink appends to, on a disk or on an object store.

    The first `append` replaces whatever is at `location` with `head`. A failed `append` adds nothing.

    On an object store, an outage raises `RetryableError`.
    """

    def __init__(self, location: str, head: bytes = b"") -> None:
        self._location = storage.absolute(location)
        self._appends = not storage.is_bucket(self._location)
        self._held = bytearray(head)  # on a store the whole file; on a disk only what is not yet written
        self._written = 0
        self._unsent = False
        self._next_upload = 0.0

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def append(self, data: bytes) -> None:
        if self._appends:
            self._write(bytes(self._held) + data)
            self._held.clear()
            return
        if time.monotonic() >= self._next_upload:
            self._upload(bytes(self._held) + data)
        else:
            self._unsent = True
        self._held += data

    def flush(self) -> None:
        if self._unsent:
            self._upload(bytes(self._held))

    def _write(self, data: bytes) -> None:
        if self._written:
            try:
                with open(self._location, "ab") as file:
                    file.write(data)
            except OSError:
                with contextlib.suppress(OSError):
                    os.truncate(self._location, self._written)  # a torn record would hide all later ones
                raise
        else:
            storage.write_whole(self._location, data)
        self._written += len(data)

    def _upload(self, data: bytes) -> None:
        with retryable(self._location):
            storage.write_whole(self._location, data)
        self._written, self._unsent = len(data), False
        self._next_upload = time.monotonic() + UPLOAD_SECONDS * max(1, len(data) / _UPLOAD_BYTES)


@contextlib.contextmanager
def retryable(location: str) -> Iterator[None]:
    """Turn an object store's outage into `RetryableError`.

    A refusal or a wrong name is not worth another try.
    """
    try:
        yield
    except (PermissionError, FileNotFoundError):
        raise
    except OSError as error:
        if not storage.is_bucket(location):
            raise
        raise RetryableError(str(error)) from error
