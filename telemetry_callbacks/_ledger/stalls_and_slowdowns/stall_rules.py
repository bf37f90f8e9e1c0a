"""Decides which part of a row is a stall, warm-up or lost, and so splits its time into categories."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..._core import categories, row_math
from ..._core.categories import STALL_EXCESS, STALL_RATIO
from ..._core.records import Phase, Steps
from .model import OTHER_PACE, LongRow

CategoryStretch = tuple[str, int, int]  # category, start, end


@dataclass(frozen=True)
class StepRules:
    """Judges each of an attempt's steps as ordinary, warm-up, stalled or lost, by what is known of it."""

    typical: int | None  # compute in one step
    warm_until: int  # rows that start below this step are warm-up
    kept_until: int | None  # rows that end above this step were thrown away
    open_is_kept: bool
    open_shape: tuple[int, int] = (1, 1)  # the stride and batches that the unfinished row is judged by
    long: Mapping[int, LongRow] = field(default_factory=dict)  # by step: the only rows that can be stalls
    batches: int = 1  # micro-batches in the typical step
    expected: Mapping[int, int] = field(
        default_factory=dict
    )  # by step: one step's compute, going by its size
    part_stalls: Mapping[int, int] = field(default_factory=dict)  # by step: the excess of a productive part

    def usual(self, step: int, stride: int, batches: int) -> int:
        """Give the compute that a row would have had if it were ordinary. There must be a typical step."""
        assert self.typical is not None
        if step in self.expected:
            return self.expected[step] * stride
        usual = self.typical * stride * batches // self.batches
        near = self.long[step].expected if step in self.long else 0
        return near if near and not usual / OTHER_PACE < near < usual * OTHER_PACE else usual

    def split(self, step: int, stride: int, batches: int, compute: int) -> tuple[str, int, str]:
        """Split a row's compute: give the category of its ordinary part, the excess, and the excess's
        category.
        """
        if stride:
            kept = self.kept_until is None or step + stride <= self.kept_until
            longest = self.long[step].slowest if step in self.long else 0
        else:
            kept, (stride, batches), longest = self.open_is_kept, self.open_shape, compute
        ordinary = categories.PRODUCTIVE if kept else categories.LOST_PROGRESS
        if self.typical is None:
            return ordinary, 0, categories.STALL
        usual = self.usual(step, stride, batches)
        if step < self.warm_until:
            return ordinary, max(0, compute - usual), categories.COMPILATION
        stalled = longest > STALL_RATIO * usual and longest - usual > STALL_EXCESS
        return ordinary, max(0, compute - usual) if stalled else 0, categories.STALL

    def totals(self, block: Steps) -> Counter[str]:
        totals = fixed_totals(block)
        if block.stride and self._is_plain(block):
            totals[self.split(block.step, block.stride, block.batches, 0)[0]] += sum(block.compute)
            return totals
        for compute, (ordinary, excess, category) in zip(block.compute, self._split_rows(block), strict=True):
            totals[ordinary] += compute - excess
            totals[category] += excess
        return totals

    def stretches(self, block: Steps, start: int) -> Iterator[list[CategoryStretch]]:
        """Each row laid out in time: phases where they were, and the columns in the gaps between them."""
        phases: dict[int, list[Phase]] = {}
        for phase in block.phases:
            phases.setdefault(phase.row, []).append(phase)
        columns = (row_math.filled(block, column) for column in (block.other, block.data, block.wait))
        splits = self._split_rows(block)
        for index, (compute, other, data, wait) in enumerate(zip(block.compute, *columns, strict=True)):
            ordinary, excess, category = next(splits)
            parts = [
                (categories.OTHER, other),
                (categories.DATA_LOADING, data),
                (ordinary, compute - excess),
                (category, excess),
                (categories.STRAGGLER_WAIT, wait),
            ]
            row = _lay_out(parts, phases.get(index, []), start)
            yield row
            start = row[-1][2] if row else start

    def _split_rows(self, block: Steps) -> Iterator[tuple[str, int, str]]:
        """Split each row. Its productive parts, such as a rollout, have been judged apart from the rest."""
        for index, (compute, parts) in enumerate(zip(block.compute, row_math.in_parts(block), strict=True)):
            step = block.step + index * block.stride
            ordinary, excess, category = self.split(step, block.stride, block.batches, compute - parts)
            yield ordinary, excess + min(parts, self.part_stalls.get(step, 0)), category

    def _is_plain(self, block: Steps) -> bool:
        """Whether all rows are alike: no warm-up, no stall, and all kept or all lost."""
        end, limit = row_math.end_step(block), self.kept_until
        if block.step < self.warm_until:
            return False
        for unusual in (self.long, self.part_stalls):
            if unusual and not unusual.keys().isdisjoint(range(block.step, end, block.stride)):
                return False
        return limit is None or end <= limit or block.step >= limit


def fixed_totals(block: Steps) -> Counter[str]:
    """Add up a block's time in the categories that need no judgement."""
    totals: Counter[str] = Counter()
    add_fixed_totals(totals, block)
    return totals


def add_fixed_totals(totals: Counter[str], block: Steps) -> None:
    totals[categories.DATA_LOADING] += sum(block.data)
    totals[categories.OTHER] += sum(block.other)
    if block.wait:
        totals[categories.STRAGGLER_WAIT] += sum(block.wait)
    for phase in block.phases:
        totals[phase.category] += phase.duration


def _lay_out(parts: list[tuple[str, int]], phases: list[Phase], start: int) -> list[CategoryStretch]:
    row: list[CategoryStretch] = []
    cursor = start
    waiting = sorted(phases, key=lambda phase: phase.offset, reverse=True)
    for category, remaining in parts:
        while remaining:
            room = start + waiting[-1].offset - cursor if waiting else remaining
            if room <= 0:
                phase = waiting.pop()
                name, duration = phase.category, phase.duration
            else:
                name, duration = category, min(room, remaining)
                remaining -= duration
            row.append((name, cursor, cursor + duration))
            cursor += duration
    for phase in reversed(waiting):
        row.append((phase.category, cursor, cursor + phase.duration))
        cursor += phase.duration
    return row
