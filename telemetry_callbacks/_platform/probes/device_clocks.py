"""Learns when an asynchronous device finished its work, without making the training thread wait."""

from __future__ import annotations

import atexit
import queue
import sys
import threading
from contextlib import suppress
from typing import Any, cast

from ..._core import clock
from ..._core.clock import Marker
from ..._core.guard import Guard
from .cuda import Gpu, gpu, started_cuda, working_index

_CHOICE_LIFE_NS = 2_000_000_000
_JAX_CLOSE_SECONDS = 2.0
_JAX_EXIT_SECONDS = 10.0


class CudaClock:
    """A device clock that records timing events on a CUDA stream.

    It uses the current stream of `device`, or of whichever device the program is using.
    """

    def __init__(self, device: Any = None) -> None:
        torch = sys.modules["torch"]
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        self.index: int | None = index  # of the device that it last marked
        self._given = None if index is None else gpu(index)
        self._cuda, self._now_ns = torch.cuda, clock.current.now_ns
        # By the current device: the one in use, and until when that is believed.
        self._chosen: dict[int, tuple[Gpu, int]] = {}

    def mark(self) -> Marker | None:
        device = self._given or self._in_use()
        return None if device is None else device.mark()

    def synchronize(self) -> None:
        device = self._given or self._in_use()
        if device is not None:
            device.synchronize()

    def _in_use(self) -> Gpu | None:
        current, now = self._cuda.current_device(), self._now_ns()
        chosen = self._chosen.get(current)
        if chosen is None or now > chosen[1]:
            if (index := working_index()) is None:
                return None
            chosen = self._chosen[current] = gpu(index), now + _CHOICE_LIFE_NS
        self.index = chosen[0].index
        return chosen[0]


def cuda_clock_if_in_use() -> CudaClock | None:
    return CudaClock() if started_cuda() else None


class DeviceHint:
    """Tells cheaply whether a device may be in use: `_initialized` is false only while none can be.

    The name is that of torch's own flag, so that `torch.cuda` can serve as a hint at no cost.
    """

    _initialized = True


class _NoTorchYet:
    @property
    def _initialized(self) -> bool:
        return "torch.cuda" in sys.modules


def cuda_hint() -> DeviceHint:
    """Give a hint of whether CUDA may be in use.

    When the hint turns true and CUDA is still not in use, ask for a new one.
    """
    cuda = sys.modules.get("torch.cuda", _NoTorchYet())
    return cast(DeviceHint, cuda) if hasattr(cuda, "_initialized") else DeviceHint()


class _JaxMarker:
    __slots__ = ("_unreached", "arrays", "ns")

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.ns: int | None = None
        self._unreached = threading.Lock()
        self._unreached.acquire()

    def reached_ns(self) -> int | None:
        return self.ns

    def wait(self) -> None:
        if self.ns is None:
            with self._unreached:
                pass

    def reach(self) -> None:
        self.ns, self.arrays = clock.current.now_ns(), []
        self._unreached.release()


class _JaxWatcher(threading.Thread):
    def __init__(self, guard: Guard) -> None:
        super().__init__(name="telemetry-jax-clock", daemon=True)
        self.markers: queue.SimpleQueue[_JaxMarker | None] = queue.SimpleQueue()
        self.exiting = False
        self._guard = guard

    def run(self) -> None:
        while (marker := self.markers.get()) is not None:
            if not self.exiting:
                with self._guard.outside("waiting for the device"):
                    _block_on(marker.arrays)
            marker.reach()


class JaxClock:
    """A device clock for JAX.

    JAX has no events, so a thread waits for the arrays that it is shown, in order.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._watcher: _JaxWatcher | None = None
        self._latest: _JaxMarker | None = None

    def watch(self, arrays: Any) -> Marker:
        if self._watcher is None:
            watcher = _JaxWatcher(self._guard)
            watcher.start()
            self._watcher = watcher
        marker = self._latest = _JaxMarker(sys.modules["jax"].tree_util.tree_leaves(arrays))
        self._watcher.markers.put(marker)
        return marker

    def mark(self) -> Marker | None:
        latest = self._latest
        return latest if latest is not None and latest.ns is None else None

    def synchronize(self) -> None:
        if self._latest is not None:
            self._latest.wait()

    def close(self) -> None:
        """Stop the watching thread, and wait briefly for it.

        Work that outlasts the wait is still stamped when it ends.
        """
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.markers.put(None)
            watcher.join(_JAX_CLOSE_SECONDS)


def wait_for_jax() -> None:
    """Wait for every array in the process: the nearest that JAX has to a device sync."""
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if started is not None and started():
        _block_on(sys.modules["jax"].live_arrays())


def _block_on(arrays: list[Any]) -> None:
    for array in arrays:
        # Donated, deleted or failed: there is nothing to wait for, and the error is the trainer's to raise.
        with suppress(RuntimeError, ValueError, AttributeError):
            array.block_until_ready()


@atexit.register
def _stop_jax_watchers() -> None:
    """Stop the JAX clocks' threads at exit.

    A daemon thread that returns from JAX while Python is finalising aborts the process.
    """
    for thread in threading.enumerate():
        if isinstance(thread, _JaxWatcher):
            thread.exiting = True
            thread.markers.put(None)
            thread.join(_JAX_EXIT_SECONDS)
