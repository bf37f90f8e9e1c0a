"""Decodes a trace file a few megabytes at a time, so that its text is never in memory whole."""

from __future__ import annotations

import codecs
import gzip
import itertools
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import IO, Any

import msgspec

from ..._core.errors import InputError
from ..._core.text import printable
from ..._journal import storage

MAX_TRACE_BYTES = 4 * 10**9
MAX_EVENT_BYTES = 16 * 10**6
_CHUNK_BYTES = 1 << 20
_SAMPLE_BYTES = 2 * MAX_EVENT_BYTES
_EVENTS_KEY = b'{"traceEvents":'
_NEXT_OBJECT = re.compile(rb"\}\s*,\s*(?=\{)")
_CUTS_TO_TRY = 4
_END_BYTES = 256
_GZIP_MAGIC = b"\x1f\x8b"
_CUT_OFF = "the file is cut off. The job may still be writing it, or was stopped while it did"


class NotATraceError(InputError):
    """Raised for a file that is some other kind of JSON, or no JSON."""


class EventArguments(msgspec.Struct, gc=False):
    """Those of a trace event's `args` that we read."""

    correlation: int | str | None = None
    correlation_id: int | str | None = None
    step_num: int | str | None = None
    name: Any = None
    call_stack: Any = msgspec.field(default=None, name="Call stack")
    group: Any = msgspec.field(default=None, name="Process Group Name")


class TraceEvent(msgspec.Struct, gc=False):
    """One event of a Chrome trace, under the format's own field names."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = math.nan
    dur: float = math.nan
    args: EventArguments | None = None


class DeviceProperties(msgspec.Struct):
    """A device's id and model, as a trace's header gives them."""

    id: int | str | None = None
    name: str | None = None


class DistributedInfo(msgspec.Struct):
    """The rank that wrote a trace, as its header gives it."""

    rank: int | None = None


class TracePiece(msgspec.Struct, rename="camel"):
    """Some of a trace's events, with those of the file's other keys that stand next to them."""

    trace_events: list[TraceEvent] | None = None
    device_properties: list[DeviceProperties] | None = None
    distributed_info: DistributedInfo | None = None


_decode = msgspec.json.Decoder(TracePiece, strict=False).decode


def read_pieces(location: str, progress: Callable[[int], None] | None = None) -> Iterator[TracePiece]:
    """Decode a file or URL. `progress` is given the number of stored bytes that each read took."""
    try:
        with storage.open_file(location, "rb") as stored:
            stored_size = found.size if (found := storage.entry(location)) else 0
            _check_size(stored_size)
            is_packed = location.endswith(".gz")
            if not is_packed and stored.seekable():
                _check_ending(stored)
            with gzip.open(stored) if is_packed else nullcontext(stored) as file:
                yield from _pieces(_chunks(file, stored, stored_size, progress))
    except InputError as error:
        raise type(error)(printable(f"{location}: {error}")) from error
    except EOFError as error:
        raise InputError(printable(f"{location}: {_CUT_OFF}")) from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(printable(f"{location}: cannot be unpacked as gzip: {error}")) from error


def _check_size(size: int) -> None:
    if size > MAX_TRACE_BYTES:
        raise InputError(f"it is past the limit of {MAX_TRACE_BYTES / 1e9:g} GB of JSON. Trace fewer steps")


def _check_ending(file: IO[bytes]) -> None:
    """Refuse a file whose JSON is cut off.

    Most cut-off files can be told by their last bytes, without a wait for all that comes before.
    """
    is_json = file.read(_END_BYTES).lstrip().startswith((b"{", b"["))
    file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
    if is_json and file.read().rstrip()[-1:] not in b"}]":
        raise InputError(_CUT_OFF)
    file.seek(0)


def _chunks(
    file: gzip.GzipFile | IO[bytes],
    stored: IO[bytes],
    stored_size: int,
    progress: Callable[[int], None] | None,
) -> Iterator[bytes]:
    size = position = 0
    while chunk := file.read(_CHUNK_BYTES):
        size += len(chunk)
        _check_size(size)
        if stored.seekable():
            before, position = position, stored.tell()
            if progress is not None:
                progress(position - before)
            if size >= _SAMPLE_BYTES:
                # Gzip does not tell the whole size, so go by the part that is read, with a wide margin.
                _check_size(size * stored_size // (2 * max(1, position)))
        yield chunk


def _pieces(chunks: Iterator[bytes]) -> Iterator[TracePiece]:
    """Cut the text between two events, close its brackets, and reopen them for the rest."""
    text = next(chunks, b"").removeprefix(codecs.BOM_UTF8).lstrip()
    _check_opening(text)
    is_bare_list = text.startswith(b"[")
    if is_bare_list:
        text = _EVENTS_KEY + text
    try_at = 0
    for chunk in chunks:
        if len(text) >= try_at:
            if found := _leading_events(text):
                piece, rest = found
                yield piece
                text, try_at = _EVENTS_KEY + b"[" + text[rest:], 0
            elif len(text) > MAX_EVENT_BYTES:
                raise _refusal_of_long_text(text)
            else:
                try_at = min(2 * len(text), MAX_EVENT_BYTES + 1)
        text += chunk
    if is_bare_list and text.rstrip().endswith(b"]"):
        text += b"}"
    yield _last_piece(text)


def _check_opening(text: bytes) -> None:
    if not text:
        raise InputError("the file is empty")
    if text.startswith(_GZIP_MAGIC):
        raise InputError("it is gzipped, so its name must end in .gz")
    if not text.startswith((b"{", b"[")):
        raise NotATraceError(
            "it is not JSON in UTF-8. Give what torch's export_chrome_trace wrote, or JAX's *.trace.json.gz"
        )


def _leading_events(text: bytes) -> tuple[TracePiece, int] | None:
    """The whole events in `text`, and where the rest begins. A cut inside an event never decodes."""
    for reach in (1 << 14, len(text)):
        cuts = list(_NEXT_OBJECT.finditer(text, max(0, len(text) - reach)))
        # An event that holds a list of objects has cuts of its own, but the next begins as the first did.
        cuts.sort(key=lambda cut: text.startswith((b'"ph"', b'"name"'), _first_key(text, cut.end())))
        for cut in itertools.islice(reversed(cuts), _CUTS_TO_TRY):
            try:
                piece = _decode(b"".join((memoryview(text)[: cut.start() + 1], b"]}")))
            except (ValueError, RecursionError):
                continue
            if piece.trace_events is not None:
                return piece, cut.end()
    return None


def _first_key(text: bytes, start: int) -> int:
    return max(start, text.find(b'"', start, start + 64))


def _last_piece(text: bytes) -> TracePiece:
    try:
        piece = _decode(text)
    except (ValueError, RecursionError) as error:
        raise _refusal(error) from error
    if piece.trace_events is None:
        raise NotATraceError('it is JSON, but no Chrome trace: it has no "traceEvents"')
    return piece


def _refusal_of_long_text(text: bytes) -> InputError:
    try:
        _decode(text)
    except (ValueError, RecursionError) as error:
        if "truncated" not in str(error):
            return _refusal(error)
    return NotATraceError(f"it is no Chrome trace: no event ends within {MAX_EVENT_BYTES / 1e6:g} MB")


def _refusal(error: Exception) -> InputError:
    # msgspec counts bytes and events from the start of the piece, which would mislead.
    reason = re.sub(r" \(byte \d+\)|(?<=traceEvents)\[\d+\]", "", str(error))
    if isinstance(error, msgspec.ValidationError):
        return NotATraceError(f"it is JSON, but no Chrome trace: {reason}")
    if isinstance(error, RecursionError):
        return NotATraceError("it is no Chrome trace: its JSON is nested too deeply")
    if isinstance(error, UnicodeDecodeError):
        return InputError("a name in it is not valid UTF-8")
    if "truncated" in reason:
        return InputError(_CUT_OFF)
    if "trailing characters" in reason:
        return NotATraceError("it is no Chrome trace: more text follows its first JSON value")
    return InputError(f"it is damaged: {reason}")
