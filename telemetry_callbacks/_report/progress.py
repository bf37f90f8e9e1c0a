"""Time and cost to finish: the steps that are left, with the stops and failures to come."""

from __future__ import annotations

from statistics import fmean

from .._core import categories
from .._core.records import FIT
from .._ledger.account import DISRUPTED, START_UP, Account, Breakdown
from .._ledger.ledger import WARM_UP_ROWS
from .._ledger.stops import Stop
from .checkpoints import MIN_FAILURES
from .last_save import restart_step
from .restart_history import has_unknown_resumes
from .schema import Figures, ProgressFigures
from .stop_history import open_stop

_ATTEMPTS_TO_LEARN_FROM = 8
_OVERDUE = 2  # a stop that is this many intervals late is not expected again
# The settings by which a trainer tells that it will save, or evaluate. A hand-written loop tells nothing.
_TRAINERS = ("lightning", "keras", "transformers")
_PLANS = {
    categories.CHECKPOINT_SAVE: (
        "checkpoint_every_n_train_steps",
        "checkpoint_every_n_epochs",
        "checkpoint_interval_seconds",
    ),
    categories.EVALUATION: ("val_check_interval", "check_val_every_n_epoch", "validation_freq"),
}


def progress(account: Account) -> ProgressFigures:
    """What is left of the plan. For a run that ended badly, that counts from its last whole save."""
    seconds = cost = None
    if (remaining := remaining_time(account)) is not None:
        allocated, waiting = remaining
        seconds = allocated + waiting
        figures = _pacesetter(account).attempt.measurements
        if (price := account.latest.number("cost_per_device_hour")) is not None:
            cost = allocated * figures.devices * price / 3600
    total = total_steps(account)
    steps = None if total is None else max(0, total - restart_step(account, current_step(account)))
    is_lower_bound = None if seconds is None else seconds > 0 and _has_untimed_stops(account)
    return ProgressFigures(total, steps, seconds, cost, is_lower_bound)


def _has_untimed_stops(account: Account) -> bool:
    """Whether the job may save or evaluate, and has not yet been seen to finish doing so."""
    recent, start = account.breakdowns[-_ATTEMPTS_TO_LEARN_FROM:], account.breakdowns[-1].attempt.start
    return start.stage == FIT and any(
        not any(_stops(breakdown, category) for breakdown in recent)
        for category, names in _PLANS.items()
        if start.framework not in _TRAINERS or any(map(account.latest.settings.get, names))
    )


def total_steps(account: Account) -> int | None:
    if has_unknown_resumes(account):  # nor is it known, then, how many are done
        return None
    total = account.latest.number("total_steps")
    return None if total is None else round(total)


def current_step(account: Account) -> int:
    return next((b.end_step for b in reversed(account.breakdowns) if b.end_step is not None), 0)


def steps_gained(report: Figures) -> int:
    """Count the steps that the productive time covers. A run need not start at step 0."""
    starts = [attempt.start_step for attempt in report.attempts if attempt.start_step is not None]
    return max(0, report.steps - min(starts, default=0))


def remaining_time(account: Account) -> tuple[float, float] | None:
    """Seconds with the devices allocated, and seconds of downtime. None without a plan or a pace."""
    total, reached = total_steps(account), current_step(account)
    step = restart_step(account, reached)
    if total is None:
        return None
    if step >= total:
        return 0.0, 0.0
    paced = _pacesetter(account)
    if not paced.ledger.steps:
        return None
    time = (total - step) * paced.ledger.steady_time(paced.rules) / paced.ledger.steps
    recent = account.breakdowns[-_ATTEMPTS_TO_LEARN_FROM:]
    for category in {category for breakdown in recent for category in breakdown.totals} - categories.TRACES:
        if category in (categories.CHECKPOINT_SAVE, categories.EVALUATION) or category.startswith(
            categories.CUSTOM_PREFIX
        ):
            time += _stops_to_come(recent, category, step, reached, total)
    repeated, waiting = _cost_of_failures(account)
    return time * (1 + repeated) / 1e6, time * waiting / 1e6


def _pacesetter(account: Account) -> Breakdown:
    """The latest attempt that is past its warm-up, since a restart may change the ranks or the code."""
    recent = account.breakdowns[::-1]
    settled = (breakdown for breakdown in recent if breakdown.ledger.rows >= WARM_UP_ROWS)
    return next(settled, None) or max(recent, key=lambda breakdown: breakdown.ledger.rows)


def _stops_to_come(attempts: list[Breakdown], category: str, step: int, reached: int, total: int) -> float:
    """Estimate the time of a category's stops from `step` to `total`.

    They come whole, in step with the last one.
    """
    last = attempts[-1]
    source = max(reversed(attempts), key=lambda breakdown: min(2, len(_stops(breakdown, category))))
    seen, under_way = _stops(source, category), open_stop(last, category)
    if not seen and under_way is not None and under_way.step > (last.attempt.start_step or 0):
        source, seen = last, [under_way]
    if len(seen) > 1:
        interval = (seen[-1].step - seen[0].step) / (len(seen) - 1)
    elif seen and not category.startswith(categories.CUSTOM_PREFIX):
        # A resumed attempt may start part of the way into an interval, which an earlier one began.
        before = [s.step for b in attempts for s in _stops(b, category) if s.step < seen[0].step]
        interval = seen[0].step - max(before, default=attempts[0].attempt.start_step or 0)
    else:
        return 0.0
    own = _stops(last, category)
    done = own[-1].step if own else last.attempt.start_step or reached
    if interval <= 0 or reached - done > _OVERDUE * interval:
        return 0.0
    if step < reached:
        done, under_way = step, None
    anchor = seen[-1].step
    count = (total - anchor) // interval - (done - anchor) // interval
    # The first one may also trace a graph, start workers or make a folder.
    each = fmean(stop.time for stop in seen[1:] or seen)
    return max(0.0, count * each - (min(each, under_way.time) if under_way else 0))


def _stops(breakdown: Breakdown, category: str) -> list[Stop]:
    """List an attempt's recent stops for a category, without one before the first step, such as a sanity
    check.
    """
    start = breakdown.attempt.start_step or 0
    return [stop for stop in breakdown.ledger.stops.recent.get(category, ()) if stop.step > start]


def _cost_of_failures(account: Account) -> tuple[float, float]:
    """Give the seconds spent again, and the seconds of downtime, for each second of headway so far."""
    every = [d for d in account.disruptions if d.status in DISRUPTED and d.attempt >= 0]
    # To end at the same step as the attempt before is a fault in the job, which says nothing of the future.
    ends = [None, *(breakdown.end_step for breakdown in account.breakdowns)]
    failures = [d for d in every if ends[d.attempt + 1] != ends[d.attempt]]
    if len(failures) < MIN_FAILURES:
        return 0.0, 0.0
    waiting = sum(failure.parts.get(categories.DOWNTIME, 0) for failure in failures)
    repeated = sum(sum(failure.parts.values()) for failure in failures) - waiting
    first = account.breakdowns[0].totals
    set_up = sum(first[name] for name in (*START_UP, categories.CHECKPOINT_RESTORE, categories.COMPILATION))
    wasted = sum(time for d in every for part, time in d.parts.items() if part != categories.DOWNTIME)
    headway = sum(breakdown.length for breakdown in account.breakdowns) - wasted - set_up
    return (repeated / headway, waiting / headway) if headway > 0 else (0.0, 0.0)
