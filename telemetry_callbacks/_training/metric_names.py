"""Decides which of the user's metric names are kept, before any value is copied or read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._core.guard import Guard
from .._core.metrics import VOCABULARY

MAX_METRIC_NAMES = 1000
MAX_NAME_LENGTH = 200
# Our own metrics and the loss are kept however many names came before them.
_ALWAYS_KEPT = ("loss", *(metric.key for metric in VOCABULARY if "<" not in metric.key))
_UNFIT = f"A metric's name must be text of 1 to {MAX_NAME_LENGTH} characters."


class MetricNames:
    """Keeps the first `MAX_METRIC_NAMES` metric names of an attempt. Any thread may use it."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._kept = dict.fromkeys(_ALWAYS_KEPT)
        self._is_full = self._has_met_unfit = False

    def kept_of(self, values: Mapping[Any, Any]) -> Iterable[str]:
        """The names in `values` that are kept. Past the limit, the work does not grow with their number."""
        kept = self._kept
        if self._is_full:
            few, many = (kept, values) if len(values) > len(kept) else (values, kept)
            return filter(many.__contains__, few)
        if values.keys() <= kept.keys():
            return values
        for name in values:
            if name in kept:
                continue
            if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
                self._refuse_unfit()
            elif len(kept) < MAX_METRIC_NAMES + len(_ALWAYS_KEPT):
                kept[name] = None
            else:
                self._refuse_further(name)
                break
        return filter(kept.__contains__, values)

    def _refuse_unfit(self) -> None:
        if not self._has_met_unfit:
            self._has_met_unfit = True
            self._guard.warn("metric name", _UNFIT)

    def _refuse_further(self, name: str) -> None:
        # A copy, since another thread may still be adding its last name to the old dict.
        self._kept, self._is_full = dict(self._kept), True
        message = f"Over {MAX_METRIC_NAMES} metric names were used; {name!r} and later ones are left out."
        self._guard.warn("metric names", message)
