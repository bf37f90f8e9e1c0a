"""Finds the traces that a command line means, and reads them."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._core.errors import InputError
from ..._core.text import printable
from ..._journal import storage
from .. import file_patterns
from .decoding import NotATraceError
from .summary import TraceSummary, summarize_trace

_ENDINGS = (".json", ".json.gz")
_DEEPEST_FOLDER = 4  # JAX writes to plugins/profile/DATE/


class TraceFile(NamedTuple):
    """A file that may hold a trace.

    `is_named` is False for one that was found in a folder, where other JSON may lie too.
    """

    location: str
    size: int
    is_named: bool


def find_traces(paths: Sequence[str]) -> list[TraceFile]:
    files: dict[str, TraceFile] = {}
    for path in paths:
        if not path or path == "-":
            raise InputError("Give a trace's file or folder. Standard input is not read.")
        entry = storage.entry(storage.absolute(path))
        if entry is not None and entry.is_folder:
            found = list(
                _in_folder(path if storage.is_url(path) else os.path.expanduser(path), _DEEPEST_FOLDER)
            )
            if not found:
                raise InputError(printable(f"{path}: it holds no run, and no *.json or *.json.gz trace"))
        else:
            found = [TraceFile(*each, is_named=True) for each in file_patterns.expand([path]).items()]
        for file in found:
            files.setdefault(storage.absolute(file.location), file)
    return list(files.values())


def _in_folder(folder: str, depth: int) -> Iterator[TraceFile]:
    entries = storage.entries(folder)
    for name, entry in sorted(entries.items()):
        if name.startswith("."):
            continue
        if entry.is_folder and depth:
            yield from _in_folder(storage.join(folder, name), depth - 1)
        elif not entry.is_folder and name.endswith(_ENDINGS):
            is_perfettos_copy = name == "perfetto_trace.json.gz" and any(
                ".trace.json" in each for each in entries
            )
            if not is_perfettos_copy and f"{name}.gz" not in entries:
                yield TraceFile(storage.join(folder, name), entry.size, is_named=False)


def read_traces(
    files: Sequence[TraceFile], progress: Callable[[int], None] | None = None, *, with_pictures: bool = False
) -> tuple[list[TraceSummary], list[str]]:
    """The traces in order of rank, and notes on the files of a folder that were no traces."""
    summaries, others = [], []
    for file in files:
        try:
            summaries.append(summarize_trace(file.location, progress, with_pictures=with_pictures))
        except NotATraceError:
            if file.is_named or (not summaries and file is files[-1]):
                raise
            others.append(posixpath.basename(file.location))
    summaries.sort(key=lambda each: each.rank or 0)
    more = f" and {len(others) - 3} more" if len(others) > 3 else ""
    return summaries, [f"Left out, as they are no traces: {', '.join(others[:3])}{more}."] if others else []
