"""Finds what to fix first in a run, and what that is worth. Each family of findings has a file."""

from __future__ import annotations

import math

from msgspec import structs

from ..._core.categories import DATA_LOADING, LOST_PROGRESS, OTHER
from ..._ledger.account import Account
from ..schema import Figures, Finding
from ..slow_ranks import SlowRank
from ..time_notes import has_setting
from .between_steps import between_steps_findings
from .causes import CALLBACKS, callback_findings, with_causes
from .divergence import divergence_findings
from .finding_inputs import FindingInputs
from .garbage import garbage_findings
from .hardware import hardware_findings
from .inference import writing_findings
from .input import input_findings
from .inside_step import HOST_BOUND, with_inside_step_findings
from .memory import memory_findings
from .pace import pace_findings
from .padding import padding_findings
from .restarts import crash_loop_findings, restart_findings
from .slow_settings import SLOW_SETTING
from .stalls import stall_findings
from .start_up import compilation_findings, start_up_findings
from .step_parts import step_part_findings
from .stops import stop_findings
from .stragglers import straggler_findings
from .suspensions import suspension_findings
from .traced import traced_findings
from .unsaved import unsaved_findings

_RULES = (
    straggler_findings,
    input_findings,
    stall_findings,
    stop_findings,
    compilation_findings,
    start_up_findings,
    writing_findings,
    restart_findings,
    between_steps_findings,
    callback_findings,
    step_part_findings,
    memory_findings,
    hardware_findings,
)


def findings(account: Account, report: Figures, slow_ranks: list[SlowRank]) -> list[Finding]:
    """List a run's findings: a divergence, then the largest first, then those of unknown worth.

    No second is promised twice.
    """
    inputs = FindingInputs(account, report, slow_ranks)
    # These claim their seconds in turn, and the rules then share what is left.
    diverged = list(divergence_findings(inputs))
    claiming = [*crash_loop_findings(inputs), *unsaved_findings(inputs, diverged)]
    claiming += [*suspension_findings(inputs), *garbage_findings(inputs)]
    found = [finding for rule in _RULES for finding in rule(inputs)]
    if has_setting(account, "host_times"):
        # The device's queued work may lie in these, so their seconds need not be lost.
        found = [finding for finding in found if finding.category not in (DATA_LOADING, OTHER, CALLBACKS)]
    found += list(pace_findings(inputs, [*found, *claiming]))
    found = with_inside_step_findings(inputs, found, claiming)
    found += list(traced_findings(inputs, found))
    for divergence in diverged:
        found = [f for f in found if not _lies_after(f, divergence.start_step or 0)]
    found += list(padding_findings(inputs, found))
    found = [with_causes(inputs, part) for finding in found if (part := _unclaimed_part(inputs, finding))]
    return diverged + sorted(claiming + found, key=lambda finding: -(finding.seconds or 0))


def _lies_after(finding: Finding, step: int) -> bool:
    """Whether a finding is about kept steps from `step` on.

    Steps that a restart threw away may have the same numbers as those that diverged.
    """
    about_kept_steps = finding.seconds is not None and finding.category != LOST_PROGRESS
    return about_kept_steps and finding.start_step is not None and finding.start_step >= step


def _unclaimed_part(inputs: FindingInputs, finding: Finding) -> Finding | None:
    """The finding with only the seconds that nothing has claimed. None if too few are left to tell of."""
    left = inputs.claims.left(finding.category)
    if finding.category in (HOST_BOUND, SLOW_SETTING) and inputs.collectors_share < 1:
        left /= 1 - inputs.collectors_share  # a survey keeps the collector's time apart already
    if finding.seconds is None or math.isclose(left, 1):
        return finding
    seconds, evidence = finding.seconds * left, finding.evidence
    if left < 0.99:
        evidence += f" About {1 - left:.0%} of that is counted under another finding."
    return structs.replace(finding, seconds=seconds, evidence=evidence) if inputs.matters(seconds) else None
