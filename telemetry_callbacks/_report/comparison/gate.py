"""Decides whether a run passes `--fail-if-slower` in CI."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._core.text import counted
from ..text.phrases import ending_in_words
from .noise import Noise
from .schema import GateResult
from .sides import ComparedRun

_ALIKE = 0.98
_ALIKE_IN_TOKENS = 0.9  # the same steps hold more or fewer with another seed


class Gate(NamedTuple):
    """What the user asks of run B: how much slower it may be, and whether it may do less work."""

    limit_percent: float
    allows_shorter: bool = False


def judge_run(
    gate: Gate, baselines: Sequence[ComparedRun], run: ComparedRun, timing: tuple[float, Noise] | None
) -> GateResult:
    """Decide whether run B passes the gate.

    `timing` is the change, as a share of the baselines' time, with its noise. None if B has no step.
    """
    limit, faults = gate.limit_percent, list(_faults(gate, baselines, run))
    if run.figures.status == "running" and not faults:
        return GateResult("inconclusive", limit, ["B is still running. Compare it again when it has ended."])
    if run.figures.status == "exited" and not faults:
        return GateResult("inconclusive", limit, ["B's exit code is not known, so it may have failed."])
    if timing is None:
        return GateResult("failed", limit, faults or ["B finished no step."])
    change, noise = 100 * timing[0], 100 * timing[1].total
    if change > max(limit, noise):
        faults.append(f"B is {change:.1f}% slower than A, and the limit is {limit:g}%.")
    if faults:
        return GateResult("failed", limit, faults)
    if noise <= limit or change < -noise:
        return GateResult("passed", limit, [])
    doubt = f"The change is {change:+.1f}%, but noise of {noise:.1f}% exceeds the limit of {limit:g}%."
    steps = min(each.steps for each in (*baselines, run))
    return GateResult("inconclusive", limit, [doubt, timing[1].remedy(limit / 100, steps)])


def judge_without_work(gate: Gate, run: ComparedRun, doubt: str) -> GateResult:
    """Decide for a run whose work cannot be compared with its baselines', so that only a fault fails it."""
    faults = list(_faults(gate._replace(allows_shorter=True), [], run))
    return GateResult("failed" if faults else "inconclusive", gate.limit_percent, faults or [doubt])


def _faults(gate: Gate, baselines: Sequence[ComparedRun], run: ComparedRun) -> Iterator[str]:
    """Yield the reasons that fail a run however fast it was."""
    figures = run.figures
    if figures.status not in ("completed", "exited", "running"):
        cause = figures.attempts[-1].cause
        ending = "failed" if figures.status == "failed" else f"was {figures.status}"
        planned = f" of {total:,}" if (total := figures.progress.total_steps) else ""
        how = f": {ending_in_words(cause)}" if cause and (cause.error or cause.kind != figures.status) else ""
        yield f"B {ending} at step {figures.steps:,}{planned}{how}."
    elif figures.status != "running" and not gate.allows_shorter:
        yield from _less_work(baselines, run)
    for finding in figures.findings:
        if finding.category == "divergence":
            yield f"B diverged: its loss became NaN or infinite in step {finding.start_step:,}."


def _less_work(baselines: Sequence[ComparedRun], run: ComparedRun) -> Iterator[str]:
    """Yield a reason if run B did less work than the baseline that did least.

    Work is measured in the finest unit that all of them count.
    """
    measures = []
    for unit in ("token", "sample", "step"):
        sizes = [1 if unit == "step" else each.per_step(f"{unit}s") for each in (*baselines, run)]
        works = [size * each.kept_steps for size, each in zip(sizes, (*baselines, run), strict=True) if size]
        if len(works) == len(sizes):
            measures.append((unit, works[-1], min(works[:-1])))
    unit, done, expected = measures[0]
    is_short_in_all = all(own < _ALIKE * other for _, own, other in measures)
    if is_short_in_all or done < (_ALIKE_IN_TOKENS if unit == "token" else _ALIKE) * expected:
        unit, done, expected = measures[-1] if is_short_in_all else measures[0]
        yield (
            f"B did less work: {counted(round(done), unit)}, against A's {round(expected):,}. "
            "If that is meant, add --allow-shorter."
        )
