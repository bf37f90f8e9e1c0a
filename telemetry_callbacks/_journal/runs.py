"""Sorts the attempts in a folder into runs, and tells which are still alive."""

from __future__ import annotations

import functools
import os
import re
import socket
from collections.abc import Callable, Sequence
from itertools import groupby

from .._core.records import FIT, Start
from . import storage
from .reader import Outline, outline
from .storage import JournalFile

SILENCE_SECONDS = 30.0  # with no heartbeat for this long, an attempt on another host is dead
CLOCK_SKEW_SECONDS = 60.0
_PF_EXITING = 0x4  # among a process's flags in Linux


def outlines(
    run_dir: str,
    rank: int = 0,
    known: dict[JournalFile, Outline] | None = None,
    pause: Callable[[], None] = lambda: None,
) -> list[Outline]:
    """Outline one rank's journals, in order of attempt.

    `known` is brought up to date, and spares the next call every journal that has not grown.
    """
    known, found = {} if known is None else known, {}
    for file in storage.journal_files(run_dir, rank):
        if (each := known.get(file) or outline(file)) is not None:
            found[file] = each
        pause()
    known.clear()
    known.update({file: each for file, each in found.items() if each.ending != "exited"})  # a code may follow
    # Numbers come from the folder's contents, so they keep their order when hosts' clocks disagree.
    return sorted(found.values(), key=lambda o: (o.file.number, o.start.origin))


def newest_files(run_dir: str, rank: int = 0) -> list[JournalFile]:
    """List the journals of the last few attempts, at a cost that hardly depends on how many came before."""
    return storage.journal_files(run_dir, rank, lambda highest: range(highest - 2, highest + 1))


def newest(files: Sequence[JournalFile]) -> Outline | None:
    """The last of the files' outlines, without reading the others."""
    for _, rivals in groupby(reversed(files), key=lambda file: file.number):
        if found := list(filter(None, map(outline, rivals))):
            return max(found, key=lambda each: each.start.origin)
    return None


def ranks_in(run_dir: str) -> list[int]:
    names = storage.names(storage.join(run_dir, "journal"))
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"rank-(\d+)", name)))


def split_runs(attempts: list[Outline]) -> list[list[Outline]]:
    """Group attempts into runs, oldest first.

    A start from step 0 is a new run after a completed attempt, or after another trial's. So is a rival. An
    attempt goes on with its own trial, such as its task of an array, where there is one. A stage that is no
    fit resumes nothing, so it is always a run by itself.
    """
    runs: list[list[Outline]] = []
    by_trial: dict[str | None, list[Outline]] = {}
    for index, attempt in enumerate(attempts):
        # An attempt that died before it knew its step goes with the next one that did.
        step = next((later.start_step for later in attempts[index:] if later.start_step is not None), 0)
        trial = attempt.start.automatic_labels.get("trial")
        run = (by_trial.get(trial) if trial else None) or (runs[-1] if runs else [])
        other = run[-1].start.automatic_labels.get("trial") if run else None
        is_over = run and (run[-1].ending in ("completed", "exited") or (trial and other and trial != other))
        has_stage = run and not run[-1].start.stage == attempt.start.stage == FIT
        if not run or has_stage or are_rivals(run[-1], attempt) or (is_over and step == 0):
            runs.append(run := [])
        run.append(attempt)
        by_trial[trial] = run
    return runs


def are_rivals(earlier: Outline, later: Outline) -> bool:
    """Whether two jobs ran under one name at the same time."""
    if later.start.rival == earlier.start.token or earlier.file.number == later.file.number:
        return True
    overlap = min(earlier.last_seen, later.last_seen) - max(earlier.start.origin, later.start.origin)
    return overlap > CLOCK_SKEW_SECONDS and earlier.start_step == later.start_step


def is_running(attempt: Outline, now: float) -> bool:
    """Whether an attempt is still running.

    Go by its process where that can be seen, since clocks jump. Elsewhere, go by its heartbeat.
    """
    if attempt.ending is not None:
        return False
    is_alive = process_is_alive(attempt.start)
    return now - attempt.last_seen <= SILENCE_SECONDS if is_alive is None else is_alive


def is_over(attempt: Outline, now: float) -> bool:
    """Whether no rank will write more, though those on a bucket write late and hosts' clocks differ."""
    if attempt.start.world_size == 1 and attempt.ending is not None:
        return True
    return now - attempt.last_seen > 2 * CLOCK_SKEW_SECONDS and not is_running(attempt, now)


def process_is_alive(start: Start) -> bool | None:
    """Whether the process that wrote `start` is alive.

    It is None where that cannot be seen from here: on another host, or in another container.
    """
    if not start.pid or (start.pod or start.host) != socket.gethostname():
        return None
    if start.process.rpartition(":")[0] != _process_space():
        return None
    return process_identity(start.pid) == start.process


def process_identity(pid: int) -> str:
    """Give a text that differs between two processes that had one pid, or "" if there is no such process."""
    if _process_space():
        # Ticks since boot, which, unlike psutil's time of creation, a change of the clock leaves alone.
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                fields = stat.read().rpartition(b")")[2].split()
            # A dying process drops its connections before it becomes a zombie, so its peers may ask between.
            is_gone = fields[0] == b"Z" or int(fields[6]) & _PF_EXITING
            return "" if is_gone else f"{_process_space()}:{int(fields[19])}"
        except (OSError, IndexError, ValueError):
            return ""
    import psutil

    try:
        process = psutil.Process(pid)
        return "" if process.status() == psutil.STATUS_ZOMBIE else f":{process.create_time():.0f}"
    except (ValueError, OverflowError, psutil.Error):
        return ""


@functools.cache
def _process_space() -> str:
    """Names the set of processes that this one can see."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read(8)}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
