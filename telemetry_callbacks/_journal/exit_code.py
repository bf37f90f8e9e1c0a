"""Keeps a process's exit code beside its journal, for an attempt that closed at exit without knowing it.

Python shows the code of a `SystemExit` to no exit handler. The C library shows it to its own, which run once
Python is gone. So the attempt ends as "exited", the C library writes the code, and readers put both together.
"""

from __future__ import annotations

import os
import sys

from msgspec.structs import replace

from .._core.records import End
from . import storage
from .storage import JournalFile


def write_at_exit(file: JournalFile) -> None:
    """Have the exit code written as one byte, where the folder is no URL and the C library is glibc."""
    if sys.platform != "linux" or not file.parts or storage.is_url(location := _location(file)):
        return
    import ctypes

    library = ctypes.CDLL(None)
    if hasattr(library, "on_exit"):
        library.fopen.restype = ctypes.c_void_p
        if stream := library.fopen(os.fsencode(location), b"we"):
            # A handler is called with the code and its argument, which is just what `fputc` takes.
            library.on_exit(library.fputc, ctypes.c_void_p(stream))


def with_exit_code(end: End, file: JournalFile) -> End:
    """Give the end record with the status that the exit code decides, if it awaits one that has come."""
    if end.status != "exited":
        return end
    try:
        code = storage.read(_location(file))
    except OSError:
        return end
    if len(code) != 1:
        return end
    return replace(end, status="failed") if code[0] else replace(end, status="completed", error="")


def _location(file: JournalFile) -> str:
    return f"{file.parts[0].rpartition('attempt-')[0]}attempt-{file.number:04d}-{file.token}.exit"
