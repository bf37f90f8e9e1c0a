"""Step times, throughput and MFU over a run's attempts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from .._core import count_sources
from .._core.row_math import times_whole_rows
from .._ledger.account import Account, Breakdown
from .._ledger.histogram import quantiles
from .schema import StepTimeFigures, ThroughputFigures

_MOST_UNCOUNTED = 0.02  # of the steps. With more, the count is a guess
_GUESSED_TOKENS = (
    "The tokens may include padding: no mask, pad id or labels tell it from text. "
    "Put an `attention_mask` in the batches, or set tokens_per_batch."
)


def step_time(account: Account) -> StepTimeFigures:
    """Give the statistics of step time after warm-up, with each step's waits for input and ranks."""
    counts: Counter[int] = Counter()
    for breakdown in account.breakdowns:
        whole_rows = times_whole_rows(breakdown.attempt.start.framework)
        counts.update(breakdown.ledger.step_time_counts(breakdown.rules, whole_rows=whole_rows))
    if not counts:
        return StepTimeFigures()
    median, p90, p95, p99, shortest, longest = quantiles(counts, 0.5, 0.9, 0.95, 0.99, 0.0, 1.0)
    steps = counts.total()
    mean = sum(time * count for time, count in counts.items()) / steps
    deviation = sum(abs(time - median) * count for time, count in counts.items()) / steps
    main = max(account.breakdowns, key=lambda breakdown: breakdown.ledger.steps)
    typical = (main.rules.typical or 0) + main.ledger.parts.time / max(1, main.ledger.steps)
    if times_whole_rows(main.attempt.start.framework):
        typical *= main.ledger.steps / max(1, main.ledger.rows)
    return StepTimeFigures(
        median_seconds=median / 1e6,
        p90_seconds=p90 / 1e6,
        p95_seconds=p95 / 1e6,
        p99_seconds=p99 / 1e6,
        min_seconds=shortest / 1e6,
        max_seconds=longest / 1e6,
        mean_seconds=mean / 1e6,
        deviation_seconds=deviation / 1e6,
        typical_compute_seconds=typical / 1e6,
    )


def throughput(account: Account, notes: list[str]) -> ThroughputFigures:
    samples, tokens, flops = (_Amount(account, name) for name in ("samples", "tokens", "flops"))
    measured = [breakdown.attempt.measurements for breakdown in account.breakdowns]
    sources = {name: each.source for name, each in (("samples", samples), ("tokens", tokens)) if each.source}
    guessed = [name for name, source in sources.items() if source in count_sources.UNSURE]
    padding = _ratio(sum(m.padding for m in measured), sum(m.positions for m in measured))
    if "tokens" in guessed:
        padding = None
        notes.append(_GUESSED_TOKENS)
    for name, amount in (("samples", samples), ("tokens", tokens)):
        if amount.uncounted_share > _MOST_UNCOUNTED and name not in guessed:
            guessed.append(name)
            notes.append(
                f"The {name} of {amount.uncounted_share:.0%} of the steps could not be counted, and are "
                "taken to be like the rest's."
            )
    figures = ThroughputFigures(
        samples_per_second=samples.steady,
        tokens_per_second=tokens.steady,
        tokens_per_second_per_device=tokens.steady_per_device,
        tflops_per_second_per_device=_tera(flops.steady_per_device),
        mfu=flops.steady_of_peak,
        end_to_end_samples_per_second=samples.end_to_end,
        end_to_end_tokens_per_second=tokens.end_to_end,
        end_to_end_tflops_per_second_per_device=_tera(flops.end_to_end_per_device),
        end_to_end_mfu=flops.end_to_end_of_peak,
        samples=samples.kept,
        tokens=tokens.kept,
        padding_fraction=padding,
        sources=sources,
        guessed=guessed,
    )
    if any(breakdown.ledger.steps for breakdown in account.breakdowns):
        notes += [*hints(figures), *_doubts_about_mfu(account, flops)]
    return figures


def hints(figures: ThroughputFigures) -> list[str]:
    """Give the notes that only name an option that the user has not set."""
    rates = {"samples": figures.samples_per_second, "tokens": figures.tokens_per_second}
    notes = []
    if absent := [name for name, rate in rates.items() if rate is None]:
        options = " and ".join(f"{name}_per_batch" for name in absent)
        notes.append(f"No rate of {' or '.join(absent)}: set {options}.")
    if figures.tflops_per_second_per_device is None:
        notes.append('No MFU: set flops_per_batch to a number, a function of the batch or "auto".')
    return notes


def _doubts_about_mfu(account: Account, flops: _Amount) -> Iterator[str]:
    if flops.steady is not None and flops.steady_of_peak is None:
        device = account.breakdowns[-1].attempt.measurements.settings.get("device") or "this device"
        yield f"No MFU: the peak of {device} is not known. Set peak_flops_per_second."
    elif flops.steady_of_peak is not None and flops.steady_of_peak > 1:
        yield (
            f"MFU is {flops.steady_of_peak:.0%}, which cannot be: check flops_per_batch, data_parallel_size "
            "and peak_flops_per_second."
        )


class _Amount:
    """A run's total and rates of samples, tokens or FLOPs.

    Steady rates count all steps; end-to-end rates count kept steps only.
    """

    def __init__(self, account: Account, name: str) -> None:
        trained = [breakdown for breakdown in account.breakdowns if breakdown.ledger.steps]
        known = [breakdown for breakdown in trained if breakdown.attempt.measurements.amount_steps[name]]
        found = [each.attempt.measurements.settings.get(f"{name}_source") for each in reversed(known)]
        self.source = max(map(str, filter(None, found)), key=count_sources.UNSURE.__contains__, default=None)
        measured = [each.attempt.measurements for each in trained]
        counted = sum(figures.amount_steps[name] for figures in measured)
        self.uncounted_share = counted and 1 - counted / max(counted, sum(m.window_steps for m in measured))
        done = seconds = device_seconds = peak_work = 0.0
        for breakdown in known:
            figures, time = (
                breakdown.attempt.measurements,
                breakdown.ledger.steady_time(breakdown.rules) / 1e6,
            )
            done += _in_whole_cycles(breakdown, name)
            seconds += time
            device_seconds += time * figures.devices
            peak_work += time * figures.devices * (figures.number("peak_flops_per_second") or math.nan)
        self.steady, self.steady_per_device = _ratio(done, seconds), _ratio(done, device_seconds)
        self.steady_of_peak = _ratio(done, peak_work)

        self.kept = self.end_to_end = self.end_to_end_per_device = self.end_to_end_of_peak = None
        if known and account.carried is None:
            # An attempt killed within its first window has no amounts; its steps count like the rest.
            usual = done / sum(breakdown.ledger.steps for breakdown in known)
            kept = sum(
                _kept(s, name) if s.attempt.measurements.amount_steps[name] else usual * _kept_steps(s)
                for s in trained
            )
            if name in (last := known[-1].attempt.measurements).final_amounts:
                kept = last.final_amounts[name] * last.data_parallel_size
            peak = known[-1].attempt.measurements.number("peak_flops_per_second") or math.nan
            self.kept = round(kept) if math.isfinite(kept) else None
            self.end_to_end = _ratio(kept, account.wall / 1e6)
            all_devices = total_device_seconds(account)
            self.end_to_end_per_device = _ratio(kept, all_devices)
            self.end_to_end_of_peak = _ratio(kept, all_devices * peak)


def device_seconds_by_category(account: Account) -> dict[str, float]:
    """Give each category's seconds, times the devices in use.

    Downtime is charged at the size of the attempt that ends it.
    """
    totals: dict[str, float] = {}
    parts: list[tuple[float, Mapping[str, int]]] = []
    by_ranks: dict[int, float] = {}  # for an attempt that ended before it knew its devices
    for each in account.breakdowns:
        attempt, devices = each.attempt, each.attempt.measurements.devices
        if attempt.start_step is not None:
            by_ranks[attempt.start.world_size] = devices
        totals_and_gap = {**each.totals, "downtime": each.downtime_before}
        parts.append((by_ranks.get(attempt.start.world_size, devices), totals_and_gap))
    if account.carried is not None:
        parts.append((parts[0][0], account.carried.totals))
    for devices, times in parts:
        for category, time in times.items():
            if time > 0:
                totals[category] = totals.get(category, 0.0) + devices * time / 1e6
    return totals


def total_device_seconds(account: Account) -> float:
    return sum(device_seconds_by_category(account).values())


def _per_step(breakdown: Breakdown, name: str) -> float:
    figures = breakdown.attempt.measurements
    return figures.amounts[name] * figures.data_parallel_size / figures.amount_steps[name]


def _kept(breakdown: Breakdown, name: str) -> float:
    """Give the amount in an attempt's kept steps. Those that no window counted are taken to be usual."""
    figures = breakdown.attempt.measurements
    counted = (figures.amounts[name] - figures.lost_amounts[name]) * figures.data_parallel_size
    others = _kept_steps(breakdown) - (figures.amount_steps[name] - figures.lost_amount_steps[name])
    return counted + others * _per_step(breakdown, name)


def _in_whole_cycles(breakdown: Breakdown, name: str) -> float:
    """Give the amount in an attempt's steps. A rollout counts by the share of its cycle that was run."""
    of_rollouts: float | None = getattr(breakdown.ledger.whole_cycles(), name, None)
    if of_rollouts is None:
        return _per_step(breakdown, name) * breakdown.ledger.steps
    return of_rollouts * breakdown.attempt.measurements.data_parallel_size


def _kept_steps(breakdown: Breakdown) -> int:
    limit, steps = breakdown.ledger.kept_until, breakdown.ledger.steps
    return steps if limit is None else max(0, min(steps, limit - (breakdown.attempt.start_step or 0)))


def _ratio(amount: float, base: float) -> float | None:
    return amount / base if base > 0 and math.isfinite(amount / base) else None


def _tera(value: float | None) -> float | None:
    return None if value is None else value / 1e12
