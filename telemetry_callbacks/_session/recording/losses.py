"""Watches the loss for values that are not finite, and for spikes."""

from __future__ import annotations

import functools
import math
import re
from collections import deque
from collections.abc import Sequence

from ..._core import alert_names
from ..._core.records import Event

_HISTORY, _LEAST_HISTORY, _CHUNK = 100, 20, 20
_RANGES, _LEAST_FACTOR = 5, 1.5  # a spike lies this many recent ranges above the recent highest
_MAX_SPIKES = 30
MAX_SERIES = 16  # of logged losses
_NOT_TRAINING = {"val", "valid", "validation", "eval", "test", "scale", "scaler", "weight", "best"}

Losses = Sequence[tuple[int, float]]  # each with the steps finished before it


@functools.lru_cache(maxsize=2048)
def is_loss(name: object) -> bool:
    """Whether a metric's name is that of a training loss, such as "train/loss" or "g_loss"."""
    words = set(re.split(r"[^a-z]+", name.lower())) if isinstance(name, str) else set()
    return "loss" in words and not words & _NOT_TRAINING


class LossWatch:
    """Gives an event when the loss stops being finite, recovers, or spikes.

    Each name is a series of its own. The job has diverged while any of them is not finite.
    """

    def __init__(self) -> None:
        self.reports_spikes = True
        self._recent: dict[str, deque[float]] = {}
        self._not_finite: set[str] = set()
        self._spikes, self._last_spike = 0, -1

    def check(self, name: str, losses: Losses, at: int) -> list[Event]:
        recent, changes, spikes = self._recent.setdefault(name, deque(maxlen=_HISTORY)), [], []
        for first in range(0, len(losses), _CHUNK):
            chunk = losses[first : first + _CHUNK]
            values = [loss for _, loss in chunk]
            if name in self._not_finite or not math.isfinite(sum(values)):
                changes += self._changes(name, chunk, at)
                values = [loss for loss in values if math.isfinite(loss)]
            if self.reports_spikes and len(recent) >= _LEAST_HISTORY and values:
                spikes += self._spike(recent, chunk, max(values), at)
            recent.extend(values)
        # A loss that comes and goes, as under float16, would flood the journal.
        del changes[1 : 1 + (len(changes) - 2) // 2 * 2 if changes[2:] else 1]
        return spikes + changes

    def _changes(self, name: str, losses: Losses, at: int) -> list[Event]:
        events = []
        for step, loss in losses:
            was_healthy = not self._not_finite
            (self._not_finite.discard if math.isfinite(loss) else self._not_finite.add)(name)
            if was_healthy and self._not_finite:
                message = f"The loss became {loss} in step {step + 1}."
                events.append(Event(at, step + 1, alert_names.NON_FINITE_LOSS, message))
            elif not was_healthy and not self._not_finite:
                message = f"The loss was finite again in step {step + 1}."
                events.append(Event(at, step + 1, alert_names.FINITE_LOSS, message))
        return events

    def _spike(self, recent: deque[float], losses: Losses, highest: float, at: int) -> list[Event]:
        top = max(recent)
        if highest <= top or self._spikes >= _MAX_SPIKES:
            return []
        limit = max(top + _RANGES * (top - min(recent)), _LEAST_FACTOR * abs(top))
        step = next((step for step, loss in losses if limit < loss < math.inf), self._last_spike)
        if step == self._last_spike:
            return []
        self._spikes, self._last_spike = self._spikes + 1, step
        message = f"The loss rose to {highest:.4g} from step {step + 1}; it had been {top:.4g} at most."
        return [Event(at, step + 1, alert_names.LOSS_SPIKE, message)]
