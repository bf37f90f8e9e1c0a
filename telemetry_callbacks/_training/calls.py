"""Notices that a framework's call of `fit` is over, where an exception fires no hook."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .._core.patches import Wrapper, on_error
from .._session.causes.frames import handled_exception, has_gil, is_on_stack
from .._session.process import UnseenError

_PACKAGE = __name__.partition(".")[0] + "."


def find_frame(method: str, is_owner: Callable[[Any], bool]) -> FrameType | None:
    """The innermost call on this thread of a method of that name, whose `self` passes the test."""
    return next((frame for frame, owner in _calls_of(method) if is_owner(owner)), None)


def find_owner(method: str, is_owner: Callable[[Any], bool]) -> Any:
    """The `self` of the call that `find_frame` gives, or None."""
    return next((owner for _, owner in _calls_of(method) if is_owner(owner)), None)


def _calls_of(method: str) -> Iterator[tuple[FrameType, Any]]:
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == method:
            yield frame, frame.f_locals.get("self")
        frame = frame.f_back


class FitCall:
    """Watches one call of a framework's `fit`, to see it end by an error.

    `frame` is that of `fit`, on this thread; None where it could not be found.
    """

    def __init__(self, frame: FrameType | None) -> None:
        self._frame, self._thread = frame, threading.get_ident()
        self._earlier_error = getattr(sys, "last_value", None)

    def release(self) -> None:
        """Let go of the frame, whose variables hold the job's data. Call it as the attempt ends."""
        self._frame = self._earlier_error = None

    @property
    def is_running(self) -> bool:
        # Without the GIL no other thread's stack can be read, so the fit is taken to go on.
        return self._frame is not None and (is_on_stack(self._frame, self._thread) or not has_gil())

    def ending_on_error(
        self, end: Callable[[BaseException], None], expected: Callable[[BaseException], bool] | None = None
    ) -> Wrapper:
        """Make a wrapper for what `fit` calls, which passes an error to `end`.

        `fit` itself catches the `expected` errors.
        """

        def end_if_it_leaves_fit(error: BaseException) -> None:
            # Anyone else who calls the same method may catch the error.
            if self._is_called_by_fit() and not (expected and expected(error)):
                end(error)

        return on_error(end_if_it_leaves_fit)

    def find_abandonment(self) -> BaseException | None:
        """Give the error of a `fit` that was left past every wrapper, as by Ctrl-C. It serves `FitStart`."""
        if self._frame is None or self.is_running:
            return None
        error = handled_exception(self._thread)
        if error is None and (shown := getattr(sys, "last_value", None)) is not self._earlier_error:
            error = shown
        return error or UnseenError()

    def _is_called_by_fit(self) -> bool:
        """Whether the nearest frame on this thread that is not ours is that of `fit`."""
        caller: FrameType | None = sys._getframe()
        while caller is not None and caller.f_globals.get("__name__", "").startswith(_PACKAGE):
            caller = caller.f_back
        return caller is not None and caller is self._frame
