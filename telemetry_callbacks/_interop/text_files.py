"""Reads a text file that a user names: a path, an fsspec URL or standard input."""

from __future__ import annotations

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from .._core.errors import InputError
from .._core.text import printable
from .._journal import storage

MAX_LINE_LENGTH = 16 * 2**20
STANDARD_INPUT = "-"
EXPECTED_FORM = "it must be text, or gzip with a name that ends in .gz"

OnRead = Callable[[int], None]

_BLOCK_LENGTH = 2**16
_ZEROS = re.compile(rb"\0{16,}")  # a crash, or rotating a log, can leave them at its start
# Real logs and exports pack about one line into a byte at best. Far more means hours of parsing for nothing.
_MAX_LINES_A_STORED_BYTE, _LINES_ALWAYS_READ = 10, 100_000


class CutShortError(InputError):
    """Raised when a file ends early. Everything before the cut has been delivered."""


def read_blocks(path: str, progress: OnRead | None = None) -> Iterator[list[str]]:
    """Yield a file's lines, many at a time, each with its line feed.

    A line longer than `MAX_LINE_LENGTH` comes in pieces, of which the first ends its block. `progress` gets
    the number of stored bytes behind each block.
    """
    name, lines, stored_bytes, is_empty = printable(path), 0, 0, True
    with io.BufferedReader(_open(path)) as stored:
        try:
            for block in _blocks(gzip.GzipFile(fileobj=stored) if path.endswith(".gz") else stored):
                before = stored_bytes
                stored_bytes = stored.tell() if stored.seekable() else before + sum(map(len, block))
                if progress is not None:
                    progress(stored_bytes - before)
                lines += len(block)
                if lines > _LINES_ALWAYS_READ + _MAX_LINES_A_STORED_BYTE * stored_bytes:
                    raise InputError(
                        f"{name}: unpacks to over {_MAX_LINES_A_STORED_BYTE} lines for each of its bytes, "
                        "so it holds little but repeats"
                    )
                is_empty = is_empty and all(map(str.isspace, block))
                yield block
        except EOFError as error:
            raise CutShortError(f"{name}: the gzip file is cut short") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{name}: is no gzip file, or a damaged one") from error
    if is_empty:
        raise InputError(f"{name}: the file is empty")


def _blocks(stream: Any) -> Iterator[list[str]]:
    encoding = json.detect_encoding(_ZEROS.sub(b"", stream.peek(4096)))
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    block: list[str] = []
    length = 0
    try:
        while line := text.readline(MAX_LINE_LENGTH + 1):
            block.append(line)
            length += len(line)
            if length >= _BLOCK_LENGTH:
                yield block
                block, length = [], 0
    except EOFError:
        yield block
        raise
    yield block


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
