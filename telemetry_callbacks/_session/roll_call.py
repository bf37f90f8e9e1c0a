"""Rank zero's inquiry, when it ends badly, into which ranks went before it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Mapping

from .._core.records import Exit, Start
from .._journal.runs import process_is_alive
from .._platform.probes.cgroup import Cgroup
from .._platform.ranks.mailbox import round_trip_seconds
from .peers import Hello

_MOST_OF_A_KIND = 8
_MOST_LOCAL_RANKS = 64


class RollCall:
    """Finds out which ranks ended before rank zero.

    A rank that neither says how it ended nor answers has been killed.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._present = {0}
        self._exited: set[int] = set()
        self._kept: Counter[str] = Counter()
        self._due: float | None = None
        self._oom_kills = Cgroup().oom_kills()

    @property
    def is_open(self) -> bool:
        return self._due is not None

    @property
    def _knows_cause(self) -> bool:
        return bool(self._kept["exception"] or self._kept["out_of_memory"])

    def open(self) -> None:
        if not self._knows_cause:
            self._due = time.monotonic() + round_trip_seconds(self._size)

    def hear_answer(self, rank: int) -> None:
        self._present.add(rank)

    def hear_exit(self, exit: Exit) -> list[Exit]:
        """Take a rank's exit, and give it back for the journal unless many like it have come."""
        self._exited.add(exit.rank)
        self._kept[exit.kind] += 1
        return [exit] if self._kept[exit.kind] <= _MOST_OF_A_KIND else []

    def conclude(self, hellos: Mapping[int, Hello], ended: Collection[int], can_hear: bool) -> list[Exit]:
        """The ranks that are gone, once that is known. Nothing while an answer may still come."""
        if self._due is None or self._knows_cause:
            self._due = None
            return []
        unheard = sorted(hellos.keys() - self._present - self._exited - set(ended))
        place = hellos[0].host, hellos[0].pod
        here = [rank for rank in unheard if (hellos[rank].host, hellos[rank].pod) == place][
            :_MOST_LOCAL_RANKS
        ]
        alive = {rank: _is_alive(hellos[rank]) for rank in here}
        is_overdue = time.monotonic() >= self._due
        # A rank that has just exited may have left its last word in the store.
        if can_hear and not is_overdue and any(not alive.get(rank) for rank in unheard):
            return []
        self._due = None
        gone = [r for r in unheard if alive.get(r) is False or (alive.get(r) is None and can_hear)]
        by_kernel = Cgroup().oom_kills()[1] > self._oom_kills[1]
        return [
            Exit(rank, hellos[rank].host, "out_of_memory" if by_kernel and rank in here else "killed")
            for rank in gone[:_MOST_OF_A_KIND]
        ]


def _is_alive(hello: Hello) -> bool | None:
    return process_is_alive(
        Start(0, "", "", 0.0, host=hello.pod or hello.host, pid=hello.pid, process=hello.process)
    )
