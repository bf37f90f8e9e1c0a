"""Tells whether the other ranks' journals have changed since they went into an attempt's figures."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from msgspec import Struct

from . import runs, storage
from .reader import Outline

_ALL_WATCHED_RANKS = 8  # a wider job of many attempts has too many files to look at in each report
_ENDS_TOGETHER_SECONDS = 2.0


class PeerStamp(Struct, frozen=True):
    """The state of the `watched` ranks' journals, and of the set of ranks' folders, as one number."""

    watched: list[int]
    mark: int


class PeerStamps:
    """Makes and checks stamps for one run's folder. It lists each rank's folder at most once."""

    def __init__(self, run_dir: str, pause: Callable[[], None]) -> None:
        self._run_dir, self._pause = run_dir, pause
        # By rank: its attempts' numbers, and the running sum of their journals' sizes and times.
        self._listings: dict[int, tuple[list[int], list[int]]] = {}

    def make(self, own: Outline, peers: Mapping[int, Outline]) -> PeerStamp:
        """Stamp the state of the other ranks' journals.

        Call it before `peers` are read, so that one which grows meanwhile does not pass for read.
        """
        size = own.start.world_size
        watched = [
            rank
            for rank in self._ranks
            if 0 < rank < size and (size <= _ALL_WATCHED_RANKS or not self._looks_whole(own, peers.get(rank)))
        ]
        return PeerStamp(watched, self._mark(own, watched))

    def holds(self, own: Outline, stamp: PeerStamp | None) -> bool:
        return stamp is None or stamp.mark == self._mark(own, stamp.watched)

    def _looks_whole(self, own: Outline, peer: Outline | None) -> bool:
        if peer is None or storage.is_url(self._run_dir):
            return peer is not None  # a bucket shows no half of a file, and its ranks always write late
        reaches_the_end = peer.ending is not None or peer.last_seen >= own.last_seen - _ENDS_TOGETHER_SECONDS
        return reaches_the_end and peer.file.tail(1) == b"\n"

    def _mark(self, own: Outline, watched: Sequence[int]) -> int:
        """Give a number that changes when a journal arrives, grows or is rewritten, but not with later
        attempts.
        """
        mark = bisect_right(self._ranks, own.start.world_size - 1)
        for numbers, sums in map(self._listing, watched):
            # Each rank numbers its own attempts, so one that rank zero has missed puts the others ahead.
            ahead = max(0, numbers[-1] - self._newest_number) if numbers else 0
            mark += sums[bisect_right(numbers, own.file.number + ahead)]
        return mark % 2**63

    def _listing(self, rank: int) -> tuple[list[int], list[int]]:
        if rank not in self._listings:
            files = storage.journal_files(self._run_dir, rank)
            sums = accumulate((file.size + file.modified for file in files), initial=0)
            self._listings[rank] = [file.number for file in files], list(sums)
            self._pause()
        return self._listings[rank]

    @functools.cached_property
    def _ranks(self) -> list[int]:
        return runs.ranks_in(self._run_dir)

    @functools.cached_property
    def _newest_number(self) -> int:
        return max((file.number for file in runs.newest_files(self._run_dir)), default=0)
