"""All of an attempt's writing to the log folder, on a thread of its own, since a folder can hang."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from .._core import clock
from .._core.guard import Guard
from .._core.records import Begin, Carried, JournalRecord, Start
from .._journal import codec, exit_code, runs, storage
from .._journal.reader import Outline
from .._journal.writer import Writer
from .naming import Identity, as_branch, choose_name, with_saving_run

_MAX_UNWRITTEN_BYTES = 4 << 20
_BEAT = b'{"type":"beat"'
_RETRY_SECONDS = 0.5
_RIVAL_CHECK_SECONDS = 3.0
# Object stores allow one write a second to a name, and charge for each.
_BUCKET_PAUSE_SECONDS, _BUCKET_PEER_PAUSE_SECONDS = 1.0, 30.0
_WRITE_ONCE_PAUSE_SECONDS = 10.0  # each write leaves a file


@dataclass
class RunFolder:
    """The name and folder of the run that an attempt writes to, and whether it is a branch of another."""

    name: str
    run_dir: str
    is_branch: bool = False  # of the run that its checkpoint came from, whose totals are not its own


class Journal:
    """Chooses an attempt's folder, and writes its journal there on a thread of its own.

    `open` may come before `confirm`, so that an attempt has a journal before it is sure of its name.
    """

    def __init__(
        self, log_dir: str, guard: Guard, on_change: Callable[[], None], on_folder: Callable[[str], None]
    ) -> None:
        """Make a journal that has no folder yet.

        `on_folder` is called on this thread with each run folder that is chosen, before it is read.
        """
        self._on_folder = on_folder
        self.place: RunFolder | None = None
        self.confirmed = False  # the place is final
        self.previous: Outline | None = None  # for rank zero, the folder's last attempt before this one
        self.dropped = 0
        self._log_dir, self._guard, self._on_change = log_dir, guard, on_change
        self._jobs: deque[Callable[[], None]] = deque()
        self._folder_jobs: list[Callable[[], None]] = []  # those that wait for `confirm`
        self._lines: deque[bytes] = deque()
        self._queued_bytes = self._taken_bytes = 0  # each has one writer, so neither needs a lock
        self._unwritten = bytearray()
        self._encoder = codec.Encoder()
        self._early: list[bytes] | None = []  # all lines so far, until the place is final
        self._head = b""
        self._writer: Writer | None = None
        self._chosen: tuple[Identity, Start] | None = None
        self._start_step: int | None = None
        self._written_at, self._is_hurried = 0.0, False
        self._suspect: tuple[Outline, float] | None = None
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="telemetry-journal", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def open(self, identity: Identity, start: Start) -> None:
        self.submit(lambda: self._open(identity, start))

    def confirm(
        self, identity: Identity, start: Start, start_step: int | None, carried: Carried | None
    ) -> None:
        self.submit(lambda: self._confirm(identity, start, start_step, carried))

    def append(self, records: Sequence[JournalRecord], *, always: bool = False) -> None:
        if not records:
            return
        waiting = self._queued_bytes - self._taken_bytes + len(self._unwritten)
        if waiting > _MAX_UNWRITTEN_BYTES and not always:
            self.dropped += len(records)
            self._guard.warn(
                "journal full", "The log folder takes no writes, so journal records are being dropped."
            )
            return
        lines = self._encoder.encode(records)
        self._queued_bytes += len(lines)
        self._lines.append(lines)
        self._wake.set()

    def submit(self, job: Callable[[], None]) -> None:
        """Run `job` on this thread, after the lines appended so far are written."""
        self._jobs.append(job)
        self._wake.set()

    def submit_in_folder(self, job: Callable[[str], None]) -> None:
        """Run `job` on this thread with the run's folder, once that is final."""

        def run_or_keep() -> None:
            if not self.confirmed:
                self._folder_jobs.append(run_or_keep)
            elif self.place is not None:
                job(self.place.run_dir)

        self.submit(run_or_keep)

    def hurry(self) -> None:
        self._is_hurried = True

    def discard(self) -> None:
        self.submit(self._remove)

    def keep_exit_code(self) -> None:
        """Have the exit code of this process written beside the journal."""
        self.submit(lambda: exit_code.write_at_exit(self._writer.file) if self._writer else None)

    def close(self, timeout: float) -> bool:
        """Finish the pending work and end the thread. Give whether all was done in time."""
        self._stopping = True
        self._wake.set()
        self._thread.join(max(0.0, timeout))
        return not self._thread.is_alive()

    @property
    def is_written(self) -> bool:
        return not self._lines and not self._unwritten

    @property
    def written_bytes(self) -> int:
        writer = self._writer
        return 0 if writer is None else writer.file.size

    @property
    def outline(self) -> Outline | None:
        """The journal's outline as of its start, but with all the parts that are written by now."""
        writer, chosen = self._writer, self._chosen
        if writer is None or chosen is None:
            return None
        return Outline(writer.file, chosen[1], self._start_step, None, chosen[1].origin)

    def _run(self) -> None:
        while True:
            due = self._seconds_to_next_write()
            timeout = due if due > 0 else _RETRY_SECONDS
            self._wake.wait(timeout if self._unwritten or self._suspect else None)
            self._wake.clear()
            stopping = self._stopping
            while self._jobs:
                job = self._jobs.popleft()
                self._write()
                with self._guard("the journal"):
                    job()
            self._write(urgently=stopping)
            self._check_suspect()
            if stopping:
                return

    def _write(self, *, urgently: bool = False) -> None:
        while self._lines:
            lines = self._lines[0]
            self._unwritten += lines
            self._taken_bytes += len(lines)
            self._lines.popleft()
            if self._early is not None:
                self._remember(lines)
        if self._writer and self._unwritten and (urgently or self._seconds_to_next_write() <= 0):
            self._written_at = time.monotonic()
            with self._guard.outside("Writing the journal"):
                self._writer.write(self._unwritten, self._head + self._encoder.names)
            if not self._writer.overwrites:
                self._guard.warn(
                    "write once",
                    "The log folder lets no file be changed, so the journal is a new file every "
                    f"{_WRITE_ONCE_PAUSE_SECONDS:.0f} s, and the page cannot be renewed. Mount it with "
                    "--allow-overwrite, or give log_dir as a URL.",
                )

    def _seconds_to_next_write(self) -> float:
        if self._writer is None or self._chosen is None or self._writer.appends or self._is_hurried:
            return 0.0
        pause = _BUCKET_PAUSE_SECONDS if self._writer.overwrites else _WRITE_ONCE_PAUSE_SECONDS
        pause = _BUCKET_PEER_PAUSE_SECONDS if self._chosen[1].rank else pause
        return self._written_at + pause - time.monotonic()

    def _remember(self, lines: bytes) -> None:
        assert self._early is not None
        for line in lines.splitlines(keepends=True):
            if line.startswith(_BEAT):
                self._early = [earlier for earlier in self._early if not earlier.startswith(_BEAT)]
            self._early.append(line)

    def _open(self, identity: Identity, start: Start, attempts_before: int = 0) -> None:
        if self._chosen is not None and self.place is not None:
            same_run = identity == self._chosen[0] or identity.name == self.place.name
            if same_run and _fixed_facts(start) == _fixed_facts(self._chosen[1]):
                return
            self._remove()
        name = identity.likely_name
        files, self.previous, branch = [], None, None
        with self._guard.outside("Reading the log folder"):
            branch = as_branch(identity, self._log_dir)
            name = choose_name(branch or identity, self._log_dir, start)
        self.place = place = RunFolder(name, storage.join(self._log_dir, name), branch is not None)
        with self._guard.outside("Moving the stages before the fit into its folder"):
            self._on_folder(place.run_dir)
        with self._guard.outside("Reading the run's earlier attempts"):
            files = runs.newest_files(place.run_dir, start.rank)
            self.previous = runs.newest(files) if start.rank == 0 else None
        number = max([0 if branch else attempts_before, *(file.number for file in files)]) + 1
        start = replace(
            start,
            run_name=name,
            fingerprint=identity.fingerprint,
            rival=self._find_rival(place, self.previous),
        )
        self._chosen = (identity, start)
        self._head = codec.encode([start])
        self._unwritten[:] = self._head + b"".join(self._early or [])
        self._writer = Writer(place.run_dir, start.rank, number, start.token)

    def _confirm(
        self, identity: Identity, start: Start, start_step: int | None, carried: Carried | None
    ) -> None:
        with self._guard.outside("Reading the log folder"):
            identity = with_saving_run(identity, self._log_dir, start_step or 0)
        if start_step and not (identity.name or identity.family or start.rank):
            self._guard.note(
                f"This run begins at step {start_step:,}. If it resumes another, give both the same "
                "run_name, and the report will cover them and what the restart cost."
            )
        self._open(identity, start, len(carried.attempts) if carried else 0)
        self._early, self._start_step = None, start_step
        if self.place is not None and self.place.is_branch:
            self._guard.note(
                f"This run is a branch of {identity.name!r}, from its checkpoint at step {start_step}. "
                "To go back in that run instead, give its run_name."
            )
        elif carried is not None:
            self._unwritten += codec.encode([carried])
        if start_step is not None:
            self._head += codec.encode([Begin(start_step)])
        self.confirmed = True
        self._jobs.extendleft(reversed(self._folder_jobs))
        self._on_change()

    def _remove(self) -> None:
        if self._writer is not None:
            with self._guard.outside("Removing a provisional journal"):
                self._writer.remove()
        self._writer = self.place = None
        self._unwritten.clear()

    def _find_rival(self, place: RunFolder, last: Outline | None) -> str:
        self._suspect = None
        if last is None or last.ending is not None:
            return ""
        alive = runs.process_is_alive(last.start)
        if alive is None:
            self._suspect = (last, time.monotonic() + _RIVAL_CHECK_SECONDS)
        elif alive and runs.is_running(last, clock.current.wall()):
            self._warn_of_rival(place)
            return last.start.token
        return ""

    def _check_suspect(self) -> None:
        """Warn if a job on another host runs under this name, which shows itself by going on writing."""
        if self._suspect is None or self.place is None or time.monotonic() < self._suspect[1]:
            return
        before, self._suspect = self._suspect[0].file, None
        with self._guard.outside("Reading the log folder"):
            files = runs.newest_files(self.place.run_dir)
            if any(file.token == before.token and file.size > before.size for file in files):
                self._warn_of_rival(self.place)

    def _warn_of_rival(self, place: RunFolder) -> None:
        self._guard.warn(
            "rival",
            f"Name clash: another job is running as {place.name!r}. Each keeps its own journal; give "
            "each its own run_name.",
        )


def _fixed_facts(start: Start) -> tuple[int, bool]:
    """Give what a provisional journal's first line may have got wrong, so that it has to be written anew."""
    return start.world_size, start.resume_step_is_unknown
