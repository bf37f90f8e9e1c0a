"""The report's timers, stragglers, input and hardware, each summed over the attempts."""

from __future__ import annotations

from collections.abc import Mapping

from .._core import categories
from .._core.records import Spread
from .._core.spreads import merge_spreads
from .._ledger.account import Account
from .._ledger.measurements import Gauge, combine_pipelines
from .._ledger.rank_totals import RankTotals, summed_by_rank
from .._ledger.reduction.reduction import timer_range
from .schema import HardwareFigures, ReadingFigures, StragglerFigures, TimerFigures
from .slow_ranks import SlowRank

_RAY_PREFIX = "data/ray/"


def seconds_by_category(totals: Mapping[str, int]) -> dict[str, float]:
    """Microseconds as seconds, largest first. `productive` and `other` are there even at zero."""
    always = {categories.PRODUCTIVE: 0, categories.OTHER: 0}
    shown = always | {category: time for category, time in totals.items() if time}
    return {category: time / 1e6 for category, time in sorted(shown.items(), key=lambda item: -item[1])}


def timers(account: Account) -> dict[str, TimerFigures]:
    """Give each timer's least and greatest total over the ranks.

    Ranks are compared only within one world size: a rank that took part for longer is not slower.
    """
    attempts: dict[str, dict[int, list[RankTotals]]] = {}  # by name and world size
    for breakdown in account.breakdowns:
        size = breakdown.attempt.start.world_size
        for name, by_rank in breakdown.attempt.measurements.timers.items():
            if by_rank:
                attempts.setdefault(name, {}).setdefault(size, []).append(by_rank)
    figures = {}
    for name, by_size in attempts.items():
        ranges = [timer_range(summed_by_rank(times)) for times in by_size.values()]
        widest = max(ranges, key=lambda each: each.longest - each.shortest)
        figures[name] = TimerFigures(
            min_seconds=sum(each.shortest for each in ranges) / 1e6,
            max_seconds=sum(each.longest for each in ranges) / 1e6,
            min_rank=widest.shortest_rank,
            max_rank=widest.longest_rank,
            ranks=max(each.ranks for each in ranges),
        )
    return figures


def stragglers(slow_ranks: list[SlowRank]) -> list[StragglerFigures]:
    return [StragglerFigures(slow.rank, slow.host, slow.cause, slow.lost) for slow in slow_ranks]


def input_figures(spreads: Mapping[str, Spread], step_time: int) -> dict[str, dict[str, float]]:
    """Give the input statistics by split, each under the last part of its metric key."""
    splits: dict[str, dict[str, float]] = {}
    for name, (count, total, shortest, longest) in spreads.items():
        if count > 0:
            split, _, part = name.partition("/")
            times = {"avg": total / count, "min": shortest, "max": longest, "total": total}
            splits.setdefault(split, {}).update(
                {f"{part}_{key}_seconds": t / 1e6 for key, t in times.items()}
            )
    for split, figures in splits.items():
        parts = [spreads.get(f"{split}/{part}") for part in ("compute", "blocked", "transfer")]
        # Training's fetches may hide behind the device, so its rate goes by the steps' own time.
        time = step_time if split == "train" else sum(part.total for part in parts if part is not None)
        if parts[0] is not None and time > 0:
            figures["batches_per_sec"] = parts[0].samples / time * 1e6
    return splits


def input_pipeline(account: Account) -> dict[str, dict[str, float]]:
    spreads: dict[str, Spread] = {}
    ray: dict[str, float] = {}
    for breakdown in account.breakdowns:
        for name, spread in breakdown.attempt.measurements.inputs.items():
            spreads[name] = merge_spreads(spreads.get(name), spread)
        ray = combine_pipelines(breakdown.attempt.measurements.pipelines) or ray
    steady_time = sum(
        max(0, each.attempt.measurements.window_time - each.ledger.start_up_excess(each.rules, None, None))
        for each in account.breakdowns
        if each.attempt.measurements.window_time
    )
    figures = input_figures(spreads, steady_time)
    if ray:
        figures["ray"] = {key.removeprefix(_RAY_PREFIX): value for key, value in ray.items()}
    return figures


def hardware(account: Account) -> HardwareFigures:
    gauges: dict[str, list[Gauge]] = {}
    hosts: set[str] = set()
    energy: list[float] = []
    for breakdown in account.breakdowns:
        figures = breakdown.attempt.measurements
        hosts |= figures.system_hosts
        energy += [sum(figures.energy.values())] if figures.energy else []
        for key, gauge in figures.hardware.items():
            if gauge.count:
                gauges.setdefault(key, []).append(gauge)
    readings = {
        key: ReadingFigures(
            mean=sum(gauge.total for gauge in parts) / sum(gauge.count for gauge in parts),
            min=min(gauge.least for gauge in parts),
            max=max(gauge.most for gauge in parts),
        )
        for key, parts in sorted(gauges.items())
    }
    return HardwareFigures(sorted(hosts), sum(energy) if energy else None, readings)
