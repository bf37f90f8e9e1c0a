"""The fold of one journal up to one of its lines, in a form that can be stored and taken up again."""

from __future__ import annotations

import functools
import zlib

from msgspec import DecodeError, Struct

from .._core.records import Start
from .._core.version import __version__
from .._ledger.attempt import Attempt
from .._ledger.series.overview import Overview
from .._ledger.state import dump_state, load_state
from .codec import Names
from .storage import JournalFile

_CHECKED_BYTES = 4096


class Summary(Struct):
    attempt: Attempt
    overview: bytes  # stays encoded, since a report needs none of it
    names: Names = {}
    offset: int = 0  # how much of the journal is in it
    journal_check: int = 0  # of the bytes just before `offset`
    rank_folders: int = 0  # how many there were, if other ranks' journals were wanted

    def dump(self) -> bytes:
        body = dump_state(self)
        return _check(body) + body


def load_summary(data: bytes) -> Summary | None:
    """None if it is torn or damaged, or another release stored it."""
    if data[:4] != _check(body := data[4:]):
        return None
    try:
        return load_state(body, Summary)
    except DecodeError:
        return None


def journal_check(file: JournalFile, offset: int) -> int:
    """Tells a journal from one that was cut short or rewritten since."""
    start, found = max(0, offset - _CHECKED_BYTES), b""
    for chunk in file.chunks(start):
        if len(found := found + chunk) >= offset - start:
            break
    return zlib.crc32(found[: offset - start])


def _check(body: bytes) -> bytes:
    return zlib.crc32(body, _layout()).to_bytes(4, "big")


@functools.cache
def _layout() -> int:
    """A field that is new would otherwise load with its default, as if nothing had been counted in it."""
    blank = Attempt(Start(0, "", "", 0.0)), Overview.empty(1, None, 0)
    return zlib.crc32(dump_state((__version__, blank)))
