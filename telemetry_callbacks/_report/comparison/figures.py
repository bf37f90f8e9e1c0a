"""What changed between two runs, for the same amount of training."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from typing import Any

import msgspec

from ..._core import categories as c
from ..._core.errors import InputError
from ..model import Report
from ..spending import spending

_EVERY_STEP = (c.PRODUCTIVE, c.DATA_LOADING, c.STRAGGLER_WAIT, c.OTHER)
_STANDARD_ERRORS = 3
_RUN_TO_RUN = 0.02  # two runs of one job differ by this much for reasons that neither shows
_STOP_SPREAD = 0.15  # of one save, evaluation or other stop
_START_SPREAD = 0.5
_LEAST_SECONDS, _LEAST_START_SECONDS = 0.1, 1.0
_MIN_WINDOWS = 4


class _Side:
    def __init__(self, report: Report) -> None:
        self.figures, self._account = report._figures, report._account
        spent = spending(self._account)
        if not spent.steps or not spent.stepping:
            raise InputError(f"{self.figures.run_name} has no finished step, so it cannot be compared.")
        self.steps, self.stops = spent.steps, spent.stops
        # A step that was lost later says as much about speed as one that was kept.
        self.training = {**spent.recurring, c.PRODUCTIVE: spent.stepping, c.LOST_PROGRESS: 0.0}
        self.apart = {category: sum(times) for category, times in spent.once.items()}
        for category in (c.DOWNTIME, c.LOST_PROGRESS):
            self.apart[category] = self._account.totals[category] / 1e6

    def per_step(self, amount: str) -> float | None:
        known = [
            s.attempt.measurements
            for s in self._account.breakdowns
            if s.attempt.measurements.amount_steps[amount]
        ]
        total = sum(figures.amounts[amount] * figures.data_parallel_size for figures in known)
        return total / sum(f.amount_steps[amount] for f in known) if 0 < total < math.inf else None

    def spread(self) -> float:
        """Of one step, as a share of it. Slow spells last for many steps, which only the windows show."""
        counts: Counter[int] = Counter()
        spreads = [0.0]
        for breakdown in self._account.breakdowns:
            counts.update(breakdown.ledger.step_time_counts(breakdown.rules))
            points = breakdown.attempt.measurements.step_trend.points()[1:]
            if len(points) >= _MIN_WINDOWS:
                values = [point.value for point in points]
                spreads.append(statistics.stdev(values) * math.sqrt(points[0].weight))
        mean = sum(time * count for time, count in counts.items()) / max(1, counts.total())
        squares = sum((time - mean) ** 2 * count for time, count in counts.items())
        spreads.append(math.sqrt(squares / max(1, counts.total() - 1)))
        return max(spreads) / mean if mean else 0.0

    def outline(self) -> dict[str, Any]:
        names = ("run_name", "run_dir", "run", "runs_in_folder", "status", "world_size", "compiler_ran")
        figures = ("steps", "wall_seconds", "goodput", "step_time", "throughput")
        return {key: msgspec.to_builtins(getattr(self.figures, key)) for key in names + figures}


def compare(before: Report, after: Report) -> dict[str, Any]:
    """B's recurring costs are scaled to A's amount of training. The verdict goes by those alone."""
    a, b = _Side(before), _Side(after)
    unit, scale = _scale(a, b)
    base = sum(a.training.values())
    stepping = sum(a.training.get(category, 0.0) for category in _EVERY_STEP)
    # If nothing changed, both runs have one spread. The smaller, since a fault often widens the other.
    error = min(a.spread(), b.spread()) * math.sqrt(1 / a.steps + 1 / b.steps)
    step_noise = max(_RUN_TO_RUN, _STANDARD_ERRORS * error) * stepping
    least = max(_LEAST_SECONDS, _RUN_TO_RUN * base / 2)

    rows, noises = [], [step_noise]
    for category in {**a.training, **b.training}:
        stops = max(a.stops[category], b.stops[category])
        # One last save or evaluation costs the same however long the run was.
        is_once = category not in _EVERY_STEP and stops == 1
        first, second = (
            a.training.get(category, 0.0),
            b.training.get(category, 0.0) * (1 if is_once else scale),
        )
        noise = step_noise
        if category not in _EVERY_STEP:
            noise = _STOP_SPREAD * max(first, second) / math.sqrt(max(1, stops))
            if not is_once and not math.isclose(scale, 1, rel_tol=_RUN_TO_RUN):
                # Stops come whole, so the shorter run may have ended just before its next one.
                side, seconds = (a, first) if scale < 1 else (b, second)
                noise += seconds / max(1, side.stops[category])
            noises.append(noise)
        rows.append(_row(category, first, second, max(noise, least)))
    apart = []
    for category in a.apart:
        first, second = a.apart[category], b.apart[category]
        noise = _LEAST_SECONDS
        if category not in (c.DOWNTIME, c.LOST_PROGRESS):
            noise = max(_LEAST_START_SECONDS, _START_SPREAD * min(first, second))
        apart.append(_row(category, first, second, noise))

    change = sum(row["change_seconds"] for row in rows)
    noise = max(_LEAST_SECONDS, math.hypot(*noises))
    rows = _largest_first(rows)
    is_real = abs(change) > noise
    return {
        "a": a.outline(),
        "b": b.outline(),
        "unit": unit,
        "verdict": ("slower" if change > 0 else "faster") if is_real else "same",
        "change_percent": 100 * change / base,
        "noise_percent": 100 * noise / base,
        "cause": max(rows, key=lambda row: row["change_seconds"] * change)["category"] if is_real else None,
        "training": rows,
        "start_and_restarts": _largest_first(apart),
        "settings": _changed_settings(a, b),
        "notes": _notes(a, b),
    }


def _scale(a: _Side, b: _Side) -> tuple[str, float]:
    """Steps, unless a step holds more or less than it did."""
    for amount, unit in (("tokens", "token"), ("samples", "sample")):
        first, second = a.per_step(amount), b.per_step(amount)
        if first and second:
            if math.isclose(first, second, rel_tol=_RUN_TO_RUN):
                break
            return unit, first * a.steps / (second * b.steps)
    return "step", a.steps / b.steps


def _row(category: str, first: float, second: float, noise: float) -> dict[str, Any]:
    return {
        "category": category,
        "a_seconds": first,
        "b_seconds": second,
        "change_seconds": second - first,
        "beyond_noise": abs(second - first) > noise,
    }


def _largest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    used = [row for row in rows if row["a_seconds"] or row["b_seconds"]]
    return sorted(used, key=lambda row: -abs(row["change_seconds"]))


def _changed_settings(a: _Side, b: _Side) -> dict[str, dict[str, Any]]:
    first, second = (
        {"framework": side.figures.framework, "world_size": side.figures.world_size} | side.figures.settings
        for side in (a, b)
    )
    return {
        name: {"a": first.get(name), "b": second.get(name)}
        for name in first | second
        if first.get(name) != second.get(name)
    }


def _notes(a: _Side, b: _Side) -> list[str]:
    return [
        f"{label} is {side.figures.status}, not completed."
        for label, side in (("A", a), ("B", b))
        if side.figures.status != "completed"
    ]
