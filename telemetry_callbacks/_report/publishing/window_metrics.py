"""One window's figures under the vocabulary's keys."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ..._core import count_sources, metrics
from ..._core.records import TimerRange, Window
from ..._ledger.measurements import Measurements
from ..._ledger.stalls_and_slowdowns.parts import WholeCycles
from ..sections import input_figures

_OF_SAMPLES = frozenset({metrics.SAMPLES_PER_SECOND, metrics.TOTAL_SAMPLES, metrics.EPOCH_SAMPLES})
_OF_TOKENS = frozenset(
    {metrics.TOKENS_PER_SECOND, metrics.DEVICE_TOKENS_PER_SECOND, metrics.DEVICE_TOKENS, metrics.TOTAL_TOKENS}
)


def window_metrics(
    window: Window,
    timers: Mapping[str, TimerRange],
    figures: Measurements,
    start_up: int,
    several_ranks: bool,
    cycles: WholeCycles,
) -> dict[str, float]:
    """Give a window's figures by metric key.

    `start_up` is the part of the window's time that the first steps took on top.
    """
    values = dict(window.values)
    seconds = (window.time - start_up) / 1e6
    if window.steps and seconds > 0:
        # Where only some steps hold a rollout, rates go by this window's share of whole cycles.
        if cycles.samples is not None:
            window = replace(window, samples=cycles.samples, tokens=cycles.tokens)
        values[metrics.STEP_TIME] = seconds / window.steps
        values.update(_rates(window, figures, max(1e-6, seconds + cycles.extra_time / 1e6)))
    for name, extremes in timers.items():
        values[f"timers/{name}/min_seconds"] = extremes.shortest / 1e6
        values[f"timers/{name}/max_seconds"] = extremes.longest / 1e6
        if several_ranks:
            values[f"timers/{name}/min_rank"] = float(extremes.shortest_rank)
            values[f"timers/{name}/max_rank"] = float(extremes.longest_rank)
    for split, statistics in input_figures(window.inputs, window.time - start_up).items():
        values.update({f"data/{split}/{key}": value for key, value in statistics.items()})
    return with_guesses_marked(values, figures)


def with_guesses_marked(values: dict[str, float], figures: Measurements) -> dict[str, float]:
    """Move the figures whose count is likely wrong to keys of their own, which no chart or alert trusts.

    Samples that nothing confirms, and nothing speaks against, keep their keys and get a flag.
    """
    samples, tokens = (figures.settings.get(f"{name}_source") for name in ("samples", "tokens"))
    moved: set[str] = set()
    if tokens in count_sources.UNSURE:
        moved |= _OF_TOKENS
    if samples == count_sources.DISPUTED:
        moved |= _OF_SAMPLES
    elif samples == count_sources.GUESS and not _OF_SAMPLES.isdisjoint(values):
        values = values | {metrics.SAMPLES_ARE_GUESSED: 1.0}
    return {metrics.GUESSED + key if key in moved else key: value for key, value in values.items()}


def _rates(window: Window, figures: Measurements, seconds: float) -> dict[str, float]:
    batches, devices = figures.data_parallel_size, figures.devices
    values = {}
    if window.samples is not None:
        values[metrics.SAMPLES_PER_SECOND] = window.samples * batches / seconds
    if window.tokens is not None:
        tokens = window.tokens * batches
        values[metrics.TOKENS_PER_SECOND] = tokens / seconds
        values[metrics.DEVICE_TOKENS_PER_SECOND] = tokens / devices / seconds
        values[metrics.DEVICE_TOKENS] = tokens / devices / window.steps
    for name, key in (("samples", metrics.TOTAL_SAMPLES), ("tokens", metrics.TOTAL_TOKENS)):
        if figures.amount_steps[name] == figures.window_steps:
            values[key] = figures.amounts[name] * batches
    if window.flops is not None:
        flops = window.flops * batches / devices
        values[metrics.DEVICE_TFLOPS] = flops / 1e12 / window.steps
        values[metrics.DEVICE_TFLOPS_PER_SECOND] = flops / 1e12 / seconds
        if peak := figures.number("peak_flops_per_second"):
            values[metrics.MFU] = flops / seconds / peak
    if count := figures.number("parameter_count"):
        values[metrics.PARAMETER_COUNT] = float(count)
    return values
