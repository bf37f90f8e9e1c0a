"""Decides when a burst is worth its cost, and sums a rank's causes up for the journal."""

from __future__ import annotations

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ..._core.categories import (
    CHECKPOINT_SAVE,
    COMPILATION,
    DATA_LOADING,
    FRAMEWORK_SECONDS_PER_STEP,
    OTHER,
    PRODUCTIVE,
    STALL,
    STALL_EXCESS,
    WRITING_RESULTS,
    is_worth_fixing,
)
from ..._core.guard import Guard
from ..._core.records import GARBAGE_COLLECTION, Causes, CauseTime, JournalRecord, Profile
from ..._core.text import well_formed
from ..recording.owners import CodeLocation, Sample, Span
from ..recording.recorder import Recorder
from ..recording.timeline import Timeline
from .burst import CauseBurst
from .collector import EXPLICIT, CollectorWatch
from .samples import FEWEST_LOOKS, Samples
from .scheduler import BurstScheduler, rest_after
from .stacks import Stacks

_SEARCHED = (DATA_LOADING, OTHER, CHECKPOINT_SAVE, WRITING_RESULTS)
_IN_STEPS = (PRODUCTIVE, DATA_LOADING, OTHER)
_BURST_SECONDS, _BURST_STEPS = 4.0, 4
_MAX_RETRIES = 3  # each four times as long, for a cost that comes too seldom for a short burst to meet
_SHORTEST_PERIOD, _LONGEST_PERIOD = 2.0, 600.0  # between two records
_NOTEWORTHY, _LEAST_NS = 0.005, 10_000_000
_MAX_SUSPECTS, _MAX_PAUSES = 16, 128
_FINEST_SECONDS = 0.0002  # of a step's input; samples cannot tell the lines in less apart

_Times = dict[tuple[str, CodeLocation], float]  # nanoseconds by category and culprit


class CauseSearch:
    """Finds the causes of one rank's lost time, with a burst when one is worth its cost.

    It is for the worker thread alone, but for `close`.
    """

    def __init__(
        self,
        timeline: Timeline,
        recorder: Recorder,
        scheduler: BurstScheduler,
        guard: Guard,
        may_patch: bool = True,
    ) -> None:
        self._may_patch = may_patch  # a loader's class, through which its workers are sampled
        self._timeline, self._recorder, self._scheduler, self._guard = timeline, recorder, scheduler, guard
        self._collector = CollectorWatch(timeline.now_ns)
        recorder.spans.source = self._spans
        self._unwritten: _Times = defaultdict(float)
        self._pauses: Counter[int] = Counter()  # by step
        self._owned: Counter[str] = Counter()  # by category, since the first step
        self._explicit_ns = 0
        self._explicit = EXPLICIT  # with its line, once that is known
        self._began_ns = self._written_ns = timeline.now_ns()
        self._burst: CauseBurst | None = None
        self._bursts = self._unwritten_bursts = self._retries = self._slowdowns = 0
        self._rest_until = 0.0
        self._sought: list[str] = []
        self._has_sought: set[str] = set()
        self._samples = Samples()
        self._shares: dict[
            str, Mapping[CodeLocation, float]
        ] = {}  # from the latest burst that saw each category
        self._shared_out: Counter[str] = Counter()
        # In a slowdown's burst: the last profile's step, and its times by category and with an owner.
        self._profiled: tuple[int, Counter[str], _Times] | None = None

    def update(self, rank: int, slowdowns: int, *, is_last: bool = False) -> list[JournalRecord]:
        """Take in what was booked, start or end a burst, and give the records that are due.

        `slowdowns` counts those that the job has had.
        """
        self._take_booked()
        records = self._profile(rank)
        # Samples are booked only when the state that they were taken in is over.
        ended_ns = self._burst.ended_ns if self._burst is not None else None
        is_booked = ended_ns is not None and ended_ns <= self._recorder.progress_ns
        has_ended = self._burst is not None and (is_booked or is_last)
        if has_ended:
            self._end_burst()
        now = self._timeline.now_ns()
        period = min(max(_SHORTEST_PERIOD, (now - self._began_ns) / 1e10), _LONGEST_PERIOD)
        if is_last or has_ended or now - self._written_ns >= period * 1e9:
            records += self._write(rank, now)
        if self._scheduler.may_sample and not is_last and self._recorder.first_step is not None:
            self._consider_burst(slowdowns)
        return records

    def close(self) -> None:
        self._collector.close()
        self._scheduler.close()

    def _spans(self) -> Iterator[Span]:
        spans = self._timeline.spans
        for _ in range(len(spans)):
            yield spans.popleft()
        yield from self._collector.take()

    def _take_booked(self) -> None:
        booked, first = self._recorder.spans.booked, self._recorder.first_step
        while booked:
            category, what, ns, step = booked.popleft()
            if isinstance(what, Sample):
                self._samples.add(category, what)
                continue
            is_training = first is not None and step >= first
            if what.kind == GARBAGE_COLLECTION:
                if not is_training:
                    continue
                if category in _IN_STEPS:
                    self._pauses[step] += ns
                    self._explicit_ns += ns * (what == EXPLICIT)
            if is_training:
                self._owned[category] += ns
            if self._profiled is not None:
                self._profiled[2][category, what] += ns
            if category == PRODUCTIVE and (not is_training or ns > STALL_EXCESS * 1000):
                category = STALL if is_training else COMPILATION  # where the ledger is likely to book it
            self._unwritten[category, what] += ns
        produced = self._burst.produced if self._burst is not None else None
        while produced:
            line, ns = produced.popleft()
            self._samples.produced[line] += ns

    # Bursts

    def _consider_burst(self, slowdowns: int) -> None:
        is_slowdown, self._slowdowns = slowdowns > self._slowdowns, slowdowns
        if self._burst is not None and self._burst.has_started and not is_slowdown:
            return
        recorder = self._recorder
        times, steps = recorder.training_ns(), recorder.step - (recorder.first_step or 0)
        costly = self._costly(times, steps)
        is_new = not self._has_sought.issuperset(costly)
        if not steps or not (is_slowdown or is_new or (costly and time.monotonic() >= self._rest_until)):
            return
        if self._burst is not None:
            self._scheduler.cancel(self._burst)
            self._end_burst()
        seconds = max(_BURST_SECONDS, _BURST_STEPS * times.total() / steps / 1e9)
        seconds *= 1 if is_slowdown else 4**self._retries
        stacks, in_workers = (
            Stacks(self._timeline.outer_lines),
            self._may_patch and (is_slowdown or DATA_LOADING in costly),
        )
        burst = self._burst = CauseBurst(self._timeline, stacks, seconds, in_workers, self._guard)
        self._samples, self._sought = Samples(), costly
        self._has_sought.update(costly)
        self._rest_until = float("inf")
        if is_slowdown:
            self._share_out()  # the time so far was spent as before
            self._profiled = (recorder.step, times, defaultdict(float))
        if costly == [CHECKPOINT_SAVE] and not is_slowdown:
            self._timeline.before_save = functools.partial(self._scheduler.start, burst)
        else:
            self._scheduler.start(burst)

    def _costly(self, times: Counter[str], steps: int) -> list[str]:
        """List the categories that would make a finding which no hook or collection explains.

        That assumes that the job goes on as long again.
        """
        seconds = {category: (times[category] - self._owned[category]) / 1e9 for category in _SEARCHED}
        seconds[OTHER] -= FRAMEWORK_SECONDS_PER_STEP * steps
        seconds[DATA_LOADING] -= _FINEST_SECONDS * steps
        seconds[GARBAGE_COLLECTION] = self._explicit_ns / 1e9 if self._explicit == EXPLICIT else 0
        return [
            category
            for category, time in seconds.items()
            if is_worth_fixing(2 * time, 2 * times.total() / 1e9, leniency=2 if category == OTHER else 1)
        ]

    def _end_burst(self) -> None:
        burst, samples, self._burst, self._profiled = self._burst, self._samples, None, None
        assert burst is not None
        if not samples.looks:
            self._rest_until = time.monotonic() + burst.seconds
            return
        self._bursts += 1
        self._unwritten_bursts += 1
        if (line := samples.line_of(EXPLICIT)) is not None:
            self._explicit = EXPLICIT._replace(file=line.file, line=line.line)
        times, missed = self._recorder.training_ns(), False
        sampled = sum(map(samples.unowned_ns, list(samples.looks)))
        for category in _SEARCHED:
            # A burst that met little of a category has not met what makes it costly.
            usual = (times[category] - self._owned[category]) / max(1, times.total())
            if (
                samples.looks[category] >= FEWEST_LOOKS
                and samples.unowned_ns(category) >= usual * sampled / 3
            ):
                self._shares[category] = samples.shares(category)
            else:
                missed |= category in self._sought and category not in self._shares
        if missed and self._retries < _MAX_RETRIES:
            self._retries += 1
            rest = burst.seconds
        else:
            rest = max(burst.seconds, rest_after(self._bursts))
        self._rest_until = time.monotonic() + rest

    # Records

    def _share_out(self) -> None:
        times = self._recorder.training_ns()
        for category, shares in self._shares.items():
            new = max(0, times[category] - self._owned[category] - self._shared_out[category])
            self._shared_out[category] += new
            for line, share in shares.items():
                self._unwritten[category, line] += share * new

    def _write(self, rank: int, now: int) -> list[JournalRecord]:
        """Give a record of the causes found since the last one.

        Small amounts are dropped, so a healthy job's journal has none.
        """
        if self._profiled is None:
            self._share_out()
        least = max(_LEAST_NS, _NOTEWORTHY * (now - self._written_ns))
        found = self._suspects(self._unwritten, least)
        pauses = [(step, ns // 1000) for step, ns in self._pauses.items()]
        bursts, self._unwritten_bursts, self._written_ns = self._unwritten_bursts, 0, now
        self._unwritten.clear()
        self._pauses.clear()
        if not found and not bursts:
            return []
        if not any(suspect.kind == GARBAGE_COLLECTION for suspect in found):
            pauses = []
        pauses = sorted(sorted(pauses, key=lambda pause: -pause[1])[:_MAX_PAUSES])
        return [Causes(self._recorder.at(now), self._recorder.step, rank, found, pauses, bursts)]

    def _profile(self, rank: int) -> list[JournalRecord]:
        """Give a record of where the time went during a slowdown.

        There is one each tick, so that a report can leave out those that came after the slowdown's end.
        """
        recorder, samples = self._recorder, self._samples
        if self._profiled is None or samples.looks.total() < FEWEST_LOOKS:
            return []
        (step, before, found), times = self._profiled, recorder.training_ns()
        if recorder.step < step + _BURST_STEPS - 1:
            return []
        self._profiled = (recorder.step, times, defaultdict(float))
        found = defaultdict(float, {key: ns for key, ns in found.items() if key[0] in _IN_STEPS})
        for category in _IN_STEPS:
            owned = sum(ns for (home, _), ns in found.items() if home == category)
            for line, share in samples.shares(category).items():
                found[category, line] += share * max(0, times[category] - before[category] - owned)
        least = _NOTEWORTHY * (times.total() - before.total())
        return [Profile(step, recorder.step, rank, self._suspects(found, least))]

    def _suspects(self, times: _Times, least: float) -> list[CauseTime]:
        largest = sorted(times.items(), key=lambda item: -item[1])[:_MAX_SUSPECTS]
        return [
            _suspect(category, self._explicit if what == EXPLICIT else what, ns)
            for (category, what), ns in largest
            if ns >= least
        ]


def _suspect(category: str, who: CodeLocation, ns: float) -> CauseTime:
    return CauseTime(
        category, who.kind, well_formed(who.name), well_formed(who.file), who.line, round(ns / 1000)
    )
