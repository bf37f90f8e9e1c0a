"""A run's summaries: a cache that spares a reader all but a short tail of each journal.

An attempt has a few summaries from along the way, ever sparser towards its start, since what it kept depends
on the step that a later attempt resumes from. Once it is over it has a final one. A summary that is missing,
torn or stale costs time and changes no figure, and a folder that takes no writes only keeps none.
"""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._ledger.attempt import Attempt
from .._ledger.series.overview import Overview
from .._ledger.state import dump_state, load_state
from . import runs, storage
from .peer_journals import PeerJournals
from .peer_stamps import PeerStamp, PeerStamps
from .reader import JournalReader, OnRead, Outline
from .storage import JournalFile
from .summary import Summary, is_made_from, load_summary, tail_checksum

FOLDER = "summary"
TAIL_BYTES = 1 << 18  # of a journal, between its newest summaries
_LONGEST_GAP_BYTES = 1 << 24  # so that a reader that is stopped leaves most of its work behind
_MANY_ATTEMPTS = 10  # from here on even short journals are worth a summary
_FILE_NAME = re.compile(r"([0-9a-f]+)\.(\d+)\.(\d+)\.(all|-?\d+)\.(open|\d+)\.bin")


class _Name(NamedTuple):
    """What a summary's file name says, which is enough to choose one."""

    token: str
    offset: int
    highest_step: int
    kept_until: int | None  # None if none of its steps were lost
    earlier: int | None  # what `Overview.finish` was given; None unless it is final

    def __str__(self) -> str:
        kept = "all" if self.kept_until is None else self.kept_until
        earlier = "open" if self.earlier is None else self.earlier
        return f"{self.token}.{self.offset}.{self.highest_step}.{kept}.{earlier}.bin"

    def agrees_with(self, kept_until: int | None) -> bool:
        return self.kept_until == _if_below(kept_until, self.highest_step)


@dataclass(frozen=True)
class StoredAttempt:
    """An attempt in a run's folder, with what its summaries depend on: its place in the run."""

    outline: Outline
    earlier: int = 0  # microseconds in the run's attempts before it
    is_over: bool = False  # no rank writes to it any more
    is_followed: bool = False  # by another attempt


class _Finished(NamedTuple):
    """The fold of an attempt that is over, with what it depends on."""

    stored: StoredAttempt
    kept_until: int | None
    peers: PeerStamp | None
    attempt: Attempt


class Summaries:
    """Folds a run's attempts through their stored summaries, and stores new ones.

    It is for one thread at a time, and remembers what it has read, so that reading again costs only the news.

    `pause` is called between small pieces of work.
    """

    def __init__(self, run_dir: str, progress: OnRead | None = None) -> None:
        self.run_dir, self.progress = run_dir, progress
        self.pause: Callable[[], None] = lambda: None
        self._outlines: dict[JournalFile, Outline] = {}
        self._names: dict[str, set[_Name]] | None = None
        self._finished: dict[str, _Finished] = {}
        self._stamps = PeerStamps(run_dir, lambda: self.pause())
        self._newest: tuple[_Name, bytes] | None = None
        self._followed: set[str] = set()  # the tokens of the journals that have been read or checked here

    def outlines(self) -> list[Outline]:
        """List the folder afresh, and give rank zero's outlines."""
        self.list_again()
        found = runs.outlines(self.run_dir, 0, self._outlines, self.pause)
        tokens = {outline.file.token for outline in found}
        self._finished = {token: kept for token, kept in self._finished.items() if token in tokens}
        return found

    def list_again(self) -> None:
        """Forget what the folder was seen to hold.

        Another process may have stored summaries, and other ranks' journals may have arrived.
        """
        self._names, self._stamps = None, PeerStamps(self.run_dir, lambda: self.pause())

    def fold(self, stored: StoredAttempt, kept_until: int | None, *, with_overview: bool = False) -> Attempt:
        """Give the fold of a whole attempt.

        Others may be given the same object, so it must not be changed.
        """
        file, attempt = stored.outline.file, self._remembered(stored, kept_until)
        if attempt is None or (with_overview and not attempt.overview):
            is_long = file.size >= TAIL_BYTES or len(self._outlines) >= _MANY_ATTEMPTS
            if is_long or with_overview:
                summary = self._summarise(stored, kept_until, keep=is_long)
            else:
                summary = Summary(Attempt(stored.outline.start, kept_until), b"")
                reader = self._reader(stored, summary)
                summary.attempt.add_all(reader)
                summary.attempt.skipped_lines, summary.attempt.peers = reader.skipped, None
            attempt = summary.attempt
            if stored.is_over:
                attempt.is_final = True
                self._finished[file.token] = _Finished(stored, kept_until, summary.peers, attempt)
        return attempt

    def advance(self, stored: StoredAttempt) -> bool:
        """Summarise what a running attempt has written. False if that has to wait until it is over."""
        _, summary = self._best(stored, None)
        with contextlib.suppress(_NeedsPeers):
            self._read(stored, summary, keep=True, alone=True)
            return True
        return False

    def unread_bytes(self, stored: StoredAttempt, kept_until: int | None) -> int:
        """How much of the journal `fold` has to read, if the summaries prove sound."""
        file, ranks = stored.outline.file, stored.outline.start.world_size
        if self._remembered(stored, kept_until) is not None:
            return 0
        unread = file.size - max((name.offset for name in self._candidates(stored, kept_until)), default=0)
        # A killed attempt's last steps were never reduced, so other ranks' journals are read too.
        return unread * (min(ranks, 64) if stored.outline.ending is None else 1)

    def _remembered(self, stored: StoredAttempt, kept_until: int | None) -> Attempt | None:
        known = self._finished.get(stored.outline.file.token)
        if known is None or (known.stored, known.kept_until) != (stored, kept_until):
            return None
        return known.attempt if self._stamps.holds(stored.outline, known.peers) else None

    def _summarise(self, stored: StoredAttempt, kept_until: int | None, *, keep: bool) -> Summary:
        name, summary = self._best(stored, kept_until)
        attempt = summary.attempt
        if name is None or name.earlier is None:
            reader, overview = self._read(stored, summary, keep=keep)
            attempt.add_all(reader.records([reader.unfinished]))
            attempt.skipped_lines += reader.skipped
            attempt.conclude()
            overview.finish(stored.earlier)
            summary.offset, summary.names = summary.offset + len(reader.unfinished), {}
            summary.checksum = zlib.crc32(reader.unfinished, summary.checksum)
            summary.overview = dump_state(overview)
            if keep and stored.is_over and attempt.status != "exited":
                self._store(stored, self._encode(stored, summary, overview, stored.earlier))
        elif summary.seen != _seen(stored.outline.file):
            summary.seen = _seen(stored.outline.file)  # so that a copied journal is checked only once
            self._store(stored, (name, summary.dump()))
        attempt.overview, attempt.listener, attempt.peers = summary.overview, None, None
        self.pause()
        return summary

    def _read(
        self, stored: StoredAttempt, summary: Summary, *, keep: bool, alone: bool = False
    ) -> tuple[JournalReader, Overview]:
        """Take the summary on to the journal's last whole line."""
        attempt, file = summary.attempt, stored.outline.file
        attempt.listener = overview = load_state(summary.overview, Overview)
        overview.stretches.kept_until = attempt.ledger.kept_until
        reader, first = self._reader(stored, summary), summary.offset
        if alone:
            attempt.peers = _needs_peers
        stored_at = max((n.offset for n in self._listed(file.token) if n.offset <= first), default=0)
        for lines in reader.batches():
            for record in reader.records(lines):
                attempt.add(record)
            attempt.skipped_lines, reader.skipped = attempt.skipped_lines + reader.skipped, 0
            summary.offset, summary.checksum = reader.offset, reader.checksum
            # What other ranks' journals gave may still change while they are being written.
            keep = keep and (stored.is_over or not attempt.reduced_here)
            keep = keep and attempt.status != "exited"  # its exit code may still come
            gap = _LONGEST_GAP_BYTES if stored.is_followed else file.size - reader.offset
            if keep and reader.offset - stored_at >= max(TAIL_BYTES, min(gap, _LONGEST_GAP_BYTES)):
                stored_at = reader.offset
                self._store(stored, self._encode(stored, summary, overview))
        if keep and not stored.is_over and summary.offset > first:
            self._newest = self._encode(stored, summary, overview)
        return reader, overview

    def _reader(self, stored: StoredAttempt, summary: Summary) -> JournalReader:
        def progress(size: int) -> None:
            if self.progress is not None:
                self.progress(size)
            self.pause()

        def stamp(peers: Mapping[int, Outline]) -> None:
            summary.peers = self._stamps.make(stored.outline, peers)

        progress(summary.offset)
        if stored.outline.start.world_size > 1:
            summary.attempt.peers = PeerJournals(
                self.run_dir, stored.outline, summary.attempt, self.pause, stamp
            )
        reader = JournalReader(stored.outline.file, progress, summary.offset, summary.names)
        reader.checksum = summary.checksum
        return reader

    def _candidates(self, stored: StoredAttempt, kept_until: int | None) -> list[_Name]:
        """List the summaries that could serve an attempt, the furthest first."""
        file = stored.outline.file
        names = self._listed(file.token) | ({self._newest[0]} if self._newest else set())
        usable = [
            name
            for name in names
            if name.token == file.token
            and name.agrees_with(kept_until)
            and name.offset <= file.size
            and (name.earlier is None or (name.earlier, name.offset) == (stored.earlier, file.size))
        ]
        return sorted(usable, key=lambda name: (name.offset, name.earlier is not None), reverse=True)

    def _best(self, stored: StoredAttempt, kept_until: int | None) -> tuple[_Name | None, Summary]:
        outline, file = stored.outline, stored.outline.file
        # A growing journal is checked whole once by each reader, unless that means downloading it.
        reads_all = stored.is_over or not (file.token in self._followed or storage.is_url(self.run_dir))
        self._followed.add(file.token)
        for name in self._candidates(stored, kept_until):
            summary = self._load(name)
            if (
                summary is not None
                and summary.offset == name.offset
                and summary.attempt.start == outline.start
                and self._stamps.holds(outline, summary.peers)
                and is_made_from(summary, file, reads_all=reads_all)
            ):
                summary.attempt.ledger.kept_until = kept_until
                return name, summary
            self._forget(name)
        overview = Overview.empty(
            outline.start.world_size, kept_until, outline.length // 2, outline.start.framework
        )
        return None, Summary(Attempt(outline.start, kept_until), dump_state(overview))

    def _encode(
        self, stored: StoredAttempt, summary: Summary, overview: Overview, earlier: int | None = None
    ) -> tuple[_Name, bytes]:
        file, step = stored.outline.file, overview.highest_step
        summary.overview = dump_state(overview)
        summary.tail_checksum = tail_checksum(file, summary.offset)
        # The size and time of a journal that is growing vouch for nothing.
        summary.seen = _seen(file) if stored.is_over else (0, 0)
        kept_until = _if_below(summary.attempt.ledger.kept_until, step)
        return _Name(file.token, summary.offset, step, kept_until, earlier), summary.dump()

    def _store(self, stored: StoredAttempt, summary: tuple[_Name, bytes]) -> None:
        new, content = summary
        try:
            storage.write_whole(self._location(new), content)
        except OSError:
            return
        names = self._listed(new.token)
        names.add(new)
        # Of those about equally far back, the oldest stays, and moves up to the next power of two in time.
        nearest = _LONGEST_GAP_BYTES if stored.is_followed else 0
        ages = set()
        for name in sorted(names - {new}, key=lambda name: name.offset):
            if name.offset <= new.offset:
                age = ((new.offset - name.offset) // TAIL_BYTES).bit_length()
                if age in ages or name.earlier is not None or new.offset - name.offset < nearest:
                    self._forget(name)
                ages.add(age)

    def _load(self, name: _Name) -> Summary | None:
        if self._newest is not None and self._newest[0] == name:
            return load_summary(self._newest[1])
        try:
            return load_summary(storage.read(self._location(name)))
        except OSError:
            return None

    def _forget(self, name: _Name) -> None:
        if self._newest is not None and self._newest[0] == name:
            self._newest = None
        self._listed(name.token).discard(name)
        storage.remove(self._location(name))

    def _listed(self, token: str) -> set[_Name]:
        if self._names is None:
            self._names = {}
            with contextlib.suppress(OSError):
                for match in filter(None, map(_FILE_NAME.fullmatch, storage.names(self._location()))):
                    numbers = [None if part.isalpha() else int(part) for part in match.groups()[3:]]
                    name = _Name(match[1], int(match[2]), int(match[3]), *numbers)
                    self._names.setdefault(name.token, set()).add(name)
        return self._names.setdefault(token, set())

    def _location(self, *name: _Name) -> str:
        return storage.join(self.run_dir, FOLDER, *map(str, name))


class _NeedsPeers(Exception):
    pass


def _needs_peers(share: object) -> dict[int, Any]:
    raise _NeedsPeers


def _seen(file: JournalFile) -> tuple[int, int]:
    return file.size, file.modified


def _if_below(kept_until: int | None, step: int) -> int | None:
    return kept_until if kept_until is not None and kept_until < step else None
