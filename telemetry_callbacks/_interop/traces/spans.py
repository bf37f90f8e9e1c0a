"""Stretches of time, kept in columns because a trace has millions of them."""

from __future__ import annotations

import itertools
import math
import operator
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

_Label = TypeVar("_Label")
TraceWindow = tuple[float, float]
Cover = tuple[Sequence[float], list[_Label | None]]


class Spans(Generic[_Label]):
    """Labelled spans. The methods that look one up need them in order and not overlapping."""

    def __init__(self, spans: Iterable[tuple[float, float, _Label]] = ()) -> None:
        self.starts, self.ends = array("d"), array("d")
        self.labels: list[_Label] = []
        add_start, add_end, add_label = self.starts.append, self.ends.append, self.labels.append
        for start, end, label in spans:
            add_start(start)
            add_end(end)
            add_label(label)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[float, float, _Label]]:
        return zip(self.starts, self.ends, self.labels, strict=True)

    def add(self, start: float, end: float, label: _Label) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.labels.append(label)

    def extend(self, other: Spans[_Label]) -> None:
        self.starts.extend(other.starts)
        self.ends.extend(other.ends)
        self.labels.extend(other.labels)

    def order(self) -> list[int]:
        """Give the spans' indexes in order of start.

        Of two that start together, the longer comes first, as it holds the other.
        """
        order = sorted(range(len(self)), key=self.starts.__getitem__)
        starts = array("d", map(self.starts.__getitem__, order))
        if any(map(operator.eq, starts, starts[1:])):
            order.sort(key=self.ends.__getitem__, reverse=True)
            order.sort(key=self.starts.__getitem__)
        return order

    def picked(self, indexes: Sequence[int]) -> Spans[_Label]:
        spans: Spans[_Label] = Spans()
        spans.starts.extend(map(self.starts.__getitem__, indexes))
        spans.ends.extend(map(self.ends.__getitem__, indexes))
        spans.labels.extend(map(self.labels.__getitem__, indexes))
        return spans

    def in_order(self) -> Spans[_Label]:
        return self.picked(self.order())

    def index_at(self, time: float) -> int | None:
        index = bisect_right(self.starts, time) - 1
        return index if index >= 0 and time <= self.ends[index] else None

    def cover(self) -> Cover[_Label]:
        """All of time, in pieces: the end of each, and its label, which is None between two spans."""
        edges = array("d", [math.inf]) * (2 * len(self) + 1)
        edges[:-1:2], edges[1::2] = self.starts, self.ends
        labels: list[_Label | None] = [None] * len(edges)
        labels[1::2] = self.labels
        return edges, labels

    def where(self, is_wanted: Iterable[object]) -> Iterator[tuple[float, float, _Label]]:
        return itertools.compress(self, is_wanted)

    def time_within(self, windows: Iterable[TraceWindow]) -> float:
        total = 0.0
        for start, end in windows:
            first, last = bisect_right(self.ends, start), bisect_left(self.starts, end)
            if first < last:
                total += sum(map(operator.sub, self.ends[first:last], self.starts[first:last]))
                total -= max(0.0, start - self.starts[first]) + max(0.0, self.ends[last - 1] - end)
        return total


def union(spans: Iterable[tuple[float, float, _Label]]) -> Spans[_Label]:
    """Join the spans that overlap, under the first one's label. They must come in order of start."""
    joined: Spans[_Label] = Spans()
    ends = joined.ends
    for start, end, label in spans:
        if not ends or start > ends[-1]:
            joined.add(start, end, label)
        elif end > ends[-1]:
            ends[-1] = end
    return joined


def outermost(spans: Iterable[tuple[float, float, _Label]]) -> Spans[_Label]:
    """Leave out the spans that lie inside another. They must come in the order of `Spans.order`."""
    kept: Spans[_Label] = Spans()
    reached = float("-inf")
    for start, end, label in spans:
        if end > reached:
            kept.add(start if start > reached else reached, end, label)
            reached = end
    return kept


def innermost(spans: Iterable[tuple[float, float, _Label]]) -> Iterator[tuple[float, float, _Label]]:
    """Give each instant to the span that began last. They must come in the order of `Spans.order`."""
    open_spans: list[tuple[float, _Label]] = []
    now = float("-inf")
    for start, end, label in spans:
        while open_spans and now < start:
            outer_end, outer_label = open_spans[-1]
            if outer_end <= start:
                open_spans.pop()
                stop = outer_end
            else:
                stop = start
            if stop > now:
                yield now, stop, outer_label
                now = stop
        now = start
        open_spans.append((end, label))
    for end, label in reversed(open_spans):
        if end > now:
            yield now, end, label
            now = end
