"""The causes that the ranks have found, summed over an attempt. Bounded in memory."""

from __future__ import annotations

from msgspec import Struct

from .._core.records import Causes, CauseTime, Profile

_MAX_SUSPECTS = 1024
_MAX_PROFILES = 256
_MAX_PAUSES = 1024

Key = tuple[int, str, str, str, str, int]  # a rank, and all of a `CauseTime` but its time


class CauseTotals(Struct):
    """The time of each cause on each rank, summed over an attempt."""

    times: dict[Key, int] = {}
    profiles: list[Profile] = []
    bursts: int = 0
    # By step, the longest that the collector paused any rank, which is how long all waited. The latest.
    pauses: dict[int, int] = {}
    all_pauses: int = 0  # the sum of those, with the ones that were dropped

    def add(self, record: Causes | Profile) -> None:
        if isinstance(record, Profile):
            self.profiles.append(record)
            del self.profiles[:-_MAX_PROFILES]
            return
        self.bursts += record.bursts
        for cause_time in record.found:
            key = (record.rank, *cause_time[:5])
            self.times[key] = self.times.get(key, 0) + cause_time.time
        for step, time in record.pauses:
            if (longer := time - self.pauses.get(step, 0)) > 0:
                self.pauses[step] = time
                self.all_pauses += longer
        if len(self.times) > _MAX_SUSPECTS:
            self.times = dict(sorted(self.times.items(), key=lambda item: -item[1])[: _MAX_SUSPECTS * 3 // 4])
        if len(self.pauses) > _MAX_PAUSES:
            self.pauses = dict(sorted(self.pauses.items())[-_MAX_PAUSES * 3 // 4 :])

    def by_rank(self) -> list[tuple[int, CauseTime]]:
        return [(key[0], CauseTime(*key[1:], time)) for key, time in self.times.items()]
