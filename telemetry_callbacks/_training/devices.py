"""Chooses the clock of the device that a fit runs on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._core.clock import DeviceClock, Marker
from .._core.guard import DEVICE_ERROR_NOTE
from .._core.records import Settings
from .._platform.probes import cuda
from .._platform.probes.device_clocks import CudaClock, JaxClock, cuda_clock_if_in_use
from .._session.recording.events import Entry
from .._session.session import Session

_PLAIN = (float, int, type(None))


class Devices:
    """Gives a fit's timeline the clock of its device, and marks the devices that values lie on."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._jax: JaxClock | None = None
        self._errors_before = cuda.error_count()
        self._has_host_times = False

    @property
    def has_clock(self) -> bool:
        return self._session.timeline.device is not None

    def follow(self, device: Any) -> None:
        """Use the clock of a `torch.device`, or for None that of CUDA's current one if CUDA is in use.

        The first clock stays.
        """
        if self.has_clock:
            return
        if device is None:
            self.use(cuda_clock_if_in_use())
        elif device.type == "cuda":
            self.use(CudaClock(device))
        elif device.type != "cpu" and not self._has_host_times:
            self._has_host_times = True
            self._session.timeline.append(Entry(Settings({"host_times": True})))
            self._session.guard.note(
                f"There is no device clock for {device.type}, so work that the device does later may be "
                "booked under the next wait. Waits for input and time between steps are therefore not judged."
            )

    def watch(self, arrays: Any) -> None:
        """Use JAX's clock, and show it arrays, in any nest, that are ready once the work queued so far is
        done.
        """
        if self._jax is None:
            self._jax = JaxClock(self._session.guard)
            self._session.after_close.append(self._jax.close)
            self.use(self._jax)
        self._jax.watch(arrays)

    def mark_after(self, values: Iterable[Any]) -> Marker | None:
        """A marker that is reached once all of `values` exist, on whichever GPUs they lie."""
        pending = [value for value in values if type(value) not in _PLAIN]
        if not pending:
            return None
        return self.mark_other_gpus(pending, self._session.timeline.mark())

    def mark_other_gpus(self, values: Iterable[Any], marker: Marker | None = None) -> Marker | None:
        """Extends `marker` to the values that no marker of the clock covers."""
        for index in {value.get_device() for value in values if getattr(value, "is_cuda", False)}:
            covered = getattr(self._session.timeline.device, "index", None)
            if index != covered and (other := cuda.gpu(index).mark()) is not None:
                marker = other if marker is None else _Both(marker, other)
        return marker

    def note_errors(self) -> None:
        if cuda.error_count() > self._errors_before:
            self._session.guard.note(DEVICE_ERROR_NOTE)

    def use(self, clock: DeviceClock | None) -> None:
        if clock is not None and not self._session.closed:
            self._session.timeline.device = clock
            self._session.timers.use_device(clock)


class _Both:
    def __init__(self, *markers: Marker) -> None:
        self._markers = markers

    def reached_ns(self) -> int | None:
        times = [ns for marker in self._markers if (ns := marker.reached_ns()) is not None]
        return max(times) if len(times) == len(self._markers) else None

    def wait(self) -> None:
        for marker in self._markers:
            marker.wait()
