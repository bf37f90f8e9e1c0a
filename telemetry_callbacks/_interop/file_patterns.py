"""Turns the paths, globs and URLs of a command line into a list of files."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import printable
from telemetry_callbacks._interop.text_files import STANDARD_INPUT
from telemetry_callbacks._journal import storage


def expand(patterns: Iterable[str]) -> dict[str, int]:
    """List each file that the patterns match once, with its size in bytes (0 for a pipe).

    Every pattern must match.
    """
    files: dict[str, tuple[str, int]] = {}
    for pattern in patterns:
        found = _matches(pattern)
        if not found:
            cause = "no file matches" if glob.has_magic(pattern) else "no such file"
            raise InputError(f"{printable(pattern)}: {cause}")
        for path, size in sorted(found.items()):
            files.setdefault(_identity(path), (path, size))
    return dict(files.values())


def refuse_overwriting(output: str, inputs: Iterable[str]) -> None:
    if output != STANDARD_INPUT and _identity(output) in map(_identity, inputs):
        raise InputError(f"{printable(output)}: is one of the inputs, so it cannot be the output")


def _identity(path: str) -> str:
    path = path.removeprefix("file://")
    return path if storage.is_url(path) else os.path.realpath(path)


def _matches(pattern: str) -> dict[str, int]:
    if pattern == STANDARD_INPUT:
        return {pattern: 0}
    is_url = storage.is_url(pattern)
    if not is_url:
        pattern = os.path.expanduser(pattern.removeprefix("file://"))
    # A name such as "run[1].txt" is itself before it is a glob.
    if found := storage.entry(pattern):
        if found.is_folder:
            raise _folder_error(pattern)
        return {pattern: found.size}
    with storage.remote(pattern) as (system, inner):
        return {
            system.unstrip_protocol(path) if is_url else path: details["size"] or 0
            for path, details in system.glob(inner, detail=True).items()
            if details["type"] != "directory"
        }


def _folder_error(path: str) -> InputError:
    return InputError(printable(f"{path}: is a folder; name its files, as in '{path.rstrip('/')}/metrics*'"))
