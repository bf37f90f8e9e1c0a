"""What became of each attempt's steps: why a restart went back, and whether the job is stuck."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from .._core.categories import CHECKPOINT_RESTORE
from .._ledger.account import DISRUPTED, Account, Breakdown
from .stop_history import saved_steps

CRASH_LOOP_ATTEMPTS = 3
_SAME_STEP = 1  # an attempt may end just before or just after the step that fails is counted

Reason = Literal["rollback", "not_resumed", "preempted", "failure", "clean_stop"]


class Setback(NamedTuple):
    """A restart that went back: an attempt got to step `reached`, and the next began at the
    lower `resumed`.
    """

    attempt: int  # an index into the breakdowns
    reached: int
    resumed: int
    latest_save: int | None
    reason: Reason


class CrashLoop(NamedTuple):
    """Attempts in a row that kept no new step, with the failures that belong to them."""

    attempts: range  # those that kept no new step, as indices into the breakdowns
    failures: range  # the same, and the attempt before them if it ended at the same step
    at_one_step: bool


def has_unknown_resumes(account: Account) -> bool:
    """Whether the run was restarted from steps that are not known, so that no work can be called lost."""
    return any(each.attempt.start.resume_step_is_unknown for each in account.breakdowns[1:])


def saves_are_unseen(account: Account) -> bool:
    """Whether the job resumes from checkpoints, and yet would record no save."""
    trained = [each for each in account.breakdowns if each.attempt.start_step is not None]
    starts = [each.attempt.start_step or 0 for each in trained]
    # A job whose restores are timed has its saves timed too, unless it has resumed from one that was not.
    is_timed = any(each.totals[CHECKPOINT_RESTORE] for each in trained)
    went_on = any(later > earlier for earlier, later in pairwise(starts if is_timed else [0, *starts]))
    return went_on and not any(map(saved_steps, account.breakdowns))


def setbacks(account: Account) -> Iterator[Setback]:
    saved: list[int] = []
    for index, (breakdown, resumed) in enumerate(zip(account.breakdowns, _next_starts(account), strict=True)):
        start, reached = breakdown.attempt.start_step, breakdown.end_step
        if start is None or reached is None:
            continue
        saved = [step for step in saved[-2:] if step <= start] + saved_steps(breakdown)
        if resumed is not None and resumed < reached:
            reason = _reason(breakdown, resumed, saved)
            yield Setback(index, reached, resumed, max(saved, default=None), reason)


def _reason(breakdown: Breakdown, resumed: int, saved: list[int]) -> Reason:
    skipped = len({step for step in saved if step > resumed})
    if breakdown.status not in DISRUPTED:
        return "rollback" if skipped or (breakdown.status == "completed" and not saved) else "clean_stop"
    if skipped and not resumed:
        return "not_resumed"
    # A disruption may have cut the latest save short, which explains going back by one.
    if skipped > 1:
        return "rollback"
    return "preempted" if breakdown.status == "preempted" else "failure"


def crash_loops(account: Account) -> list[CrashLoop]:
    breakdowns, loops = account.breakdowns, []
    stuck = list(_stuck(account))
    for is_stuck, group in groupby(range(len(stuck)), stuck.__getitem__):
        if is_stuck:
            indices = list(group)
            attempts = failures = range(indices[0], indices[-1] + 1)
            at_one_step = _fail_at_one_step(breakdowns[attempts.start : attempts.stop])
            # The first to meet a bad step has usually saved on its way there.
            if attempts.start and _fail_at_one_step(breakdowns[attempts.start - 1 : attempts.stop]):
                failures = range(attempts.start - 1, attempts.stop)
            if len(failures) >= CRASH_LOOP_ATTEMPTS:
                loops.append(CrashLoop(attempts, failures, at_one_step))
    return loops


def _stuck(account: Account) -> Iterator[bool]:
    unseen, furthest = saves_are_unseen(account), 0
    for breakdown, resumed in zip(account.breakdowns, _next_starts(account), strict=True):
        start, end = breakdown.attempt.start_step, breakdown.end_step or 0
        if breakdown.status not in DISRUPTED:
            yield False
        elif breakdown.attempt.start.resume_step_is_unknown and resumed is None:
            yield not end
        elif start is None or resumed == start:
            yield True
        elif any(step > start for step in saved_steps(breakdown)):
            yield False
        elif resumed is not None:
            yield resumed < start
        else:
            yield not unseen or end <= furthest + _SAME_STEP
        furthest = max(furthest, end)


def _fail_at_one_step(breakdowns: list[Breakdown]) -> bool:
    """Whether these attempts all failed or were killed at about the same step.

    A preemption comes from outside, whatever step it meets.
    """
    ends = [-2 * _SAME_STEP if b.end_step is None else b.end_step for b in breakdowns]
    return max(ends) - min(ends) <= _SAME_STEP and all(b.status in ("failed", "killed") for b in breakdowns)


def _next_starts(account: Account) -> list[int | None]:
    """For each attempt, the step that training next began from, if that is known."""
    starts: list[int | None] = [None]
    for breakdown in account.breakdowns[:0:-1]:
        attempt = breakdown.attempt
        known = starts[-1] if attempt.start_step is None else attempt.start_step
        starts.append(None if attempt.start.resume_step_is_unknown else known)
    return starts[::-1]
