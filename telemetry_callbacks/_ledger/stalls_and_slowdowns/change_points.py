"""Finds where a noisy series moved to a new level. Values are logarithms, so a difference is a ratio."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul, sub
from typing import NamedTuple


class Shift(NamedTuple):
    """A change of level in a series: where it is, how large, how certain and how abrupt."""

    place: int  # of the first value at the new level
    size: float
    errors: float  # the size in standard errors
    abruptness: float  # how much better a step fits than a slope, in variances of the noise


def centre(values: Sequence[float]) -> float:
    """The mean of the middle half: nearly as precise as the mean, and unmoved by outliers."""
    quarter = (len(values) + 1) // 4
    middle = sorted(values)[quarter : len(values) - quarter]
    return sum(middle) / len(middle)


def noise(values: Sequence[float]) -> float:
    """Estimate a standard deviation from the gaps between neighbours, so that a shift adds nothing."""
    gaps = sorted(map(abs, map(sub, values[1:], values)))
    return gaps[len(gaps) // 2] * 1.05 if gaps else 0.0


def best_shift(values: Sequence[float], least_noise: float) -> Shift:
    """Find the single change of level that fits two or more values best."""
    count, ordered = len(values), sorted(values)
    low, high = ordered[min(2, count // 5)], ordered[-1 - min(2, count // 5)]
    values = [low if value < low else high if value > high else value for value in values]
    mean = sum(values) / count
    values = [value - mean for value in values]
    gains = [
        total * total * count / (index * (count - index))
        for index, total in enumerate(accumulate(values[:-1]), 1)
    ]
    gain = max(gains)
    index = gains.index(gain) + 1
    size = centre(values[index:]) - centre(values[:index])
    variance = max((sum(map(mul, values, values)) - gain) / max(1, count - 2), least_noise**2, 1e-8)
    slope_gain = sum(map(mul, values, range(count))) ** 2 * 12 / (count**3 - count)
    errors = abs(size) / math.sqrt(variance * (1 / index + 1 / (count - index)))
    return Shift(index, size, errors, (gain - slope_gain) / variance)


def best_run(scores: Sequence[float]) -> tuple[int, int]:
    """The slice with the highest sum, as its start and end."""
    best, span, total, start = 0.0, (0, 0), 0.0, 0
    for index, score in enumerate(scores):
        if total <= 0:
            total, start = 0.0, index
        total += score
        if total > best:
            best, span = total, (start, index + 1)
    return span


def best_tail(scores: Sequence[float]) -> int:
    """Where the tail with the highest sum begins. It may be empty."""
    sums = [0.0, *accumulate(reversed(scores))]
    return len(scores) - sums.index(max(sums))
