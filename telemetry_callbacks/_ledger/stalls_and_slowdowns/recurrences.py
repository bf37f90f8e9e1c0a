"""Heavy steps that come at a fixed interval, which makes them planned work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from ..._core.categories import STALL_EXCESS

_MIN_COUNT = 4
_MAX_MISSED = 2  # in a row, before a recurrence is taken to have ended
ALIKE_RATIO = 3
_CHANCE = 0.01
_TRIED_PERIODS = 12
_MAX_UNEXPLAINED = 96
_MAX_RECURRENCES = 256
_MAX_ONGOING = 16


class Recurrence(NamedTuple):
    """Heavy steps that come every `period` steps, with their count and their extra time."""

    first: int  # steps finished before the first heavy one
    last: int
    period: int
    occurrences: int
    excess: int  # compute above ordinary steps, in all

    def expects(self, step: int) -> bool:
        is_within = self.first <= step <= self.last + (_MAX_MISSED + 1) * self.period
        return is_within and not (step - self.last) % self.period

    @property
    def usual(self) -> int:
        return self.excess // self.occurrences


class Recurrences(Struct):
    """Searches heavy steps for those that come at a fixed interval."""

    found: list[Recurrence] = []  # the latest to have been seen comes last
    _unexplained: dict[int, int] = {}  # the excess by step, oldest first
    _seen: int = 0

    def copy(self) -> Recurrences:
        return Recurrences(list(self.found), dict(self._unexplained), self._seen)

    def add(self, step: int, excess: int, stride: int) -> Sequence[int]:
        """Take a row that took `excess` more than its neighbours, and give the steps now explained."""
        found = self.found
        due = [each for each in found[-_MAX_ONGOING:] if step > each.last and each.expects(step)]
        # Where two rhythms meet, the step goes to the one that it is most like.
        alike = [each for each in due if excess <= max(ALIKE_RATIO * each.usual, STALL_EXCESS)]
        owner = min(alike, key=lambda each: abs(each.usual - excess), default=None)
        for each in due:
            del found[found.index(each, -_MAX_ONGOING)]
            count, more = (1, excess) if each is owner else (0, 0)
            found.append(
                Recurrence(each.first, step, each.period, each.occurrences + count, each.excess + more)
            )
        if owner is not None:
            return [step]
        self._seen += 1
        self._unexplained[step] = excess
        chain = self._new_chain(step, excess, stride)
        if len(self._unexplained) > _MAX_UNEXPLAINED:
            # The least goes first, so that noise does not crowd out a rare and heavy step.
            oldest = list(self._unexplained)[: _MAX_UNEXPLAINED // 2]
            for old in sorted(oldest, key=self._unexplained.__getitem__)[: _MAX_UNEXPLAINED // 4]:
                del self._unexplained[old]
        return chain

    def _new_chain(self, step: int, excess: int, stride: int) -> Sequence[int]:
        least, most = excess / ALIKE_RATIO, excess * ALIKE_RATIO
        alike = {other: size for other, size in self._unexplained.items() if least <= size <= most}
        for previous in list(alike)[-2 : -2 - _TRIED_PERIODS : -1]:
            period = step - previous
            if period <= stride or previous - period not in alike:
                continue
            first = previous
            while first - period in alike:
                first -= period
            chain = range(first, step + 1, period)
            others = sum(other >= first - period for other in alike) - len(chain)
            density = (others + 0.5) * stride / (step - first)
            if len(chain) >= _MIN_COUNT and density ** (len(chain) - 2) * self._seen <= _CHANCE:
                members = self._with_earlier(list(chain), period)
                total = sum(self._unexplained.pop(member) for member in members)
                self._keep(Recurrence(members[0], step, period, len(members), total))
                return members
        return ()

    def _with_earlier(self, chain: list[int], period: int) -> list[int]:
        """Extend a chain of heavy steps backwards, past any that noise has hidden or changed."""
        most, step = ALIKE_RATIO * max(self._unexplained[member] for member in chain), chain[0]
        while chain[0] - (step := step - period) <= (_MAX_MISSED + 1) * period:
            if self._unexplained.get(step, most) < most:
                chain.insert(0, step)
        return chain

    def _keep(self, recurrence: Recurrence) -> None:
        found = self.found
        found.append(recurrence)
        if len(found) > _MAX_RECURRENCES:
            # A count that starts again with each epoch makes many, and their sum should stay whole.
            old = found.pop(0)
            for index, heir in enumerate(found):
                if heir.period == old.period:
                    count, excess = heir.occurrences + old.occurrences, heir.excess + old.excess
                    found[index] = heir._replace(first=old.first, occurrences=count, excess=excess)
                    break
