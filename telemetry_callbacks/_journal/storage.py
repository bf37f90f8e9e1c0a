"""The one layer over local files and fsspec. A location is a path or a URL; a failure is an `OSError`.

Local paths do not go through fsspec, which is slow to import and hides what a mount refuses.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from .._core.errors import InputError
from .._core.text import printable

DEFAULT_LOG_DIR = "telemetry"
# What a mounted bucket answers to an append or a rename that it does not have.
UNSUPPORTED = frozenset({errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EXDEV})
_FILE_NAME = re.compile(r"attempt-(\d+)-([0-9a-f]+)(?:\.part-(\d+))?\.jsonl")
_FIRST_CHUNK_BYTES, _CHUNK_BYTES, _REQUEST_BYTES = 1 << 13, 1 << 16, 1 << 20
_BUCKET_MOUNTS = re.compile("gcsfuse|mountpoint-s3|s3fs|goofys|geesefs|blobfuse|rclone")


class FolderEntry(NamedTuple):
    """The size and modification time of a file, or the fact that it is a folder."""

    size: int
    is_folder: bool
    modified: int = 0  # in nanoseconds; 0 on an object store


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    if is_url(text):
        return text if text.endswith("://") else text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def join(folder: str, *parts: str) -> str:
    return posixpath.join(folder, *parts) if is_url(folder) else os.path.join(folder, *parts)


def is_bucket(location: str) -> bool:
    """Whether `location` lies on an object store, by URL or mounted, where a change sends a file whole."""
    return is_url(location) or f"{os.path.realpath(location)}/".startswith(_mounted_buckets())


@functools.cache
def _mounted_buckets() -> tuple[str, ...]:
    import psutil

    mounts = psutil.disk_partitions(all=True)
    return tuple(f"{m.mountpoint}/" for m in mounts if _BUCKET_MOUNTS.search(f"{m.device} {m.fstype}"))


@contextlib.contextmanager
def remote(url: str) -> Iterator[tuple[Any, str]]:
    """The fsspec file system for a URL, and the path on it."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(printable(f"Cannot open {url.partition('://')[0]}:// locations: {error}")) from error
    try:
        yield system, path
    except (OSError, InputError):
        raise
    except Exception as error:  # each store's client has error types of its own, for an outage above all
        raise ConnectionError(f"{type(error).__name__}: {error}") from error


def check_protocol(url: str) -> None:
    """Raise an error unless fsspec can open this kind of URL. It connects to nothing."""
    import fsspec

    protocol = url.rpartition("::")[2].partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise ImportError(
            f"log_dir is a {protocol}:// URL, which needs a further package: {error}"
        ) from error
    except ValueError as error:
        raise ValueError(f"log_dir must be a path or a URL that fsspec knows: {error}") from error


def entry(location: str) -> FolderEntry | None:
    try:
        if not is_url(location):
            status = os.stat(location)
            return FolderEntry(status.st_size, stat.S_ISDIR(status.st_mode), status.st_mtime_ns)
        with remote(location) as (system, path):
            system.invalidate_cache(path)
            return _remote_entry(system.info(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def entries(folder: str) -> dict[str, FolderEntry]:
    """What a folder holds, by name; nothing if it does not exist."""
    try:
        if not is_url(folder):
            return {name: found for name in os.listdir(folder) if (found := entry(f"{folder}/{name}"))}
        with remote(folder) as (system, path):
            system.invalidate_cache(path)
            listed = {info["name"].rstrip("/"): _remote_entry(info) for info in system.ls(path, detail=True)}
        return {posixpath.basename(name): item for name, item in listed.items() if name != path.rstrip("/")}
    except (FileNotFoundError, NotADirectoryError):
        return {}


def names(folder: str) -> list[str]:
    """List the names in a folder, without a look at each local file."""
    try:
        return list(entries(folder)) if is_url(folder) else os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def sizes(folder: str) -> dict[str, int]:
    return {name: found.size for name, found in entries(folder).items()}


def _remote_entry(info: dict[str, Any]) -> FolderEntry:
    return FolderEntry(info.get("size") or 0, info["type"] == "directory")


def open_file(location: str, mode: str, **options: str) -> IO[Any]:
    if not is_url(location):
        return open(absolute(location), mode, **options)  # type: ignore[call-overload,no-any-return]
    with remote(location) as (system, path):
        return system.open(path, mode, **options)  # type: ignore[no-any-return]


def read(location: str, start: int = 0, size: int | None = None) -> bytes:
    """Read at most `size` bytes from `start` on. On an object store, `start` must lie inside the file."""
    if is_url(location):
        with remote(location) as (system, path):
            return bytes(
                system.cat_file(path, start=start or None, end=None if size is None else start + size)
            )
    with open(location, "rb", buffering=0) as file:
        file.seek(start)
        return file.read(-1 if size is None else size)


def write_whole(location: str, content: bytes) -> None:
    """Write a file so that a reader sees the old content or the new.

    Folders are made as needed, and a bucket never.
    """
    if is_url(location):
        with remote(location) as (system, path):
            try:
                system.pipe_file(path, content)
            except FileNotFoundError:
                # Some file systems need their folders. On others `makedirs` would create the bucket.
                if not system.isdir(re.split("(?<=.)/", path)[0]):
                    raise
                system.makedirs(posixpath.dirname(path), exist_ok=True)
                system.pipe_file(path, content)
        return
    folder = os.path.dirname(location)
    os.makedirs(folder, exist_ok=True)
    if is_bucket(location) or not _replace(location, content):
        _write(location, content)  # a bucket shows a file only once it is closed


def _replace(location: str, content: bytes) -> bool:
    # Not named after the file: TensorBoard reads whatever has "tfevents" in its name.
    draft = os.path.join(os.path.dirname(location), f".{os.urandom(8).hex()}.partial")
    try:
        _write(draft, content)
        os.replace(draft, location)
    except OSError as error:
        remove(draft)
        if error.errno in UNSUPPORTED:
            return False
        raise
    return True


def _write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


def remove(location: str) -> None:
    """Remove a file, if it is there and may be removed."""
    with contextlib.suppress(OSError):
        if is_url(location):
            with remote(location) as (system, path):
                system.rm_file(path)
        else:
            os.remove(location)


def move(source: str, target: str) -> None:
    """Move a file within one file system or store. Folders are made as needed."""
    if is_url(source):
        write_whole(target, read(source))
        remove(source)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(source, target, copy_function=shutil.copyfile)  # a mounted bucket refuses `chmod`


def rank_folder(run_dir: str, rank: int) -> str:
    return join(run_dir, "journal", f"rank-{rank:05d}")


def file_stem(run_dir: str, rank: int, number: int, token: str) -> str:
    return join(rank_folder(run_dir, rank), f"attempt-{number:04d}-{token}")


@dataclass(frozen=True)
class JournalFile:
    """One rank's journal of one attempt: a file, or its segments in order. It only ever grows."""

    number: int
    token: str
    parts: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()  # when it was listed
    modified: int = 0  # the latest of its parts' times, in nanoseconds; 0 if unknown

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """Yield the journal's bytes from `start` on.

        No file stays open between chunks, so that thousands of ranks can be read side by side.
        """
        for index, (part, size) in enumerate(zip(self.parts, self.sizes, strict=True), 1):
            if start >= size and (is_url(part) or index < len(self.parts)):
                start -= size
                continue
            # A request costs more than its bytes, and a first look at a local file is often the only one.
            step = _REQUEST_BYTES if is_url(part) else _FIRST_CHUNK_BYTES
            while chunk := read(part, start, step):
                for first in range(0, len(chunk), _CHUNK_BYTES):
                    yield chunk[first : first + _CHUNK_BYTES]
                start, step = start + len(chunk), max(step, _CHUNK_BYTES)
                if start >= size and is_url(part):
                    break
            start = 0

    def tail(self, size: int = 4 * _CHUNK_BYTES) -> bytes:
        return b"".join(self.chunks(max(0, self.size - size)))


def has_journal(run_dir: str) -> bool:
    return any(map(_FILE_NAME.fullmatch, names(rank_folder(run_dir, 0))))


def journal_files(
    run_dir: str, rank: int = 0, numbers: Callable[[int], range] | None = None
) -> list[JournalFile]:
    """List one rank's journals, in order.

    `numbers` is given the highest attempt number, and says which attempts are wanted.
    """
    folder = rank_folder(run_dir, rank)
    known = entries(folder) if numbers is None or is_url(folder) else None
    listed = names(folder) if known is None else known
    matches = [(int(match[1]), match) for match in map(_FILE_NAME.fullmatch, listed) if match]
    wanted = numbers(max(number for number, _ in matches)) if numbers and matches else None
    found: dict[tuple[int, str], list[tuple[int, str, int, int]]] = {}
    for number, match in matches:
        if wanted is None or number in wanted:
            name = match[0]
            part = (entry(join(folder, name)) or FolderEntry(0, False)) if known is None else known[name]
            found.setdefault((number, match[2]), []).append(
                (int(match[3] or 0), name, part.size, part.modified)
            )
    files = []
    for key, parts in sorted(found.items()):
        _, in_order, lengths, times = zip(*sorted(parts), strict=True)
        files.append(JournalFile(*key, tuple(join(folder, name) for name in in_order), lengths, max(times)))
    return files
