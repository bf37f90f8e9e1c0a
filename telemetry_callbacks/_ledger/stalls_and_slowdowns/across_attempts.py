"""Finds the heavy steps of one attempt that keep a rhythm with those of the attempts around it.

An attempt alone needs four to see a rhythm, and one that is soon cut short has fewer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .model import LongRow, StepModel
from .recurrences import ALIKE_RATIO, Recurrence, Recurrences

_MOST_POOLED_ROWS = 8  # of one attempt. With more, it would have shown their rhythm by itself
_LATEST_RHYTHMS = 16


def shared_rhythms(
    long: Mapping[int, LongRow], neighbours: Sequence[StepModel]
) -> dict[Recurrence, list[int]]:
    """Give the recurrences among an attempt's unexplained `long` rows that its `neighbours` show up.

    Each comes with its steps.
    """
    left, found = {step: _excess(row) for step, row in long.items()}, {}
    known = [each for model in neighbours for each in model.recurrences()[-_LATEST_RHYTHMS:]]
    for rhythm in known + _pooled([long, *(model.long_rows() for model in neighbours)]):
        steps = [
            step
            for step, excess in left.items()
            if not (step - rhythm.last) % rhythm.period and excess <= ALIKE_RATIO * rhythm.usual
        ]
        if steps:
            first, last, excess = min(steps), max(steps), sum(left.pop(step) for step in steps)
            found[Recurrence(first, last, rhythm.period, len(steps), excess)] = steps
    return found


def _pooled(attempts: Sequence[Mapping[int, LongRow]]) -> list[Recurrence]:
    rows = {step: row for long in attempts if len(long) <= _MOST_POOLED_ROWS for step, row in long.items()}
    search = Recurrences()
    for step in sorted(rows):
        search.add(step, _excess(rows[step]), rows[step].stride)
    return search.found


def _excess(row: LongRow) -> int:
    return max(1, row.compute - row.expected)
