"""Says where a Ray Data pipeline is slow."""

from __future__ import annotations

from ..schema import Cause
from .finding_inputs import FindingInputs

_STAGES = ("get_ref_bundles", "fetch_block", "block_to_batch", "format", "collate", "finalize")
_OPERATOR_PREFIX, _OPERATOR_SUFFIX = "operators/", "/task_seconds"


def waits_for_ray_operators(inputs: FindingInputs) -> bool:
    """Whether the ranks wait for the pipeline that they share, and not for work of their own."""
    return bool(inputs.report.input.get("ray")) and _slowest_stage(inputs) == _STAGES[0]


def on_ray_input(inputs: FindingInputs) -> str:
    if not waits_for_ray_operators(inputs):
        stage = _slowest_stage(inputs)
        return f"Ray Data's slowest stage is {stage}: raise prefetch_batches, or move work into map_batches."
    if (slowest := _slowest_operator(inputs)) is None:
        return "Ray Data makes blocks too slowly: give its operators more CPUs, or materialize() them."
    return (
        f"Ray Data's slowest operator is {slowest}. Make it cheaper, give it more CPUs, or materialize() "
        "its result."
    )


def ray_causes(inputs: FindingInputs) -> list[Cause]:
    """The slowest operator, which runs in other processes. The training thread only shows Ray's own wait."""
    slowest = _slowest_operator(inputs) if waits_for_ray_operators(inputs) else None
    return [] if slowest is None else [Cause("operator", slowest)]


def _slowest_operator(inputs: FindingInputs) -> str | None:
    operators = {
        key.removeprefix(_OPERATOR_PREFIX).removesuffix(_OPERATOR_SUFFIX): seconds
        for key, seconds in inputs.report.input["ray"].items()
        if key.startswith(_OPERATOR_PREFIX) and seconds
    }
    return max(operators, key=operators.__getitem__, default=None)


def _slowest_stage(inputs: FindingInputs) -> str:
    figures = inputs.report.input["ray"]
    return max(_STAGES, key=lambda stage: figures.get(f"{stage}_total_seconds") or 0)
