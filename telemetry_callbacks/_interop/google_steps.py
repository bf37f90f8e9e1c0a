"""Step-time deviation as Google's goodput library defines the series of that name."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

_RECENT_STEPS = 100
_BASELINE_STEPS = 1000
STEPS_NEEDED = _RECENT_STEPS + _BASELINE_STEPS


def step_deviation(times: Sequence[float]) -> float | None:
    """How far the latest steps stray from the ideal one, beyond what is usual. `times` is oldest first."""
    if not times:
        return None
    median = statistics.median(times)
    limit = median + 3 * statistics.median([abs(time - median) for time in times])
    ideal = statistics.fmean([time for time in times if time <= limit])
    distances = [abs(time - ideal) for time in times]
    if len(times) < _RECENT_STEPS:
        return statistics.fmean(distances)
    ninetieth = statistics.quantiles(distances[-_RECENT_STEPS:], n=10, method="inclusive")[-1]
    if len(times) < STEPS_NEEDED:
        return ninetieth
    return ninetieth - statistics.median(distances[-STEPS_NEEDED:-_RECENT_STEPS])
