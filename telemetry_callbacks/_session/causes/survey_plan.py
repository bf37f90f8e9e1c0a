"""Decides when the step is surveyed, and writes what the latest survey says of the steps since."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping

from msgspec import structs

from ..._core.categories import PRODUCTIVE
from ..._core.guard import Guard
from ..._core.records import JournalRecord, Setting, Settings, Survey, SurveyMethod
from ..._core.speed_settings import ANOMALY_DETECTION
from ..._platform.probes.device_clocks import CudaClock, JaxClock
from ..._platform.probes.speed_settings import speed_settings, uses_other_accelerator
from ..recording.recorder import Recorder
from ..recording.timeline import Timeline
from .busy_threads import BusyThreads
from .scheduler import BurstScheduler, rest_after
from .survey import StepSurvey
from .survey_length import is_too_small_to_mend

_WARM_UP_STEPS, _WARM_UP_SECONDS = 2, 0.5  # after the first step; either is enough
_SHORTEST_PERIOD, _LONGEST_PERIOD = 5.0, 600.0  # between two records; a tenth of the time so far


class SurveyPlan:
    """Starts one rank's surveys when they are due, and gives their records.

    It is for the worker thread alone.
    """

    def __init__(
        self,
        timeline: Timeline,
        recorder: Recorder,
        scheduler: BurstScheduler,
        guard: Guard,
        may_patch: bool = True,
    ) -> None:
        self._may_patch = may_patch  # torch's graph class, without which a GPU's queue cannot be asked
        self._timeline, self._recorder, self._scheduler, self._guard = timeline, recorder, scheduler, guard
        self._survey: StepSurvey | None = None
        self._surveys = 0
        self._other_threads = BusyThreads()
        self._rest_until = 0.0
        self._surveyed_at: tuple[int, int] | None = None  # the step, and the productive time until then
        self._latest: Survey | None = None
        self._new_looks = 0
        self._covered_ns = 0  # the productive time that has been written
        self._began = self._written_at = time.monotonic()
        self._job: Mapping[str, Setting] = {}
        self._settings: dict[str, Setting] = {}

    def describe_job(self, settings: Mapping[str, Setting]) -> None:
        """Take the job's settings. Any thread may call it, before the first step."""
        self._job = dict(settings)

    def update(self, rank: int, *, is_last: bool) -> list[JournalRecord]:
        """Start or end a survey, and give the records that are due."""
        if self._recorder.first_step is None:
            self._other_threads = BusyThreads()  # what they do before the steps says nothing
            return []
        records, now = self._new_settings(), time.monotonic()
        is_writing = now - self._written_at >= min(
            max(_SHORTEST_PERIOD, (now - self._began) / 10), _LONGEST_PERIOD
        )
        if (survey := self._survey) is not None and (survey.ended_ns is not None or is_last):
            self._survey = None
            self._surveys += 1
            self._rest_until = now + rest_after(self._surveys)
            if (result := survey.tally.result()) is not None:
                self._latest, self._new_looks, is_writing = result, result.looks, True
        if is_writing or is_last:
            self._written_at = now
            records += self._extend(rank)
        if self._survey is None and not is_last and self._is_due() and self._other_threads.can_tell:
            self._start()
        return records

    def _new_settings(self) -> list[JournalRecord]:
        """Give a record of the settings that bear on speed and have changed.

        A setting that was once on stays so: the job may turn it off again as the fit ends.
        """
        found = speed_settings(self._gpu_index())
        if self._survey is not None and self._survey.saw_anomaly_detection:
            found[ANOMALY_DETECTION] = True
        new = {name: value for name, value in found.items() if self._settings.get(name) not in (True, value)}
        self._settings |= new
        return [Settings(new)] if new else []

    def _extend(self, rank: int) -> list[JournalRecord]:
        """Give a record that applies the latest survey's shares to the productive time that
        none covers yet.
        """
        recorder, latest = self._recorder, self._latest
        productive = recorder.training_ns()[PRODUCTIVE]
        if latest is None or productive - self._covered_ns < 1000:
            return []
        scale = (productive - self._covered_ns) / 1000 / latest.time
        looks, self._new_looks, self._covered_ns = self._new_looks, 0, productive
        record = structs.replace(
            latest,
            at=recorder.at(recorder.progress_ns),
            step=recorder.step,
            rank=rank,
            looks=looks,
            time=round(latest.time * scale),
            host=round(latest.host * scale),
            lines=[line.scaled(scale) for line in latest.lines],
            settings={name: round(time * scale) for name, time in latest.settings.items()},
        )
        return [record]

    def _is_due(self) -> bool:
        scheduler, recorder = self._scheduler, self._recorder
        # Looks are timed on the real clock, and say nothing of time on any other.
        if not scheduler.may_sample or self._timeline.now_ns is not time.perf_counter_ns:
            return False
        steps = recorder.step - (recorder.first_step or 0)
        if not self._surveys:
            return steps >= _WARM_UP_STEPS or recorder.training_ns()[PRODUCTIVE] >= _WARM_UP_SECONDS * 1e9
        if time.monotonic() < self._rest_until or not scheduler.is_within_budget:
            return False
        return self._latest is None or not is_too_small_to_mend(self._step_seconds())

    def _start(self) -> None:
        index = self._gpu_index() if self._may_patch else None
        method, is_first = self._method(index), self._latest is None
        self._survey = StepSurvey(self._timeline, method, index, self._step_seconds(), self._guard, is_first)
        self._surveyed_at = self._recorder.step, self._recorder.training_ns()[PRODUCTIVE]
        if self._other_threads.were_at_work(self._timeline.native_id):
            self._survey.switch_seconds = math.inf
        self._scheduler.start(self._survey)

    def _step_seconds(self) -> float:
        """Give the mean productive time of the steps since the latest survey began."""
        recorder = self._recorder
        step, ns = self._surveyed_at or (recorder.first_step or 0, 0)
        return (recorder.training_ns()[PRODUCTIVE] - ns) / 1e9 / max(1, recorder.step - step)

    def _gpu_index(self) -> int | None:
        """Give the CUDA device that the job trains on, or None.

        CUDA can be in use by a job that keeps nothing there, and trains on the CPU.
        """
        clock = self._timeline.device
        index = clock.index if isinstance(clock, CudaClock) else None
        return index if index is not None and sys.modules["torch"].cuda.memory_reserved(index) else None

    def _method(self, gpu_index: int | None) -> SurveyMethod:
        """Choose how to tell the host's time from the device's.

        It is "" where a device may be at work unseen, so that the host's time need not be a wait.
        """
        if gpu_index is not None:
            return "cuda"
        if isinstance(self._timeline.device, JaxClock):
            return "jax"
        return "" if self._job.get("device") or uses_other_accelerator() else "cpu"
