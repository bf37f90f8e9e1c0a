"""Keeps our faults from reaching training: warns once, counts them, and goes on."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from .errors import is_device_error
from .streams import write_harmlessly
from .text import printable, well_formed


class _Log(logging.LoggerAdapter):  # type: ignore[type-arg]  # not generic in Python 3.10
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            write_harmlessly(lambda: self.logger.log(level, msg, *args, **kwargs), sys.stderr)


log = _Log(logging.getLogger("telemetry_callbacks"), {})

STRICT_VARIABLE = "TELEMETRY_CALLBACKS_STRICT"
DEVICE_ERROR_NOTE = "The GPU reported an error, after which times are the host's and its values are absent."
_MAX_MESSAGES = 200

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Guard:
    """Catches our faults, and logs each warning once.

    It is safe to use from any thread. `on_note` receives each note once, for the report.
    """

    def __init__(self, on_note: Callable[[str], None] | None = None) -> None:
        self.strict = os.environ.get(STRICT_VARIABLE) == "1"
        self.faults: Counter[str] = Counter()
        self._on_note = on_note
        self._said: set[str] = set()

    def __call__(self, what: str) -> Shield:
        """Shield a block of our own code. In strict mode, as in the tests, its faults raise."""
        return Shield(self, what, self.strict)

    def outside(self, what: str) -> Shield:
        """Shield a call that may fail through no fault of ours: a sink, a disk, a peer, a user's function."""
        return Shield(self, what, False)

    def fault(self, what: str, error: BaseException) -> None:
        log.debug("%s failed", what, exc_info=error)
        if is_device_error(error):
            # The trainer's next call raises it too, and a warning of ours would look like its cause.
            self.note(DEVICE_ERROR_NOTE)
            return
        self.faults[what] += 1
        detail = printable(error)[:300]
        # The error's own text may hold a URL or a credential, so it stays out of the journal.
        if self._first(what):
            log.warning(
                "telemetry: %s failed (%s: %s). Training goes on.",
                printable(what),
                type(error).__name__,
                detail,
                extra={"is_fault": True},  # for `doctor`
            )
            self.note(f"{what} failed with {type(error).__name__}.")

    def warn(self, key: str, message: str, *, noted: bool = True) -> None:
        """Log `message` once for each `key`, and note it unless the report says so by itself."""
        if self._first(f"warning {key}"):
            log.warning("telemetry: %s", printable(message))
            if noted:
                self.note(message)

    def note(self, message: str) -> None:
        """Tell the report's reader why a figure is absent or estimated."""
        if self._on_note is not None and self._first(f"note {message}"):
            self._on_note(well_formed(message))

    def note_repeated_faults(self) -> None:
        """Note how often each repeated fault happened.

        Call it at the end, as a fault is told of only when it first happens.
        """
        for what, count in self.faults.copy().items():
            if count > 1:
                self.note(f"{what} failed {count:,} times in all.")

    def has_noted(self, message: str) -> bool:
        return f"note {message}" in self._said

    def _first(self, key: str) -> bool:
        if key in self._said or len(self._said) >= _MAX_MESSAGES:
            return False
        self._said.add(key)
        return True


class Shield:
    """A `with` block that hands its exception to the guard, and keeps it in `error`."""

    def __init__(self, guard: Guard, what: str, strict: bool) -> None:
        self._guard, self._what, self._strict = guard, what, strict
        self.error: Exception | None = None

    def __enter__(self) -> Shield:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or self._strict:
            return False
        self.error = error
        self._guard.fault(self._what, error)
        return True


def guarded(method: _Method) -> _Method:
    """Shield a hot method of an object with a `_guard`. After a fault it returns None.

    Packing arguments takes longer than most of these methods do. So one that runs in every step should
    take at most two, by position only (`/`), which are passed on as they are.
    """

    def fail(self: Any, error: Exception) -> None:
        if self._guard.strict:
            raise error
        self._guard.fault(method.__name__.strip("_"), error)

    def shielded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            return fail(self, error)

    def shielded_with_none(self: Any) -> Any:
        try:
            return method(self)
        except Exception as error:
            return fail(self, error)

    def shielded_with_one(self: Any, first: Any) -> Any:
        try:
            return method(self, first)
        except Exception as error:
            return fail(self, error)

    def shielded_with_two(self: Any, first: Any, second: Any) -> Any:
        try:
            return method(self, first, second)
        except Exception as error:
            return fail(self, error)

    _, *arguments = inspect.signature(method).parameters.values()
    shield: Callable[..., Any] = shielded
    if len(arguments) <= 2 and all(each.kind is each.POSITIONAL_ONLY for each in arguments):
        shield = (shielded_with_none, shielded_with_one, shielded_with_two)[len(arguments)]
        shield.__defaults__ = tuple(each.default for each in arguments if each.default is not each.empty)
    return cast(_Method, functools.wraps(method)(shield))
