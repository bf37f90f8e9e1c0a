"""Writes one rank's journal. Calls may block or raise, so they come from a thread that nothing waits for."""

from __future__ import annotations

import contextlib
import errno
import os
from dataclasses import replace

from . import storage
from .storage import JournalFile

_SEGMENT_BYTES = 1 << 17
_LARGER_SEGMENTS_FROM = 64  # four times as large, so that a long run's folder stays quick to list


class Writer:
    """Writes one rank's journal of an attempt, by appending to one file where it can.

    A bucket cannot append, so there the journal is a series of segments.

    The newest segment is written whole each time, until it is full. Where a file cannot be written twice,
    as on Mountpoint for S3 without `--allow-overwrite`, each write is a segment.
    """

    def __init__(self, run_dir: str, rank: int, number: int, token: str) -> None:
        self.file = JournalFile(number, token)  # what has been written; any thread may read this
        self.appends = not storage.is_bucket(run_dir)
        self.overwrites = True
        self._stem = storage.file_stem(run_dir, rank, number, token)
        self._segment = b""

    def write(self, pending: bytearray, head: bytes) -> None:
        """Move what can be written out of `pending`. `head` reopens a journal that was deleted."""
        if self.appends:
            try:
                self._append(pending, head)
                return
            except OSError as error:
                if error.errno not in storage.UNSUPPORTED:
                    raise
                self.appends = False
        if self._segment:
            try:
                self._upload(len(self.file.parts) - 1, pending)
                return
            except OSError as error:
                if error.errno not in (*storage.UNSUPPORTED, errno.EEXIST):
                    raise
                self.overwrites, self._segment = False, b""
        self._upload(len(self.file.parts), pending)

    def remove(self) -> None:
        for part in self.file.parts:
            storage.remove(part)
        if not storage.is_url(folder := self._stem):
            with contextlib.suppress(OSError):
                for _ in ("rank", "journal", "run"):
                    os.rmdir(folder := os.path.dirname(folder))

    def _append(self, pending: bytearray, head: bytes) -> None:
        """Append `pending` to the journal's file.

        It reopens the file each time: on network file systems only a close makes data visible.
        """
        path = f"{self._stem}.jsonl"
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        try:
            descriptor = os.open(path, flags)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
            if self.file.size and not pending.startswith(head.partition(b"\n")[0]):
                pending[:0] = head
            self._set(0, path, 0)
        try:
            # A write that failed, even as late as its close, may have left any part of its bytes.
            done = max(0, os.fstat(descriptor).st_size - self.file.size)
            while done < len(pending):
                done += os.write(descriptor, pending[done:])
        finally:
            os.close(descriptor)
        self._set(0, path, self.file.size + len(pending))
        pending.clear()

    def _upload(self, index: int, pending: bytearray) -> None:
        path, content = f"{self._stem}.part-{index:06d}.jsonl", self._segment + pending
        storage.write_whole(path, content)
        self._set(index, path, len(content))
        room = _SEGMENT_BYTES * (4 if index >= _LARGER_SEGMENTS_FROM else 1)
        self._segment = content if self.overwrites and len(content) < room else b""
        pending.clear()

    def _set(self, index: int, path: str, size: int) -> None:
        file = self.file
        self.file = replace(file, parts=(*file.parts[:index], path), sizes=(*file.sizes[:index], size))
