"""A burst that looks inside the step: does the device have work, and if not, what is the host doing?"""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable
from operator import itemgetter

from ..._core.categories import DATA_LOADING, OTHER, PRODUCTIVE
from ..._core.guard import Guard
from ..._core.records import SurveyMethod
from ..._core.speed_settings import ANOMALY_DETECTION, HOST_COPIES
from ..._platform.probes.device_clocks import JaxClock
from ..._platform.probes.identity import gpu_uuid, started_jax_devices
from ..._platform.probes.queues import CudaQueue, JaxQueue, Queue
from ..._platform.probes.speed_settings import is_detecting_anomalies
from ..recording.owners import CodeLocation
from ..recording.spans import category_of
from ..recording.timeline import Timeline
from .frames import LazyAction, Stack, keep
from .sampler import Look
from .scheduler import Burst, Moment
from .stacks import Stacks
from .step_sites import Site, site_of, waits_for_backward
from .survey_tally import Blame, StepLook, SurveyTally
from .thread_probe import LONG_OPERATOR_NS, ThreadProbe, ThreadReading

FIRST_LOOKS, _MOST_LOOKS = 200, 1000  # the rest are for a step in which the first found something
# An operator with less left to do counts as its call. Going to sleep for the GIL takes up to half of this.
_SHORT_OPERATOR_NS = 60_000
_BETWEEN_STEPS = (DATA_LOADING, OTHER)
_NVML_SECONDS = 0.25
_CROWDING_LOOKS, _CROWDED_SLOWER = 6, 6
_line_and_offset = itemgetter(1, 2)


class StepSurvey(Burst):
    """Sorts looks at the step into the device's work and the host's, by line."""

    def __init__(
        self, timeline: Timeline, method: SurveyMethod, gpu_index: int | None, interval: float, guard: Guard
    ) -> None:
        super().__init__(interval)
        self.tally = SurveyTally(method)
        self.saw_anomaly_detection = False
        self._timeline, self._gpu_index, self._guard = timeline, gpu_index, guard
        self._stacks = Stacks(timeline.outer_lines)
        # A jitted function leaves no frame, and may return before its work is done.
        self._only_torch = "torch" in sys.modules and not started_jax_devices()
        self._sites: dict[tuple[object, ...], Site] = {}
        self._probe: ThreadProbe | None = None
        self._queue: Queue | None = None
        self._read_gpu: Callable[[], dict[str, float]] = dict
        self._gpu_read_at = 0.0
        self._is_looking, self._taken, self._wanted = False, 0, FIRST_LOOKS
        self._is_empty: list[bool | None] = []
        self._calm_interval, self._crowding = interval, 0.0  # the recent share of looks that met a crowd
        self._chance = random.Random()
        self._is_native: dict[int, bool] = {}  # by thread: whether a native library started it
        # The line of the latest wait for the device, and the lead that the host gave up there.
        self._sync: CodeLocation | None = None
        self._lost_lead_ns = 0

    def open(self, resources: contextlib.ExitStack) -> None:
        self._probe = ThreadProbe.open(self._timeline.native_id, resources)
        if self._gpu_index is not None:
            self._queue = CudaQueue(self._gpu_index, resources, self._guard)
            self._open_nvml(self._gpu_index, resources)
        elif isinstance(clock := self._timeline.device, JaxClock):
            self._queue = JaxQueue(clock)

    def other_threads(self) -> Iterable[int]:
        return [thread for thread, is_native in self._is_native.items() if is_native]

    def actions(self, interval: float) -> tuple[list[LazyAction], list[LazyAction]]:
        # Beside a burst that looks more often, the survey keeps to its own pace.
        self._is_looking = self._chance.random() * self.interval < interval
        if not self._is_looking:
            return [], []
        self._is_empty = []
        before = [keep(self._is_empty, self._queue.is_empty)] if self._queue is not None else []
        if self._probe is None:
            return before, []
        start, end = self._probe.actions()
        return [*before, start], [end]

    def keep(self, look: Look) -> None:
        if not self._is_looking:
            return
        moment: Moment = look.seen
        self._taken += 1
        if None in self._is_empty or not moment.stacks.get(self._timeline.thread):
            self.is_over = True
            return
        reading = self._probe.reading() if self._probe else None
        self._keep_pace()
        self._sort(look, moment, reading)
        if self._gpu_index is not None:
            self._watch_gpu(moment)
        if len(self.tally.looks) >= self._wanted or self._taken >= 2 * self._wanted:
            if self._wanted < _MOST_LOOKS and self.tally.deserves_more_looks():
                self._wanted = _MOST_LOOKS
            else:
                self.is_over = True

    def _keep_pace(self) -> None:
        """Look less often while the host has no idle core, where a look can cost the job its own for
        milliseconds.
        """
        is_crowded = self._probe is not None and self._probe.met_a_crowd
        self._crowding += (is_crowded - self._crowding) / _CROWDING_LOOKS
        self.interval = self._calm_interval * (1 + _CROWDED_SLOWER * self._crowding)

    def _sort(self, look: Look, moment: Moment, reading: ThreadReading | None) -> None:
        tally, category = self.tally, category_of(moment.state)
        is_busy = self._is_empty == [False]
        tally.add_queue_reading(look.elapsed_ns, is_busy)
        if category != PRODUCTIVE:
            # The step lasts until the device has done its work, wherever the host is by then.
            if is_busy and category in _BETWEEN_STEPS:
                tally.looks.append(StepLook(moment.step, look.elapsed_ns))
            return
        self.saw_anomaly_detection |= is_detecting_anomalies()
        stack = self._step_stack(moment)
        site = self._site_of(stack)
        tally.framework_looks += site.has_framework or is_busy or self._gpu_index is not None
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
                self._note_busy_device(site, reading, ns, is_backward=waits_for_backward(stack))
                tally.looks.append(StepLook(moment.step, ns, moment.hook or site.line))
            elif is_starved and not _tells_by_itself(site):
                tally.looks.append(StepLook(moment.step, ns, moment.hook or site.line, is_unclear=True))
            else:
                tally.looks.append(self._without_queued_work(moment, site, reading, ns))

    def _without_queued_work(
        self, moment: Moment, site: Site, reading: ThreadReading | None, ns: int
    ) -> StepLook:
        on_gpu = self._gpu_index is not None
        if not on_gpu and _is_in_operator(site, reading):
            self.tally.operator_looks += self._only_torch
            return StepLook(moment.step, ns, moment.hook or site.line)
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
        """Give a stack's site, from a cache.

        The job waits while we work, and most stacks come again. Code objects are slow to hash.
        """
        key = (stack[0][0].co_filename, *map(_line_and_offset, stack))
        if (site := self._sites.get(key)) is None:
            site = self._sites[key] = site_of(stack, self._stacks)
        return site

    def _step_stack(self, moment: Moment) -> Stack:
        """Give the training thread's stack, beneath that of autograd's thread if that is running Python for
        it.
        """
        stack = moment.stacks[self._timeline.thread]
        if waits_for_backward(stack):
            for thread, is_native in self._is_native.items():
                if is_native and moment.stacks.get(thread):
                    return moment.stacks[thread] + stack
        return stack

    def _watch_gpu(self, moment: Moment) -> None:
        if unknown := set(moment.threads) - self._is_native.keys():
            named = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")}
            self._is_native |= {thread: thread not in named for thread in unknown}
        if time.monotonic() >= self._gpu_read_at:
            self._gpu_read_at = time.monotonic() + _NVML_SECONDS
            self.tally.add_gpu_readings(self._read_gpu())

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
