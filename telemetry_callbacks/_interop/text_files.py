"""Text files as people hand them over: local or remote, gzipped, in any Unicode form, or damaged."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import printable
from telemetry_callbacks._journal import storage

MAX_LINE_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 100
STANDARD_INPUT = "-"

Progress = Callable[[int], None]

_CHUNK_BYTES = 2**16
_HEAD_BYTES = 4096
_ZEROS = re.compile(rb"\0{16,}")  # a crash can leave a run of them in a text file
_CONTROL = re.compile(r"[\0-\x06\x0e-\x1a\x1c-\x1f]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BRACKETS_AS_SIGNS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class CutShortError(InputError):
    """A file ends early. Everything before the cut has been delivered."""


def read_chunks(path: str, progress: Progress | None = None) -> Iterator[bytes]:
    """Yield a path, an fsspec URL or "-" piece by piece, as UTF-8 whose lines end in LF.

    `progress` gets the number of stored bytes behind each piece.
    """
    name, done, is_empty = printable(path), 0, True
    with io.BufferedReader(_open(path), _HEAD_BYTES) as stored:
        stream = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
        try:
            decoder = io.IncrementalNewlineDecoder(_decoder(stream.peek(_HEAD_BYTES), name), translate=True)
            for chunk in itertools.chain(iter(lambda: stream.read1(_CHUNK_BYTES), b""), [b""]):
                if progress is not None:
                    before, done = done, stored.tell() if stored.seekable() else done + len(chunk)
                    progress(done - before)
                if text := decoder.decode(chunk, final=not chunk):
                    is_empty = is_empty and text.isspace()
                    yield text.encode()
        except EOFError as error:
            raise CutShortError(f"{name}: the gzip file is cut short") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{name}: the gzip file is damaged") from error
    if is_empty:
        raise InputError(f"{name}: the file is empty")


def read_blocks(path: str, progress: Progress | None = None) -> Iterator[list[bytes]]:
    """Yield the file's lines, many at a time. All but the file's last end in LF."""
    count, unfinished = 0, b""
    for chunk in read_chunks(path, progress):
        lines = io.BytesIO(chunk).readlines()  # several times faster than `split`
        lines[0] = unfinished + lines[0]
        # Chunks are small, so only the line carried over can be too long.
        if len(lines[0]) > MAX_LINE_BYTES + 1:
            raise InputError(f"{printable(path)}: line {count + 1} is longer than {MAX_LINE_BYTES >> 20} MB")
        unfinished = b"" if chunk.endswith(b"\n") else lines.pop()
        count += len(lines)
        yield lines
    if unfinished:
        yield [unfinished]


def refuse_deep_json(data: bytes, source: object) -> None:
    """Raise `InputError` for JSON nested so deeply that a parser would run out of stack."""
    if data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return
    outside_strings = b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    signs = memoryview(outside_strings.translate(_BRACKETS_AS_SIGNS, _NOT_BRACKETS)).cast("b")
    if MAX_JSON_DEPTH + 1 in itertools.accumulate(signs):
        raise InputError(f"{printable(source)}: JSON is nested more than {MAX_JSON_DEPTH} levels deep")


def _open(path: str) -> Any:
    if path == STANDARD_INPUT:
        if sys.stdin is None:
            raise InputError("standard input is closed")
        return sys.stdin.buffer
    try:
        return storage.open_file(path, "rb")
    except FileNotFoundError as error:
        raise InputError(f"{printable(path)}: no such file") from error
    except IsADirectoryError as error:
        raise InputError(f"{printable(path)}: is a folder, not a file") from error
    except OSError as error:
        raise InputError(printable(f"{path}: {error.strerror or error}")) from error


def _decoder(head: bytes, name: str) -> codecs.IncrementalDecoder:
    content = _ZEROS.sub(b"", head[:_HEAD_BYTES])
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "replace")
    is_archive = head[257:262] == b"ustar" and b"\0" in head[:100]
    if is_archive or (head and not content) or len(_CONTROL.findall(text)) > 0.02 * len(text):
        raise InputError(f"{name}: is a binary file, not text (of compressed files, only gzip is read)")
    return codecs.getincrementaldecoder(encoding)("replace")
