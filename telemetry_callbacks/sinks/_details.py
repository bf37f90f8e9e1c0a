"""Private kinds of record, for built-in sinks whose formats need more than metrics.

A sink names those that it wants in `_private_kinds_wanted`. Each record's values are `{"detail": <object>}`.
"""

from __future__ import annotations

from typing import NamedTuple

TIMELINE = "timeline"  # a list of `Row`, in order, each row once
TOTALS = "totals"  # `Totals`, whenever a goodput record is sent
ENDING = "ending"  # the attempt's status as text, after its last row; a killed attempt has none
PAGE = "page"  # after the summary, a function that gives the HTML report, or None if it cannot be made


class Piece(NamedTuple):
    """A stretch of one ledger category, in Unix seconds. Stalls and warm-up are as known at the time."""

    category: str
    start: float
    end: float


class Row(NamedTuple):
    """All time from the end of one step to the end of the next, as the mean over ranks.

    The pieces are in order and leave no gap. An attempt's first row opens with its start-up. Its last row
    has stride 0 and holds what came after the last step.
    """

    step: int  # steps finished before it
    stride: int  # steps that it finishes: above 1 with several optimizers or `steps_per_execution`
    pieces: list[Piece]


class Totals(NamedTuple):
    """The whole run so far, over all attempts."""

    seconds: dict[str, float]  # by ledger category; they add up to the wall time
    disruptions: int
    typical_step_seconds: float | None
    step_deviation_seconds: float | None  # as `google_steps.step_deviation` defines it
    rolling: dict[int, dict[str, float]]  # the same seconds over the last hour, day, ..., by its length
    devices: float | None = None
    total_steps: float | None = None
    last_step_time: float | None = None  # Unix seconds, at the end of the latest step
