"""The checks that every framework gets: true times, untouched weights, and a small cost."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from ...._core.text import duration
from ..bench import BATCH_SIZE, Bench, PlantedJob
from ..kernels import KernelSpan
from ..results import Figure, Verdict, exactly, judge

_TOLERANCE = 0.1
_LOADER_START_SECONDS = 0.1
_MOST_COST_SECONDS = 0.001


def time(bench: Bench) -> Verdict:
    """Check the report's times against a stopwatch.

    A fetch outlasts a step, so that a device which works ahead hides a part of it, but not all.
    """
    job = bench.run(PlantedJob(bench, 20, fetch_seconds=0.05, compute_seconds=0.025, save_seconds=0.2))
    report, computes = job.report(), job.computes()
    planted = [*computes, *job.fetches, *job.saves]
    # The framework's own work, which rightly adds to what was planted.
    own = [_uncovered(KernelSpan(a.start, b.start), planted) for a, b in pairwise(computes)]
    own_at_end = _uncovered(KernelSpan(computes[-1].start, job.ended), planted)
    seconds, step_time = report["seconds"], report["step_time"]
    return judge(
        "The report agrees with a stopwatch.",
        exactly("steps", job.steps, report["steps"]),
        exactly("samples", job.steps * BATCH_SIZE, report["throughput"]["samples"]),
        timing(
            "step time",
            median(b.start - a.start for a, b in pairwise(computes)),
            step_time["median_seconds"],
        ),
        timing(
            "compute in a step",
            median(span.seconds for span in computes),
            step_time["typical_compute_seconds"],
            median(own),
        ),
        timing(
            "data_loading",
            sum(_uncovered(fetch, computes) for fetch in job.fetches),
            seconds.get("data_loading"),
            sum(own) + _LOADER_START_SECONDS,
        ),
        timing(
            "checkpoint_save",
            sum(_uncovered(save, computes) for save in job.saves),
            seconds.get("checkpoint_save"),
            own_at_end,
        ),
    )


def weights(bench: Bench) -> Verdict:
    bare, watched = ({job.weights for job in jobs} for jobs in zip(*bench.pairs, strict=True))
    if len(bare) > 1:
        return Verdict("skipped", "Two runs without the library already give different weights here.")
    if watched != bare:
        return Verdict("failed", "The trained weights differ from those of a run without the library.")
    return Verdict("passed", "The trained weights are identical with and without the library.")


def cost(bench: Bench) -> Verdict:
    bare, watched = (min(map(_typical_step, jobs)) for jobs in zip(*bench.pairs, strict=True))
    if watched <= bare:
        return Verdict("passed", f"The library's cost is lost in the noise of a {duration(bare)} step.")
    reason = f"The library adds {(watched - bare) * 1e6:,.0f} us to a step of {bare * 1e6:,.0f} us."
    # A machine's noise grows with the length of the step.
    figure = Figure("step time", "seconds", bare, watched, 0, 1.5 * bare + _MOST_COST_SECONDS)
    return Verdict("passed", reason) if figure.is_right else Verdict("failed", reason, [figure])


def timing(name: str, truth: float, measured: float | None, unplanted: float = 0) -> Figure:
    """Make a figure for a time, with the range that counts as right.

    `unplanted` is time that the stopwatch saw too, and that may belong to this figure.
    """
    least, most = (1 - _TOLERANCE) * truth, (1 + _TOLERANCE) * truth + unplanted
    return Figure(name, "seconds", truth, measured, least, most, unplanted)


def _typical_step(job: PlantedJob) -> float:
    return median(b - a for a, b in pairwise(job.step_starts))


def _uncovered(span: KernelSpan, others: Sequence[KernelSpan]) -> float:
    """The seconds of `span` during which none of `others` was going on."""
    seconds, position = 0.0, span.start
    for other in sorted(others):
        seconds += max(0.0, min(other.start, span.end) - position)
        position = max(position, other.end)
    return seconds + max(0.0, span.end - position)
