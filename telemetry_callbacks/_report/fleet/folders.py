"""Finds the runs' folders under a log_dir, on a disk or in a bucket."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

from ..._core.errors import InputError
from ..._journal import runs, storage
from ..._journal.stage_folders import STAGES_FOLDER

MAX_DEPTH = 6

_OUR_SUBFOLDERS = {"journal", STAGES_FOLDER, "summary", "tensorboard", "wandb"}
_BUCKET_THREADS = 16
_MAX_PROCESSES, _FOLDERS_PER_PROCESS, _FOLDERS_PER_TASK = 8, 100, 25

_Result = TypeVar("_Result")


def is_folder(location: str) -> bool:
    """Whether `location` is a folder. It raises `InputError` where there is nothing at all."""
    found = storage.entry(location)
    if found is None:
        raise InputError(f"{location}: no such file or folder")
    return found.is_folder


def run_folders(log_dir: str, max_other_folders: int) -> Iterator[str]:
    """Yield the folders with a journal, sound or not, and those that cannot be listed and so may hold one.

    A run's name may have several parts, and one run's folder may lie inside another's.
    """
    level, others = [log_dir], 0
    for _ in range(MAX_DEPTH + 1):
        deeper: list[str] = []
        seen = for_each(lambda folder: _look_into(folder, folder == log_dir), level)
        for folder, (is_run, names) in zip(level, seen, strict=True):
            if is_run:
                yield folder
            elif (others := others + 1) > max_other_folders:
                raise InputError(
                    f"{log_dir} has over {max_other_folders:,} folders that hold no run. "
                    "Give the log_dir itself, or a run's own folder."
                )
            deeper += (storage.join(folder, name) for name in sorted(names))
        level = deeper


def for_each(read: Callable[[str], _Result], folders: Sequence[str]) -> Iterator[_Result]:
    """Call `read` on each folder, and yield the results in order.

    Buckets are read by several threads, since nearly all their time is spent waiting.
    """
    if not any(map(storage.is_url, folders)):
        yield from map(read, folders)
        return
    with futures.ThreadPoolExecutor(_BUCKET_THREADS) as pool:
        yield from pool.map(read, folders)


@contextlib.contextmanager
def reading(
    read: Callable[[str], _Result], folders: Sequence[str], may_fork: bool
) -> Iterator[Iterator[_Result]]:
    """Read folders as `for_each` does, on several cores where there are many local ones and
    forking is safe.
    """
    pool, results = None, for_each(read, folders)
    may_fork = may_fork and threading.active_count() == 1 and not any(map(storage.is_url, folders))
    if sys.platform == "linux" and may_fork:
        count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES, len(folders) // _FOLDERS_PER_PROCESS)
        if count > 1:
            import multiprocessing

            with contextlib.suppress(OSError, NotImplementedError):  # a container may allow no semaphores
                deaf = signal.SIGINT, signal.SIG_IGN
                fork = multiprocessing.get_context("fork")
                pool = futures.ProcessPoolExecutor(count, fork, signal.signal, deaf)
                results = pool.map(read, folders, chunksize=_FOLDERS_PER_TASK)
    try:
        yield results
    finally:
        if pool is not None:
            pool.shutdown(cancel_futures=True)


def _look_into(folder: str, is_log_dir: bool) -> tuple[bool, set[str]]:
    """Give whether `folder` is a run's, and the subfolders that may hold further runs."""
    try:
        names = _subfolders(folder)
        # "journal" may also be a run's name, or a folder that has nothing to do with us.
        if "journal" in names and (storage.entry(storage.rank_folder(folder, 0)) or runs.ranks_in(folder)):
            return True, names - _OUR_SUBFOLDERS
    except OSError:
        if is_log_dir:
            raise
        return True, set()
    return False, names


def _subfolders(folder: str) -> set[str]:
    if storage.is_url(folder):
        return {name for name, found in storage.entries(folder).items() if found.is_folder}
    # Unlike `storage.entries`, this needs no call for each file, and a link that leads nowhere is no error.
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        return {e.name for e in entries if (os.path.isdir(e) if e.is_symlink() else e.is_dir())}
    return set()
