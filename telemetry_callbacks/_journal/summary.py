"""The fold of one journal up to one of its lines, in a form that can be stored and taken up again."""

from __future__ import annotations

import functools
import zlib

from msgspec import DecodeError, Struct

from .._core.version import __version__
from .._ledger.attempt import Attempt
from .._ledger.series.overview import Overview
from .._ledger.state import dump_state, layout_of, load_state
from .codec import Names
from .peer_stamps import PeerStamp
from .storage import JournalFile

_TAIL_BYTES = 4096
_QUICKLY_CHECKED_BYTES = 64 << 20


class Summary(Struct):
    """The fold of a journal up to `offset`, with the checksums that tie it to that journal."""

    attempt: Attempt
    overview: bytes  # stays encoded, since a report needs none of it
    names: Names = {}
    offset: int = 0  # how much of the journal is in it
    checksum: int = 0  # of all those bytes
    tail_checksum: int = 0  # of the last of them
    seen: tuple[int, int] = (0, 0)  # the journal's size and time when all those bytes were last read
    peers: PeerStamp | None = None  # of the other ranks' journals, if they went into it

    def dump(self) -> bytes:
        body = dump_state(self)
        return _check(body) + body


def load_summary(data: bytes) -> Summary | None:
    """Decode a summary, or give None if it is torn or damaged, or another release stored it."""
    if data[:4] != _check(body := data[4:]):
        return None
    try:
        return load_state(body, Summary)
    except DecodeError:
        return None


def is_made_from(summary: Summary, file: JournalFile, *, reads_all: bool) -> bool:
    """Whether the journal still begins with the lines that the summary holds.

    Unless it `reads_all` and that is quick, it goes by the last of them, which any change of length moves.
    """
    if file.modified and summary.seen == (file.size, file.modified):
        return True
    if summary.tail_checksum != tail_checksum(file, summary.offset):
        return False
    # Growth explains a new time. A journal that has not grown was copied, or else changed in place.
    is_worth_reading = summary.seen[0] == file.size or summary.offset <= _QUICKLY_CHECKED_BYTES
    if reads_all and file.modified and is_worth_reading:
        return summary.checksum == _checksum(file, 0, summary.offset)
    return True


def tail_checksum(file: JournalFile, offset: int) -> int:
    return _checksum(file, max(0, offset - _TAIL_BYTES), offset)


def _checksum(file: JournalFile, start: int, end: int) -> int:
    checksum = 0
    for chunk in file.chunks(start):
        checksum = zlib.crc32(chunk[: end - start], checksum)
        if (start := start + len(chunk)) >= end:
            break
    return checksum


def _check(body: bytes) -> bytes:
    return zlib.crc32(body, _layout()).to_bytes(4, "big")


@functools.cache
def _layout() -> int:
    """Give a checksum of the release and of the stored types' fields.

    A field that is new would otherwise load with its default, as if nothing had been counted in it.
    """
    return zlib.crc32(__version__.encode(), layout_of(Summary) ^ layout_of(Overview))
