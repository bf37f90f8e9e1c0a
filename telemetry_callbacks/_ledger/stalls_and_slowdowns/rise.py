"""Finds a steady rise in an attempt's step time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import sub
from statistics import median
from typing import NamedTuple

from ..creep import creeps
from .chunks import Chunk, thinned, weight_for
from .recent_rows import CHUNK_ROWS, RecentRows

_RISE = math.log(1.14)  # 15%, with some slack for an estimate
_RISE_ERRORS = 6.0  # the standard errors by which it must stand out
_RISE_STARTS = (0, 0.25, 0.5, 0.7)  # how far into the attempt a rise may begin
_MOSTLY = 0.7  # a climb is no steady rise if jumps explain this share of it
_MAX_CHUNKS = 64


class Rise(NamedTuple):
    """A steady climb in step time, with the first and last step times and what it cost."""

    start: int
    end: int
    first: int  # a step's time at the start, and at the end for the same size
    last: int
    excess: int
    in_compute: int  # the part of `excess` that lies in the steps themselves


def find_rise(every: list[Chunk], edges: Sequence[int], rows: RecentRows) -> Rise | None:
    """Find a steady rise up to the end, which neither noise, larger batches nor a few jumps explain.

    `every` has all of the attempt's chunks, and `edges` the steps at which slowdowns began or ended.
    """
    every = thinned(every, weight_for(every, _MAX_CHUNKS))
    if len(every) > 1 and every[0].level.time > every[1].level.time:
        every = every[1:]  # warm-up
    for share in _RISE_STARTS:
        chunks = every[int(share * len(every)) :]
        if len(chunks) < (12 if share else 3):
            break
        tenth = max(1, round(len(chunks) / 10))
        size = median(chunk.level.size for chunk in chunks[:tenth])
        times = [c.level.time - rows.time_scaling.most_explained(c.level.size - size) for c in chunks]
        first, last = median(times[:tenth]), median(times[-tenth:])
        error = rows.row_noise * math.sqrt(2 / (tenth * chunks[0].weight * CHUNK_ROWS))
        if last - first < max(_RISE, _RISE_ERRORS * error) or not creeps(list(map(math.exp, times)), 1):
            continue
        bounds = [*(chunk.step for chunk in chunks), rows.step]
        if _in_jumps(times, bounds, edges) > _MOSTLY * (last - first):
            return None
        scaling = rows.compute_scaling
        computes = [c.level.compute - scaling.most_explained(c.level.size - size) for c in chunks]
        excess = _cost_of_rise(times, [chunk.level.time for chunk in chunks], bounds)
        in_compute = _cost_of_rise(computes, [chunk.level.compute for chunk in chunks], bounds)
        ends = round(math.exp(first)), round(math.exp(last))
        return Rise(bounds[0], rows.step, *ends, excess, min(excess, in_compute))
    return None


def _in_jumps(times: Sequence[float], bounds: Sequence[int], edges: Sequence[int]) -> float:
    """Give how much of a rise came in one jump, or at the `edges` of slowdowns.

    `bounds` has the step at which each of the `times` begins, and the last step.
    """
    at_edges = sum(
        times[index + 1] - times[index]
        for index in range(len(times) - 1)
        if any(bounds[index] < step < bounds[index + 2] for step in edges)
    )
    floors = _floors(times)
    # With only a few times, every one is next to an edge.
    return max(at_edges if len(times) > 6 else 0.0, *map(sub, floors[1:], floors))


def _floors(times: Sequence[float]) -> list[float]:
    """Lower each time to the least that follows it, which removes passing slowdowns from a rise."""
    return [min(times[index:]) for index in range(len(times))]


def _cost_of_rise(times: Sequence[float], actual: Sequence[float], bounds: Sequence[int]) -> int:
    """Add up the time above the first steps'. `times` are the `actual` ones, at the first steps' size."""
    base = math.exp(median(times[: max(1, len(times) // 16)]))
    columns = zip(map(sub, bounds[1:], bounds), _floors(times), map(sub, actual, times), strict=True)
    return round(sum(steps * max(0, math.exp(low) - base) * math.exp(scale) for steps, low, scale in columns))
