"""The alerts that follow from how attempts ended. They are sent, and not stored: the report has the facts."""

from __future__ import annotations

from ..._core import alert_names
from ..._core.text import duration
from ..._ledger.account import DISRUPTED, Account
from ..endings import cause_of
from ..restart_history import CRASH_LOOP_ATTEMPTS, crash_loops
from ..text.phrases import ending_in_words

NamedMessage = tuple[str, str]  # an event's name and message


def on_restart(account: Account) -> NamedMessage | None:
    """Give the alert for a restart, after its first step, when the cost is known.

    A killed attempt could not tell of its own end.
    """
    breakdowns = account.breakdowns
    before = [each for each in account.disruptions if each.attempt == len(breakdowns) - 2]
    if not before or before[0].status not in DISRUPTED:
        return None
    index, parts = before[0].attempt, before[0].parts
    why = _cause_in_words(account, index) if index >= 0 else f"an attempt was {before[0].status}"
    largest = sorted((part for part in parts if parts[part] > 0), key=parts.__getitem__, reverse=True)[:3]
    cost = duration(sum(parts.values()) / 1e6)
    if largest:
        cost += f" ({', '.join(f'{duration(parts[part] / 1e6)} {part}' for part in largest)})"
    last = breakdowns[-1].attempt
    resumed = "began" if last.start.resume_step_is_unknown else f"resumed at step {last.start_step}"
    story = f"attempt {account.attempts} {resumed} after {why}"
    if (length := _loop_length(account, index)) and breakdowns[index].status == "killed":
        return alert_names.CRASH_LOOP, f"Crash loop: {length} attempts in a row kept no new step; {story}."
    return alert_names.RESTART, f"Restart: {story}. That cost {cost}."


def on_end(account: Account) -> NamedMessage | None:
    index, last = len(account.breakdowns) - 1, account.breakdowns[-1]
    if last.status not in DISRUPTED:
        return None
    story = f"{_cause_in_words(account, index)} after step {last.end_step or 0}"
    if length := _loop_length(account, index):
        return alert_names.CRASH_LOOP, f"Crash loop: {length} attempts in a row kept no new step; {story}."
    return None if last.status == "preempted" else (alert_names.FAILURE, f"Failure: {story}.")


def raised_earlier(account: Account) -> tuple[tuple[str, float], ...]:
    """Give the name and time of each alert that the attempts before the last one raised, oldest first."""
    looping = {index for loop in crash_loops(account) for index in loop.failures[CRASH_LOOP_ATTEMPTS - 1 :]}
    raised: list[tuple[str, float]] = []
    previous = "completed"
    for index, breakdown in enumerate(account.breakdowns[:-1]):
        attempt, status = breakdown.attempt, breakdown.status
        if previous == "killed" and index - 1 in looping and attempt.start_step is not None:
            raised.append((alert_names.CRASH_LOOP, attempt.start_time))
        elif previous in DISRUPTED and breakdown.end_step != attempt.start_step:
            raised.append((alert_names.RESTART, attempt.start_time))
        events = [event for event in attempt.measurements.events if event.name in alert_names.ALERTS]
        raised += [(event.name, attempt.wall_time(event.at)) for event in events]
        if status != "killed" and index in looping:
            raised.append((alert_names.CRASH_LOOP, breakdown.last_seen))
        elif status == "failed":
            raised.append((alert_names.FAILURE, breakdown.last_seen))
        elif status == "preempted" and all(event.name != alert_names.PREEMPTION for event in events):
            raised.append((alert_names.PREEMPTION, breakdown.last_seen))  # its result stood for one
        previous = status
    return tuple(raised)


def _cause_in_words(account: Account, index: int) -> str:
    cause = cause_of(account, index)
    return ending_in_words(cause) if cause else "an unknown cause"


def _loop_length(account: Account, index: int) -> int:
    """Give the length of the crash loop that this attempt is the latest of, or 0."""
    return next((len(loop.failures) for loop in crash_loops(account) if loop.failures[-1] == index), 0)
