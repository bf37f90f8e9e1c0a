"""Says where a Ray Data pipeline is slow."""

from __future__ import annotations

from ..._core.text import duration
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
    operators = {
        key.removeprefix(_OPERATOR_PREFIX).removesuffix(_OPERATOR_SUFFIX): seconds
        for key, seconds in case.report.input["ray"].items()
        if key.startswith(_OPERATOR_PREFIX) and seconds
    }
    if not operators:
        return "Ray Data makes blocks too slowly: give its operators more CPUs, or materialize() them."
    name = max(operators, key=operators.__getitem__)
    return (
        f"Ray Data's slowest operator is {name}, whose tasks took {duration(operators[name])} in the latest "
        "pass. Make it cheaper, give it more CPUs, or materialize() its result."
    )


def _slowest_stage(case: FindingInputs) -> str:
    figures = case.report.input["ray"]
    return max(_STAGES, key=lambda stage: figures.get(f"{stage}_total_seconds") or 0)
