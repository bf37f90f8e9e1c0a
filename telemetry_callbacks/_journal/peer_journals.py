"""Reads the other ranks' journals, for the steps that no store reduced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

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
    """Find another rank's journal of the same attempt: the nearest in time that began at the same step."""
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


class PeerJournals:
    """Reads the other ranks' journals side by side.

    Called with one of rank zero's shares, it gives theirs.
    """

    def __init__(
        self,
        run_dir: str,
        own: Outline,
        attempt: Attempt,
        pause: Callable[[], None] = lambda: None,
        on_found: Callable[[Mapping[int, Outline]], None] = lambda peers: None,
    ) -> None:
        self._on_found = on_found
        self._run_dir, self._own, self._attempt, self._pause = run_dir, own, attempt, pause
        self._streams: dict[int, Iterator[Share]] | None = None
        self._next: dict[int, Share | None] = {}

    def __call__(self, own: Share) -> dict[int, Share]:
        tails = min(self._own.file.size, _TAIL_BYTES) * self._own.start.world_size
        if self._attempt.reduced_live and tails > _MAX_BYTES_FOR_TAILS:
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
        peers = {}
        for rank in runs.ranks_in(self._run_dir):
            if 0 < rank < self._own.start.world_size and (
                peer := peer_outline(self._run_dir, self._own, rank)
            ):
                peers[rank] = peer
            self._pause()
        self._on_found(peers)
        return peers

    def _open(self, step: int) -> dict[int, Iterator[Share]]:
        peers = self._peers
        roster = self._attempt.measurements.roster
        if peers and not (roster.hosts and all(roster.hosts)):
            hosts = {rank: peer.start.host for rank, peer in {0: self._own, **peers}.items()}
            hosts |= {rank: host for rank, host in enumerate(roster.hosts) if host}
            roster.hosts = [hosts.get(rank, "") for rank in range(max(hosts) + 1)]
        return {rank: _shares(peer, step) for rank, peer in peers.items()}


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
