"""Finds which rank ended each attempt first, with all the evidence that the run holds."""

from __future__ import annotations

from msgspec import structs

from .._core import alert_names
from .._core.records import Exit
from .._ledger.account import DISRUPTED, Account, Breakdown
from .._ledger.first_cause import FirstCause, exit_from_ending, first_cause


def cause_of(account: Account, index: int) -> FirstCause | None:
    breakdown = account.breakdowns[index]
    if breakdown.status not in DISRUPTED:
        return None
    attempt = breakdown.attempt
    start, exits = attempt.start, list(attempt.measurements.exits)
    if not any(exit.rank == 0 for exit in exits):
        own = exit_from_ending(0, start.host, breakdown.status, attempt.error, breakdown.last_seen)
        exits += [own] if own else []
    cause = first_cause(exits, start.world_size, _last_hang(breakdown))
    if cause is None or cause.kind != "killed":
        return cause
    # The kernel's killer leaves no record in the process.
    host = start.host if _kernel_has_killed(account, index) else attempt.measurements.memory.fullest_host()
    if host is not None and cause.host in (host, None):
        return structs.replace(cause, host=host or None, kind="out_of_memory")
    return cause


def _kernel_has_killed(account: Account, index: int) -> bool:
    """Whether the kernel killed an attempt for lack of memory.

    It goes by the count of the control group, where the next attempt ran in the same one.
    """
    starts = [breakdown.attempt.start for breakdown in account.breakdowns[index : index + 2]]
    counts = [start.oom_kills for start in starts if start.host == starts[0].host and start.oom_kills]
    return len(counts) == 2 and counts[0][0] == counts[1][0] and counts[0][1] < counts[1][1]


def _last_hang(breakdown: Breakdown) -> Exit | None:
    """Give a hang at the attempt's last step as an `Exit`. Its rank is the verdict's, or -1 for none."""
    start, measurements = breakdown.attempt.start, breakdown.attempt.measurements
    hangs = [
        event
        for event in measurements.events
        if event.name in (alert_names.HANG, alert_names.HANG_RANKS)
        and event.step == (breakdown.end_step or 0)
    ]
    if not hangs:
        return None
    behind = [event.behind for event in hangs if event.behind is not None]
    rank = 0 if start.world_size == 1 else behind[-1] if behind else -1
    hosts = measurements.roster.hosts or [start.host]
    # It began a timeout before it was reported.
    time = breakdown.attempt.wall_time(hangs[0].at) - hangs[0].seconds / 2
    return Exit(rank, hosts[rank] if 0 <= rank < len(hosts) else "", "killed", time=time)
