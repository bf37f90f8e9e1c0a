"""The findings on ranks that hold the others up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..._core import categories as c
from ..._core.parts import TIMER_PREFIX
from ..._core.text import duration, name_ranks
from ..schema import Finding
from ..slow_ranks import SlowRank
from .finding_inputs import FindingInputs
from .ray_input import on_ray_input, ray_causes, waits_for_ray_operators
from .suspensions import ON_SUSPENSION, suspended_seconds

UNEVEN_RANKS = (
    "Give the ranks equal work in each step, for example by grouping samples of like length. Work that one "
    "rank does alone, such as saving or logging, also makes the rest wait."
)
_ON_UNEVEN_ROLLOUTS = (
    "All ranks wait for the one with the longest completion or the slowest reward. Generate more completions "
    "at once on each rank, which evens them out, or lower the limit on their length."
)
_ON_HEAVY_GROUP = (
    "So many ranks at once points to the division of the work, and not to a host. If they are one pipeline "
    "stage, move layers from it to the others; an embedding or the loss often makes the first or last "
    "heavier. Otherwise give all ranks equal work in each step."
)


class Excess(NamedTuple):
    """The seconds that a slow rank's finding promises, and those of them that lie in other categories."""

    won: float = 0.0
    in_input: float = 0.0
    in_stalls: float = 0.0


def waits_between_steps(inputs: FindingInputs) -> tuple[float, list[int]]:
    """Give the wait for what some ranks do between steps, and those ranks.

    That wait goes with the finding on time between steps.
    """
    slow = [each for each in inputs.slow_ranks if each.cause == c.OTHER]
    chores = sum(breakdown.attempt.measurements.lags.chores for breakdown in inputs.account.breakdowns) / 1e6
    waits = sum(each.lost - each.lag / _ranks(inputs) for each in slow) + chores * (1 - 1 / _ranks(inputs))
    ranks = {each.rank for each in slow} | ({0} if chores > waits / 2 else set())
    return max(0.0, min(waits, inputs.spent.recurring[c.STRAGGLER_WAIT])), sorted(ranks)


def slow_ranks_excess(inputs: FindingInputs) -> Excess:
    """Give the seconds that the finding on slow ranks promises.

    A slow rank's own excess lies in `data_loading`, `stall` or `productive`, and goes with its finding.
    """
    slow, ranks = _slow_in_steps(inputs), _ranks(inputs)
    lost, own = sum(each.lost for each in slow), sum(each.lag for each in slow) / ranks
    if slow and slow[0].in_group and slow[0].cause == "compute":
        own = 0.0  # sharing the work out does not make it less
    if not inputs.matters(won := min(lost, _waited(inputs) + own)):
        return Excess()
    on_input = sum(each.lag for each in slow if each.cause == "data") / ranks
    spikes = sum(breakdown.attempt.measurements.spike_time for breakdown in inputs.account.breakdowns) / 1e6
    return Excess(won, min(own, on_input), max(0.0, min(spikes / ranks, own - on_input)))


def straggler_findings(inputs: FindingInputs) -> Iterator[Finding]:
    if won := slow_ranks_excess(inputs).won:
        slow = _slow_in_steps(inputs)
        causes = ray_causes(inputs) if slow[0].cause == "data" else []
        yield Finding(c.STRAGGLER_WAIT, won, *_words(inputs, slow), causes=causes)
    elif inputs.matters(waited := _waited(inputs), leniency=3):
        evidence = f"Ranks waited {inputs.share(waited)} for each other, and no one rank is the slow one."
        generates = inputs.report.step_parts and inputs.report.step_parts.generation
        advice = _ON_UNEVEN_ROLLOUTS if generates else UNEVEN_RANKS
        yield Finding(c.STRAGGLER_WAIT, waited, "Ranks take turns being slow", evidence, advice)


def _ranks(inputs: FindingInputs) -> int:
    return max(breakdown.attempt.start.world_size for breakdown in inputs.account.breakdowns)


def _waited(inputs: FindingInputs) -> float:
    return inputs.spent.recurring[c.STRAGGLER_WAIT] - waits_between_steps(inputs)[0]


def _slow_in_steps(inputs: FindingInputs) -> list[SlowRank]:
    return [each for each in inputs.slow_ranks if each.cause != c.OTHER]


def _words(inputs: FindingInputs, slow: list[SlowRank]) -> tuple[str, str, str]:
    """Give the title, the evidence and the advice of the finding on slow ranks."""
    worst, *others = slow
    what = "fetching input" if worst.cause == "data" else "in its steps"
    if worst.in_group:
        group = [each for each in slow if each.in_group]
        members, lag = {each.rank for each in group}, sum(each.lag for each in group)
        evidence = (
            f"{name_ranks(members).capitalize()} each spent about {duration(lag / len(members))} more "
            f"{what.replace('its', 'their')} than the others, who waited."
        )
        advice = _ON_HEAVY_GROUP if worst.cause == "compute" else _on_input(inputs, "their loader")
        return f"{len(members):,} of {_ranks(inputs):,} ranks hold the others up", evidence, advice
    who = f"Rank {worst.rank}" + (f" on {worst.host}" if worst.host else "")
    evidence = f"{who} spent {duration(worst.lag)} more {what} than the others, who waited."
    if part := _uneven_part(inputs, worst):
        evidence += f" Most of that is in `{part}`."
    if others:
        evidence += f" Also slow: {name_ranks({other.rank for other in others})}."
    if (suspended := suspended_seconds(inputs, worst.rank)) >= worst.lag / 2:
        evidence += f" Its process was suspended for {duration(suspended)}."
        advice = ON_SUSPENSION
    elif worst.cause == "data":
        advice = _on_input(inputs, f"rank {worst.rank}")
    else:
        advice = (
            f"Check whether rank {worst.rank} gets larger batches or extra work, or has a throttled or "
            "shared device. If the lag follows its host, leave that host out."
        )
    return f"Rank {worst.rank} holds the others up", evidence, advice


def _uneven_part(inputs: FindingInputs, slow: SlowRank) -> str | None:
    """Name the timer of the productive part, such as the reward, that holds most of a rank's lag."""
    for part in inputs.report.step_parts.parts if inputs.report.step_parts else ():
        timer = inputs.report.timers.get(name := TIMER_PREFIX + part.name)
        if timer and timer.max_rank == slow.rank and timer.max_seconds - timer.min_seconds > slow.lag / 2:
            return name
    return None


def _on_input(inputs: FindingInputs, who: str) -> str:
    if waits_for_ray_operators(inputs):
        return (
            f"All ranks draw on one pipeline, and whichever is served last waits most. {on_ray_input(inputs)}"
        )
    workers = inputs.setting("num_workers")
    more = "fetch further ahead" if workers is None else f"raise num_workers from {workers:g}"
    warning = "" if workers is None else inputs.sharding_warning
    return f"Check whether {who} has a heavier shard, a slower disk or fewer free cores, or {more}.{warning}"
