"""Tells which of a plain loop's fetches fed its step, where the loop may skip some with `continue`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..._core.guard import Guard

_Counts = TypeVar("_Counts")
_STEPS_OF_A_HABIT = 4


class SkipWatch:
    """Learns whether a loop trains on one batch at a time. If so, a step's earlier fetches were skipped."""

    def __init__(self, guard: Guard, dispute: Callable[[str], None]) -> None:
        self._guard, self._dispute = guard, dispute
        self._doubtful = 0  # batches that were counted before the loop had shown any habit
        self._takes_one: bool | None = None
        self._last_fetches = self._repeats = 0

    def trained_on(self, fetched: list[_Counts], *, may_be_skips: bool) -> list[_Counts]:
        """Give the counts of those of a step's fetches that it trained on.

        They `may_be_skips` only if all came from one loader, and nothing shows that several were used.
        """
        if len(fetched) == self._last_fetches:
            self._repeats += 1
            if self._repeats == _STEPS_OF_A_HABIT:
                self._learn(takes_one=len(fetched) == 1)
        else:
            self._last_fetches, self._repeats = len(fetched), 1
        if len(fetched) < 2 or not may_be_skips:
            return fetched
        if not self._takes_one:
            self._doubtful += len(fetched) - 1
            return fetched
        self._guard.note("Some batches were fetched just before another, and are taken to have been skipped.")
        return fetched[-1:]

    def _learn(self, *, takes_one: bool) -> None:
        if takes_one and self._takes_one is None and self._doubtful > _STEPS_OF_A_HABIT:
            self._dispute(f"The first steps counted {self._doubtful:,} batches that may have been skipped")
        self._takes_one = takes_one
