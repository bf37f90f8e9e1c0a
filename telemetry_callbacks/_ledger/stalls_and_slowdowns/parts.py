"""The productive parts of an attempt's steps, such as rollouts, which make steps uneven by design.

`StepModel` judges what is left of each step. Here each part is judged against its own earlier occurrences,
and its time is spread over the steps that it serves, so that rates cover whole cycles.
"""

from __future__ import annotations

from collections import Counter
from statistics import variance
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from ..._core import alert_names, metrics, parts, row_math
from ..._core.records import Event, Steps
from ..._core.text import fine_duration
from .part_history import PartHistory, PartSample, PartSlowdown

_MAX_PARTS = 128
_MAX_STALLS = 1024
_ROLLOUTS = ""  # the history of the rows with tallies. No part can have this name
_WAIT = "wait"  # among the tallies: the time in rollouts that their mean completion spent finished


class WholeCycles(NamedTuple):
    """The correction that turns the figures of some steps into those of whole cycles."""

    extra_time: int = 0  # to add to their time; negative if they hold more than their share of the parts
    samples: float | None = None  # one rank's share of the rollouts, where those are the job's samples
    tokens: float | None = None
    is_first: bool = False  # they lie in a first cycle, whose length is not known yet


class PartModel(Struct):
    """Follows all productive parts of an attempt's steps, and the tallies of its rollouts."""

    tallies: Counter[str] = field(default_factory=Counter)
    stalls: dict[int, int] = {}  # the excess by step
    last_window: WholeCycles = WholeCycles()
    _histories: dict[str, PartHistory] = {}
    _latest_tallies: dict[str, int] = {}
    _window_histories: dict[str, tuple[int, int]] = {}  # their rows and time as the window began
    _window_tallies: Counter[str] = field(default_factory=Counter)
    _announced: set[str] = set()

    def copy(self) -> PartModel:
        histories = {
            name: replace(history, points=list(history.points), recent=list(history.recent))
            for name, history in self._histories.items()
        }
        return replace(
            self,
            tallies=self.tallies.copy(),
            stalls=dict(self.stalls),
            _histories=histories,
            _announced=set(self._announced),
        )

    @property
    def histories(self) -> dict[str, PartHistory]:
        return {name: history for name, history in self._histories.items() if name != _ROLLOUTS}

    @property
    def time(self) -> int:
        return sum(history.time for name, history in self.histories.items() if not parts.is_member(name))

    @property
    def wait_for_longest(self) -> int:
        return self.tallies[_WAIT]

    @property
    def generation_time(self) -> int:
        """The time of the rollouts whose completions were counted."""
        return self._histories[_ROLLOUTS].time if _ROLLOUTS in self._histories else 0

    def add(self, block: Steps) -> list[Event]:
        """Take finished rows, and give an event for each slowdown of a part that they show."""
        events = []
        for row, size in enumerate(row_math.sizes(block)):
            step = block.step + row * block.stride
            times = {column.name: column.values[row] for column in block.parts if column.values[row]}
            tallies = {column.name: column.values[row] for column in block.tallies}
            if tallies.get(parts.COMPLETIONS):
                self._add_rollout(step, tallies, times.get(parts.ROLLOUT, 0))
            length = longest = float(size)
            if latest := Counter(self._latest_tallies):
                length = latest[parts.COMPLETION_TOKENS] / latest[parts.COMPLETIONS]
                longest = latest[parts.LONGEST_TOKENS] / latest[parts.COMPLETIONS]
            for name, time in times.items():
                if message := self._add_part(name, PartSample(step, 1, time, length, longest)):
                    at = block.at + row_math.length(block)
                    events.append(Event(at, step + block.stride, alert_names.SLOWDOWN, message))
        return events

    def slowdowns(self) -> dict[str, PartSlowdown]:
        return {name: found for name, history in self.histories.items() if (found := self._slowdown(history))}

    def variance(self) -> float:
        """Estimate the variance of the parts' whole time, from how their occurrences differ."""
        total = 0.0
        for name, history in self.histories.items():
            if not parts.is_member(name) and len(points := history.points) > 1:
                total += (
                    variance([point.time / point.rows for point in points]) * history.rows**2 / len(points)
                )
        return total

    def stall_in_open_row(self, row: Steps) -> int:
        wholes = [
            each for each in row.parts if not parts.is_member(each.name) and each.name in self.histories
        ]
        return sum(self._histories[each.name].stall_in_open_row(each.values[0]) for each in wholes)

    def whole_cycles(self, steps: int, end_step: int) -> WholeCycles:
        """Give the correction for all `steps` so far."""
        return self._whole_cycles(steps, end_step, {}, self.tallies)

    def close_window(self, steps: int, end_step: int, replicas: float) -> dict[str, float]:
        """Set `last_window`, and give the window's metrics. `replicas` is the data-parallel size."""
        tallies, before = self.tallies - self._window_tallies, self._window_histories
        self.last_window = self._whole_cycles(steps, end_step, before, tallies)
        self._window_histories = {name: (each.rows, each.time) for name, each in self._histories.items()}
        self._window_tallies = self.tallies.copy()
        if not (completions := tallies[parts.COMPLETIONS]):
            return {}
        values = {
            metrics.COMPLETION_LENGTH: tallies[parts.COMPLETION_TOKENS] / completions,
            metrics.LONGEST_COMPLETION: tallies[parts.LONGEST_TOKENS] / completions,
        }
        if time := self.generation_time - before.get(_ROLLOUTS, (0, 0))[1]:
            values[metrics.GENERATION_RATE] = tallies[parts.COMPLETION_TOKENS] * replicas * 1e6 / time
            values[metrics.WAIT_FOR_LONGEST] = tallies[_WAIT] / time
        return values

    def _add_rollout(self, step: int, tallies: dict[str, int], time: int) -> None:
        tokens, longest = tallies.get(parts.COMPLETION_TOKENS, 0), tallies.get(parts.LONGEST_TOKENS, 0)
        self._latest_tallies = tallies
        self.tallies.update(
            tallies | {_WAIT: round(time * (1 - tokens / longest)) if longest > tokens else 0}
        )
        self._histories.setdefault(_ROLLOUTS, PartHistory()).add(PartSample(step, 1, time, 0.0, 0.0))

    def _add_part(self, name: str, row: PartSample) -> str | None:
        """Add one occurrence of a part, and give the announcement of its slowdown, once."""
        if name not in self._histories and len(self._histories) >= _MAX_PARTS:
            return None
        history = self._histories.setdefault(name, PartHistory())
        has_new_point = history.add(row)
        if parts.is_member(name):
            return None
        if (stall := history.take_stall()) and len(self.stalls) < _MAX_STALLS:
            self.stalls[stall[0]] = self.stalls.get(stall[0], 0) + stall[1]
        if not has_new_point or name in self._announced or not (found := self._slowdown(history)):
            return None
        # Longer completions slow every part, and are announced for the first.
        topic = _ROLLOUTS if found.goes_with_length else name
        if topic in self._announced:
            return None
        self._announced.add(topic)
        reason = ", as the completions grew longer" if found.goes_with_length else ""
        return (
            f"Slowdown: since step {found.start:,}, `{name}` takes {fine_duration(found.slow / 1e6)} "
            f"in place of {fine_duration(found.usual / 1e6)}{reason}."
        )

    def _slowdown(self, history: PartHistory) -> PartSlowdown | None:
        """Give a part's slowdown, unless larger batches explain it. Longer completions are worth telling."""
        found = history.slowdown()
        return None if found and found.goes_with_length and not self._latest_tallies else found

    def _whole_cycles(
        self, steps: int, end_step: int, before: dict[str, tuple[int, int]], tallies: Counter[str]
    ) -> WholeCycles:
        """Give the correction to whole cycles for some steps.

        `before` has each history's rows and time before those steps, and `tallies` are theirs.
        """
        extra, samples, tokens, is_first = 0.0, None, None, False
        for name, history in self._histories.items():
            if parts.is_member(name):
                continue
            old_rows, old_time = before.get(name, (0, 0))
            rows, time = history.rows - old_rows, history.time - old_time
            due = steps / history.period(end_step)
            if history.rows == 1 and not rows and parts.ROLLOUT in self._histories:
                due = steps / max(1, end_step - history.recent[0].step)  # the first cycle is this long so far
            is_first |= history.rows == 1 and bool(rows or due)
            if not due or abs(due - rows) >= 1:
                due = rows  # it keeps no rhythm
            if name != _ROLLOUTS:
                extra += due * (time / rows if rows else history.recent[-1].time) - time
            elif self._latest_tallies.get(parts.PROMPT_TOKENS):
                source, scale = (tallies, due / rows) if rows else (Counter(self._latest_tallies), due)
                samples = source[parts.COMPLETIONS] * scale
                tokens = (source[parts.PROMPT_TOKENS] + source[parts.COMPLETION_TOKENS]) * scale
        return WholeCycles(round(extra), samples, tokens, is_first)
