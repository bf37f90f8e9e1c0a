"""What a trace shows to be worth fixing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ..._core.text import duration
from ..._interop.traces import idle as idleness
from ..._interop.traces.collectives import CollectiveWaits
from ..findings.traced import EXPOSED_SHARE, blocking_copies, exposed_communication
from ..schema import Cause, Finding
from .model import CallTime, DeviceTimes, IdleCause, mean_split
from .phrases import IDLE_KINDS, activity_in_words

IDLE_SHARE = 0.15
_MAX_CAUSES = 5

_TITLES = {
    idleness.INPUT: "The device waits for input",
    idleness.SYNC: "The device runs dry after syncs",
    idleness.OPERATOR: "The device waits for launches",
    idleness.PYTHON: "The device waits for Python",
}
_TORCH_ADVICE = {
    idleness.INPUT: "Give the DataLoader more `num_workers`, and set `pin_memory=True`, or make a sample "
    "cheaper to load.",
    idleness.SYNC: "Keep `.item()`, `.cpu()` and tests of a tensor's value out of the step, or do them once "
    "in many steps. Copy with `non_blocking=True` from pinned memory.",
    idleness.OPERATOR: "Its kernels take less time than launching them does. Use a larger batch, "
    '`torch.compile(mode="reduce-overhead")` or CUDA graphs, and a fused optimizer.',
    idleness.PYTHON: "Move work on data into the loader's workers, and replace Python loops with operations "
    "on whole tensors. If the time is spread over the model, use a larger batch or `torch.compile`.",
}
_JAX_ADVICE = {
    idleness.INPUT: "Prepare batches ahead, on other threads or processes, and `jax.device_put` them early.",
    idleness.SYNC: "Keep `block_until_ready`, `float()` and `np.asarray` on results out of the step, or do "
    "them once in many steps.",
    idleness.OPERATOR: "Put the whole step under one `jax.jit`, keep its inputs on the device, and use a "
    "larger batch or several steps in one call.",
    idleness.PYTHON: "Prepare batches ahead on other threads, and move the Python between "
    "calls under `jax.jit`.",
}


def trace_findings(
    devices: list[DeviceTimes],
    idle: list[IdleCause],
    copies: list[CallTime],
    ranks: list[CollectiveWaits],
    *,
    is_jax: bool,
) -> list[Finding]:
    """List a profile's findings, the largest first.

    Seconds are those of the traced time, as a mean over devices.
    """
    if not devices:
        return []
    split = mean_split(devices)
    window = split.window_seconds
    found = list(_host_bound(idle, window, is_jax))
    if (seconds := split.communication_seconds) > EXPOSED_SHARE * window:
        evidence = f"For {_part(seconds, window)}, collectives ran with no compute beside them."
        late = awaited_rank(ranks)
        if late is not None:
            evidence += f" The others waited {duration(late.others_waited_seconds)} for {late.name}."
        is_mostly_waiting = late is not None and late.others_waited_seconds > seconds / 2
        late_name = late.name if late is not None and is_mostly_waiting else None
        found.append(exposed_communication(seconds, evidence, is_jax=is_jax, late_rank=late_name))
    if (seconds := split.host_copy_seconds) > EXPOSED_SHARE * window:
        evidence = f"For {_part(seconds, window)}, the device only copied to or from the host."
        if copies:
            evidence += f" The costliest is {copies[0].name}."
        found.append(blocking_copies(seconds, evidence, is_jax=is_jax))
    return sorted(found, key=lambda finding: -(finding.seconds or 0))


def awaited_rank(ranks: list[CollectiveWaits]) -> CollectiveWaits | None:
    """Give the rank that the others wait for.

    Some rank is last in every collective, so one is named only if it stands out.
    """
    if len(ranks) > 1 and ranks[0].others_waited_seconds > 2 * ranks[1].others_waited_seconds:
        return ranks[0]
    return None


def idle_by_kind(idle: list[IdleCause]) -> list[tuple[str, float]]:
    totals: dict[str, float] = defaultdict(float)
    for cause in idle:
        totals[cause.kind] += cause.seconds
    return sorted(totals.items(), key=lambda item: -item[1])


def _host_bound(idle: list[IdleCause], window: float, is_jax: bool) -> Iterator[Finding]:
    kinds = [(kind, seconds) for kind, seconds in idle_by_kind(idle) if kind in idleness.HOST_KINDS]
    total = sum(seconds for _, seconds in kinds)
    if total <= IDLE_SHARE * window:
        return
    parts = (f"{duration(seconds)} {IDLE_KINDS[kind]}" for kind, seconds in kinds if seconds >= total / 20)
    evidence = f"For {_part(total, window)}, it had nothing queued. The host spent {', '.join(parts)}."
    largest = kinds[0][0]
    advice = (_JAX_ADVICE if is_jax else _TORCH_ADVICE)[largest]
    yield Finding("host_bound", total, _TITLES[largest], evidence, advice, causes=_causes(idle))


def _causes(idle: list[IdleCause]) -> list[Cause]:
    """List the causes of a device's wait for the host, by function where the trace has stacks.

    A wait for input and a sync keep their own names.
    """
    totals: dict[tuple[str, str, str | None, int | None], float] = defaultdict(float)
    for each in idle:
        if each.kind not in idleness.HOST_KINDS:
            continue
        if each.function is None:
            totals[each.kind, activity_in_words(each.kind, each.name), None, None] += each.seconds
        elif each.kind in (idleness.INPUT, idleness.SYNC):
            name = f"{each.function}, {activity_in_words(each.kind, each.name)}"
            totals[each.kind, name, each.file, each.line] += each.seconds
        else:
            totals["function", each.function, each.file, each.line] += each.seconds
    largest = sorted(totals.items(), key=lambda item: -item[1])[:_MAX_CAUSES]
    return [Cause(*key, seconds) for key, seconds in largest]


def _part(seconds: float, window: float) -> str:
    return f"{duration(seconds)} of {duration(window)} ({seconds / window:.0%})"
