"""Arithmetic on the levels of chunks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .change_points import centre
from .recent_rows import Level, RecentRows


class Chunk(NamedTuple):
    """The level of ten rows, or of several such chunks that were merged to save room."""

    step: int  # steps finished before it
    level: Level
    weight: int = 1  # the chunks that it stands for


def excess_over(level: Level, other: Level, rows: RecentRows) -> float:
    """Give how much longer steps take at one level than at another, for the same size."""
    return level[0] - other[0] - rows.time_scaling.exponent * (level[2] - other[2])


def times_per_size(chunks: Sequence[Chunk], rows: RecentRows) -> list[float]:
    exponent = rows.time_scaling.exponent
    return [time - exponent * size for _, (time, _, size), _ in chunks]


def level_of(chunks: Sequence[Chunk], rows: RecentRows) -> Level:
    """Give the level of single chunks, which a few outliers do not move."""
    size, exponent = sum([chunk.level[2] for chunk in chunks]) / len(chunks), rows.compute_scaling.exponent
    computes = [compute - exponent * own for _, (_, compute, own), _ in chunks]
    time = centre(times_per_size(chunks, rows)) + rows.time_scaling.exponent * size
    return Level(time, centre(computes) + exponent * size, size)


def merged(chunks: Sequence[Chunk]) -> Chunk:
    """Make one chunk of several, at their weighted mean level."""
    weight = sum(chunk.weight for chunk in chunks)
    sums = (sum(chunk.level[part] * chunk.weight for chunk in chunks) for part in range(3))
    return Chunk(chunks[0].step, Level(*(total / weight for total in sums)), weight)


def weight_for(chunks: Sequence[Chunk], count: int) -> int:
    """Give the weight that leaves under `count` chunks: a power of two, so that they merge evenly."""
    return 1 << (sum(chunk.weight for chunk in chunks) // count).bit_length()


def thinned(chunks: Sequence[Chunk], weight: int) -> list[Chunk]:
    """Merge neighbours until each but the last has at least that weight."""
    groups: list[list[Chunk]] = []
    filled = weight
    for chunk in chunks:
        if filled >= weight:
            groups.append([])
            filled = 0
        groups[-1].append(chunk)
        filled += chunk.weight
    return [merged(group) if group[1:] else group[0] for group in groups]
