"""Paths, globs and URLs from a command line, as a list of files."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from telemetry_callbacks._core.errors import InputError
from telemetry_callbacks._core.text import printable
from telemetry_callbacks._interop.text_files import STANDARD_INPUT
from telemetry_callbacks._journal import storage


def expand(patterns: Iterable[str]) -> dict[str, int]:
    """Each file once, with its size in bytes (0 for a pipe). Every pattern must match."""
    files: dict[str, tuple[str, int]] = {}
    for pattern in patterns:
        found = _remote(pattern) if storage.is_url(pattern) else _local(pattern)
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


def _local(pattern: str) -> dict[str, int]:
    if pattern == STANDARD_INPUT:
        return {pattern: 0}
    pattern = os.path.expanduser(pattern.removeprefix("file://"))
    if os.path.isdir(pattern):
        raise _folder_error(pattern)
    # A name such as "run[1].txt" is itself before it is a glob.
    paths = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    return {path: os.path.getsize(path) for path in paths if not os.path.isdir(path)}


def _remote(pattern: str) -> dict[str, int]:
    with storage.remote(pattern) as (system, inner):
        if glob.has_magic(inner):
            return {
                system.unstrip_protocol(path): details["size"] or 0
                for path, details in system.glob(inner, detail=True).items()
                if details["type"] != "directory"
            }
    found = storage.entry(pattern)
    if found and found.is_folder:
        raise _folder_error(pattern)
    return {pattern: found.size} if found else {}


def _folder_error(path: str) -> InputError:
    return InputError(printable(f"{path}: is a folder; name its files, as in '{path.rstrip('/')}/metrics*'"))
