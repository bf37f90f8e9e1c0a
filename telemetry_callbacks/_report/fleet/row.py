"""One run in brief: what the table shows, and what the totals over runs are made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from ..._core import categories
from ..._core.errors import InputError
from ..._core.text import counted
from ..._ledger.account import DISRUPTED, Breakdown
from ..html.figures import is_hanging
from ..model import Report
from ..rates import device_seconds_by_category
from ..schema import Figures, Finding
from ..slow_ranks import slow_ranks

DAMAGED = "damaged"
_MOST_DEVICE_SECONDS = 1e18


class Fix(Struct, gc=False):
    """A finding, with its worth on all the run's devices."""

    category: str
    title: str
    advice: str
    seconds: float | None
    device_seconds: float | None
    cost: float | None


class HostUse(Struct, gc=False):
    """What one run did on one host."""

    host: str
    seconds: float = 0.0
    failures: dict[str, int] = {}  # that began there, by kind
    preemptions: int = 0
    straggler_seconds: float = 0.0


class RunRow(Struct):
    """One run's row in the table of runs.

    `docs/runs.md` explains each field. A damaged run has only the first four.
    """

    run_name: str
    run_dir: str
    status: str
    reason: str | None = None
    run: int | None = None
    never_ended: bool = False
    hanging: bool = False
    start_time: float | None = None
    last_seen: float | None = None
    steps: int | None = None
    total_steps: int | None = None
    progress: float | None = None
    remaining_seconds: float | None = None
    step_seconds: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    goodput: float | None = None
    wall_seconds: float | None = None
    device_seconds: float | None = None
    cost: float | None = None
    allocated_goodput: float | None = None
    allocated_seconds: float | None = None
    allocated_device_seconds: float | None = None
    allocated_cost: float | None = None
    elapsed_goodput: float | None = None
    elapsed_seconds: float | None = None
    framework: str | None = None
    device: str | None = None
    devices: float | None = None
    attempts: int | None = None
    failures_without_host: int = 0
    first_finding: str | None = None
    labels: Mapping[str, str] = {}
    seconds: dict[str, float] = {}
    device_seconds_by_category: dict[str, float] = {}
    findings: list[Fix] = []
    hosts: list[HostUse] = []


def row_of(report: Report) -> RunRow:
    figures, account = report._figures, report._account
    if figures.device_seconds is None or figures.device_seconds > _MOST_DEVICE_SECONDS:
        raise InputError("Its journal claims more device time than any cluster has.")
    first, last = account.breakdowns[0], account.breakdowns[-1]
    by_category = device_seconds_by_category(account)
    cost, progress = figures.cost, figures.progress
    hosts, failures_without_host = _hosts(report)
    device, guessed = figures.settings.get("device"), figures.throughput.guessed
    # Most steps may hold no rollout, which the median would then leave out.
    step_seconds = figures.step_time.mean_seconds if figures.step_parts else figures.step_time.median_seconds
    return RunRow(
        figures.run_name,
        figures.run_dir or "",
        figures.status,
        _damage(figures),
        figures.run,
        never_ended=figures.status == "killed",
        hanging=is_hanging(figures),
        start_time=first.attempt.start_time,
        last_seen=last.last_seen,
        steps=figures.steps,
        total_steps=progress.total_steps,
        progress=min(1.0, figures.steps / progress.total_steps) if progress.total_steps else None,
        remaining_seconds=progress.remaining_seconds,
        step_seconds=step_seconds,
        samples_per_second=None if "samples" in guessed else figures.throughput.samples_per_second,
        tokens_per_second=None if "tokens" in guessed else figures.throughput.tokens_per_second,
        mfu=figures.throughput.mfu,
        goodput=figures.goodput,
        wall_seconds=figures.wall_seconds,
        device_seconds=float(figures.device_seconds),
        cost=cost.total if cost else None,
        allocated_goodput=figures.allocated_goodput,
        allocated_seconds=figures.allocated_seconds,
        allocated_device_seconds=figures.device_seconds - by_category.get(categories.DOWNTIME, 0.0),
        allocated_cost=cost.allocated if cost else None,
        elapsed_goodput=figures.elapsed_goodput,
        elapsed_seconds=figures.elapsed_seconds,
        framework=figures.framework,
        device=str(device) if device else None,
        devices=last.attempt.measurements.devices,
        attempts=len(figures.attempts),
        failures_without_host=failures_without_host,
        first_finding=next((finding.title for finding in figures.findings), None),
        labels=_labels(report),
        seconds=dict(figures.seconds),
        device_seconds_by_category=by_category,
        findings=[_fix(finding, figures, by_category) for finding in figures.findings],
        hosts=hosts,
    )


def _damage(figures: Figures) -> str | None:
    """Say how many of the journal's lines were damaged, if any.

    A kill may tear an attempt's last line, and so may reading while it is written. Neither is damage.
    """
    torn = sum(attempt.status in ("killed", "running") for attempt in figures.attempts)
    if figures.skipped_lines <= torn:
        return None
    return f"Skipped {counted(figures.skipped_lines, 'damaged line')} in its journal."


def _labels(report: Report) -> dict[str, str]:
    """Give a run's labels.

    A later attempt's automatic labels replace an earlier one's, and the user's replace both.
    """
    labels: dict[str, str] = {}
    for breakdown in report._account.breakdowns:
        labels |= breakdown.attempt.start.automatic_labels
    return {**labels, **report._figures.labels}


def _fix(finding: Finding, figures: Figures, by_category: dict[str, float]) -> Fix:
    category, seconds = finding.category, finding.seconds
    device_seconds = cost = None
    if seconds is not None and figures.wall_seconds:
        # Attempts may differ in size, so the category's own time says best how many devices it held.
        if figures.seconds.get(category) and category in by_category:
            device_seconds = seconds * by_category[category] / figures.seconds[category]
        else:
            device_seconds = seconds * sum(by_category.values()) / figures.wall_seconds
        if figures.cost:
            cost = device_seconds / 3600 * figures.cost.per_device_hour
    return Fix(category, finding.title, finding.advice, seconds, device_seconds, cost)


def _hosts(report: Report) -> tuple[list[HostUse], int]:
    """Give what the run did on each host, and the count of failures that cannot be put down to one host."""
    figures, breakdowns = report._figures, report._account.breakdowns
    uses: dict[str, HostUse] = {}
    without_host = 0

    def use(host: str) -> HostUse:
        return uses.setdefault(host, HostUse(host))

    # Attempts that are known only from a checkpoint come first, and name no host.
    for breakdown, attempt in zip(breakdowns, figures.attempts[-len(breakdowns) :], strict=True):
        hosts, all_are_known = _hosts_of(breakdown)
        cause = attempt.cause
        # Version 1 did not record whether an error was only the answer to another rank's.
        is_guess = cause and cause.kind == "exception" and breakdown.attempt.start.version == 1
        origin = cause.host if cause and not is_guess else None
        origin = origin or (hosts[0] if all_are_known and len(hosts) == 1 else None)
        for host in dict.fromkeys([*hosts, origin] if origin else hosts):
            use(host).seconds += breakdown.length / 1e6
        if attempt.status not in DISRUPTED:
            continue
        kind = cause.kind if cause else "exception" if attempt.status == "failed" else attempt.status
        if origin is None:
            without_host += kind != "preempted"
        elif kind == "preempted":
            use(origin).preemptions += 1
        else:
            use(origin).failures = dict(Counter(use(origin).failures) + Counter([kind]))
    for slow in slow_ranks(report._account):
        # A heavy stage, or a callback on one rank, would be as slow on any host.
        if slow.host and not slow.in_group and slow.cause != categories.OTHER:
            use(slow.host).straggler_seconds += slow.lost
    return list(uses.values()), without_host


def _hosts_of(breakdown: Breakdown) -> tuple[list[str], bool]:
    """An attempt's hosts, and whether every rank's host is known."""
    start, measurements = breakdown.attempt.start, breakdown.attempt.measurements
    by_rank = [start.host, *measurements.roster.hosts[1:]]
    hosts = sorted({*by_rank, *measurements.system_hosts} - {""})
    return hosts, len(by_rank) >= start.world_size and all(by_rank)
