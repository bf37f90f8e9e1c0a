"""Findings that only a profiler's trace can show: communication and copies that no compute hides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._core.categories import PRODUCTIVE
from ..schema import Finding
from ..traced_steps import traced_seconds
from .finding_inputs import FindingInputs
from .pace import SLOWDOWN

EXPOSED_SHARE = 0.05


def traced_findings(inputs: FindingInputs, others: Sequence[Finding]) -> Iterator[Finding]:
    """Report the communication and copies that traces show, scaled to the run.

    What a traced slowdown promises is not promised again.
    """
    traced = traced_seconds(inputs.account)
    if traced is None:
        return
    promised = sum(f.seconds or 0 for f in others if f.category == SLOWDOWN and traced.is_of_a_slowdown)
    least = EXPOSED_SHARE * inputs.account.totals[PRODUCTIVE] / 1e6
    for make, what, total in (
        (exposed_communication, "collectives ran with no compute beside them", traced.communication),
        (blocking_copies, "the device only copied to or from the host", traced.host_copies),
    ):
        if (seconds := total - promised) > least and inputs.matters(seconds):
            evidence = f"By {traced.source}, {what} for about {inputs.share(total)}."
            yield make(seconds, evidence, is_jax=inputs.backend == "jax")


def exposed_communication(
    seconds: float, evidence: str, *, is_jax: bool, late_rank: str | None = None
) -> Finding:
    if late_rank is not None:
        advice = (
            f"Most of this is waiting, so the network is not the cause. Look at what {late_rank} does longer."
        )
    elif is_jax:
        advice = (
            "Give each device a larger batch, and shard along the fastest links. On GPUs, try "
            "`--xla_gpu_enable_latency_hiding_scheduler=true` in XLA_FLAGS."
        )
    else:
        advice = (
            "Give each device a larger batch, or accumulate gradients under `no_sync()`. Tune DDP's "
            "`bucket_cap_mb` or FSDP's prefetching, and check with NCCL_DEBUG=INFO that the fast links are "
            "used. A collective's time includes the wait for the slowest rank."
        )
    return Finding(
        "exposed_communication", seconds, "Communication is not hidden by compute", evidence, advice
    )


def blocking_copies(seconds: float, evidence: str, *, is_jax: bool) -> Finding:
    if is_jax:
        advice = "Call `jax.device_put` on the next batch before the step, and fetch results less often."
    else:
        advice = (
            "Set `pin_memory=True`, and copy the next batch on a second stream with "
            "`non_blocking=True`. Send "
            "fewer bytes, such as images as uint8, and bring results back less often."
        )
    return Finding("blocking_copies", seconds, "Copies hold up the device", evidence, advice)
