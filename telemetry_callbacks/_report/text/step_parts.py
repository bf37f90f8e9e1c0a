"""The summary's lines on rollouts, rewards and the steps' other productive parts."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.text import duration
from ..schema import Figures, PartFigures

_MAX_PARTS, _MAX_MEMBERS = 8, 4


def step_part_facts(report: Figures) -> Iterator[tuple[str, str]]:
    """Give each line's label and text."""
    if (section := report.step_parts) is None:
        return
    named = [_part(part) for part in section.parts[:_MAX_PARTS]]
    if more := section.parts[_MAX_PARTS:]:
        named.append(f"{len(more)} more parts {duration(sum(part.seconds for part in more))}")
    rest = f"the rest of the step {duration(section.rest_seconds)} ({section.rest_share:.0%})"
    yield "Step parts", ", ".join([*named, rest])
    if (made := section.generation) is not None:
        text = f"completions of {made.mean_length:,.0f} tokens, the longest {made.longest_length:,.0f}"
        if made.tokens_per_second is not None:
            text = f"{made.tokens_per_second:,.0f} tokens/s; {text}"
            text += f"; about {made.wait_for_longest_share:.0%} of its time waits for the longest"
        yield "Generation", text


def _part(part: PartFigures) -> str:
    members = ", ".join(f"{each.name} {duration(each.seconds)}" for each in part.members[:_MAX_MEMBERS])
    return f"{part.name} {duration(part.seconds)} ({part.share:.0%}{members and ': '}{members})"
