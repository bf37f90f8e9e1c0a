"""The productive parts of the steps, such as rollouts and rewards, summed over the attempts."""

from __future__ import annotations

from collections import Counter

from .._core import categories, parts
from .._ledger.account import Account
from .schema import GenerationFigures, PartFigures, StepParts


def step_parts(account: Account) -> StepParts | None:
    """Give the parts, largest first, or None if the steps had none. Lost steps count, and stalls do not."""
    times: Counter[str] = Counter()
    rows: Counter[str] = Counter()
    stepping = 0
    for breakdown in account.breakdowns:
        stepping += breakdown.totals[categories.PRODUCTIVE] + breakdown.totals[categories.LOST_PROGRESS]
        for name, history in breakdown.ledger.parts.histories.items():
            times[name] += history.time - history.stalled
            rows[name] += history.rows
    if not times:
        return None
    wholes = [name for name, _ in times.most_common() if not parts.is_member(name)]
    in_parts = sum(times[name] for name in wholes)
    stepping = max(stepping, in_parts)

    def figures(name: str) -> PartFigures:
        members = [each for each, _ in times.most_common() if each != name == parts.whole_of(each)]
        own_name = name.partition("/")[2] or name
        seconds, share = times[name] / 1e6, times[name] / stepping
        return PartFigures(own_name, seconds, share, rows[name], [figures(member) for member in members])

    rest = stepping - in_parts
    return StepParts([figures(name) for name in wholes], rest / 1e6, rest / stepping, _generation(account))


def _generation(account: Account) -> GenerationFigures | None:
    tallies: Counter[str] = Counter()
    tokens = time = waited = 0.0
    for breakdown in account.breakdowns:
        model = breakdown.ledger.parts
        tallies += model.tallies
        tokens += model.tallies[parts.COMPLETION_TOKENS] * breakdown.attempt.measurements.data_parallel_size
        time += model.generation_time
        waited += model.wait_for_longest
    if not (completions := tallies[parts.COMPLETIONS]):
        return None
    return GenerationFigures(
        tokens_per_second=tokens * 1e6 / time if time else None,
        mean_length=tallies[parts.COMPLETION_TOKENS] / completions,
        longest_length=tallies[parts.LONGEST_TOKENS] / completions,
        wait_for_longest_seconds=waited / 1e6 if time else None,
        wait_for_longest_share=waited / time if time else None,
    )
