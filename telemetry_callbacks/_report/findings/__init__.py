"""What to fix first, and what that is worth. Each family of findings has a file."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..._core.categories import LOST_PROGRESS
from ..._ledger.account import Account
from ..slow_ranks import SlowRank
from .between_steps import between_steps_findings
from .case import FindingInputs
from .causes import callback_findings, explain
from .divergence import divergence_findings
from .finding import Finding
from .garbage import garbage_findings
from .hardware import hardware_findings
from .input import input_findings
from .memory import memory_findings
from .pace import pace_findings
from .padding import padding_findings
from .restarts import crash_loop_findings, restart_findings
from .stalls import stall_findings
from .start_up import compilation_findings, start_up_findings
from .stops import stop_findings
from .stragglers import straggler_findings
from .suspensions import suspension_findings

_RULES = (
    straggler_findings,
    input_findings,
    stall_findings,
    stop_findings,
    compilation_findings,
    start_up_findings,
    restart_findings,
    between_steps_findings,
    callback_findings,
    memory_findings,
    hardware_findings,
)


def findings(account: Account, report: dict[str, Any], slow_ranks: list[SlowRank]) -> list[dict[str, Any]]:
    """A divergence, then the largest first, then those of unknown worth. No second is promised twice."""
    case = FindingInputs(account, report, slow_ranks)
    # These claim their seconds in turn, and the rules then share what is left.
    diverged = list(divergence_findings(case))
    claiming = [*crash_loop_findings(case), *suspension_findings(case), *garbage_findings(case)]
    found = [finding for rule in _RULES for finding in rule(case)]
    found += list(pace_findings(case, [*found, *claiming]))
    for divergence in diverged:
        found = [f for f in found if not _lies_after(f, divergence.start_step or 0)]
    found += list(padding_findings(case, found))
    found = [finding for finding in found if _keep_unclaimed_part(case, finding)]
    for finding in found:
        explain(case, finding)
    found = sorted(claiming + found, key=lambda finding: -(finding.seconds or 0))
    for finding in found:
        finding.causes.sort(key=lambda cause: -(cause.seconds or 0))
    return [asdict(finding) for finding in diverged + found]


def _lies_after(finding: Finding, step: int) -> bool:
    """Steps that a restart threw away may have the same numbers as those that diverged."""
    about_kept_steps = finding.seconds is not None and finding.category != LOST_PROGRESS
    return about_kept_steps and finding.start_step is not None and finding.start_step >= step


def _keep_unclaimed_part(case: FindingInputs, finding: Finding) -> bool:
    """Lowers the finding's seconds. False if too few are left for it to be worth telling."""
    if finding.seconds is None or (left := case.claims.left(finding.category)) == 1:
        return True
    finding.seconds *= left
    if left < 0.99:
        finding.evidence += f" About {1 - left:.0%} of that is counted under another finding."
    return case.matters(finding.seconds)
