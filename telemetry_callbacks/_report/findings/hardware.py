"""The findings on throttled devices and low MFU. They promise no seconds."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.text import counted
from ..schema import Finding
from .finding_inputs import FindingInputs

_THROTTLED_SHARE, _MIN_THROTTLE_SAMPLES = 0.25, 3
_LOW_MFU, _MIN_STEPS_FOR_MFU = 0.2, 10


def hardware_findings(inputs: FindingInputs) -> Iterator[Finding]:
    for rule in (_throttling, _low_mfu):
        if (finding := rule(inputs)) is not None:
            yield finding


def _throttling(inputs: FindingInputs) -> Finding | None:
    shares = {
        place: gauge.total / gauge.count
        for breakdown in inputs.account.breakdowns
        for place, gauge in breakdown.attempt.measurements.throttled.items()
        if gauge.count >= _MIN_THROTTLE_SAMPLES and gauge.total >= _THROTTLED_SHARE * gauge.count
    }
    if not shares:
        return None
    host, device = worst = max(shares, key=shares.__getitem__)
    evidence = f"Heat or a power limit slowed {device} of {host} in {shares[worst]:.0%} of the samples."
    if len(shares) > 1:
        evidence += f" {counted(len(shares), 'device')} were throttled in all."
    if heat := inputs.report.hardware.readings.get("system/gpu/temperature_celsius"):
        evidence += f" The hottest reading was {heat.max:.0f} C."
    return Finding(
        "throttling",
        None,
        "A device is throttled",
        evidence,
        f"Run `nvidia-smi -q -d PERFORMANCE` on {host} for the reason. Have its cooling or power limit "
        "checked, or leave that host out: all ranks go at the pace of the slowest.",
    )


def _low_mfu(inputs: FindingInputs) -> Finding | None:
    mfu, spent = inputs.report.throughput.mfu, inputs.spent
    if not mfu or spent.steps < _MIN_STEPS_FOR_MFU or not spent.stepping:
        return None
    # Waits have findings of their own.
    waits = spent.recurring["data_loading"] + spent.recurring["straggler_wait"]
    without_waits = mfu * (1 + waits / spent.stepping)
    if without_waits >= _LOW_MFU:
        return None
    safe = "Profile one step"
    if inputs.backend in ("jax", "tensorflow"):
        safe += f", and try steps_per_execution above {inputs.setting('steps_per_execution') or 1:g}"
    elif not inputs.report.compiler_ran:
        safe += f", and try {inputs.words.compile}"
    batch = inputs.setting("batch_size")
    options = f"A batch larger than {batch:g}" if batch else "A larger batch"
    if inputs.settings.get("precision") in ("fp32", "tf32", "fp64"):
        options += f", or {inputs.words.mixed_precision} in place of {inputs.settings['precision']},"
    return Finding(
        "low_mfu",
        None,
        "The devices do little of what they could",
        f"MFU is {mfu:.1%}, and would be {without_waits:.1%} with no waits for input or ranks.",
        f"{safe}. {options} may win more{inputs.words.if_batch_grows}.",
    )
