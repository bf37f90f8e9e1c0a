"""The checkpoint that a restart would go on from, and the work that it does not hold."""

from __future__ import annotations

from typing import NamedTuple

from .._core import categories
from .._core.records import FIT
from .._ledger.account import DISRUPTED, Account, Breakdown
from .._ledger.stops import Stop
from . import stop_history
from .restart_history import saves_are_unseen

UNSAVED_WORK = "unsaved_work"  # a finding, and a part of a disruption's cost


class RestartPoint(NamedTuple):
    """The checkpoint of `step`. The attempt at index `attempt` made it in `stop`, or resumed from it."""

    step: int
    attempt: int
    stop: Stop | None = None


class UnsavedWork(NamedTuple):
    """The steps from `saved` to `reached`, with their productive microseconds by the index of the attempt."""

    saved: int
    reached: int
    times: dict[int, int]

    @property
    def seconds(self) -> float:
        return sum(self.times.values()) / 1e6


def last_save(account: Account) -> RestartPoint | None:
    """The last whole save that the run's latest steps build on. None if there is none, or it is unknown."""
    if saves_are_unseen(account):
        return None
    trained = [index for index, each in enumerate(account.breakdowns) if each.attempt.start_step is not None]
    while trained:
        breakdown = account.breakdowns[index := trained.pop()]
        if whole := stop_history.whole_saves(breakdown):
            return RestartPoint(whole[-1].steps_done, index, whole[-1])
        if stop_history.saves(breakdown) or not breakdown.attempt.start_step:
            return None  # its good saves are too far back for the ledger to know, or it began afresh
        if not (trained and _goes_on_in_memory(account.breakdowns[trained[-1]], breakdown)):
            return RestartPoint(breakdown.attempt.start_step, index)
    return None


def unsaved_work(account: Account) -> UnsavedWork | None:
    """What a restart would have to do again, if the run ended badly after its last save."""
    breakdowns = account.breakdowns
    if breakdowns[-1].status not in DISRUPTED or (save := last_save(account)) is None:
        return None
    reached = next(each.end_step for each in reversed(breakdowns) if each.end_step is not None)
    if reached <= save.step:
        return None
    times = {
        index: breakdowns[index].totals[categories.PRODUCTIVE]
        for index in range(save.attempt, len(breakdowns))
    }
    if save.stop is not None:
        saving = breakdowns[save.attempt]
        times[save.attempt] = min(
            times[save.attempt], saving.ledger.ordinary_compute_since(save.stop, saving.rules)
        )
    return UnsavedWork(save.step, reached, times)


def restart_step(account: Account, reached: int) -> int:
    """The step that training goes on from: `reached`, or that of the last save if the run ended badly."""
    if (last := account.breakdowns[-1]).status not in DISRUPTED or last.attempt.start.stage != FIT:
        return reached
    if (save := last_save(account)) is not None:
        return min(save.step, reached)
    may_have_saved = saves_are_unseen(account) or stop_history.saves(account.breakdowns[-1])
    return reached if may_have_saved else 0


def _goes_on_in_memory(earlier: Breakdown, later: Breakdown) -> bool:
    """Whether a second fit took up the model that the first left in the same process."""
    first, second = earlier.attempt.start, later.attempt.start
    return (
        bool(first.pid)
        and (first.host, first.pid, first.process) == (second.host, second.pid, second.process)
        and earlier.end_step == later.attempt.start_step
        and not later.totals[categories.CHECKPOINT_RESTORE]
    )
