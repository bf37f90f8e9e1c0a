"""What a reader must know of the report's times: which are tuning, and which could not be measured."""

from __future__ import annotations

from collections import defaultdict

from .._core import categories
from .._core.text import duration
from .._ledger.account import Account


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
    return [f"Of `training_preparation`, {tuning_in_words(tuning)}."] if tuning else []


def has_setting(account: Account, name: str) -> bool:
    """Whether any attempt has set a flag, such as `host_times`."""
    return any(breakdown.attempt.measurements.settings.get(name) for breakdown in account.breakdowns)
