"""The latest stops of an attempt for a phase, and which of its saves succeeded."""

from __future__ import annotations

from collections import Counter

from .._core import row_math
from .._core.alert_names import FAILED_SAVE
from .._core.categories import CHECKPOINT_SAVE
from .._ledger.account import Breakdown
from .._ledger.stops import Stop

_ROUNDING = 2  # microseconds


def open_stop(breakdown: Breakdown, category: str) -> Stop | None:
    """The stop after the attempt's last step. It is cut short if the attempt was killed or still runs."""
    return None if breakdown.open_row is None else breakdown.ledger.open_stop(category, breakdown.open_row)


def failed_saves(breakdown: Breakdown) -> int:
    return breakdown.attempt.measurements.event_counts[FAILED_SAVE]


def saved_steps(breakdown: Breakdown) -> list[int]:
    """The steps that the latest whole saves hold, oldest first."""
    return [stop.steps_done for stop in whole_saves(breakdown)]


def whole_saves(breakdown: Breakdown) -> list[Stop]:
    """The latest saves that came to their end, oldest first."""
    failures = _failures_by_step(breakdown)
    last = None if _is_cut_short(breakdown) else open_stop(breakdown, CHECKPOINT_SAVE)
    stops = [*breakdown.ledger.stops.recent.get(CHECKPOINT_SAVE, ()), last]
    return [stop for stop in stops if stop is not None and stop.phases > failures[stop.step]]


def saves(breakdown: Breakdown) -> int:
    """Count an attempt's saves that succeeded.

    Saves with no step between them are one, which succeeded if any of them did.
    """
    stops = breakdown.ledger.stops.count(
        CHECKPOINT_SAVE, None if _is_cut_short(breakdown) else breakdown.open_row
    )
    if not (failed := failed_saves(breakdown)):
        return stops
    failures = _failures_by_step(breakdown)
    in_vain = (
        len(failures.keys() - {stop.step for stop in whole_saves(breakdown)}) + failed - failures.total()
    )
    return max(0, stops - in_vain)


def _is_cut_short(breakdown: Breakdown) -> bool:
    """Whether the attempt was last seen in the midst of a save, from which no later one has resumed."""
    row = breakdown.open_row
    if (
        row is None
        or breakdown.status not in ("killed", "running")
        or breakdown.ledger.kept_until == row.step
    ):
        return False
    ends = [phase.offset + phase.duration for phase in row.phases if phase.category == CHECKPOINT_SAVE]
    return bool(ends) and min(ends) >= row_math.length(row) - _ROUNDING


def _failures_by_step(breakdown: Breakdown) -> Counter[int]:
    events = breakdown.attempt.measurements.events
    return Counter(event.step for event in events if event.name == FAILED_SAVE and event.rank == 0)
