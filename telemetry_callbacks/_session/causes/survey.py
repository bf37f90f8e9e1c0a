"""A burst that looks inside the step: does the device have work, and if not, what is the host doing?"""

from __future__ import annotations

import contextlib
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import NamedTuple

from ..._core.categories import DATA_LOADING, OTHER, PRODUCTIVE
from ..._core.guard import Guard
from ..._core.records import SurveyMethod
from ..._core.speed_settings import ANOMALY_DETECTION, HOST_COPIES
from ..._platform.probes.identity import gpu_uuid, started_jax_devices
from ..._platform.probes.queues import CudaQueue, JaxQueue
from ..._platform.probes.speed_settings import is_detecting_anomalies
from ..recording.owners import CodeLocation
from ..recording.spans import category_of
from ..recording.timeline import Timeline
from .backward_threads import BackwardThreads, waits_for_backward
from .frames import LazyAction, Stack
from .queue_probe import CudaProbe, JaxProbe
from .sampler import PROMPT_SWITCH_SECONDS, SWITCH_SECONDS, Look
from .scheduler import Burst, Moment
from .stacks import Stacks
from .step_sites import Site, read_some_bytecode, site_of
from .survey_length import SurveyLength
from .survey_tally import FEWEST_LOOKS, Blame, StepLook, SurveyTally
from .thread_probe import LONG_OPERATOR_NS, ThreadProbe, ThreadReading, count_sleeps

# An operator with less left to do counts as its call. Going to sleep for the GIL takes up to 30 µs.
_SHORT_OPERATOR_NS = 40_000
_BETWEEN_STEPS = (DATA_LOADING, OTHER)
_NVML_SECONDS = 0.25
# The seconds between two looks, and the share of the job's time that they may take. Only the first survey
# hurries once it has a suspect, so that a fit of seconds gets true figures.
_INTERVAL, _SHARE = 0.012, 0.025
_HURRIED_INTERVAL, _HURRIED_SHARE, _HURRIED_SHARE_OF_A_LONG_STEP = 0.004, 0.1, 0.06
_DELAY_OF_A_STEP = 0.003
_MOST_SLEEPS = 10  # of a look that got the GIL when it asked
_SORTED_TOGETHER = 8  # looks; our code is several times quicker once it is in the processor's cache
_line_and_offset = itemgetter(1, 2)


class _Seen(NamedTuple):
    """A look, with what the probes read at it."""

    look: Look
    reading: ThreadReading | None
    is_busy: bool  # the device had work queued
    drained_soon: bool | None
    was_put_off: bool


class StepSurvey(Burst):
    """Sorts looks at the step into the device's work and the host's, by line.

    `step_seconds` is the productive time of a usual step.
    """

    def __init__(
        self,
        timeline: Timeline,
        method: SurveyMethod,
        gpu_index: int | None,
        step_seconds: float,
        guard: Guard,
        may_hurry: bool = True,
    ) -> None:
        super().__init__(_INTERVAL)
        self.tally = SurveyTally(method)
        self.saw_anomaly_detection = False
        self._timeline, self._gpu_index, self._guard = timeline, gpu_index, guard
        self._length, self._may_hurry = SurveyLength(self.tally, step_seconds), may_hurry
        self._share_of_a_step = _DELAY_OF_A_STEP / max(step_seconds, _DELAY_OF_A_STEP)
        self._keep_pace()
        self._stacks = Stacks(timeline.outer_lines)
        self._uses_jax = gpu_index is None and bool(started_jax_devices())
        # A jitted function leaves no frame, and may return before its work is done.
        self._only_torch = "torch" in sys.modules and not self._uses_jax
        self._sites: dict[tuple[object, ...], Site] = {}
        self._probe: ThreadProbe | None = None
        self._queue: CudaProbe | JaxProbe | None = None
        self._read_gpu: Callable[[], dict[str, float]] = dict
        self._gpu_read_at = 0.0
        self._is_looking, self._taken, self._sleeps = False, 0, 0
        self._unsorted: deque[_Seen] = deque()
        self._chance = random.Random()
        self._backward_threads = BackwardThreads(timeline.thread)
        # The line of the latest wait for the device, and the lead that the host gave up there.
        self._sync: CodeLocation | None = None
        self._lost_lead_ns = 0

    def open(self, resources: contextlib.ExitStack) -> None:
        resources.callback(self._sort_the_rest)
        self._probe = ThreadProbe.open(self._timeline.native_id, resources)
        if self._gpu_index is not None:
            is_prompt = self._probe is not None and self.switch_seconds <= SWITCH_SECONDS
            if is_prompt:
                self.switch_seconds = PROMPT_SWITCH_SECONDS
            queue = CudaQueue(self._gpu_index, resources, self._guard)
            self._queue = CudaProbe(queue, asks_twice=is_prompt)
            self._open_nvml(self._gpu_index, resources)
        elif self._uses_jax:
            self._queue = JaxProbe(JaxQueue())

    def other_threads(self) -> Iterable[int]:
        return self._backward_threads.candidates

    def actions(self, interval: float, due_ns: int) -> tuple[list[LazyAction], list[LazyAction]]:
        # Beside a burst that looks more often, the survey keeps to its own pace.
        self._is_looking = self._chance.random() * self.interval < interval
        if not self._is_looking:
            return [], []
        before, after = self._queue.actions(due_ns) if self._queue is not None else ([], [])
        if self._probe is None:
            return before, after
        start, end = self._probe.actions()
        return [*before, start], [*after, end]

    def keep(self, look: Look) -> None:
        slept_before, self._sleeps = self._sleeps, count_sleeps()
        if not self._is_looking:
            return
        moment: Moment = look.seen
        queue = self._queue
        if (queue and queue.was_empty is None) or not moment.stacks.get(self._timeline.thread):
            self.is_over = True
            return
        self._taken += 1
        self.saw_anomaly_detection |= is_detecting_anomalies()  # it can be on for a part of each step only
        reading = self._probe.reading() if self._probe else None
        is_busy, drained_soon = (not queue.was_empty, queue.drained_soon) if queue else (False, None)
        was_put_off = queue is None and self._sleeps - slept_before > _MOST_SLEEPS
        self._unsorted.append(_Seen(look, reading, is_busy, drained_soon, was_put_off))
        if self._gpu_index is not None:
            self._backward_threads.update(moment)
            self._watch_gpu()
        if len(self._unsorted) >= _SORTED_TOGETHER:
            self._sort_some()
            self._length.update(self._taken)
            self.is_over |= self._length.is_enough
            self._keep_pace()

    def _keep_pace(self) -> None:
        if self._length.has_suspect and self._may_hurry:
            share = max(self._share_of_a_step, _HURRIED_SHARE_OF_A_LONG_STEP)
            self.interval, self.most_share = _HURRIED_INTERVAL, min(_HURRIED_SHARE, share)
        else:
            # Even on a crowded host, where looks are slow, a short fit must get enough for a result.
            share = _HURRIED_SHARE if self._may_hurry and len(self.tally.looks) < FEWEST_LOOKS else _SHARE
            self.interval, self.most_share = _INTERVAL, min(share, self._share_of_a_step)

    def _sort_some(self) -> None:
        """Sort the waiting looks, but for no longer than a step may be kept waiting."""
        until = time.perf_counter() + _DELAY_OF_A_STEP / 4
        while self._unsorted and time.perf_counter() < until:
            stack = self._backward_threads.step_stack(self._unsorted[0].look.seen)
            if _key_of(stack) in self._sites or read_some_bytecode(stack, self._stacks):
                self._sort(self._unsorted.popleft())

    def _sort_the_rest(self) -> None:
        while self._unsorted:
            self._sort(self._unsorted.popleft())

    def _sort(self, seen: _Seen) -> None:
        look, reading, is_busy, drained_soon, was_put_off = seen
        moment: Moment = look.seen
        tally, category = self.tally, category_of(moment.state)
        tally.add_queue_reading(look.elapsed_ns, is_busy)
        if isinstance(self._queue, JaxProbe) and (is_busy or self._queue.has_seen_work):
            tally.method = "jax"  # even in a loop that has shown us none of its arrays
        if category != PRODUCTIVE:
            # The step lasts until the device has done its work, wherever the host is by then.
            if is_busy and category in _BETWEEN_STEPS:
                tally.looks.append(StepLook(moment.step, look.elapsed_ns))
                tally.framework_looks += 1
            return
        site = self._site_of(self._backward_threads.step_stack(moment))
        self.saw_anomaly_detection |= site.setting == ANOMALY_DETECTION  # even without its check for NaN
        is_backward = self._gpu_index is not None and waits_for_backward(moment.stacks[self._timeline.thread])
        tally.framework_looks += site.has_framework or is_busy or tally.method in ("cuda", "jax")
        if moment.part is not None:
            ns = sum(ns for _, ns in look.parts)
            tally.looks.append(StepLook(moment.step, ns, site.line, in_part=True))
            return
        is_starved = reading is not None and self._gpu_index is None and reading.activity == "starved"
        for collector, ns in look.parts:
            if collector is not None:
                tally.looks.append(StepLook(moment.step, ns, collector, not is_busy))
                tally.collecting[site.line] += ns * (not is_busy)
            elif is_busy:
                self._note_busy_device(site, reading, ns, is_backward)
                tally.looks.append(StepLook(moment.step, ns, moment.hook or site.line))
                tally.add_queued_work(ns, drained_soon)
            elif is_starved and not _tells_by_itself(site):
                tally.looks.append(StepLook(moment.step, ns, moment.hook or site.line, is_unclear=True))
            else:
                # The reading is of the training thread, which only waits while another goes backward.
                found = self._without_queued_work(moment, site, None if is_backward else reading, ns)
                tally.looks.append(found._replace(was_put_off=True) if was_put_off else found)

    def _without_queued_work(
        self, moment: Moment, site: Site, reading: ThreadReading | None, ns: int
    ) -> StepLook:
        on_gpu = self._gpu_index is not None
        if not on_gpu and _is_in_operator(site, reading):
            self.tally.operator_looks += self._only_torch
            return StepLook(moment.step, ns, moment.hook or site.line, is_near_an_end=_ends_soon(reading))
        if moment.hook is not None:  # it is timed, and has a finding of its own
            return StepLook(moment.step, ns, moment.hook, is_host=True)
        line, blame = site.line, _blame(site, reading)
        if on_gpu and blame <= Blame.IF_DOMINANT and self._lost_lead_ns > 0:
            line, blame, self._lost_lead_ns = self._sync, Blame.SURE, self._lost_lead_ns - ns
        setting = site.setting if on_gpu or site.setting == ANOMALY_DETECTION else ""
        if setting == HOST_COPIES and not _is_held_up(reading):
            setting = ""
        return StepLook(moment.step, ns, line, True, blame, setting)

    def _note_busy_device(
        self, site: Site, reading: ThreadReading | None, ns: int, is_backward: bool
    ) -> None:
        """Note how long the host has waited for the device, and at which line.

        A wait for the device loses nothing yet, but the host comes out of it with nothing queued.
        """
        if not _is_held_up(reading):
            self._lost_lead_ns = 0
        elif not is_backward and site.line is not None:
            self._lost_lead_ns = ns + (self._lost_lead_ns if site.line == self._sync else 0)
            self._sync = site.line

    def _site_of(self, stack: Stack) -> Site:
        """Give a stack's site, from a cache: the job waits while we work, and most stacks come again."""
        if (site := self._sites.get(key := _key_of(stack))) is None:
            site = self._sites[key] = site_of(stack, self._stacks)
        return site

    def _watch_gpu(self) -> None:
        if time.monotonic() >= self._gpu_read_at:
            self._gpu_read_at = time.monotonic() + _NVML_SECONDS
            self.tally.add_gpu_readings(self._read_gpu())
            if self.tally.has_nvml and isinstance(self._queue, CudaProbe):
                self._queue.asks_twice = False

    def _open_nvml(self, index: int, resources: contextlib.ExitStack) -> None:
        from ..._platform.probes.nvidia import NvidiaProbe

        with self._guard.outside("Reading the GPU's utilisation"):
            nvml, uuid = (
                NvidiaProbe(self._guard),
                gpu_uuid(sys.modules["torch"].cuda.get_device_properties(index)),
            )
            resources.callback(nvml.close)
            nvml.activity(uuid)  # its counters give means since the last reading
            self._read_gpu = lambda: nvml.activity(uuid)
            self._gpu_read_at = time.monotonic() + _NVML_SECONDS


def _key_of(stack: Stack) -> tuple[object, ...]:
    """Give what tells one stack from another. Code objects are slow to hash."""
    return stack[0][0].co_filename, *map(_line_and_offset, stack)


def _tells_by_itself(site: Site) -> bool:
    """Whether the stack shows what a thread is doing, even one that has no core to go on with."""
    return site.is_foreign or site.is_plain or site.is_compiled or site.setting == ANOMALY_DETECTION


def _is_in_operator(site: Site, reading: ThreadReading | None) -> bool:
    """Whether a thread on a CPU was doing the model's arithmetic."""
    if site.is_compiled:
        return True
    if site.is_foreign or site.is_python or site.setting == ANOMALY_DETECTION:
        return False
    if reading is None:
        return True  # which keeps the host's share a lower bound
    if reading.activity == "asleep":
        return False
    # An operator's own thread can sleep until the others of its pool are done.
    if reading.activity == "joining" or (site.is_in_runtime and not reading.worked_ns):
        return True
    return reading.worked_ns >= (LONG_OPERATOR_NS if site.in_loop else _SHORT_OPERATOR_NS)


def _ends_soon(reading: ThreadReading | None) -> bool:
    """Whether an operator had one moment more to run than it needs to be told from its call."""
    if reading is None or reading.activity != "waiting":
        return False
    return _SHORT_OPERATOR_NS <= reading.worked_ns < 2 * _SHORT_OPERATOR_NS


def _is_held_up(reading: ThreadReading | None) -> bool:
    """Whether the thread was in a native call that lasts, as a wait for the device does."""
    return reading is not None and reading.activity in ("running", "joining", "asleep")


def _blame(site: Site, reading: ThreadReading | None) -> Blame:
    """Say how surely a site's line answers for its host time.

    Calling a model's operators takes time in any healthy step, so no line answers for that.
    """
    if site.is_foreign or site.in_loop:
        return Blame.SURE
    if not site.is_own:
        return Blame.NONE
    return Blame.IF_LARGE if site.is_plain or _is_held_up(reading) else Blame.IF_DOMINANT
