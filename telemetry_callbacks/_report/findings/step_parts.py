"""The findings on a productive part of the step, such as a rollout, that has slowed down or dominates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..._core import categories as c
from ..._core import parts
from ..._core.text import duration, fine_duration
from ..._ledger.account import Breakdown
from ..._ledger.stalls_and_slowdowns.part_history import PartSlowdown
from ..schema import Cause, Finding, PartFigures
from .causes import as_causes
from .finding_inputs import FindingInputs
from .pace import SLOWDOWN, kept_share
from .stragglers import slow_ranks_excess

DOMINANT_PART = "dominant_part"
_MAX_SLOWDOWNS = 3
_LONG_WAIT = 0.3  # of generation, spent waiting for the longest completion


class _Words(NamedTuple):
    subject: str
    dominates_at: float  # this share of the steps' time
    on_size: str
    on_slowdown: str


_WORDS = {
    parts.ROLLOUT: _Words(
        "Generation",
        0.5,
        "Generate more completions at once, since a larger batch takes little longer to decode.",
        "a busy or throttled device, a generation server that others share, or a slow tool or environment",
    ),
    parts.REWARD: _Words(
        "Computing rewards",
        0.3,
        "The devices idle while a reward function runs on the host. Score the completions in parallel or in "
        "one batch, and cache what repeats. If it calls a service, send the calls all at once.",
        "a service or sandbox that it calls, timeouts and retries, or a cache or list that grows",
    ),
    parts.REFERENCE: _Words(
        "Scoring with the reference model",
        0.35,
        "Keep the reference model on the device, in bf16. On a fixed dataset, compute its scores once "
        "(precompute_ref_log_probs in TRL). In GRPO and RLOO, beta=0 needs none, but drops the KL penalty.",
        "a busy or throttled device, or a reference model that is offloaded",
    ),
    parts.WEIGHT_SYNC: _Words(
        "Sending weights to the generator",
        0.2,
        "Put the generator on the same devices or on a faster link, or sync less often by taking more steps "
        "for each rollout, which trains further off-policy.",
        "the network, or a generation server that is busy",
    ),
    parts.SCORING: _Words(
        "Preparing rollouts for training",
        0.35,
        "Most of this is usually the old policy's pass over each rollout, or resetting environments. Without "
        "vLLM, GRPO skips that pass when each rollout serves only one optimizer step.",
        "a busy or throttled device, or environments that take longer to reset",
    ),
}


def _words(name: str) -> _Words:
    return _WORDS.get(name) or _Words(
        f"Your phase `{name}`",
        0.5,
        "It sets the pace, so speed it up first, or overlap it with the rest. Productive phases inside it, "
        f'named "{name}/<piece>", show which piece takes the time.',
        "a busy or throttled device, a service that it calls, or more work in it",
    )


class _Slowed(NamedTuple):
    name: str
    found: PartSlowdown
    seconds: float  # in steps that were kept


def step_part_findings(inputs: FindingInputs) -> Iterator[Finding]:
    """Report productive parts that have slowed down, or that dominate the step.

    A part's seconds go first to a slow rank's finding, then to its slowdown, and the rest to its size.
    """
    if inputs.report.step_parts is None:
        return
    on_slow_ranks = max(0.0, slow_ranks_excess(inputs).won - inputs.spent.recurring[c.STRAGGLER_WAIT])
    promised: Counter[str] = Counter()  # microseconds
    slowdowns = [each for breakdown in inputs.account.breakdowns for each in _slowdowns(breakdown)]
    slowdowns.sort(key=lambda each: -sum(part.seconds for part in each[1]))
    for breakdown, slowed in slowdowns[:_MAX_SLOWDOWNS]:
        if not inputs.matters(total := sum(part.seconds for part in slowed), leniency=0.2):
            continue
        promised.update({part.name: round(part.seconds * 1e6) for part in slowed})
        seconds, on_slow_ranks = total - min(total, on_slow_ranks), max(0.0, on_slow_ranks - total)
        yield _slowdown(inputs, breakdown, slowed, seconds if seconds >= 0.05 * total else None)
    kept = inputs.spent.recurring[c.PRODUCTIVE] / max(1e-9, inputs.spent.stepping)
    for part in inputs.report.step_parts.parts:
        left = part.seconds * kept - promised[part.name] / 1e6
        seconds, on_slow_ranks = left - on_slow_ranks, max(0.0, on_slow_ranks - left)
        if part.share >= _words(part.name).dominates_at and inputs.matters(seconds):
            yield _dominant(inputs, part, seconds)


def _slowdowns(breakdown: Breakdown) -> Iterator[tuple[Breakdown, list[_Slowed]]]:
    """Give each slowdown with its parts, largest first. Longer completions slow several, and are one."""
    slowed = [
        _Slowed(name, found, found.excess / 1e6 * kept_share(breakdown, found.start, _end(breakdown, found)))
        for name, found in breakdown.ledger.parts.slowdowns().items()
        if not parts.is_member(name)
    ]
    slowed.sort(key=lambda part: -part.seconds)
    yield from ((breakdown, [part]) for part in slowed if not part.found.goes_with_length)
    if with_length := [part for part in slowed if part.found.goes_with_length]:
        yield breakdown, with_length


def _end(breakdown: Breakdown, found: PartSlowdown) -> int:
    return found.end or breakdown.ledger.end_step or found.start


def _slowdown(
    inputs: FindingInputs, breakdown: Breakdown, slowed: list[_Slowed], seconds: float | None
) -> Finding:
    name, found, _ = slowed[0]
    words, end = _words(name), _end(breakdown, found)
    when = f"From step {found.start:,} " + (f"to step {end:,}" if found.end else "on")
    usual, slow = fine_duration(found.usual / 1e6), fine_duration(found.slow / 1e6)
    change = (
        f"rose steadily from {usual} to {slow}" if found.is_gradual else f"took {slow} in place of {usual}"
    )
    evidence = f"{when}, `train/{name}` {change} each time"
    if slowed[1:]:
        evidence += ", and " + " and ".join(f"`train/{part.name}`" for part in slowed[1:]) + " grew with it"
    evidence += f": {inputs.share(sum(part.seconds for part in slowed))}."
    more = f"{found.slow / found.usual - 1:.0%} longer"
    if found.goes_with_length:
        title = f"Completions grew longer, so {words.subject[0].lower()}{words.subject[1:]} takes {more}"
        evidence += (
            f" The mean completion went from {found.lengths[0]:,.0f} to {found.lengths[1]:,.0f} tokens, "
            f"and the longest from {found.longest[0]:,.0f} to {found.longest[1]:,.0f}, which explains it."
        )
        advice = (
            "Nothing is wrong with the machine. Read some completions: if the extra length earns nothing, "
            "penalize it in the reward or lower the limit on it. Either changes what the model learns."
        )
        return Finding(SLOWDOWN, seconds, title, evidence, advice, found.start, end)
    title = f"{words.subject} " + (
        f"took {more} for a while" if found.end else f"takes {more} since step {found.start:,}"
    )
    advice = f"Look at what changed at step {found.start:,}: {words.on_slowdown}."
    if breakdown.ledger.parts.tallies:
        evidence += " The completions' length does not explain it."
    elif name == parts.ROLLOUT:
        advice += " To tell whether the completions grew longer, call telemetry.record_completions(lengths)."
    causes = [
        Cause(_member_kind(name), member.partition("/")[2], seconds=own.excess / 1e6)
        for member, own in breakdown.ledger.parts.slowdowns().items()
        if member != name == parts.whole_of(member) and own.excess >= found.excess / 10
    ]
    causes.sort(key=lambda cause: -(cause.seconds or 0))
    return Finding(SLOWDOWN, seconds, title, evidence, advice, found.start, end, causes)


def _dominant(inputs: FindingInputs, part: PartFigures, seconds: float) -> Finding:
    words, every = _words(part.name), inputs.report.step_parts
    assert every is not None
    evidence = (
        f"`train/{part.name}` took {inputs.share(part.seconds)}, {duration(part.seconds / part.steps)} "
        "each time. It counts as productive."
    )
    if part.members and (largest := part.members[0]).seconds > part.seconds / 2:
        evidence += f" Most of it is in `{largest.name}`."
    advice = _on_generation(inputs) if part.name == parts.ROLLOUT else words.on_size
    if part.name == parts.ROLLOUT and (made := every.generation) and made.tokens_per_second:
        evidence += f" It made {made.tokens_per_second:,.0f} tokens a second"
        evidence += f", and spent about {made.wait_for_longest_share:.0%} waiting for the longest completion."
    if seconds < 0.95 * part.seconds:
        evidence += f" About {1 - seconds / part.seconds:.0%} of it is counted under another finding."
    members = {(_member_kind(part.name), each.name, "", 0): each.seconds for each in part.members}
    causes = as_causes(members, part.seconds)
    title = f"{words.subject} takes {part.share:.0%} of the steps' time"
    return Finding(DOMINANT_PART, seconds, title, evidence, advice, causes=causes)


def _on_generation(inputs: FindingInputs) -> str:
    made = inputs.report.step_parts and inputs.report.step_parts.generation
    advice = _WORDS[parts.ROLLOUT].on_size
    if inputs.settings.get("generator") == "transformers":
        advice = f"Generate with vLLM (use_vllm=True), which decodes much faster on a GPU. {advice}"
    if made and (made.wait_for_longest_share or 0) >= _LONG_WAIT:
        advice += (
            f" The mean completion has {made.mean_length:,.0f} tokens and the longest "
            f"{made.longest_length:,.0f}, so a lower limit on their length saves much, but cuts some short."
        )
    return advice


def _member_kind(part: str) -> str:
    return "reward_function" if part == parts.REWARD else "phase"
