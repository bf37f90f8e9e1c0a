"""How far two runs of one job may differ by chance, and what would narrow that."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..._core.text import counted
from .sides import ComparedRun

RUN_TO_RUN = 0.02  # two runs of one job differ by this much for reasons that neither shows
_STANDARD_ERRORS = 3
# These three were set on real fits on a shared host, where `benchmarks.gate` checks them.
_CROWDING = 2  # programs that make a thread wait also slow it while it runs, through shared caches and cores
_DRIFTS = 4
_WAKING = 2  # a slow host is also slow to wake a thread that has waited
_AIM = 0.6  # of the limit: the noise that a remedy aims at, since short runs give only a rough figure
_MARGIN = 1.25  # so that a change which is all one disturbance lies inside the noise


class Noise(NamedTuple):
    """How far two runs may differ by chance, by source.

    Each part is a share of the baselines' training time.
    """

    in_runs: float  # from uneven steps and stops, which longer runs average out
    cpu_wait: float  # from other programs on the host
    drift: float  # from a host whose speed comes and goes
    between_baselines: float

    @property
    def total(self) -> float:
        return max(self.in_runs + self.cpu_wait + self.drift, self.between_baselines)

    def remedy(self, limit: float, steps: int) -> str:
        """What would bring the noise under `limit`, as a sentence. `steps` is the shortest run's length."""
        raise_limit = f"a limit of {math.ceil(100 * self.total)}%"
        if limit <= RUN_TO_RUN:
            return f"No two runs can be told apart within {RUN_TO_RUN:.0%}. It would take {raise_limit}."
        remedies = []
        if self.cpu_wait > limit / 4:
            remedies.append("a host with a free processor (training had to wait for one)")
        elif self.between_baselines > max(limit, self.in_runs):
            remedies.append("more baselines or a steadier host (the baselines differ that much)")
        elif self.drift > limit / 4:
            remedies.append("more baselines or a steadier host (the pace drifted)")
        if self.in_runs > _AIM * limit or not remedies:
            needed = steps * max(1.5, (self.in_runs / (_AIM * limit)) ** 2)
            remedies.append(f"runs of about {counted(int(float(f'{needed:.2g}')), 'step')}")
        return f"What would decide it: {' and '.join(remedies)}; or {raise_limit}."


def step_noise(baselines: Sequence[ComparedRun], run: ComparedRun) -> float:
    """Give the noise in the time of the steps, as a share of the baselines' steps."""
    # If nothing changed, all runs have one spread. The smaller, since a fault often widens the other.
    spread = min(statistics.fmean(each.spread() for each in baselines), run.spread())
    error = spread * math.sqrt(1 / sum(each.steps for each in baselines) + 1 / run.steps)
    disturbance = max(statistics.fmean(each.disturbance() for each in baselines), run.disturbance())
    return max(RUN_TO_RUN, _STANDARD_ERRORS * error + _MARGIN * disturbance)


def cpu_wait(totals: Sequence[float], runs: Sequence[ComparedRun]) -> float:
    """The seconds that a busy host may have put between the baselines and B, which comes last."""
    *before, own = (run.cpu_wait() * total for run, total in zip(runs, totals, strict=True))
    return _CROWDING * abs(own - statistics.fmean(before))


def drift(baselines: Sequence[ComparedRun], run: ComparedRun) -> float:
    """Give the noise that a drifting pace adds, as a share of the steps' time.

    A pace that drifts within runs differs between them too. More baselines measure that in its place.
    """
    least = min(statistics.fmean(each.drift() for each in baselines), run.drift())
    return _DRIFTS * least / len(baselines)


def host_speed(totals: Sequence[float], runs: Sequence[ComparedRun]) -> float:
    """The seconds that a faster or slower host may have put between the baselines and B, which comes last.

    A change of code seldom touches both the fetch and the loop around the step. A host's speed moves both.
    """
    overheads = [each for run in runs if (each := run.overheads())]
    if len(overheads) < len(runs):
        return 0.0
    changes = [math.log(own / statistics.fmean(before)) for *before, own in zip(*overheads, strict=True)]
    shared_change = max(0.0, min(changes), -max(changes))
    *before, own = (
        min(1.0, _WAKING * run.host_share()) * total for run, total in zip(runs, totals, strict=True)
    )
    return min(own, statistics.fmean(before)) * math.expm1(shared_change)


def between_baselines(totals: Sequence[float]) -> float:
    """How far one more run like these may lie from their mean, as a share of it."""
    if (count := len(totals)) < 2:
        return 0.0
    factor = _STANDARD_ERRORS + 2 / (count - 1)  # a few runs say little of their own spread
    return factor * statistics.stdev(totals) * math.sqrt(1 + 1 / count) / statistics.fmean(totals)
