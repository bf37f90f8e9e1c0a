"""The row that the end of a fit leaves beside its journal, so that a listing need not read the journal.

It is only a cache. It counts while it is whole, was made by this release, and the journal is as it was.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence

import msgspec

from ..._core.version import __version__
from ..._journal import storage
from ..._journal.storage import JournalFile
from ..._ledger.state import layout_of
from ..model import Report
from .row import RunRow, row_of

_TAIL_BYTES, _LEAST_TAIL_BYTES = 1 << 18, 1 << 12  # checked of a run, and of each attempt


class _Stored(msgspec.Struct):
    release: str
    layout: int  # of `RunRow`, whose new fields would otherwise load as unknown
    sizes: list[tuple[str, int, int]]  # the token, size and time of each attempt's journal
    tail_checksum: int | None
    row_checksum: int
    row: msgspec.Raw


_decode_stored = msgspec.json.Decoder(_Stored).decode
_decode_row = msgspec.json.Decoder(RunRow).decode


def keep_row(report: Report) -> None:
    """Store the run's row beside its journal, if it is final.

    Call this once the attempt's journal is closed.
    """
    if (run_dir := report._run.folder) is None or not _is_final(report):
        return
    by_token = {file.token: file for file in storage.journal_files(run_dir)}
    tokens = [breakdown.attempt.start.token for breakdown in report._account.breakdowns]
    if not by_token.keys() >= set(tokens):
        return
    files = [by_token[token] for token in tokens]
    # The folder may be moved, so the reader fills in where it is. `json` takes any text that a label holds.
    row = json.dumps(msgspec.to_builtins(msgspec.structs.replace(row_of(report), run_dir=""))).encode()
    stored = _Stored(
        __version__,
        layout_of(RunRow),
        _sizes(files),
        _tail_checksum(run_dir, files),
        zlib.crc32(row),
        msgspec.Raw(row),
    )
    storage.write_whole(_location(run_dir, files), msgspec.json.encode(stored))


def stored_row(run_dir: str, files: Sequence[JournalFile]) -> RunRow | None:
    """The row of the run that consists of exactly these attempts, if one was kept and still holds."""
    try:
        stored = _decode_stored(storage.read(_location(run_dir, files)))
        if (stored.release, stored.layout, stored.sizes) != (__version__, layout_of(RunRow), _sizes(files)):
            return None
        if stored.row_checksum != zlib.crc32(stored.row):
            return None
        if _tail_checksum(run_dir, files) not in (None, stored.tail_checksum):
            return None
        row: RunRow = _decode_row(stored.row)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    row.run_dir = run_dir
    return row


def _is_final(report: Report) -> bool:
    """Whether the run's figures can no longer change.

    Other ranks may still be writing why they failed, or steps that never reached rank zero.
    """
    last = report._account.breakdowns[-1]
    if last.attempt.start.world_size == 1:
        return last.status not in ("running", "exited")
    return last.status == "completed" and not last.attempt.partial_steps


def _location(run_dir: str, files: Sequence[JournalFile]) -> str:
    """Give the stored row's file, named after the run's first attempt so that each later one replaces it."""
    return storage.join(run_dir, "summary", f"row-{files[0].token}.json")


def _sizes(files: Sequence[JournalFile]) -> list[tuple[str, int, int]]:
    """Give each journal's token and size, and the modification time of a long one.

    The checksum covers a short journal whole, so its time does not matter, and a copy keeps its row.
    """
    return [(file.token, file.size, file.modified if file.size > _tail_size(files) else 0) for file in files]


def _tail_size(files: Sequence[JournalFile]) -> int:
    return max(_LEAST_TAIL_BYTES, _TAIL_BYTES // len(files))


def _tail_checksum(run_dir: str, files: Sequence[JournalFile]) -> int | None:
    """Give a checksum of the journals' ends, or None in a bucket.

    A power cut can leave a file its size and take its last writes. A bucket's objects are whole.
    """
    if storage.is_url(run_dir):
        return None
    return zlib.crc32(b"".join(file.tail(_tail_size(files)) for file in files))
