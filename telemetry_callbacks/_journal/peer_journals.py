"""Reads the other ranks' journals, for the steps that no store reduced."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

from .._core import clock
from .._core.records import End, Exit
from .._ledger.attempt import Attempt
from .._ledger.first_cause import exit_from_ending
from .._ledger.reduction.shares import LAST, Share, ShareBuilder
from . import runs, storage
from .codec import decode
from .reader import Outline, outline, records_near

# Where a store reduced all but the last steps, those are worth a look at this much of so many journals.
_TAIL_BYTES, _MAX_BYTES_FOR_TAILS = 1 << 18, 16 << 20
_NEAR_NUMBERS = 2
_EXIT_BYTES, _MOST_RANKS_FOR_EXITS = 1 << 15, 1024


def peer_outline(run_dir: str, own: Outline, rank: int) -> Outline | None:
    """Another rank's journal of the same attempt: the nearest in time that began at the same step."""
    near = range(own.file.number - _NEAR_NUMBERS, own.file.number + _NEAR_NUMBERS + 1)
    # Each rank numbers its own attempts, so numbers agree unless one missed some.
    for numbers in (lambda _: near, None):
        alike = [
            other
            for other in filter(None, map(outline, storage.journal_files(run_dir, rank, numbers)))
            if (other.start.world_size, other.start_step) == (own.start.world_size, own.start_step)
            and other.start.origin < own.last_seen + runs.CLOCK_SKEW_SECONDS
            and own.start.origin < other.last_seen + runs.CLOCK_SKEW_SECONDS
        ]
        if alike:
            return min(alike, key=lambda other: abs(other.start.origin - own.start.origin))
    return None


class PeerMarks:
    """Tells whether the other ranks' journals of an attempt have changed. It lists each folder once."""

    def __init__(self, run_dir: str, pause: Callable[[], None]) -> None:
        self._run_dir, self._pause = run_dir, pause
        # By rank: its attempts' numbers, and the running sum of their journals' sizes and times.
        self._by_rank: dict[int, tuple[list[int], list[int]]] | None = None
        self._newest = 0  # the number of rank zero's last attempt

    def of(self, own: Outline) -> int:
        """A number that changes when one arrives, grows or is rewritten, but not with later attempts."""
        if self._by_rank is None:
            self._by_rank = {rank: self._listing(rank) for rank in runs.ranks_in(self._run_dir) if rank}
            self._newest = max((file.number for file in runs.newest_files(self._run_dir)), default=0)
        mark = 0
        for rank, (numbers, sums) in self._by_rank.items():
            if rank < own.start.world_size and numbers:
                # Each rank numbers its own attempts, so one that rank zero has missed puts the others ahead.
                mark += sums[bisect_right(numbers, own.file.number + max(0, numbers[-1] - self._newest))]
        return mark % 2**63

    def _listing(self, rank: int) -> tuple[list[int], list[int]]:
        files = storage.journal_files(self._run_dir, rank)
        self._pause()
        sums = accumulate((file.size + file.modified for file in files), initial=0)
        return [file.number for file in files], list(sums)


class PeerJournals:
    """Called with one of rank zero's shares, it gives the other ranks'. It reads them side by side."""

    def __init__(
        self,
        run_dir: str,
        own: Outline,
        attempt: Attempt,
        pause: Callable[[], None] = lambda: None,
        before_reading: Callable[[], object] = lambda: None,
    ) -> None:
        self._before_reading = before_reading
        self._run_dir, self._own, self._attempt, self._pause = run_dir, own, attempt, pause
        self._streams: dict[int, Iterator[Share]] | None = None
        self._next: dict[int, Share | None] = {}

    def __call__(self, own: Share) -> dict[int, Share]:
        if not _wants_rows(self._own, self._attempt):
            return {}
        if self._streams is None:
            self._streams = self._open(own.key if own.open is None else own.open.step)
        found = {}
        for rank, stream in self._streams.items():
            share = self._next[rank] if rank in self._next else next(stream, None)
            while share is not None and share.key != LAST and (own.key == LAST or share.key < own.key):
                share = next(stream, None)
            self._next[rank] = share
            if share is not None and share.key == own.key:
                found[rank] = share
            self._pause()
        return found

    def exits(self) -> list[Exit]:
        """How the other ranks ended, by their own journals. Nothing while the attempt runs."""
        now = clock.current.wall()
        if runs.is_running(self._own, now) or self._own.start.world_size > _MOST_RANKS_FOR_EXITS:
            return []
        # In a bucket the other ranks write late, so a journal that stops early shows nothing.
        shows_kills = not storage.is_url(self._run_dir)
        found = (
            _exit_of(peer, shows_kills and not runs.is_running(peer, now)) for peer in self._peers.values()
        )
        return [exit for exit in found if exit is not None]

    @functools.cached_property
    def _peers(self) -> dict[int, Outline]:
        self._before_reading()
        peers = {}
        for rank in runs.ranks_in(self._run_dir):
            if 0 < rank < self._own.start.world_size and (
                peer := peer_outline(self._run_dir, self._own, rank)
            ):
                peers[rank] = peer
            self._pause()
        return peers

    def _open(self, step: int) -> dict[int, Iterator[Share]]:
        peers = self._peers
        roster = self._attempt.measurements.roster
        if peers and not (roster.hosts and all(roster.hosts)):
            hosts = {rank: peer.start.host for rank, peer in {0: self._own, **peers}.items()}
            hosts |= {rank: host for rank, host in enumerate(roster.hosts) if host}
            roster.hosts = [hosts.get(rank, "") for rank in range(max(hosts) + 1)]
        return {rank: _shares(peer, step) for rank, peer in peers.items()}


def depends_on_peers(own: Outline, attempt: Attempt) -> bool:
    """Whether the other ranks' journals went into the attempt's figures."""
    return attempt.reduced_here and (
        own.start.world_size <= _MOST_RANKS_FOR_EXITS or _wants_rows(own, attempt)
    )


def _wants_rows(own: Outline, attempt: Attempt) -> bool:
    tails = min(own.file.size, _TAIL_BYTES) * own.start.world_size
    return not attempt.reduced_live or tails <= _MAX_BYTES_FOR_TAILS


def _exit_of(peer: Outline, is_dead: bool) -> Exit | None:
    tail = [decode(line) for line in peer.file.tail(_EXIT_BYTES).split(b"\n")]
    if own := next((record for record in tail if isinstance(record, Exit)), None):
        return own
    error = next((record.error for record in tail if isinstance(record, End)), "")
    status = peer.ending or ("killed" if is_dead else "running")
    return exit_from_ending(peer.start.rank, peer.start.host, status, error, peer.last_seen)


def _shares(peer: Outline, step: int) -> Iterator[Share]:
    builder = ShareBuilder()
    for record in records_near(peer.file, lambda block: block.step >= step):
        if (share := builder.add(record)) is not None:
            yield share
    if (share := builder.unfinished()) is not None:
        yield share
