"""Runs the hardware and input-pipeline probes on a thread of their own, since they can be slow."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from .._core.guard import Guard
from .._core.records import JournalRecord, Pipeline, System
from .._platform.ranks.world import World
from .options import Options
from .pacing import unhurried_pause

_PROBE_MODULES = ("hardware", "host", "nvidia")
_PIPELINE_SECONDS = 5.0
_SHORTEST_SAMPLE_SECONDS = 1.0
# While this process's memory climbs it is sampled more often, so that a leak shows in a short run too.
_GLANCE_SECONDS, _GROWTH_BYTES, _MAX_EXTRA_SAMPLES = 0.75, 16 << 20, 60


class Sampler:
    """Samples the hardware and Ray Data's statistics on a thread, and posts them as records."""

    def __init__(
        self, options: Options, world: World, post: Callable[[JournalRecord], None], guard: Guard
    ) -> None:
        interval = options.system_interval_seconds
        self._interval = interval and min(interval, options.upload_interval_seconds)
        self._post, self._guard = post, guard
        self._hardware: Any = None
        self._ray: Any = None
        self._resident, self._extra_samples = 0, _MAX_EXTRA_SAMPLES
        self._grown_at = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="telemetry-sampler", daemon=True)
        if options.ray_dataset is not None:
            # Now, since Lightning fetches the first batch, and so runs the pipeline, before training begins.
            with guard("Watching Ray Data"):
                from .._platform.probes.ray_data import RayDataProbe

                self._ray = RayDataProbe(options.ray_dataset, guard, job_wide=world.rank == 0)

    def start(self, world: World, host: str, where: Callable[[], tuple[int, int]], is_repeat: bool) -> None:
        """Start sampling.

        `where` gives the present `at` and step. A repeated fit may be very short, so it waits.
        """
        self._world, self._host, self._where = world, host, where
        self._delay = min(_SHORTEST_SAMPLE_SECONDS, self._interval or 0) if is_repeat else 0.0
        if world.local_rank:
            self._interval = None
        if self._interval is not None:
            # On the sampler's thread, an import would hold the GIL in the midst of the first step.
            for module in _PROBE_MODULES:
                with contextlib.suppress(ImportError):  # the probe warns of it
                    importlib.import_module(f".._platform.probes.{module}", __package__)
        if self._interval is not None or self._ray is not None:
            self._thread.start()

    def close(self, timeout: float) -> None:
        """Stop sampling. Wait `timeout` for Ray's last statistics, and otherwise 0.25 s at most."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout if self._ray is not None else min(timeout, 0.25))
        if self._ray is not None:
            with self._guard("Closing a probe"):
                self._ray.close()

    def _run(self) -> None:
        interval = math.inf if self._interval is None else self._interval
        now = sampled = time.monotonic()
        hardware_due, pipeline_due = math.inf, now + _PIPELINE_SECONDS if self._ray else math.inf
        if self._interval is not None and not (self._delay and self._stop.wait(self._delay)):
            self._sample_hardware()
            self._has_grown()  # the first glance has this to compare with
            hardware_due = now + self._delay + interval
        while not self._stop.wait(min(hardware_due, pipeline_due, now + self._glance()) - time.monotonic()):
            now = time.monotonic()
            if now >= hardware_due:
                self._sample_hardware()
                sampled, hardware_due = now, max(hardware_due + interval, time.monotonic() + interval / 2)
            elif self._has_grown():
                self._sample_hardware()
                sampled = now
            if now >= pipeline_due:
                self._sample_pipeline(final=False)
                pipeline_due = time.monotonic() + _PIPELINE_SECONDS
        if self._ray is not None:
            self._sample_pipeline(final=True)
        if self._hardware is not None and time.monotonic() - sampled >= _SHORTEST_SAMPLE_SECONDS:
            self._sample_hardware()
        if self._hardware is not None:
            with self._guard("Closing a probe"):
                self._hardware.close()

    @functools.cached_property
    def _process(self) -> Any:
        import psutil

        return psutil.Process()

    def _glance(self) -> float:
        if self._interval is None or not self._extra_samples:
            return 3600.0
        return max(_GLANCE_SECONDS, unhurried_pause(time.monotonic() - self._grown_at))

    def _has_grown(self) -> bool:
        if self._interval is None or not self._extra_samples:
            return False
        resident = self._process.memory_info().rss
        self._resident = self._resident or resident
        if resident < self._resident + _GROWTH_BYTES:
            return False
        self._resident, self._extra_samples = resident, self._extra_samples - 1
        self._grown_at = time.monotonic()
        return True

    def _sample_hardware(self) -> None:
        with self._guard("Sampling the hardware"):
            if self._hardware is None:
                from .._platform.probes.hardware import HardwareProbe

                self._hardware = HardwareProbe(self._guard, has_peers=self._world.size > 1)
            values, devices = self._hardware.sample()
            if values or devices:
                self._post(System(*self._where(), self._host, self._world.rank, values, devices))

    def _sample_pipeline(self, *, final: bool) -> None:
        with self._guard("Sampling Ray Data"):
            if values := self._ray.sample(final=final):
                self._post(Pipeline(*self._where(), values, self._world.rank))
