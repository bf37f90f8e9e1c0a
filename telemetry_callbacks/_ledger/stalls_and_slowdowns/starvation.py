"""Tells, while a job runs, that it keeps waiting for input."""

from __future__ import annotations

from msgspec import Struct

_SHARE = 0.25
_STRETCH_STEPS, _STRETCH_TIME = 10, 10_000_000


class Starvation(Struct):
    """Announces that a job is starved of input, after two starved stretches in a row.

    One long fetch, such as an epoch's first, can fill one stretch.
    """

    _since: tuple[int, int, int] = (0, 0, 0)
    _was_starved: bool = False
    _is_announced: bool = False

    def check(self, steps: int, time: int, waited: int) -> str | None:
        """Take the attempt's totals so far, and give the message to announce, at most once."""
        totals, since = (steps, time, waited), self._since
        if self._is_announced or steps - since[0] < _STRETCH_STEPS or time - since[1] < _STRETCH_TIME:
            return None
        steps, time, waited = (now - before for now, before in zip(totals, since, strict=True))
        is_starved = waited >= _SHARE * time
        self._is_announced = is_starved and self._was_starved
        self._since, self._was_starved = totals, is_starved
        if not self._is_announced:
            return None
        return f"Starved of input: the last {steps:,} steps waited for it {waited / time:.0%} of the time."
