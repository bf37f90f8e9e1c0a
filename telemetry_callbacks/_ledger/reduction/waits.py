"""Who waited for whom in each step, and the mean of the ranks' rows.

A rank's period says nothing, since collectives make all periods equal. Two signs do. The rank that others
wait for is blocked in collectives least. And where that is not measured, a rank that spent less time outside
its step than another, and longer inside it, waited the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add

from ..._core import categories, row_math
from ..._core.categories import STALL_EXCESS
from ..._core.records import Steps
from .columns import Columns
from .lags import Lags

_UNEVEN_RATIO = 1.2
_UNSEEN_RATIO = 4


@dataclass
class MeanRows:
    """The mean of the ranks' rows, and the longest compute in those rows where one rank stood out."""

    block: Steps
    slowest: list[tuple[int, int]] = field(default_factory=list)  # by row


def mean_rows(columns: Columns, padding: Sequence[int] | None, lags: Lags | None = None) -> MeanRows:
    """Average the ranks' rows, and split their compute into work and waiting.

    `padding` goes with an attempt's first row. `lags` is told each rank's own time in the other rows.
    """
    ranks, own = len(columns.ranks), columns.own
    phases = columns.mean_phases({} if padding is None else {(0, categories.STARTUP): sum(padding)})
    result = MeanRows(Steps(own.at, own.step, [], [], [], [], [], phases, own.stride))
    mean = result.block
    mean.parts, mean.tallies = columns.mean_parts_and_tallies()
    if len(columns.sizes) >= columns.common:
        mean.sizes = row_math.packed(columns.sizes[: columns.common])
    for row, (compute, data, other, sync) in enumerate(columns.rows()):
        is_first = padding is not None and row == 0  # ranks start up and compile at their own pace
        between = outside = list(map(add, data, other))
        if not is_first and (away := columns.away(row)) is not None:
            outside = list(map(add, between, away))
        working = _without_waits(compute, outside, sync)
        total = sum(working)
        mean.compute.append(round(total / ranks))
        mean.wait.append(round((sum(compute) - total) / ranks))
        mean.data.append(round(sum(data) / ranks))
        mean.other.append(round(sum(other) / ranks))
        judged = columns.outside_parts(row, working)
        if (longest := max(judged)) > STALL_EXCESS and longest > _UNEVEN_RATIO * round(sum(judged) / ranks):
            result.slowest.append((row, longest))
        if lags is not None and not is_first:
            length = mean.compute[-1] + mean.wait[-1] + mean.data[-1] + mean.other[-1]
            lags.add_row(list(map(add, working, between)), data, other, length, measured=any(sync))
    for column in (mean.data, mean.other, mean.wait):
        if not any(column):
            column.clear()
    return result


def _without_waits(compute: Sequence[int], outside: Sequence[int], sync: Sequence[int]) -> list[int]:
    """Give each rank's compute less its wait for the others.

    The loops run for each rank in each step, where calls to min and max would triple their cost.
    """
    latest, least = max(outside), min(sync)
    working = [
        time if (time := inside - blocked + least) > 0 else 0
        for inside, blocked in zip(compute, sync, strict=True)
    ]
    # Inference takes a rank that is slow in compute for one that waits, so a measured wait outranks it.
    if _UNSEEN_RATIO * (max(sync) - least) >= latest - min(outside):
        return working
    quickest = min(compute)
    inferred = [
        time if (time := inside - latest + away) > quickest else quickest
        for inside, away in zip(compute, outside, strict=True)
    ]
    return [one if one < other else other for one, other in zip(working, inferred, strict=True)]
