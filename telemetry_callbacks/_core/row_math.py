"""Arithmetic on blocks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add

from msgspec.structs import replace

from .parts import is_member
from .records import Column, Phase, Steps

_COLUMNS = ("compute", "data", "other", "wait", "sync")
_NAMED_COLUMNS = ("parts", "tallies")


def filled(block: Steps, column: list[int]) -> list[int]:
    return column or [0] * len(block.compute)


def end_step(block: Steps) -> int:
    return block.step + block.stride * len(block.compute)


def length(block: Steps) -> int:
    total = sum(block.compute) + sum(block.data) + sum(block.other) + sum(block.wait)
    return total + sum(phase.duration for phase in block.phases) if block.phases else total


def step_times(block: Steps) -> list[int]:
    """Give each row's step time: the step, its waits and `other`, without its phases."""
    times = block.compute
    for column in (block.data, block.other, block.wait):
        if column:
            times = list(map(add, times, column))
    return times


def in_parts(block: Steps) -> list[int]:
    """Give how much of each row's compute lies in productive parts, such as a rollout."""
    wholes = [column.values for column in block.parts if not is_member(column.name)]
    if not wholes:
        return [0] * len(block.compute)
    return list(map(min, block.compute, map(sum, zip(*wholes, strict=True))))


def sizes(block: Steps) -> list[int]:
    """Give each row's size, or 0 where it is unknown."""
    return block.sizes * len(block.compute) if len(block.sizes) == 1 else filled(block, block.sizes)


def packed(sizes: list[int]) -> list[int]:
    """Give rows' sizes in the short form that a block holds: one value if all are equal."""
    if len(set(sizes)) > 1:
        return sizes
    return sizes[:1] if any(sizes) else []


def row_lengths(block: Steps) -> list[int]:
    lengths = list(step_times(block))
    for phase in block.phases:
        lengths[phase.row] += phase.duration
    return lengths


def cut(block: Steps, first: int, last: int | None = None, *, at: int | None = None) -> Steps:
    """The rows from `first` up to `last`. Giving their start, `at`, spares a sum over the whole block."""
    last = len(block.compute) if last is None else last
    if at is None:
        at = block.at + sum(row_lengths(block)[:first]) if first else block.at
    if first == 0 and last >= len(block.compute) and at == block.at:
        return block
    return replace(
        block,
        at=at,
        step=block.step + first * block.stride,
        phases=[replace(phase, row=phase.row - first) for phase in block.phases if first <= phase.row < last],
        sizes=block.sizes if len(block.sizes) < 2 else packed(block.sizes[first:last]),
        parts=block.parts and _cut_named(block.parts, first, last),
        tallies=block.tallies and _cut_named(block.tallies, first, last),
        **{name: getattr(block, name)[first:last] for name in _COLUMNS},
    )


def _cut_named(columns: list[Column], first: int, last: int) -> list[Column]:
    return [Column(column.name, values) for column in columns if any(values := column.values[first:last])]


def _join_named(blocks: Sequence[Steps], kind: str) -> list[Column]:
    by_name = [{column.name: column.values for column in getattr(block, kind)} for block in blocks]
    pairs = list(zip(blocks, by_name, strict=True))
    return [
        Column(name, [value for block, own in pairs for value in filled(block, own.get(name, []))])
        for name in dict.fromkeys(name for own in by_name for name in own)
    ]


def join(blocks: Sequence[Steps]) -> Steps:
    """Join consecutive blocks into one, with the stride and batches of the first."""
    if len(blocks) == 1:
        return blocks[0]
    columns = {
        name: [value for block in blocks for value in filled(block, getattr(block, name))]
        for name in _COLUMNS
        if any(getattr(block, name) for block in blocks)
    }
    if any(block.sizes for block in blocks):
        columns["sizes"] = packed([size for block in blocks for size in sizes(block)])
    phases: list[Phase] = []
    rows = 0
    for block in blocks:
        phases += [replace(phase, row=phase.row + rows) for phase in block.phases]
        rows += len(block.compute)
    named = {
        kind: _join_named(blocks, kind) for kind in _NAMED_COLUMNS if any(getattr(b, kind) for b in blocks)
    }
    return replace(blocks[0], phases=phases, **columns, **named)


def is_sound(block: Steps) -> bool:
    """Whether a block that was read from outside can be trusted to add up."""
    rows = len(block.compute)
    if not rows or block.at < 0 or not 0 <= block.stride < 2**31 or abs(block.step) >= 2**53:
        return False
    if not 0 < block.batches < 2**31:
        return False
    for column in (block.compute, block.data, block.other, block.wait, block.sync):
        if column and (len(column) != rows or min(column) < 0):
            return False
    for named in (*block.parts, *block.tallies):
        if len(named.values) != rows or min(named.values) < 0 or max(named.values) >= 2**53:
            return False
    if block.sizes and (
        len(block.sizes) not in (1, rows) or min(block.sizes) < 0 or max(block.sizes) >= 2**53
    ):
        return False
    if block.phases and not all(0 <= p.row < rows and p.duration >= 0 <= p.offset for p in block.phases):
        return False
    return block.at + length(block) < 2**53


def times_whole_rows(framework: str) -> bool:
    """Whether a row of several steps is timed as one. Lightning counts each optimizer's step in a batch."""
    return framework == "lightning"
