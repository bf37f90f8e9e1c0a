"""A run's latest figures, for the destinations that keep a current value of each."""

from __future__ import annotations

from dataclasses import dataclass

from .._core import metrics
from .._core.categories import PRODUCTIVE
from ._base import Record, RunInfo
from ._details import ENDING, TOTALS, Totals
from ._scalars import numbers

_FROM_WINDOWS = {
    metrics.REMAINING_SECONDS: "remaining_seconds",
    metrics.STEP_TIME: "step_time_seconds",
    metrics.SAMPLES_PER_SECOND: "samples_per_second",
    metrics.TOKENS_PER_SECOND: "tokens_per_second",
    metrics.MFU: "mfu_ratio",
    metrics.LOSS: "loss",
}


@dataclass(frozen=True)
class Gauges:
    """A run's latest figures, and its seconds by category.

    All are gauges, since a restart takes steps and productive seconds back, and a counter cannot fall.
    """

    values: dict[str, float]  # by Prometheus's name, without its prefix
    seconds: dict[str, float]  # by category

    @classmethod
    def at_start_of(cls, run: RunInfo) -> Gauges:
        first = {
            "attempt": run.attempt,
            "attempt_start_timestamp_seconds": run.start_time or None,
            "heartbeat_timestamp_seconds": run.start_time,
            "running": 1,
            "steps": run.start_step,
        }
        return cls(numbers(first), {})

    @property
    def time(self) -> float:
        return self.values["heartbeat_timestamp_seconds"]

    def after(self, record: Record) -> Gauges:
        values, seconds = dict(self.values), self.seconds
        values["steps"] = max(values["steps"], record.step)
        # The record's time rather than the present, so that `sync` makes no dead job look alive.
        values["heartbeat_timestamp_seconds"] = max(self.time, record.time)
        if record.kind == "metrics":
            for key, name in _FROM_WINDOWS.items():
                if metrics.GUESSED + key in record.values:
                    values.pop(name, None)
            values |= numbers({name: record.values.get(key) for key, name in _FROM_WINDOWS.items()})
        elif record.kind == TOTALS:
            totals: Totals = record.values["detail"]
            # A category that has emptied reads 0, so that its series does not end.
            seconds = dict.fromkeys([PRODUCTIVE, *seconds], 0.0) | numbers(totals.seconds)
            values |= numbers(_of_totals(totals))
        elif record.kind == ENDING:
            values["running"] = 0
        return Gauges(values, seconds)

    def without_rates(self) -> Gauges:
        """Leave out the latest window's figures."""
        kept = {name: value for name, value in self.values.items() if name not in _FROM_WINDOWS.values()}
        return Gauges(kept, self.seconds)


def _of_totals(totals: Totals) -> dict[str, float | None]:
    wall = sum(totals.seconds.values())
    return {
        "goodput_ratio": totals.seconds.get(PRODUCTIVE, 0.0) / wall if wall else None,
        "disruptions": totals.disruptions,
        "devices": totals.devices,
        "planned_steps": totals.total_steps,
        "last_step_timestamp_seconds": totals.last_step_time,
    }
