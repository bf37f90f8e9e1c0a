"""Finds the rank that the others wait for in collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from .summary import CollectiveKey


class CollectiveWaits(msgspec.Struct, frozen=True):
    """One rank's part in the collectives that could be matched with another's.

    `others_waited_seconds` is how long the others waited for it, on average, where it came last.
    """

    name: str
    rank: int | None
    collectives: int
    came_last: int
    waited_seconds: float
    others_waited_seconds: float


Member = tuple[str, int | None]


def collective_waits(
    members: Iterable[tuple[Member, dict[CollectiveKey, list[float]]]],
) -> list[CollectiveWaits]:
    """Match the ranks' collectives, and give each rank's waits, with the most waited for first.

    A collective ends on all ranks together, so it is shortest on the one that came last. That needs no
    common clock, which hosts do not have.
    """
    by_key: dict[CollectiveKey, dict[Member, list[float]]] = defaultdict(dict)
    for member, collectives in members:
        for key, durations in collectives.items():
            by_key[key][member] = durations
    has_steps = any(step is not None for step, _, _ in by_key)
    matched: dict[Member, int] = defaultdict(int)
    came_last: dict[Member, int] = defaultdict(int)
    waited: dict[Member, float] = defaultdict(float)
    others_waited: dict[Member, float] = defaultdict(float)
    for (step, _, _), ranks in by_key.items():
        is_comparable = len(ranks) > 1 and len({len(durations) for durations in ranks.values()}) == 1
        if not is_comparable or (has_steps and step is None):
            continue
        for same in zip(*ranks.values(), strict=True):
            shortest = min(same)
            last = list(ranks)[same.index(shortest)]
            came_last[last] += 1
            others_waited[last] += (sum(same) - shortest * len(same)) / (len(same) - 1)
            for member, duration in zip(ranks, same, strict=True):
                matched[member] += 1
                waited[member] += duration - shortest
    waits = [
        CollectiveWaits(*member, count, came_last[member], waited[member], others_waited[member])
        for member, count in matched.items()
    ]
    return sorted(waits, key=lambda each: -each.others_waited_seconds)
