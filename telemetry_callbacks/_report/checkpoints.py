"""The report's section on checkpoints, with the best interval between saves by Young and Daly."""

from __future__ import annotations

import math

from .._core import categories
from .._ledger.account import DISRUPTED, Account, Breakdown
from . import stop_history
from .last_save import last_save
from .restart_history import crash_loops, setbacks
from .schema import CheckpointFigures, SavingAdvice
from .spending import usual_interval

MIN_FAILURES = 2


def best_interval(save_seconds: float, seconds_between_failures: float) -> float:
    """Give the training time between saves that loses least, by Daly's higher-order form of Young's root."""
    if save_seconds >= 2 * seconds_between_failures:
        return seconds_between_failures
    ratio = save_seconds / (2 * seconds_between_failures)
    young = math.sqrt(2 * save_seconds * seconds_between_failures)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_seconds


def checkpoints(account: Account) -> CheckpointFigures:
    """Make the section on checkpoints, over the attempts that have journals.

    `advice` is None without a save and two failures to go by.
    """
    breakdowns = account.breakdowns
    saves = sum(map(stop_history.saves, breakdowns))
    return CheckpointFigures(
        saves=saves,
        failed_saves=sum(map(stop_history.failed_saves, breakdowns)),
        save_seconds=_save_seconds(account) if saves else None,
        interval_steps=usual_interval(account, categories.CHECKPOINT_SAVE),
        last_step=None if (save := last_save(account)) is None else save.step,
        failures=sum(breakdown.status in DISRUPTED for breakdown in breakdowns),
        advice=best_saving(account, MIN_FAILURES) if saves else None,
    )


def best_saving(account: Account, min_failures: int) -> SavingAdvice | None:
    """The interval that loses least to saves and failures together. None with too little to go by."""
    breakdowns, failed, save = account.breakdowns, _chance_failures(account), _save_seconds(account)
    training = sum(breakdown.ledger.step_time for breakdown in breakdowns) / 1e6
    if not (save and training and len(failed) >= min_failures):
        return None
    step = training / sum(breakdown.ledger.steps for breakdown in breakdowns)
    saving = sum(breakdown.totals[categories.CHECKPOINT_SAVE] for breakdown in breakdowns) / 1e6
    between_failures = (training + saving) / len(failed)
    interval = min(best_interval(save, between_failures), (longest := longest_interval(account)) * step)
    # No interval wins back what was saved and then not used.
    unused = {each.attempt for each in setbacks(account) if each.reason in ("rollback", "not_resumed")}
    lost = sum(breakdowns[index].totals[categories.LOST_PROGRESS] for index in failed - unused) / 1e6
    # A failure loses half an interval on average.
    expected = training / interval * save + len(failed) * interval / 2
    return SavingAdvice(
        seconds_between_failures=between_failures,
        interval_seconds=interval,
        interval_steps=max(1, min(longest, round(float(f"{interval / step:.2g}")))),
        seconds_saved=max(0.0, saving + lost - expected),
    )


def longest_interval(account: Account) -> int:
    """The most steps between two saves or evaluations with which the run still has one before its end."""
    last = account.breakdowns[-1]
    furthest = max(breakdown.end_step or 0 for breakdown in account.breakdowns)
    planned = 0 if last.status == "completed" else last.attempt.measurements.number("total_steps") or 0
    return max(1, max(furthest, round(planned)) // 2)


def _save_seconds(account: Account) -> float:
    stops = sum(b.ledger.stops.count(categories.CHECKPOINT_SAVE, b.open_row) for b in account.breakdowns)
    return sum(b.totals[categories.CHECKPOINT_SAVE] for b in account.breakdowns) / 1e6 / max(1, stops)


def _chance_failures(account: Account) -> set[int]:
    """Give the indexes of the attempts that failed by chance.

    That leaves out a fault that strikes at one step, and preemptions that were met with a save.
    """
    certain = {index for loop in crash_loops(account) if loop.at_one_step for index in loop.failures}
    return {
        index
        for index, breakdown in enumerate(account.breakdowns)
        if breakdown.status in DISRUPTED and index not in certain and not _saved_on_notice(breakdown)
    }


def _saved_on_notice(breakdown: Breakdown) -> bool:
    return breakdown.status == "preempted" and breakdown.end_step in stop_history.saved_steps(breakdown)
