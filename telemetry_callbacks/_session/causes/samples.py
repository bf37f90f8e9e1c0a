"""Shares out a category's time among the lines that samples found in it."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..._core.categories import DATA_LOADING
from ..recording.owners import CodeLocation, Sample

FEWEST_LOOKS = 10
# Workers' last samples are lost when they end. Beyond that, a wait for idle workers is not their doing.
_WAIT_PER_BUSY_TIME = 1.5


class Samples:
    """Adds up a burst's samples, in nanoseconds by category and line."""

    def __init__(self) -> None:
        self.produced: Counter[CodeLocation] = Counter()
        self.looks: Counter[str] = Counter()  # those that no callback or collection accounts for
        self._found: defaultdict[str, Counter[Sample]] = defaultdict(Counter)

    def add(self, category: str, sample: Sample) -> None:
        self._found[category][sample._replace(ns=0)] += sample.ns
        self.looks[category] += sample.owner is None

    def unowned_ns(self, category: str) -> int:
        return sum(ns for sample, ns in self._found[category].items() if sample.owner is None)

    def shares(self, category: str) -> dict[CodeLocation, float]:
        """Give each line's share of the category's time that has no owner. They add up to 1 at most."""
        lines: defaultdict[CodeLocation, float] = defaultdict(float)
        total, busy, waited = self.unowned_ns(category), self.produced.total(), 0
        for sample, ns in self._found[category].items():
            if sample.owner is not None or not ns:
                continue
            if sample.may_wait and category == DATA_LOADING and busy:
                waited += ns
            elif sample.line is not None:
                lines[sample.line] += ns / total
        if waited:
            for line, ns in self.produced.items():
                lines[line] += min(waited / busy, _WAIT_PER_BUSY_TIME) * ns / total
        return lines

    def line_of(self, owner: CodeLocation) -> CodeLocation | None:
        """Where most of an owner's time was seen."""
        lines: Counter[CodeLocation] = Counter()
        for found in self._found.values():
            for sample, ns in found.items():
                if sample.owner == owner and sample.line is not None:
                    lines[sample.line] += ns
        return lines.most_common(1)[0][0] if lines else None
