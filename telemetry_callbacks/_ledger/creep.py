"""Tells a steady rise from noise."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from statistics import median

_RISING_PAIRS = 0.85


def creeps(values: Sequence[float], ratio: float) -> bool:
    """Whether `values` rise steadily, by more than `ratio`.

    Neither a spike nor one jump to a new level counts.
    """
    third = len(values) // 3
    early, middle, late = median(values[:third]), median(values[third:-third]), median(values[-third:])
    rising = [a < b for a, b in combinations(values, 2)]
    return (
        late > ratio * early > 0
        and min(middle - early, late - middle) > (late - early) / 6
        and sum(rising) >= _RISING_PAIRS * len(rising)
    )
