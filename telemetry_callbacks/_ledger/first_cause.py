"""Which rank ended an attempt first, and how. The errors that this caused on other ranks are passed over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from .._core.records import Ending, Exit, ExitKind

# A killed rank's last record is up to this much older than its death.
_HEARTBEAT_SECONDS = 1.5
_KINDS: dict[Ending, ExitKind] = {"failed": "exception", "preempted": "preempted"}
_MEMORY_ERRORS = ("MemoryError", "OutOfMemoryError", "ResourceExhaustedError")

CauseKind = Literal["exception", "out_of_memory", "killed", "preempted", "hang"]


class FirstCause(Struct, frozen=True):
    """The rank that ended an attempt, and how. `error` is the exception's type."""

    rank: int | None  # None where several went at once, or none can be singled out
    host: str | None
    error: str | None
    kind: CauseKind


def exit_from_ending(rank: int, host: str, status: str, error: str, time: float) -> Exit | None:
    """Make an `Exit` for a journal that has no record of one.

    `status` is "killed" if it has no end either.
    """
    if status == "killed":
        return Exit(rank, host, "killed", time=time)
    kind = next((kind for ending, kind in _KINDS.items() if ending == status), None)
    return kind and Exit(rank, host, "out_of_memory" if error in _MEMORY_ERRORS else kind, error, time)


def first_cause(exits: Sequence[Exit], ranks: int, hang: Exit | None = None) -> FirstCause | None:
    """Find the rank that ended an attempt first, and how.

    Hosts' clocks may disagree, so kinds outrank times: a launcher answers a failure with SIGTERM.

    `hang` is one that the job never came out of. An exit with no time is a rank that was found gone.
    """
    before = sorted((e for e in exits if hang is None or e.time < hang.time), key=lambda e: e.time)
    raised = [e for e in before if e.kind in ("exception", "out_of_memory")]
    orderly = min((e.time for e in before if e.kind != "killed" and e.time), default=float("inf"))
    killed = [e for e in before if e.kind == "killed" and e.time < orderly]
    if raised and not (killed and 0 < killed[0].time < raised[0].time - _HEARTBEAT_SECONDS):
        first = raised[0]
        kind: CauseKind = "exception" if first.kind == "exception" else "out_of_memory"
        return FirstCause(first.rank, first.host or None, first.error or None, kind)
    if killed:
        together = [e for e in killed if e.time - killed[0].time <= _HEARTBEAT_SECONDS]
        # With no word of the others, a killed rank may have been the last to go.
        is_known = ranks == 1 or len(exits) > 1
        hosts = {e.host for e in together}
        rank = together[0].rank if is_known and len(together) == 1 else None
        return FirstCause(
            rank, (hosts.pop() or None) if is_known and len(hosts) == 1 else None, None, "killed"
        )
    if hang is not None:
        return FirstCause(hang.rank if hang.rank >= 0 else None, hang.host or None, None, "hang")
    if preempted := [e for e in before if e.kind == "preempted"]:
        return FirstCause(preempted[0].rank, preempted[0].host or None, None, "preempted")
    # All that is known is that this rank lost another.
    return FirstCause(None, None, before[0].error or None, "exception") if before else None
