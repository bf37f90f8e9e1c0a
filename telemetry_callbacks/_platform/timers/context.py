"""What the timers of one group share: the clocks, the way to the other ranks, and the answer to misuse."""

from __future__ import annotations

import re
from typing import Any, Protocol

from ..._core import clock
from ..._core.clock import DeviceClock, Marker
from ..._core.guard import Guard
from ..probes.device_clocks import DeviceHint, cuda_clock_if_in_use, cuda_hint, wait_for_jax
from ..ranks import barrier
from ..ranks.meeting import Combine, Outcome


class WaitBook(Protocol):
    """Where a callback books the time spent in meetings."""

    def begin(self) -> Any: ...

    def end(self, wait: Any) -> None: ...


class Context:
    """The clocks, guard and barriers that the timers of one group share."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.forgiving = False
        self.guard = Guard()
        self.waits: WaitBook | None = None
        self.now_ns = clock.current.now_ns
        self.use_device(None)

    def use_device(self, device: DeviceClock | None) -> None:
        """Set the device whose clock the timers follow.

        With None, CUDA is used from whenever the program starts it.
        """
        self._device = device
        # Asked at every start and stop, so that on the CPU they go no further.
        self.device_hint = cuda_hint() if device is None else DeviceHint()

    def __getstate__(self) -> tuple[float, bool]:
        return self.timeout_seconds, self.forgiving

    def __setstate__(self, state: tuple[float, bool]) -> None:
        vars(self).update(vars(Context(state[0])), forgiving=state[1])

    def misuse(self, kind: type[Exception], message: str) -> None:
        if not self.forgiving:
            raise kind(message)
        # Once for each kind of misuse, whatever the timer's name.
        self.guard.warn(re.sub(r"'.*'", "", message), message)

    def mark(self) -> Marker | None:
        if self._device is None:
            self.use_device(cuda_clock_if_in_use())
        if self._device is not None:
            with self.guard.outside("marking the device's clock"):
                return self._device.mark()
        return None

    def synchronize(self) -> None:
        if self._device is None:
            self.use_device(cuda_clock_if_in_use())
        with self.guard.outside("waiting for the device"):
            if self._device is None:
                wait_for_jax()
            else:
                self._device.synchronize()

    def meet(
        self,
        name: str,
        what: str,
        members: tuple[int, ...] | None = None,
        payload: bytes = b"",
        combine: Combine | None = None,
    ) -> Outcome:
        with self.guard("a barrier"):
            waits = self.waits
            wait = waits.begin() if waits is not None else None
            try:
                outcome = barrier.meet(name, self.timeout_seconds, members, payload, combine)
            finally:
                if waits is not None:
                    waits.end(wait)
            complaint = barrier.complaint(outcome, what, self.timeout_seconds)
            if complaint is not None:
                # Once for each cause, however many timers run into it.
                self.guard.warn(outcome.trouble or f"absent {outcome.late or outcome.missing}", complaint)
            return outcome
        return Outcome()
