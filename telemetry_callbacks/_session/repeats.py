"""Spaces out the summaries and pages of many short fits of one run in one process."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable

from .._core import clock

EVERY_SECONDS = 30.0
_FIRST_FITS = 5  # these have theirs, however short


class Repeats:
    """Decides which of one run folder's fits get a summary and a page.

    What a fit goes without is covered by a later fit's, or made as the process exits.
    """

    def __init__(self) -> None:
        self.short_fits = 0  # in a row
        self._reported_ns = clock.current.now_ns()
        self._owed: Callable[[], None] | None = None

    def is_due(self, completed: bool, length: int) -> bool:
        """Whether a fit that ends now, after `length` microseconds, gets a summary and a page."""
        self.short_fits = self.short_fits + 1 if completed and length < EVERY_SECONDS * 1e6 else 0
        if self.short_fits > _FIRST_FITS and self._seconds_left() > 0:
            return False
        self._reported_ns = clock.current.now_ns()
        return True

    @property
    def is_first_without(self) -> bool:
        return self.short_fits == _FIRST_FITS + 1

    def put_off(self, make: Callable[[], None]) -> None:
        """Keep `make`, which makes the summary and the page, in case no later fit comes."""
        self._owed = make
        if _is_exiting:
            self.make_now()

    def take_over(self) -> bool:
        """Drop what is owed, as another fit has begun whose report will cover it.

        Say whether anything was owed.
        """
        owed, self._owed = self._owed, None
        return owed is not None

    def make_now(self) -> None:
        owed, self._owed = self._owed, None
        if owed is not None:
            owed()

    def _seconds_left(self) -> float:
        return EVERY_SECONDS - (clock.current.now_ns() - self._reported_ns) / 1e9


_by_folder: dict[str, Repeats] = {}
_is_exiting = False


def repeats_in(run_dir: str) -> Repeats:
    return _by_folder.setdefault(run_dir, Repeats())


def _make_all() -> None:
    global _is_exiting
    _is_exiting = True
    for repeats in list(_by_folder.values()):
        repeats.make_now()


atexit.register(_make_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_by_folder.clear)
