"""Names the ranks that held a job up, from how often and how far each was behind the middle rank."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from operator import add
from typing import NamedTuple

from msgspec import Struct, field

from ..._core.records import RankSums
from .lags import BY_RANK, lower_median

_GROUP_RANKS, _GROUP_SHARE = 3, 1 / 16
_STRETCH_ROWS = 100  # a long run is also judged in stretches, or it would dilute a slow hour


class _Proof(NamedTuple):
    """How much evidence it takes to name a straggler.

    Shares are of the compared steps' time; errors are standard errors, on top of the luckiest rank's.
    """

    steady_share: float
    errors: float
    repeated_share: float
    repeats: int
    stall_share: float


_ORDINARY = _Proof(0.06, 1.8, 0.10, 4, 0.05)
# For looking again and again, which gives chance many tries.
_STRICT = _Proof(0.10, 2.8, 0.15, 6, 0.25)


class Straggler(NamedTuple):
    """A rank that held the job up: in which part of its work, and how much time that lost."""

    rank: int
    cause: str  # "data", "compute", or "other" for what it does between steps
    lost: int


class LagTotals(Struct):
    """Adds up each rank's lags over an attempt, and names the stragglers."""

    _whole: RankSums = field(default_factory=lambda: RankSums(0, 0))
    _stretch: RankSums = field(default_factory=lambda: RankSums(0, 0))
    _in_stretches: dict[tuple[int, str], int] = {}
    _conclusion: list[Straggler] | None = None  # in place of the sums by rank

    def add(self, sums: RankSums) -> None:
        size = len(self._whole.rows or sums.rows)
        if not size or any(len(getattr(sums, name)) != size for name in BY_RANK):
            return
        for total in (self._whole, self._stretch):
            total.time += sums.time
            total.chores += sums.chores
            between = sums.other_lag if len(sums.other_lag) == size else [0] * size
            total.other_lag = list(map(add, total.other_lag, between)) if total.other_lag else between
            for name in BY_RANK:
                before, more = getattr(total, name), getattr(sums, name)
                setattr(total, name, list(map(add, before, more)) if before else more)
        if self._stretch.rows[0] >= _STRETCH_ROWS:
            for rank, cause, lost in _judge(self._stretch, _STRICT):
                self._in_stretches[rank, cause] = self._in_stretches.get((rank, cause), 0) + lost
            self._stretch = RankSums(0, 0)

    def conclude(self) -> None:
        """Keep only the answers, as no more sums will come."""
        self._conclusion = self.stragglers()
        self._whole, self._stretch = RankSums(0, 0, chores=self.chores), RankSums(0, 0)

    @property
    def chores(self) -> int:
        """Rank zero's small extra time between steps, for which it is not named."""
        return self._whole.chores

    def stragglers(self, *, so_far: bool = False) -> list[Straggler]:
        """List the stragglers, worst first.

        `so_far` is for asking while the job runs, and takes more proof.
        """
        if self._conclusion is not None:
            return self._conclusion
        found = _judge(self._whole, _STRICT if so_far else _ORDINARY)
        named = {straggler.rank for straggler in found}
        losses = dict(self._in_stretches)
        if not so_far:
            for rank, cause, lost in _judge(self._stretch, _STRICT):
                losses[rank, cause] = losses.get((rank, cause), 0) + lost
        found += [Straggler(*key, lost) for key, lost in losses.items() if key[0] not in named]
        return sorted(found, key=lambda straggler: -straggler.lost)


def is_group(slow: Collection[int], world_size: int, hosts: Sequence[str]) -> bool:
    """Whether so many ranks are slow that it is their work, as in a pipeline stage, and not one host."""
    theirs = {hosts[rank] for rank in slow if rank < len(hosts)}
    is_one_host = len(theirs) == 1 and len(set(hosts)) > 1
    return len(slow) >= max(_GROUP_RANKS, _GROUP_SHARE * world_size) and not is_one_host


def _judge(sums: RankSums, proof: _Proof) -> list[Straggler]:
    present = [rank for rank, rows in enumerate(sums.rows) if rows > 0]
    if len(present) < 2 or sums.time <= 0:
        return []
    # What noise alone does to a rank is what it did to the middle one.
    usual_late, usual_severe, usual_severe_lag, usual_spikes = (
        lower_median([column[rank] for rank in present])
        for column in (sums.late, sums.severe, sums.severe_lag, sums.spikes)
    )
    usual_mildly = lower_median([sums.late[rank] - sums.severe[rank] for rank in present])
    luck = math.sqrt(2 * math.log(len(present)))
    # Another rank's hiccups lengthen the steps, and must not make a steady lag look small.
    hiccups = sorted(sums.severe_lag)[-2:]
    found = []
    for rank in present:
        late, severe, severe_lag = sums.late[rank], sums.severe[rank], sums.severe_lag[rank]
        if late <= 0 or sums.late_lag[rank] <= 0:
            continue
        calm_time = max(sums.time - hiccups[0 if severe_lag == hiccups[1] else 1], sums.time // 4)
        mildly = max(1, late - severe)
        mild = (sums.late_lag[rank] - severe_lag) * max(0, mildly - usual_mildly) // mildly
        if (
            mild + severe_lag >= proof.steady_share * calm_time
            and _errors(late, usual_late, sums.rows[rank], len(present)) >= luck + proof.errors
        ):
            lost = mild + severe_lag
        elif (
            severe >= proof.repeats
            and severe_lag - usual_severe_lag >= proof.repeated_share * sums.time
            and severe - usual_severe >= max(1.5, luck) * math.sqrt(max(0, severe + usual_severe))
        ):
            lost = severe_lag
        elif sums.spikes[rank] - usual_spikes >= proof.stall_share * sums.time:
            lost = sums.spikes[rank]
        else:
            continue
        parts = {"data": sums.data_lag[rank], "other": sums.other_lag[rank]}
        cause = max(parts, key=parts.__getitem__)
        found.append(Straggler(rank, cause if parts[cause] >= lost / 2 else "compute", lost))
    return found


def _errors(late: int, usual: int, rows: int, ranks: int) -> float:
    """A sign test: how far one count is above the usual one, had both ranks the same chance in each row."""
    both = late + max(0, usual)
    chance = min(both / (2 * rows), 0.75)
    return (late - usual) / math.sqrt(min(both, 2 * rows * chance * (1 - chance) * ranks / (ranks - 1)))
