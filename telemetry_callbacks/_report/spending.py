"""A run's time, sorted into what every start costs and what training costs. In seconds."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .._core import categories
from .._ledger.account import START_UP, Account, Breakdown
from .._ledger.histogram import quantiles

FIRST_BATCH = "first_batch"

# The first step, the second (which has optimizer state), a short last batch and evaluation each compile.
_ORDINARY_COMPILES = 4


@dataclass
class Spending:
    """A run's seconds, split into what each start costs once and what recurs.

    It covers the attempts that have journals.
    """

    # By category, then by attempt. `compilation` is the first one, and `FIRST_BATCH` the first wait.
    once: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The rest, without downtime. `compilation` is recompilation.
    recurring: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    stops: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    steps: int = 0

    @property
    def training(self) -> float:
        return sum(self.recurring.values())

    @property
    def stepping(self) -> float:
        return self.recurring[categories.PRODUCTIVE] + self.recurring[categories.LOST_PROGRESS]


def spending(account: Account) -> Spending:
    spent = Spending()
    for breakdown in account.breakdowns:
        totals = breakdown.totals.copy()
        for category in totals:
            spent.stops[category] += breakdown.ledger.stops.count(category, breakdown.open_row)
        spent.steps += breakdown.ledger.steps
        once = {category: totals.pop(category, 0) for category in (*START_UP, categories.CHECKPOINT_RESTORE)}
        once[categories.COMPILATION] = totals[categories.COMPILATION] - _recompilation(breakdown)
        totals[categories.COMPILATION] -= once[categories.COMPILATION]
        once[FIRST_BATCH] = 0
        first_wait = _first_wait(breakdown)
        for category in (categories.DATA_LOADING, categories.STRAGGLER_WAIT):
            part = min(first_wait - once[FIRST_BATCH], totals[category])
            totals[category] -= part
            once[FIRST_BATCH] += part
        for category, time in once.items():
            spent.once[category].append(time / 1e6)
        for category, time in totals.items():
            spent.recurring[category] += time / 1e6
    return spent


def usual_interval(account: Account, category: str) -> int | None:
    """The median number of steps between two stops for a phase, or None if it never came."""
    gaps: Counter[int] = Counter()
    stops = steps = 0
    for breakdown in account.breakdowns:
        gaps += breakdown.ledger.stops.gaps(category)
        stops += breakdown.ledger.stops.count(category, breakdown.open_row)
        steps += breakdown.ledger.steps
    if gaps:
        return quantiles(gaps, 0.5)[0]
    return round(steps / stops) if stops else None


def _first_wait(breakdown: Breakdown) -> int:
    if breakdown.ledger.rows < 2:
        return breakdown.totals[categories.DATA_LOADING] + breakdown.totals[categories.STRAGGLER_WAIT]
    return breakdown.ledger.first_wait()


def _recompilation(breakdown: Breakdown) -> int:
    """Estimate the time that an attempt spent compiling again after its first compile.

    The ledger knows how often and how long, not when. All compiles are taken to cost the same.
    """
    ledger = breakdown.ledger
    compiles = ledger.stops.count(categories.COMPILATION, breakdown.open_row)
    if compiles <= _ORDINARY_COMPILES:
        return 0
    warm_up = ledger.warm_up(breakdown.rules)
    compiling = max(0, breakdown.totals[categories.COMPILATION] - warm_up)
    return compiling * (compiles - 1) // compiles
