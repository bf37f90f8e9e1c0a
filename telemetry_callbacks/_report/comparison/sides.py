"""One run as a comparison sees it: its time, its amount of work, and how steady its steps were."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from ..._core import categories as c
from ..._ledger.account import Breakdown
from ..._ledger.histogram import quantiles
from ..model import Report
from ..spending import spending
from .schema import RunInBrief

_MIN_WINDOWS = 4
_OVERHEAD_SHARE = 0.2  # above it, the time around the steps is the user's work and not the loop's
_CHANCE_MARGIN = 2  # a variance from a few windows is often twice its true value
_SHARED_PACE = 2  # runs share a pace if that leaves so many times less of each one's changes


class ComparedRun:
    """One run's time, amount of work and steadiness, as a comparison needs them.

    Times are seconds. `training` has the costs that recur, and `apart` those of starts and restarts.
    """

    def __init__(self, report: Report) -> None:
        self.figures, self._breakdowns = report._figures, report._account.breakdowns
        spent = spending(report._account)
        self.steps, self.stops = spent.steps, spent.stops
        self.is_timed = bool(spent.steps and spent.stepping)
        # A step that was lost later says as much about speed as one that was kept.
        # A run that ended in the middle of a cycle has paid for more of its last rollout than it used.
        stepping = spent.stepping + sum(b.ledger.whole_cycles().extra_time for b in self._breakdowns) / 1e6
        self.training = {**spent.recurring, c.PRODUCTIVE: stepping, c.LOST_PROGRESS: 0.0}
        self.apart = {category: sum(times) for category, times in spent.once.items()}
        for category in (c.DOWNTIME, c.LOST_PROGRESS):
            self.apart[category] = report._account.totals[category] / 1e6
        self._step_times: Counter[int] = Counter()
        for breakdown in self._breakdowns:
            self._step_times.update(breakdown.ledger.even_step_time_counts(breakdown.rules))
        # For each attempt that has enough windows: their mean steps, and its number of steps.
        self.paces = [(w, b.ledger.steps) for b in self._breakdowns if len(w := _windows(b)) >= _MIN_WINDOWS]
        total = sum(time * count for time, count in self._step_times.items())
        self._mean_step = max(1.0, total / max(1, self._step_times.total()))

    def in_brief(self) -> RunInBrief:
        return RunInBrief(*(getattr(self.figures, name) for name in RunInBrief.__struct_fields__))

    @property
    def kept_steps(self) -> int:
        """The steps from where the run began, which need not be step 0, to where it stands."""
        starts = (attempt.start_step for attempt in self.figures.attempts if attempt.start_step is not None)
        return self.figures.steps - min(starts, default=0)

    def per_step(self, amount: str) -> float | None:
        """The samples or tokens in a step, if they were counted. A guess is no count."""
        return None if amount in self.figures.throughput.guessed else self.likely_per_step(amount)

    def likely_per_step(self, amount: str) -> float | None:
        """The samples or tokens in a step, even if they are a guess."""
        measured = [each.attempt.measurements for each in self._breakdowns]
        known = [figures for figures in measured if figures.amount_steps[amount]]
        total = sum(figures.amounts[amount] * figures.data_parallel_size for figures in known)
        return total / sum(f.amount_steps[amount] for f in known) if 0 < total < math.inf else None

    def spread(self) -> float:
        """The standard deviation of a step, as a share of it. Slow spells show only in the windows."""
        squares = sum((time - self._mean_step) ** 2 * count for time, count in self._step_times.items())
        squares += sum(breakdown.ledger.parts.variance() for breakdown in self._breakdowns)
        spreads = [math.sqrt(squares / max(1, self._step_times.total() - 1))]
        spreads += [statistics.stdev(means) * math.sqrt(steps / len(means)) for means, steps in self.paces]
        return max(spreads) / self._mean_step

    def drift(self) -> float:
        """How much the pace moved between windows, as a share of it, beyond what uneven steps explain."""
        drifts = [0.0]
        for windows, steps in self.paces:
            low, high = quantiles(self._step_times, 0.16, 0.84)
            by_chance = ((high - low) / 2) ** 2 * len(windows) / steps
            drifts.append(math.sqrt(max(0.0, statistics.variance(windows) - _CHANCE_MARGIN * by_chance)))
        return max(drifts) / self._mean_step

    def disturbance(self) -> float:
        """The share of the steps' time in the slowest step, or in spells, which may not come again."""
        extra = max(self._step_times, default=0) - self._mean_step
        in_spells = sum(
            abs(statistics.fmean(windows) - statistics.median(windows)) * steps
            for windows, steps in self.paces
        )
        return max(extra, in_spells) / (self._mean_step * self.steps)

    def cpu_wait(self) -> float:
        """The share of its time that the training thread waited for a processor."""
        return self._mean_share([each.attempt.cpu_wait for each in self._breakdowns])

    def host_share(self) -> float:
        """The share of its time that depends on the speed of the host's processor."""
        busy = self._mean_share([each.attempt.cpu_busy for each in self._breakdowns])
        if not self.figures.settings.get("device"):
            return busy
        # A thread that waits for a GPU spins, and so looks busy.
        stepping = self.training[c.PRODUCTIVE] - (self.figures.step_breakdown.host_seconds or 0.0)
        return min(busy, 1 - max(0.0, stepping) / sum(self.training.values()))

    def overheads(self) -> tuple[float, float] | None:
        """A step's time in fetching and in the loop around it, or None unless both are there and small."""
        fetching, between = (self.training.get(category, 0.0) for category in (c.DATA_LOADING, c.OTHER))
        if not (fetching and between) or fetching + between > _OVERHEAD_SHARE * sum(self.training.values()):
            return None
        return fetching / self.steps, between / self.steps

    def _mean_share(self, shares: list[float]) -> float:
        """The mean of one share for each attempt, weighted by the attempts' steps."""
        attempts = zip(shares, self._breakdowns, strict=True)
        return sum(share * each.ledger.steps for share, each in attempts if 0 < share <= 1) / self.steps


def discount_shared_pace(runs: Sequence[ComparedRun]) -> None:
    """Take out of each run's `paces` the changes that all show at the same steps.

    Those are the job's own, as when layers are unfrozen or sequences grow, and are no noise.
    """
    if any(len(run.paces) != 1 for run in runs) or len({len(run.paces[0][0]) for run in runs}) > 1:
        return
    paces = [run.paces[0][0] for run in runs]
    if min(map(min, paces)) <= 0:
        return
    shapes = [[window / statistics.fmean(windows) for window in windows] for windows in paces]
    left = []
    for index, windows in enumerate(paces):
        others = map(statistics.fmean, zip(*shapes[:index], *shapes[index + 1 :], strict=True))
        left.append([window / share for window, share in zip(windows, others, strict=True)])
    if all(
        _SHARED_PACE * statistics.stdev(a) < statistics.stdev(b) for a, b in zip(left, paces, strict=True)
    ):
        for run, windows in zip(runs, left, strict=True):
            run.paces = [(windows, run.paces[0][1])]


def _windows(breakdown: Breakdown) -> list[float]:
    """The mean step of each stretch of an attempt, without the warm-up and without a short last one."""
    points = breakdown.attempt.measurements.step_trend.points()
    means = [point.value for point in points if 2 * point.weight > points[0].weight]
    if means:
        means[0] -= breakdown.ledger.start_up_excess(breakdown.rules, None, None) / points[0].weight
    return means
