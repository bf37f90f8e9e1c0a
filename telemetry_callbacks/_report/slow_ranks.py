"""The ranks that held a run up, and what each of them cost."""

from __future__ import annotations

from typing import NamedTuple

from .._core import categories
from .._ledger.account import Account, Breakdown
from .._ledger.reduction.stragglers import is_group

_MANY = 3


class SlowRank(NamedTuple):
    """A rank that held the run up, and what that cost.

    Times are seconds. Ranks that are late in the same steps share the loss, and each has its own `lag`.
    """

    rank: int
    host: str | None
    cause: str
    in_group: bool  # so that its host is not to blame
    lost: float
    lag: float


def slow_ranks(account: Account) -> list[SlowRank]:
    """List the ranks that held the run up, worst first."""
    found: dict[tuple[int, str | None, str], SlowRank] = {}
    for breakdown in account.breakdowns:
        for each in _in_attempt(breakdown):
            if (earlier := found.get(each[:3])) is not None:
                each = each._replace(lost=each.lost + earlier.lost, lag=each.lag + earlier.lag)
            found[each[:3]] = each
    return sorted(found.values(), key=lambda each: -each.lost)


def _in_attempt(breakdown: Breakdown) -> list[SlowRank]:
    figures, ranks = breakdown.attempt.measurements, breakdown.attempt.start.world_size
    stragglers, hosts, share = figures.lags.stragglers(), figures.roster.hosts, 1.0
    named = {straggler.rank for straggler in stragglers}
    if _MANY <= len(named) < ranks:
        # The job was held up for as long as the other ranks waited.
        held = breakdown.totals[categories.STRAGGLER_WAIT] * ranks / (ranks - len(named))
        share = min(1.0, max(held, stragglers[0].lost) / max(1, sum(each.lost for each in stragglers)))
    group = is_group(named, ranks, hosts)
    return [
        SlowRank(
            rank,
            hosts[rank] or None if rank < len(hosts) else None,
            cause,
            group,
            share * lag / 1e6,
            lag / 1e6,
        )
        for rank, cause, lag in stragglers
    ]
