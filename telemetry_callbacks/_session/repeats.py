"""Many short fits of one run in one process get a summary and a page now and then, not one each."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable

from .._core import clock

EVERY_SECONDS = 30.0
_FIRST_FITS = 5  # these have theirs, however short


class _Owed(threading.Thread):
    """Started early, since no thread can start while the process exits, and a folder may hang."""

    def __init__(self, make: Callable[[], None], seconds: float, patience: float) -> None:
        super().__init__(name="telemetry-summary", daemon=True)
        self.is_wanted, self._make, self._seconds, self._patience = True, make, seconds, patience
        self._wake = threading.Event()

    def run(self) -> None:
        self._wake.wait(self._seconds)
        if self.is_wanted:
            self._make()
            self.is_wanted = False

    def settle(self, *, wanted: bool) -> bool:
        """Make it now, or never. Whether it was left unmade."""
        was_wanted = self.is_wanted
        self.is_wanted &= wanted
        self._wake.set()
        self.join(self._patience)
        return was_wanted and not wanted


class Repeats:
    """One run folder's. What a fit goes without is made when its time comes, or as the process exits."""

    def __init__(self) -> None:
        self.short_fits = 0  # in a row
        self._reported_ns = clock.current.now_ns()
        self._owed: _Owed | None = None

    def is_due(self, completed: bool, length: int) -> bool:
        """For a fit that ends now, after `length` microseconds."""
        self.short_fits = self.short_fits + 1 if completed and length < EVERY_SECONDS * 1e6 else 0
        if self.short_fits > _FIRST_FITS and self._seconds_left() > 0:
            return False
        self._reported_ns = clock.current.now_ns()
        return True

    @property
    def is_first_without(self) -> bool:
        return self.short_fits == _FIRST_FITS + 1

    def put_off(self, make: Callable[[], None], patience: float) -> None:
        owed = _Owed(make, self._seconds_left(), patience)
        try:
            owed.start()
        except RuntimeError:  # the process is exiting already
            make()
        else:
            self._owed = owed

    def take_over(self) -> bool:
        """Another fit has begun, whose report will cover the others. Whether one was still owed."""
        owed, self._owed = self._owed, None
        if owed is not None and not owed.is_wanted:
            self._reported_ns = clock.current.now_ns()
        return owed is not None and owed.settle(wanted=False)

    def make_now(self) -> None:
        if self._owed is not None:
            self._owed.settle(wanted=True)

    def _seconds_left(self) -> float:
        return EVERY_SECONDS - (clock.current.now_ns() - self._reported_ns) / 1e9


_by_folder: dict[str, Repeats] = {}


def repeats_in(run_dir: str) -> Repeats:
    return _by_folder.setdefault(run_dir, Repeats())


def _make_all() -> None:
    for repeats in list(_by_folder.values()):
        repeats.make_now()


atexit.register(_make_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_by_folder.clear)
