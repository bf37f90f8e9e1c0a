"""Rewrites an attempt from Google's entries as the records that a one-rank journal would hold."""

from __future__ import annotations

import itertools
import operator
import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from .._core import categories as c
from .._core import records as r
from .google_attempts import CategorySpan, GoogleAttempt

_BLOCK_ROWS = 1000
_TYPICAL_OF = 200  # the last steps, from which a typical one is taken


def journal_records(name: str, attempt: GoogleAttempt, typical: int) -> tuple[list[r.JournalRecord], int]:
    """Give an attempt's journal records and its typical step.

    `typical` serves if no step of its own has ended.
    """
    origin, times, counts = attempt.origin, attempt.times, attempt.counts
    records: list[r.JournalRecord] = [
        r.Start(r.FORMAT_VERSION, name, f"google-{origin}", origin / 1e6, framework="google_goodput")
    ]
    spans = attempt.spans
    first_sign = min([attempt.last_sign, *times[:1], *(start for start, _, _ in spans[:1])])
    if first_sign > origin:
        spans = [(origin, first_sign, c.STARTUP), *spans]

    if times:
        # Row 0 is what came before the first step, and is then joined to it.
        rows = _RowCutter([origin, *times, attempt.last_sign], spans)
        strides = [*map(operator.sub, itertools.islice(counts, 1, None), counts), 1]
        ended = list(zip(rows.compute[1:-1][-_TYPICAL_OF:], strides[:-1][-_TYPICAL_OF:], strict=True))
        if ended:
            typical = statistics.median_low(compute // stride for compute, stride in ended)
            # A job that logs every tenth step has done about ten after its last entry too.
            strides[-1] = statistics.median_low(stride for _, stride in ended)
        if attempt.ending is None:
            rows.settle_last(typical * strides[-1], attempt.limit)
        rows.join_opening()
        records += [r.Begin(counts[0]), *rows.blocks(counts, strides)]
        last = r.Steps(at=rows.bounds[-1] - origin, step=counts[-1] + strides[-1], compute=[0], stride=0)
    else:
        rows = _RowCutter([origin, attempt.last_sign], spans)
        last = r.Steps(0, 0, [0], rows.data, rows.compute, phases=rows.phases, stride=0)
    records.append(r.Beat(last) if attempt.ending is None else r.End(attempt.ending, last))
    return records, typical


class _RowCutter:
    """Cuts the time between each pair of `bounds` into a row. What no span covers is compute."""

    def __init__(self, bounds: list[int], spans: Sequence[CategorySpan]) -> None:
        self.bounds = bounds
        self.compute = compute = list(map(operator.sub, itertools.islice(bounds, 1, None), bounds))
        self.data, self.other, self.wait = ([0] * len(compute) for _ in range(3))
        self.phases: list[r.Phase] = []
        columns = {c.DATA_LOADING: self.data, c.OTHER: self.other, c.STRAGGLER_WAIT: self.wait}
        for start, end, category in spans:
            row, column = bisect_right(bounds, start) - 1, columns.get(category)
            while start < end:
                micros = min(end, bounds[row + 1]) - start
                compute[row] -= micros
                if column is None:
                    self.phases.append(r.Phase(row, category, start - bounds[row], micros))
                else:
                    column[row] += micros
                row, start = row + 1, start + micros

    def settle_last(self, typical: int, limit: int) -> None:
        """Give the step that has no end a typical length, unless the next attempt began before that."""
        seen = self.compute[-1]
        added = max(0, min(typical - seen, limit - self.bounds[-1]))
        self.bounds[-1] += added
        self.compute[-1] = min(typical, seen + added)
        self.other[-1] += max(0, seen - typical)

    def join_opening(self) -> None:
        length = self.bounds.pop(1) - self.bounds[0]
        self.other[0] += self.compute.pop(0)
        for column in (self.data, self.other, self.wait):
            column[:2] = [column[0] + column[1]]
        for phase in self.phases:
            phase.offset += length if phase.row == 1 else 0
            phase.row = max(0, phase.row - 1)

    def blocks(self, counts: list[int], strides: list[int]) -> Iterator[r.Steps]:
        first = taken = 0
        for stride, alike in itertools.groupby(strides):
            stop = first + len(list(alike))
            while first < stop:
                last = min(stop, first + _BLOCK_ROWS)
                upto = bisect_right(self.phases, last - 1, lo=taken, key=operator.attrgetter("row"))
                parts = [column[first:last] for column in (self.data, self.other, self.wait)]
                data, other, wait = (part if any(part) else [] for part in parts)
                yield r.Steps(
                    at=self.bounds[first] - self.bounds[0],
                    step=counts[first],
                    compute=self.compute[first:last],
                    data=data,
                    other=other,
                    wait=wait,
                    phases=[
                        r.Phase(phase.row - first, phase.category, phase.offset, phase.duration)
                        for phase in self.phases[taken:upto]
                    ],
                    stride=stride,
                )
                first, taken = last, upto
