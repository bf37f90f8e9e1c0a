"""Planted work for a CUDA device, timed by events that the library knows nothing of."""

from __future__ import annotations

import sys
import time
from typing import Any, NamedTuple

_CALIBRATION_CYCLES = 100_000_000


class KernelSpan(NamedTuple):
    """The start and end of some planted work, on the scale of `time.perf_counter`."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Kernels:
    """Launches kernels that spin for about a given time. It leaves the current device as it is."""

    def __init__(self, index: int) -> None:
        self._cuda, self._index = sys.modules["torch"].cuda, index
        self._cycles_per_second = float(_CALIBRATION_CYCLES)
        # The first launch loads the kernel, and wakes the GPU from its idle clock.
        for _ in range(2):
            self.launch(1).span()
        self._cycles_per_second /= self.launch(1).span().seconds

    def launch(self, seconds: float) -> Kernel:
        with self._cuda.device(self._index):
            return Kernel(self._cuda, self._index, round(seconds * self._cycles_per_second))


class Kernel:
    """One spinning kernel, launched between two timing events."""

    def __init__(self, cuda: Any, index: int, cycles: int) -> None:
        self._cuda, self._index = cuda, index
        self._start, self._end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        self._start.record()
        cuda._sleep(cycles)
        self._end.record()

    @property
    def is_running(self) -> bool:
        with self._cuda.device(self._index):
            return not self._end.query()

    def span(self) -> KernelSpan:
        """Wait for the device, and give when the kernel ran.

        It counts back from an event that an idle device reaches at once.
        """
        with self._cuda.device(self._index):
            self._cuda.synchronize()
            present = self._cuda.Event(enable_timing=True)
            now = time.perf_counter()
            present.record()
            present.synchronize()
            return KernelSpan(
                *(now - event.elapsed_time(present) / 1000 for event in (self._start, self._end))
            )
