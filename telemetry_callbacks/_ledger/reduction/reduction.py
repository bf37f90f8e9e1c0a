"""Reduces the ranks' shares of one window to means, extremes and per-rank sums. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from msgspec import Struct, field
from msgspec.structs import replace

from ..._core import row_math
from ..._core.records import Note, RankSums, Reduced, Spread, Steps, TimerRange, Window
from .columns import Columns
from .lags import Lags
from .shares import Share
from .waits import mean_rows

_LISTED_MISSING = 16
_STEP_BARRIERS = "train/step/barrier_wait"
NO_SIGNAL = (
    "No wait in a collective could be timed inside the steps, so a rank that is slow in compute may go "
    "unnamed, with the wait for it inside `productive`. Slow input is still named. To name it, put "
    "timers(name, barrier=True) around the work that precedes the collective."
)


class Reducer(Struct):
    """Reduces the ranks' shares of one attempt, window by window and in order."""

    _world_size: int
    _padding: dict[int, int] = {}
    _sums: RankSums = field(default_factory=lambda: RankSums(0, 0, timers={}))
    _sums_at: int = 0
    _has_compared: bool = False

    def reduce(self, shares: Mapping[int, Share]) -> list[Reduced | RankSums | Note]:
        """Reduce one window's shares to the job's records. `shares` goes by rank and includes rank zero's."""
        return self.reduce_each(shares[0], sorted((r, share) for r, share in shares.items() if r))

    def reduce_each(self, own: Share, theirs: Iterable[tuple[int, Share]]) -> list[Reduced | RankSums | Note]:
        """Reduce rank zero's share and the other ranks' to the job's records.

        `theirs` comes in order of rank, and is read once, keeping no share.
        """
        rows = Columns(row_math.join(own.blocks)) if own.blocks else None
        windows = None if own.window is None else _RankWindows(own.window)
        last = None if own.open is None else Columns(own.open)
        present, ends = set(), []
        amounts: dict[str, list[float]] = {name: [] for name in own.amounts}
        for rank, share in chain([(0, own)], theirs):
            present.add(rank)
            for name in amounts.keys() & share.amounts.keys():
                amounts[name].append(share.amounts[name])
            if rows is not None and share.blocks and share.blocks[0].step == rows.own.step:
                rows.add(rank, row_math.join(share.blocks))
            if windows is not None and share.window is not None:
                windows.add(rank, share.window)
            if last is not None and share.open is not None and share.open.step == last.own.step:
                last.add(rank, share.open)
                ends.append(share.open.at + row_math.length(share.open))
        absent = (rank for rank in range(self._world_size) if rank not in present)
        reduced = Reduced(len(present), missing=list(islice(absent, _LISTED_MISSING)))
        reduced.amounts = {
            name: _mean(each) for name, each in amounts.items() if len(each) == self._world_size
        }
        notes = [] if rows is None else self._reduce_rows(own, rows, reduced)
        if windows is not None:
            reduced.window, reduced.timers = windows.mean(), self._reduce_timers(windows.timers)
            self._sums.step, self._sums.at = reduced.window.step, reduced.window.at
        if last is not None:
            reduced.open = self._reduce_open(last, ends, reduced)
        return [reduced, *notes, *(self.take_sums() if self._sums_are_due(own.window) else [])]

    def take_sums(self) -> list[RankSums]:
        sums, self._sums = self._sums, RankSums(self._sums.step, self._sums.at, timers={})
        if not (sums.rows or sums.timers):
            return []
        self._sums_at = sums.at
        return [sums]

    def _sums_are_due(self, window: Window | None) -> bool:
        return window is None or window.at - self._sums_at >= sums_pause(window.at, self._world_size)

    def _reduce_rows(self, own: Share, rows: Columns, reduced: Reduced) -> list[Note]:
        padding = self._align(rows, reduced)
        compared = len(rows.ranks) > 1 and rows.common > (padding is not None)
        lags = Lags(self._sums, rows.ranks, self._world_size) if compared else None
        mean = mean_rows(rows, padding, lags)
        # Past the rows of a rank that died, rank zero's stand for all.
        rest = [row_math.cut(rows.own, rows.common)] if rows.common < len(rows.own.compute) else []
        whole, first = row_math.join([mean.block, *rest]), 0
        steps: list[int] = []
        for block in own.blocks:
            part = row_math.cut(whole, first, first + len(block.compute), at=block.at)
            reduced.rows.append(
                replace(part, step=block.step, stride=block.stride, batches=block.batches, sync=[])
            )
            steps += range(block.step, row_math.end_step(block), block.stride)
            first += len(block.compute)
        reduced.slowest = [(steps[row], longest) for row, longest in mean.slowest]
        self._sums.step = row_math.end_step(own.blocks[-1])
        self._sums.at = own.blocks[-1].at + row_math.length(own.blocks[-1])
        if lags is None:
            return []
        lags.close()
        first_time, self._has_compared = not self._has_compared, True
        at_barriers = own.window.timers.get(_STEP_BARRIERS, 0) if own.window else 0
        return [Note(NO_SIGNAL)] if first_time and sum(rows.own.sync) <= at_barriers else []

    def _align(self, rows: Columns, reduced: Reduced) -> list[int] | None:
        """Give each rank's padding before its first row, or None for later rows.

        The ranks end their first step together, whatever their clocks say; a late starter is padded.
        """
        if not rows.first_lengths:
            return None
        longest = max(rows.first_lengths)
        padding = [longest - length for length in rows.first_lengths]
        self._padding = dict(zip(rows.ranks, padding, strict=True))
        reduced.lead = padding[0]
        return padding

    def _reduce_timers(self, by_name: Mapping[str, Mapping[int, int]]) -> dict[str, TimerRange]:
        for name, times in by_name.items():
            totals = self._sums.timers.setdefault(name, [None] * self._world_size)
            for rank, time in times.items():
                totals[rank] = (totals[rank] or 0) + time
        return {name: timer_range(times) for name, times in by_name.items()}

    def _reduce_open(self, last: Columns, ends: list[int], reduced: Reduced) -> Steps:
        padding = self._align(last, reduced)
        mean = mean_rows(last, padding).block
        # A rank that ended early is idle until the last one ends.
        if padding is None and all(rank in self._padding for rank in last.ranks):
            ends = [self._padding[rank] + end for rank, end in zip(last.ranks, ends, strict=True)]
            mean.other = [sum(mean.other) + max(ends) - round(sum(ends) / len(ends))]
        return mean


def sums_pause(at: int, world_size: int) -> int:
    """Give the microseconds between two records of per-rank sums.

    Per-rank sums are as long as the world is large, so they are written ever more rarely.
    """
    longest = min(max(60, world_size), 600) * 1_000_000
    return max(min(at // 100, longest), (world_size - 16) * 50_000)


def timer_range(by_rank: Mapping[int, int]) -> TimerRange:
    least, most = min(by_rank, key=by_rank.__getitem__), max(by_rank, key=by_rank.__getitem__)
    return TimerRange(by_rank[least], by_rank[most], least, most, len(by_rank))


class _RankWindows:
    """The ranks' figures for one window, in flat lists."""

    def __init__(self, own: Window) -> None:
        self.timers: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._own = own
        self._times: list[int] = []
        self._amounts: list[float | None] = []
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._inputs: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, rank: int, window: Window) -> None:
        for name, time in window.timers.items():
            self.timers[name][rank] = time
        if window.steps == self._own.steps:
            self._times.append(window.time)
            self._amounts += (window.samples, window.tokens, window.flops, window.positions)
            for name, value in window.values.items():
                self._values[name].append(value)
            for name, spread in window.inputs.items():
                self._inputs[name] += spread

    def mean(self) -> Window:
        return replace(
            self._own,
            time=round(sum(self._times) / len(self._times)),
            samples=_mean_amount(self._amounts[0::4]),
            tokens=_mean_amount(self._amounts[1::4]),
            flops=_mean_amount(self._amounts[2::4]),
            positions=_mean_amount(self._amounts[3::4]),
            values={name: _mean(numbers) for name, numbers in self._values.items()},
            timers={},
            inputs={name: _mean_spread(spreads) for name, spreads in self._inputs.items()},
        )


def _mean(numbers: Sequence[float]) -> float:
    # A value that all ranks share, such as the learning rate, keeps its every digit.
    return numbers[0] if numbers.count(numbers[0]) == len(numbers) else sum(numbers) / len(numbers)


def _mean_amount(amounts: Sequence[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return _mean(known) if len(known) == len(amounts) else None


def _mean_spread(flat: Sequence[int]) -> Spread:
    counts, totals, shortest, longest = (flat[field::4] for field in range(4))
    return Spread(max(1, round(_mean(counts))), round(_mean(totals)), min(shortest), max(longest))
