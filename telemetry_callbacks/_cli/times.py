"""Parses times and durations on the command line."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

_UNITS = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = rf"({_NUMBER}) ?({'|'.join(_UNITS)})"
_FIRST_UNIX_TIME = 1e9  # in 2001. No run is 31 years long.
_LONGEST_TEXT = 64


class TimeArgument(NamedTuple):
    """A time from the command line: seconds after the Unix epoch, the run's start or its end."""

    seconds: float
    after: str  # "epoch", or the run's "start" or "end"

    def unix_time(self, time_into_run: Callable[..., float]) -> float:
        if self.after == "epoch":
            return self.seconds
        return time_into_run(self.seconds, from_end=self.after == "end")


def _seconds(text: str) -> float | None:
    if len(text) > _LONGEST_TEXT:
        return None
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
    return None


def duration(text: str) -> float:
    if not (seconds := _seconds(text)):
        raise argparse.ArgumentTypeError(f"expected a duration above 0, such as 90s, 15m or 2h, not {text!r}")
    return seconds


def moment(text: str) -> TimeArgument:
    if (seconds := _seconds(text.removeprefix("-"))) is not None:
        if text.startswith("-"):
            return TimeArgument(-seconds, "end")
        return TimeArgument(seconds, "epoch" if seconds >= _FIRST_UNIX_TIME else "start")
    try:
        # Python 3.10 does not read "Z".
        return TimeArgument(datetime.fromisoformat(re.sub(r"[Zz]$", "+00:00", text)).timestamp(), "epoch")
    except (ValueError, OverflowError, OSError):
        raise argparse.ArgumentTypeError(
            f"expected an ISO time, Unix seconds, or a time into the run such as 15m, not {text!r}"
        ) from None
