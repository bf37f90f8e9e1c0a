"""The findings on saves, validation and the user's own phases, for which training stops."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..._core.text import counted, duration
from ..checkpoints import longest_interval
from ..schema import Finding
from ..spending import usual_interval
from .case import FindingInputs
from .saving import RARER, SavingPlan

CUSTOM = "Do it less often, on a background thread, or in a job of its own."


def stop_findings(case: FindingInputs) -> Iterator[Finding]:
    time, stops = case.spent.recurring, case.spent.stops
    if case.matters(saving := time[c.CHECKPOINT_SAVE]):
        evidence = _stop_evidence(case, c.CHECKPOINT_SAVE, "save")
        yield Finding(c.CHECKPOINT_SAVE, saving, "Checkpoints block training", evidence, on_saves(case))

    # Keras's backends may trace a graph in the first evaluation, which is as ordinary as warm-up.
    warm_up = sum(
        max(0, spread.longest - (spread.total - spread.longest) / (spread.samples - 1)) / 1e6
        for breakdown in case.account.breakdowns
        if (spread := breakdown.attempt.measurements.inputs.get("validation/compute")) and spread.samples > 1
    )
    if case.matters(time[c.EVALUATION] - (warm_up if case.settings.get("backend") else 0), leniency=2):
        evidence = _stop_evidence(case, c.EVALUATION, "evaluation")
        title = "Validation takes much of the run"
        yield Finding(c.EVALUATION, time[c.EVALUATION], title, evidence, on_evaluation(case))

    for category, seconds in time.items():
        if category.startswith(c.CUSTOM_PREFIX) and category not in c.TRACES and case.matters(seconds):
            name = category.removeprefix(c.CUSTOM_PREFIX)
            evidence = f"It took {case.share(seconds)}, in {counted(max(1, stops[category]), 'stop')}."
            yield Finding(
                category, seconds, f'Your phase "{name}" blocks {case.words.work}', evidence, CUSTOM
            )


def _stop_evidence(case: FindingInputs, category: str, noun: str) -> str:
    seconds, stops = case.spent.recurring[category], max(1, case.spent.stops[category])
    evidence = f"{counted(stops, noun)} took {case.share(seconds)}"
    if stops > 1:
        every = counted(max(1, usual_interval(case.account, category) or 0), "step")
        evidence += f": {duration(seconds / stops)} each, about every {every}"
    return evidence + "."


def on_saves(case: FindingInputs) -> str:
    figures, cheaper = case.report.checkpoints, case.words.cheaper_saves
    if case.settings.get("async_checkpoints"):
        cheaper = "Saves are asynchronous already, so what blocks is copying the state or an earlier save."
    if figures.failed_saves:
        return f"{counted(figures.failed_saves, 'save')} failed: mend that first. {cheaper}"
    if figures.saves < 2:
        return cheaper
    return f"{cheaper} {SavingPlan(case).for_costly_saves()}".strip()


def on_evaluation(case: FindingInputs) -> str:
    interval = max(1, usual_interval(case.account, c.EVALUATION) or 0)
    factor = min(RARER, longest_interval(case.account) // interval)
    advice = f"To validate on less data, {case.words.less_validation}."
    if case.spent.stops[c.EVALUATION] >= 3 and factor >= 2:
        rarer = case.words.rarer_validation(case.setting, factor, interval)
        advice = f"Validating less often wins {1 - 1 / factor:.0%} of it: {rarer}. {advice}"
    advice += (
        " If early stopping, a schedule or the choice of the best checkpoint goes by validation, this "
        "changes what the model learns. Validating checkpoints in a separate job wins all of it."
    )
    waited = case.report.input.get("validation", {}).get("blocked_total_seconds", 0)
    if waited > case.spent.recurring[c.EVALUATION] / 2:
        more = "Most of it is waiting for validation batches, so give that loader more workers."
        return f"{more}{case.sharding_warning} {advice}"
    return advice
