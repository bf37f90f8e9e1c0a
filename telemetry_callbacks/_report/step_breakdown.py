"""The report's estimate of what happens inside the productive time."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from .._core.categories import PRODUCTIVE
from .._core.speed_settings import SLOWING_EVERY_OPERATOR
from .._ledger.account import Account
from .._ledger.surveys import SurveyTotals
from .schema import Cause, StepBreakdown
from .traced_steps import kept_traces, traced_seconds

LineKey = tuple[str, str, str, int]  # kind, name, file and line

# Lines are blamed once they take this share of the step together, and this long in each batch.
BLAMED_SHARE, BLAMED_SECONDS = 0.1, 0.001
# What calling a model's operators may take in one batch. Below it the model is small, and nothing is wrong.
LAUNCH_SECONDS = {"cuda": 0.03, "cpu": 0.15, "jax": 0.03}
SMALL_MODEL_SHARE = 0.3  # of the step, that goes to calling operators
_TINY_BATCH_SECONDS = 0.002  # in so short a batch, the backward pass is all calls too, though in native code
_MAX_LINES = 10
_LEAST_SHARE = 0.01
_SOURCES = {
    "cpu": "{looks:,} looks at whether the training thread was in an operator or in Python",
    "cuda": "{looks:,} looks at whether the GPU's queue was empty",
    "jax": "{looks:,} looks at whether a dispatched step was still running",
}
_CHECKED = ", which give a lower bound"
UNCHECKED = "; without NVML to check it, that can be too high where kernels are short"


@dataclass
class SurveyedSeconds:
    """What the surveys say of all kept steps, as means over the ranks."""

    method: str = ""
    looks: int = 0
    host: float = 0.0
    timed: float = 0.0  # the part of `host` in callbacks and the collector, which are timed too
    time_by_line: Counter[LineKey] = field(default_factory=Counter)
    excess_by_line: Counter[LineKey] = field(default_factory=Counter)
    collecting_by_line: Counter[LineKey] = field(default_factory=Counter)
    slow_since: dict[LineKey, int] = field(default_factory=dict)  # the step in which an excess was first seen
    settings: Counter[str] = field(default_factory=Counter)
    gpu: dict[str, float] = field(default_factory=dict)  # in percent


def surveyed_seconds(account: Account) -> SurveyedSeconds:
    """Scale the surveys' shares up to all the run's kept steps.

    Each attempt counts by its kept time. One without a survey is taken to be like the others.
    """
    attempts = [
        (ranks, breakdown.totals[PRODUCTIVE])
        for breakdown in account.breakdowns
        if (ranks := [each for each in breakdown.attempt.measurements.surveys.values() if each.time > 0])
    ]
    found = SurveyedSeconds(looks=sum(rank.looks for ranks, _ in attempts for rank in ranks))
    productive = account.totals[PRODUCTIVE] / 1e6
    surveyed = sum(kept for _, kept in attempts)
    for ranks, kept in attempts if surveyed else ():
        for rank in ranks:
            scale = productive * kept / surveyed / len(ranks) / rank.time
            found.time_by_line.update({line[:4]: line.time * scale for line in rank.lines})
    attempts = [(able, kept) for ranks, kept in attempts if (able := [r for r in ranks if r.measured > 0])]
    measured = sum(kept for _, kept in attempts)
    for ranks, kept in attempts if measured else ():
        _add_host_time(found, ranks, productive * kept / measured)
    return found


def _add_host_time(found: SurveyedSeconds, ranks: list[SurveyTotals], seconds: float) -> None:
    found.method = ranks[0].method
    found.gpu = {name: total / time for name, (total, time) in ranks[0].gpu.items() if time > 0}
    slow_on = Counter(line[:4] for rank in ranks for line in rank.lines if line.excess)
    for rank in ranks:
        scale = seconds / len(ranks) / rank.measured
        found.host += min(rank.host, rank.measured) * scale
        found.timed += scale * sum(line.host for line in rank.lines if line.kind not in ("line", "library"))
        found.settings.update({name: time * scale for name, time in rank.settings.items()})
        # A line that is slow on a few ranks only belongs to the finding on slow ranks.
        shared = [line for line in rank.lines if 2 * slow_on[line[:4]] > len(ranks)]
        found.excess_by_line.update({line[:4]: line.excess * scale for line in shared})
        found.collecting_by_line.update({line[:4]: line.collecting * scale for line in shared})
        found.slow_since = {line[:4]: line.since for line in shared if line.excess} | found.slow_since


def batches_in(account: Account) -> float:
    return sum(
        each.ledger.steps * (each.attempt.measurements.number("accumulate_grad_batches") or 1)
        for each in account.breakdowns
    )


def _is_small_model(account: Account, found: SurveyedSeconds) -> bool:
    """Whether the host's time is large only because the operators are so quick."""
    if not found.method or any(account.latest.settings.get(name) for name in SLOWING_EVERY_OPERATOR):
        return False
    productive, batches = account.totals[PRODUCTIVE] / 1e6, batches_in(account)
    explained = found.excess_by_line.total() + found.settings.total() + found.timed
    if explained >= max(BLAMED_SHARE * productive, BLAMED_SECONDS * batches):
        return False
    least = SMALL_MODEL_SHARE if productive > _TINY_BATCH_SECONDS * batches else SMALL_MODEL_SHARE / 2
    least += 2 * math.sqrt(least * (1 - least) / max(1, found.looks))  # a few looks can show more by chance
    return least * productive <= found.host <= LAUNCH_SECONDS[found.method] * batches


def step_breakdown(account: Account) -> StepBreakdown:
    found, sources = surveyed_seconds(account), {}
    if found.method:
        sources["host_seconds"] = _SOURCES[found.method].format(looks=found.looks)
    if found.method == "cuda":
        sources["host_seconds"] += _CHECKED if "utilization_percent" in found.gpu else UNCHECKED
    if "utilization_percent" in found.gpu:
        sources["gpu_utilization"] = "NVML during the surveys; it includes other processes' kernels"
    if "tensor_core_percent" in found.gpu:
        sources["tensor_core_activity"] = "the GPU's performance counters during the surveys"
    if "flop_percent" in found.gpu:
        sources["flop_utilization"] = "that activity, times the GPU's clock over its highest"
    least = _LEAST_SHARE * account.totals[PRODUCTIVE] / 1e6
    lines = [
        Cause(kind, name, file or None, line or None, seconds)
        for (kind, name, file, line), seconds in found.time_by_line.most_common(_MAX_LINES)
        if seconds >= least
    ]
    if lines:
        sources["lines"] = f"{found.looks:,} looks at the stack; on a GPU a line's time includes its waits"
    host, traced = found.host if found.method else None, traced_seconds(account)
    on_device = traced if traced is not None and traced.has_device else None
    is_idle_time = found.method == "cuda"
    # The survey misses the gaps between queued kernels, so a trace of usual steps can raise its figure.
    if traced and (host is None or (on_device and not traced.is_of_a_slowdown and traced.host > host)):
        host, sources["host_seconds"] = traced.host, traced.source + " on the GPU" * traced.has_device
        is_idle_time = traced.has_device
    if on_device:
        sources["communication_seconds"] = sources["copy_seconds"] = on_device.source
        room = account.totals[PRODUCTIVE] / 1e6 - on_device.communication - on_device.copies
        host = min(host or 0.0, max(0.0, room))
    shares = {name: percent / 100 for name, percent in found.gpu.items()}
    return StepBreakdown(
        host_seconds=host,
        communication_seconds=on_device.communication if on_device else None,
        copy_seconds=on_device.copies if on_device else None,
        gpu_utilization=shares.get("utilization_percent"),
        tensor_core_activity=shares.get("tensor_core_percent"),
        flop_utilization=shares.get("flop_percent"),
        on_device=is_idle_time or bool(account.latest.settings.get("device")),
        small_model=_is_small_model(account, found),
        sources=sources,
        lines=lines,
        traces=kept_traces(account),
    )
