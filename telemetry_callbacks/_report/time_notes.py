"""What a reader must know of the report's times: which are tuning, and which could not be measured."""

from __future__ import annotations

from collections import defaultdict

from .._core import categories
from .._core.text import duration
from .._ledger.account import Account
from .restart_history import has_unknown_resumes

_UNKNOWN_RESUME = (
    "`run` could not tell the step at which the script resumed: it saw no save of those weights, and the "
    "optimizer has no count to go by. So that attempt counts its steps from 0, work that it repeats is not "
    "booked as lost, and the cost of the disruption is left out."
)
_UNKNOWN_EXIT_CODE = (
    "`exited` means that the script raised SystemExit, whose code Python shows to no exit handler. On Linux, "
    "with a log_dir that is no URL, a report made after the process is gone says `completed` or `failed`. "
    "`with Telemetry(...)` sees every ending at once."
)


def tuning_seconds(account: Account) -> dict[str, float]:
    """Give the seconds of tuning by search, such as "the learning-rate finder".

    They are a part of `training_preparation`.
    """
    seconds: defaultdict[str, float] = defaultdict(float)
    for breakdown in account.breakdowns:
        for event in breakdown.attempt.measurements.events:
            if event.name == categories.TUNING and event.rank == 0:
                seconds[event.detail] += event.seconds
    return seconds


def tuning_in_words(seconds: dict[str, float]) -> str:
    return f"{duration(sum(seconds.values()))} was tuning, by {' and '.join(seconds)}"


def time_notes(account: Account) -> list[str]:
    tuning = tuning_seconds(account)
    notes = [f"Of `training_preparation`, {tuning_in_words(tuning)}."] if tuning else []
    notes += [_UNKNOWN_RESUME] * has_unknown_resumes(account)
    return notes + [_UNKNOWN_EXIT_CODE] * any(each.status == "exited" for each in account.breakdowns)


def has_setting(account: Account, name: str) -> bool:
    """Whether any attempt has set a flag, such as `host_times`."""
    return any(breakdown.attempt.measurements.settings.get(name) for breakdown in account.breakdowns)
