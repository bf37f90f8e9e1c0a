"""Says where a Ray Data pipeline is slow."""

from __future__ import annotations

from ..schema import Cause
from .case import FindingInputs

_STAGES = ("get_ref_bundles", "fetch_block", "block_to_batch", "format", "collate", "finalize")
_OPERATOR_PREFIX, _OPERATOR_SUFFIX = "operators/", "/task_seconds"


def waits_for_ray_operators(case: FindingInputs) -> bool:
    """Whether the ranks wait for the pipeline that they share, and not for work of their own."""
    return bool(case.report.input.get("ray")) and _slowest_stage(case) == _STAGES[0]


def on_ray_input(case: FindingInputs) -> str:
    if not waits_for_ray_operators(case):
        stage = _slowest_stage(case)
        return f"Ray Data's slowest stage is {stage}: raise prefetch_batches, or move work into map_batches."
    if (slowest := _slowest_operator(case)) is None:
        return "Ray Data makes blocks too slowly: give its operators more CPUs, or materialize() them."
    return (
        f"Ray Data's slowest operator is {slowest}. Make it cheaper, give it more CPUs, or materialize() "
        "its result."
    )


def ray_causes(case: FindingInputs) -> list[Cause]:
    """The slowest operator, which runs in other processes. The training thread only shows Ray's own wait."""
    slowest = _slowest_operator(case) if waits_for_ray_operators(case) else None
    return [] if slowest is None else [Cause("operator", slowest)]


def _slowest_operator(case: FindingInputs) -> str | None:
    operators = {
        key.removeprefix(_OPERATOR_PREFIX).removesuffix(_OPERATOR_SUFFIX): seconds
        for key, seconds in case.report.input["ray"].items()
        if key.startswith(_OPERATOR_PREFIX) and seconds
    }
    return max(operators, key=operators.__getitem__, default=None)


def _slowest_stage(case: FindingInputs) -> str:
    figures = case.report.input["ray"]
    return max(_STAGES, key=lambda stage: figures.get(f"{stage}_total_seconds") or 0)
