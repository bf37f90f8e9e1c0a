"""Writing to the job's standard streams without changing how it ends.

Python exits with 120 if it cannot flush them at the end. So text of ours that a closed pipe or a full disk
has refused must not stay in their buffers.
"""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable
from typing import TextIO

_UNWRITABLE = (OSError, ValueError, AttributeError)


def print_harmlessly(text: str, stream: TextIO | None) -> None:
    # Where the job does not ignore SIGPIPE, a write to a pipe with no reader would end it.
    if stream is not None and not _has_no_reader(stream):
        encoding = getattr(stream, "encoding", None) or "ascii"
        line = text.encode(encoding, "replace").decode(encoding)
        write_harmlessly(lambda: print(line, file=stream), stream)


def write_harmlessly(write: Callable[[], object], stream: TextIO) -> None:
    """Call `write`, which may write to `stream`. What cannot be delivered is thrown away."""
    was_empty = _flushes(stream)  # or else what stays in the buffer is the job's own
    try:
        write()
    finally:
        if was_empty and not _flushes(stream):
            _empty(stream)


def _flushes(stream: TextIO) -> bool:
    with contextlib.suppress(*_UNWRITABLE):
        stream.flush()
        return True
    return False


def _has_no_reader(stream: TextIO) -> bool:
    with contextlib.suppress(*_UNWRITABLE):
        poller = select.poll()
        poller.register(stream.fileno(), select.POLLERR)
        return bool(poller.poll(0))
    return False


def _empty(stream: TextIO) -> None:
    """Throw away a stream's buffer by flushing it to the null device, as a buffer cannot be cleared."""
    with contextlib.suppress(*_UNWRITABLE), open(os.devnull, "wb") as nowhere:
        descriptor = stream.fileno()
        kept = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(kept, descriptor)
            os.close(kept)
