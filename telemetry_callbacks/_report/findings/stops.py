"""The findings on saves, validation and the user's own phases, for which training stops."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core import categories as c
from ..._core.text import counted, duration
from ..checkpoints import longest_interval
from ..schema import Finding
from ..spending import usual_interval
from .finding_inputs import FindingInputs
from .saving import RARER, SavingPlan

CUSTOM = "Do it less often, on a background thread, or in a job of its own."


def stop_findings(inputs: FindingInputs) -> Iterator[Finding]:
    time, stops = inputs.spent.recurring, inputs.spent.stops
    if inputs.matters(saving := time[c.CHECKPOINT_SAVE]):
        evidence = _stop_evidence(inputs, c.CHECKPOINT_SAVE, "save")
        yield Finding(c.CHECKPOINT_SAVE, saving, "Checkpoints block training", evidence, on_saves(inputs))

    # Keras's backends may trace a graph in the first evaluation, which is as ordinary as warm-up.
    warm_up = sum(
        max(0, spread.longest - (spread.total - spread.longest) / (spread.samples - 1)) / 1e6
        for breakdown in inputs.account.breakdowns
        if (spread := breakdown.attempt.measurements.inputs.get("validation/compute")) and spread.samples > 1
    )
    if inputs.matters(time[c.EVALUATION] - (warm_up if inputs.settings.get("backend") else 0), leniency=2):
        evidence = _stop_evidence(inputs, c.EVALUATION, "evaluation")
        title = "Validation takes much of the run"
        yield Finding(c.EVALUATION, time[c.EVALUATION], title, evidence, on_evaluation(inputs))

    for category, seconds in time.items():
        if category.startswith(c.CUSTOM_PREFIX) and category not in c.TRACES and inputs.matters(seconds):
            name = category.removeprefix(c.CUSTOM_PREFIX)
            evidence = f"It took {inputs.share(seconds)}, in {counted(max(1, stops[category]), 'stop')}."
            yield Finding(
                category, seconds, f'Your phase "{name}" blocks {inputs.words.work}', evidence, CUSTOM
            )


def _stop_evidence(inputs: FindingInputs, category: str, noun: str) -> str:
    seconds, stops = inputs.spent.recurring[category], max(1, inputs.spent.stops[category])
    evidence = f"{counted(stops, noun)} took {inputs.share(seconds)}"
    if stops > 1:
        every = counted(max(1, usual_interval(inputs.account, category) or 0), "step")
        evidence += f": {duration(seconds / stops)} each, about every {every}"
    return evidence + "."


def on_saves(inputs: FindingInputs) -> str:
    figures, cheaper = inputs.report.checkpoints, inputs.words.cheaper_saves
    if inputs.settings.get("async_checkpoints"):
        cheaper = "Saves are asynchronous already, so what blocks is copying the state or an earlier save."
    if figures.failed_saves:
        return f"{counted(figures.failed_saves, 'save')} failed: mend that first. {cheaper}"
    if figures.saves < 2:
        return cheaper
    return f"{cheaper} {SavingPlan(inputs).for_costly_saves()}".strip()


def on_evaluation(inputs: FindingInputs) -> str:
    interval = max(1, usual_interval(inputs.account, c.EVALUATION) or 0)
    factor = min(RARER, longest_interval(inputs.account) // interval)
    advice = f"To validate on less data, {inputs.words.less_validation}."
    if inputs.spent.stops[c.EVALUATION] >= 3 and factor >= 2:
        rarer = inputs.words.rarer_validation(inputs.setting, factor, interval)
        advice = f"Validating less often wins {1 - 1 / factor:.0%} of it: {rarer}. {advice}"
    advice += (
        " If early stopping, a schedule or the choice of the best checkpoint goes by validation, this "
        "changes what the model learns. Validating checkpoints in a separate job wins all of it."
    )
    waited = inputs.report.input.get("validation", {}).get("blocked_total_seconds", 0)
    if waited > inputs.spent.recurring[c.EVALUATION] / 2:
        more = "Most of it is waiting for validation batches, so give that loader more workers."
        return f"{more}{inputs.sharding_warning} {advice}"
    return advice
