"""Follows the pace of an attempt's steps.

It cuts the attempt into segments that each keep one pace. A segment that is slower than before is a slowdown.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from msgspec import Struct

from .change_points import best_run, best_shift, best_tail, centre, noise
from .chunks import Chunk, excess_over, level_of, merged, thinned, times_per_size, weight_for
from .recent_rows import CHUNK_ROWS, Level, RecentRows
from .rise import Rise, find_rise

# A slowdown is 5% for 100 steps or 50% for 20, and costs a second. Each is an estimate, and has some slack.
_SHIFT, _REPORTED_STEPS = math.log(1.045), 95
_SHIFT_STEPS = 80  # by then it is announced, so that the news is out within two windows of 50
_JUMP, _JUMP_STEPS = math.log(1.47), 20
_LEAST_COST = 1_000_000
_STILL_SLOW = math.log(1.04)
_RECOVERED = math.log(1.03)

_SHIFT_ERRORS, _JUMP_ERRORS = 6.0, 5.5
_ABRUPTNESS = 3.0
_CONTEXTS = (30, 120)  # in chunks: the short one is not misled by drift, nor the long one by noise
_REFRESH_CHUNKS = 20
_MAX_SLOWDOWNS = 64
# A slowdown among such steps takes hundreds to cost a second, so it is looked for less often.
_TINY_STEP, _TINY_PAUSE_CHUNKS = math.log(2_000), 12

_MAX_EARLIER = 128
_MOSTLY = 0.7  # the share of a change in time that a change in the steps' size must explain


class Slowdown(NamedTuple):
    """A run of steps that were slower than usual, with the usual and the slow step time."""

    start: int  # steps finished before it
    end: int
    usual: int  # what one of its steps would have taken before
    slow: int
    in_compute: int  # the part of `excess` that lies in the steps themselves

    @property
    def excess(self) -> int:
        return (self.slow - self.usual) * (self.end - self.start)


class Levels(Struct):
    """Cuts an attempt into segments of one pace, and finds its slowdowns and any steady rise."""

    start: int = 0  # of the present segment
    level: Level | None = None  # of its latest chunks
    _chunks: list[Chunk] = []
    _earlier: list[Chunk] = []  # all before those, merged ever more coarsely
    _noise: float = 0.0  # of one chunk
    _drift: float = 0.0  # a running mean of how far the latest chunks lie from `level`
    _looks_for_jump: int = 0  # for this many more chunks
    _looks_for_shift: int = 0  # after this many more chunks; 0 is only once they drift
    _usual: Level | None = None  # what the present segment is slower than
    _is_announced: bool = False
    has_changed: bool = False
    _longest: tuple[int, Level] | None = None  # the steps and level of the longest segment that was not slow
    _ended: list[Slowdown] = []

    def add(self, chunk: Chunk, rows: RecentRows) -> Slowdown | None:
        """Take the next chunk, and give a slowdown if one has just become known."""
        chunks = self._chunks
        chunks.append(chunk)
        if self.level is None:
            self.start, self.level = chunk.step, chunk.level
            return None
        excess = excess_over(chunk.level, self.level, rows)
        self._drift += (excess - self._drift) / 8
        changed = False
        is_tiny = max(chunk.level.time, self.level.time) < _TINY_STEP
        if abs(excess) > _JUMP / 2 + 2 * self._noise and not is_tiny:
            self._looks_for_jump = 3
        if self._looks_for_jump:
            self._looks_for_jump -= 1
            ended = self._ended[-1:]
            changed = self._find_jump(self.level, rows)
            if not changed and ended != self._ended[-1:]:
                return self._ended[-1]
        is_young, is_due = len(chunks) < _REFRESH_CHUNKS, not len(chunks) % _REFRESH_CHUNKS
        if self._looks_for_shift > 1:
            self._looks_for_shift -= 1
        elif not changed and (
            self._looks_for_shift
            or is_young
            or abs(self._drift) > 0.5 * _SHIFT + 0.5 * self._noise
            or (self._noise > _SHIFT / 2 and not len(chunks) % (2 * _REFRESH_CHUNKS))
        ):
            changed = self._find_shift(rows)
            if is_tiny and not is_young:
                self._looks_for_shift = max(self._looks_for_shift, _TINY_PAUSE_CHUNKS)
        if is_due and not changed and self._usual is not None:
            latest = level_of(chunks[-_REFRESH_CHUNKS:], rows)
            if excess_over(latest, self._usual, rows) < _RECOVERED / 2:
                self._change(chunks[-_REFRESH_CHUNKS].step, latest, rows, is_slowdown=False)
        if changed or is_young or is_due:
            self._refresh(rows)
        if self._usual is None or self._is_announced:
            return None
        excess = excess_over(self.level, self._usual, rows)
        cost = (rows.step - self.start) * math.exp(self.level.time) * -math.expm1(-excess)
        if cost < 0.9 * _LEAST_COST or excess < _STILL_SLOW:
            return None
        slowdown = self._slowdown(self._chunks, rows.step, rows, early=True)
        self._is_announced = slowdown is not None
        return slowdown

    def slowdowns(self, rows: RecentRows) -> list[Slowdown]:
        """List the slowdowns so far, in order. They do not overlap."""
        present = self._slowdown(self._chunks, rows.end_step, rows)
        return [*self._ended, present] if present else list(self._ended)

    def rise(self, rows: RecentRows) -> Rise | None:
        """Find a steady rise that the slowdowns do not explain."""
        edges = [step for each in self.slowdowns(rows) for step in (each.start, each.end) if step < rows.step]
        return find_rise([*self._earlier, *self._chunks], edges, rows)

    @property
    def is_opening(self) -> bool:
        """Whether it is too early to judge rows. One or two chunks could be all warm-up or all stalls."""
        return len(self._chunks) < 3 and not self.has_changed

    def _refresh(self, rows: RecentRows) -> None:
        chunks = self._chunks
        if len(chunks) >= _CONTEXTS[-1] + _REFRESH_CHUNKS:
            self._retire(chunks[:_REFRESH_CHUNKS])
            del chunks[:_REFRESH_CHUNKS]
        latest = chunks[-2 * _REFRESH_CHUNKS :]
        self.level = level_of(latest, rows)
        self._noise = rows.row_noise / math.sqrt(CHUNK_ROWS)
        if len(latest) >= _REFRESH_CHUNKS // 2:
            self._noise = max(self._noise, noise(times_per_size(latest, rows)))

    def _retire(self, chunks: list[Chunk]) -> None:
        """Add to the earlier chunks. None is merged across the present segment's start."""
        earlier = self._earlier = self._earlier + chunks
        if len(earlier) > _MAX_EARLIER:
            weight = weight_for(earlier, _MAX_EARLIER // 2)
            split = sum(chunk.step < self.start for chunk in earlier)
            self._earlier = thinned(earlier[:split], weight) + thinned(earlier[split:], weight)

    def _find_jump(self, level: Level, rows: RecentRows) -> bool:
        """Look for a large change, row by row so that 20 steps are enough. True if a segment began."""
        steps, excesses = rows.above(level, 6 * CHUNK_ROWS, self.start)
        peak = max((excess_over(chunk.level, level, rows) for chunk in self._chunks[-3:]), key=abs)
        first, last = best_run([1 if (excess - peak / 2) * peak > 0 else -1 for excess in excesses])
        if last - first < CHUNK_ROWS or [*steps, rows.step][last] - steps[first] < _JUMP_STEPS:
            return False
        before = [chunk for chunk in self._chunks if chunk.step < steps[first]]
        size = centre(excesses[first:last])
        error = self._noise * math.sqrt(CHUNK_ROWS / (last - first) + 1 / max(1, len(before)))
        least = 0.7 * _JUMP if size < 0 and self._usual is not None else _JUMP
        if not before or abs(size) < max(least, _JUMP_ERRORS * error):
            return False
        usual = level_of(before[-_CONTEXTS[0] :], rows)
        if size < 0 or last == len(steps) or self._usual is not None:
            return self._change(steps[first], usual, rows)
        # It is over already, and too short to have chunks of its own.
        start, end = steps[first], steps[last]
        level = rows.level_of(start, end)
        is_new = not self._ended or start >= self._ended[-1].end
        if (
            is_new
            and rows.time_scaling.most_explained(level.size - usual.size) < (level.time - usual.time) / 2
        ):
            self._keep(_compared(start, end, level, usual, rows, _REPORTED_STEPS))
        return False

    def _keep(self, slowdown: Slowdown | None) -> None:
        if slowdown is not None:
            if len(self._ended) >= _MAX_SLOWDOWNS:
                self._ended.remove(min(self._ended, key=lambda each: each.excess))
            self._ended.append(slowdown)

    def _find_shift(self, rows: RecentRows) -> bool:
        """Look for a small change that has lasted. True if a segment began."""
        self._looks_for_shift = 0
        if len(self._chunks) < 5 or rows.step - self.start < _SHIFT_STEPS:
            return False
        waits = []
        for context in _CONTEXTS[: 1 + (len(self._chunks) > _CONTEXTS[0])]:
            chunks = self._chunks[-context:]
            values = times_per_size(chunks, rows)
            shift = best_shift(values, self._noise)
            least = _RECOVERED if shift.size < 0 and self._usual is not None else _SHIFT
            if abs(shift.size) < 0.8 * least or shift.place < 2:
                continue
            after, steps = len(chunks) - shift.place, rows.step - chunks[shift.place].step
            if steps < _SHIFT_STEPS or after < 3:
                waits.append(max(1, math.ceil(after * (_SHIFT_STEPS / steps - 1))))
            elif (
                abs(shift.size) >= least and shift.errors >= _SHIFT_ERRORS and shift.abruptness >= _ABRUPTNESS
            ):
                before = level_of(chunks[: shift.place], rows)
                return self._change(
                    self._first_step(chunks[shift.place], before, shift.size, rows), before, rows
                )
        self._looks_for_shift = min(waits, default=0)
        if not waits and abs(self._drift) > _SHIFT / 2 + self._noise / 4:
            self._looks_for_shift = 3
        return False

    def _first_step(self, chunk: Chunk, before: Level, size: float, rows: RecentRows) -> int:
        """Find the step at which a shift began near `chunk`, as exactly as the rows at hand allow."""
        steps, excesses = rows.above(before, 2**30, self.start + 1)
        index = next((index for index, step in enumerate(steps) if step >= chunk.step), 0)
        if index < CHUNK_ROWS:
            return chunk.step
        limit = max(abs(size), 2 * rows.row_noise)
        near = range(index - CHUNK_ROWS, min(len(steps), index + CHUNK_ROWS + 1))
        scores = [math.copysign(1, size) * max(-limit, min(limit, excesses[row] - size / 2)) for row in near]
        return steps[min(near[0] + best_tail(scores), near[-1])]

    def _change(self, step: int, before: Level, rows: RecentRows, *, is_slowdown: bool = True) -> bool:
        """Begin a segment at `step`. The chunk that it falls inside belongs to neither."""
        ends = [*(chunk.step for chunk in self._chunks[1:]), rows.step]
        earlier = [chunk for chunk, end in zip(self._chunks, ends, strict=True) if end <= step]
        later = [chunk for chunk in self._chunks if chunk.step >= step] or self._chunks[-1:]
        self._keep(self._slowdown(earlier, step, rows))
        level, usual = level_of(later, rows), self._usual
        shift = excess_over(level, before, rows)
        if not is_slowdown or _goes_with_size(earlier, later, rows):
            usual = self._longest = None
        elif usual is None:
            if self._longest is None or step - self.start >= self._longest[0]:
                self._longest = (step - self.start, before)
            # Coming back from a short quick spell is no slowdown.
            usual = self._longest[1] if excess_over(self._longest[1], before, rows) > 0 else before
            usual = usual if shift > 0 else None
        self._usual = usual if usual and excess_over(level, usual, rows) >= _STILL_SLOW else None
        self._is_announced = self._is_announced and shift < 0
        before_later = self._chunks[: -len(later)]
        self.start, self.level, self._chunks, self._drift = step, level, later, 0.0
        self._retire(before_later)
        self._looks_for_shift, self.has_changed = 0, True
        return True

    def _slowdown(
        self, chunks: list[Chunk], end: int, rows: RecentRows, *, early: bool = False
    ) -> Slowdown | None:
        """Give the present segment up to `end` as a slowdown, if it is one."""
        if (usual := self._usual) is None or not chunks:
            return None
        half = (
            excess_over(level_of(chunks[: max(_REFRESH_CHUNKS // 4, len(chunks) // 2)], rows), usual, rows)
            / 2
        )
        # It may have ended too lately for that to be a segment yet.
        kept = best_tail([half - excess_over(chunk.level, usual, rows) for chunk in chunks])
        if kept < len(chunks) and half > self._noise / math.sqrt(len(chunks) - kept) * 1.5:
            chunks, end = chunks[:kept], chunks[kept].step
        if not chunks:
            return None
        retired = [chunk for chunk in self._earlier if chunk.step >= self.start]
        level = merged([*retired, Chunk(chunks[0].step, level_of(chunks, rows), len(chunks))]).level
        start = max(self.start, self._ended[-1].end) if self._ended else self.start
        return _compared(start, end, level, usual, rows, _SHIFT_STEPS if early else _REPORTED_STEPS)


def _compared(
    start: int, end: int, level: Level, usual: Level, rows: RecentRows, lasting: int
) -> Slowdown | None:
    """Give those steps as a slowdown, if they are slow and many enough: `lasting`, for a slight one."""
    excess, steps, slow = excess_over(level, usual, rows), end - start, math.exp(level.time)
    slowdown = Slowdown(start, end, round(slow * math.exp(-excess)), round(slow), 0)
    is_one = (steps >= lasting and excess >= _STILL_SLOW) or (steps >= _JUMP_STEPS and excess >= 0.9 * _JUMP)
    if not is_one or slowdown.excess < _LEAST_COST:
        return None
    heavier = level.compute - usual.compute - rows.compute_scaling.exponent * (level.size - usual.size)
    in_compute = round(steps * math.exp(level.compute) * -math.expm1(-heavier))
    return slowdown._replace(in_compute=max(0, min(slowdown.excess, in_compute)))


def _goes_with_size(earlier: list[Chunk], later: list[Chunk], rows: RecentRows) -> bool:
    """Whether the steps' size changed about as much as their time did, between two runs of chunks."""
    if not earlier:
        return False
    before, after = level_of(earlier[-3:], rows), level_of(later[:3], rows)
    sizes = [chunk.level.size for chunk in earlier[-_REFRESH_CHUNKS:] + later]
    chance = 2.5 * noise(list(map(float.__sub__, sizes[1:], sizes))) / math.sqrt(2)
    return abs(after.size - before.size) - chance > _MOSTLY * abs(excess_over(after, before, rows))
