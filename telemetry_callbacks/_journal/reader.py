"""Streams a journal's records."""

from __future__ import annotations

import math
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import msgspec

from .._core import row_math
from .._core.errors import InputError
from .._core.records import FORMAT_VERSION, Beat, Begin, End, JournalRecord, Start, Steps
from .codec import NAMES_REACH_BYTES, Names, decode, learn_names
from .exit_code import with_exit_code
from .storage import JournalFile

MAX_LINE_BYTES = 16 << 20
_MAX_WORLD_SIZE = 1 << 20
_SEEK_BYTES = 1 << 16
_TAIL_BYTES = (1 << 12, 1 << 15, 1 << 18, 1 << 22)  # looked at in turn for the last row
_BULKY = (b'{"type":"window"', b'{"type":"reduced"', b'{"type":"system"')  # slow to decode, and no rows

OnRead = Callable[[int], None]


class _Versioned(msgspec.Struct):
    version: int


class JournalReader:
    """Reads a journal's records from `offset`, the start of a line, given the `names` of the
    lines before it.
    """

    def __init__(
        self, file: JournalFile, progress: OnRead | None = None, offset: int = 0, names: Names | None = None
    ) -> None:
        self.skipped = 0  # lines that were torn or damaged
        self.offset = offset  # just past the whole lines read so far
        self.checksum = 0  # of those lines; a caller may put that of the lines before `offset` here
        self.names = {} if names is None else names
        self.unfinished = b""  # what follows them
        self._file, self._progress = file, progress

    def __iter__(self) -> Iterator[JournalRecord]:
        for lines in self.batches():
            yield from self.records(lines)
        yield from self.records([self.unfinished])

    def records(self, lines: Iterable[bytes]) -> Iterator[JournalRecord]:
        for line in lines:
            record = decode(line, self.names)
            if record is not None:
                yield with_exit_code(record, self._file) if type(record) is End else record
            elif line.strip() and not learn_names(line, self.names):
                self.skipped += 1

    def batches(self) -> Iterator[list[bytes]]:
        """Yield whole lines, a chunk's worth at a time."""
        self.unfinished = b""
        for chunk in self._file.chunks(self.offset):
            if self._progress is not None:
                self._progress(len(chunk))
            text = self.unfinished + chunk
            *lines, self.unfinished = text.split(b"\n")
            if len(self.unfinished) > MAX_LINE_BYTES:
                raise InputError(f"{self._file.parts[0]} has a line of over 16 MB, so it is not a journal.")
            if lines:
                whole = memoryview(text)[: len(text) - len(self.unfinished)]
                self.offset, self.checksum = self.offset + len(whole), zlib.crc32(whole, self.checksum)
                yield lines

    def lines(self) -> Iterator[bytes]:
        for lines in self.batches():
            yield from lines
        yield self.unfinished


def records_near(file: JournalFile, is_reached: Callable[[Steps], bool]) -> Iterator[JournalRecord]:
    """The records from a little before the first rows that have reached some point, found by bisection."""

    def is_past(offset: int) -> bool:
        rows = (line for line in JournalReader(file, offset=offset).lines() if b'"steps"' in line[:20])
        return next((is_reached(block) for block in map(decode, rows) if isinstance(block, Steps)), True)

    offset = bisect_left(range(_SEEK_BYTES, file.size, _SEEK_BYTES), True, key=is_past) * _SEEK_BYTES
    reader = JournalReader(file, offset=max(0, offset - NAMES_REACH_BYTES - _SEEK_BYTES))
    for lines in reader.batches():
        yield from reader.records(
            lines if reader.offset > offset else [line for line in lines if b'"names"' in line[:20]]
        )
    yield from reader.records([reader.unfinished])


@dataclass(frozen=True)
class Outline:
    """What the two ends of a journal say, which is enough to sort attempts into runs."""

    file: JournalFile
    start: Start
    start_step: int | None
    ending: str | None
    last_seen: float  # Unix time
    end_step: int | None = None
    length: int = 0  # microseconds from its origin to its last record

    @property
    def resumed_step(self) -> int | None:
        """The step that it began at, where that compares with the steps of earlier attempts."""
        return None if self.start.resume_step_is_unknown else self.start_step


def outline(file: JournalFile) -> Outline | None:
    """Read the two ends of a journal. Give None for a file that does not open with a whole start record."""
    lines = JournalReader(file).lines()
    first = next(lines, b"")
    _refuse_newer(file, first)
    start = decode(first)
    if not isinstance(start, Start) or not _is_plausible(start):
        return None
    start_step = None
    for record in map(decode, lines):
        if isinstance(record, Begin | Steps):
            start_step = record.step
            break
    for size in _TAIL_BYTES:
        tail = (decode(line) for line in file.tail(size).split(b"\n")[::-1] if not line.startswith(_BULKY))
        if (last := next((each for each in tail if isinstance(each, Steps | Beat | End)), None)) is not None:
            block, shift = (last, 0.0) if isinstance(last, Steps) else (last.open, last.clock_shift)
            ending = with_exit_code(last, file).status if isinstance(last, End) else None
            length = block.at + row_math.length(block)
            last_seen = start.origin + length / 1e6 + shift
            return Outline(file, start, start_step, ending, last_seen, row_math.end_step(block), length)
        if size >= file.size:
            break
    return Outline(file, start, start_step, None, start.origin)


def _is_plausible(start: Start) -> bool:
    return (
        math.isfinite(start.origin) and 0 <= start.origin < 2**36 and 0 < start.world_size <= _MAX_WORLD_SIZE
    )


def _refuse_newer(file: JournalFile, first_line: bytes) -> None:
    try:
        version = msgspec.json.decode(first_line, type=_Versioned).version
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file.parts[0]} has journal format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade telemetry-callbacks."
        )
