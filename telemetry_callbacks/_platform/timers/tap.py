"""How a callback reads the user's timers during one fit, without disturbing them."""

from __future__ import annotations

from collections.abc import Callable

from ..._core import clock
from ..._core.clock import DeviceClock
from ..._core.guard import Guard
from ..ranks.barrier import rest
from .context import WaitBook
from .tally import TallyReading
from .timer import BuiltinTimer
from .timers import Timers

BARRIER_WAIT_SUFFIX = "/barrier_wait"
_THREAD_JOIN_SECONDS = 0.5
_ZERO = TallyReading()


class TimerCut:
    """The timers' share of one window. Any thread may read it, and nothing here blocks."""

    def __init__(self, readings: dict[str, tuple[TallyReading, TallyReading]], guard: Guard) -> None:
        self._readings, self._guard = readings, guard

    def ready(self) -> bool:
        """Whether the device has reached every stamp in this window."""
        return all(reading.ready(self._guard) for pair in self._readings.values() for reading in pair)

    def microseconds(self) -> dict[str, int]:
        """Time by name, for timers that ran. Before `ready`, unreached stamps count as the host saw them."""
        # Totals are rounded before they are subtracted, so that no error builds up over the windows.
        return {
            name: max(0, after.ns(self._guard) // 1000 - before.ns(self._guard) // 1000)
            for name, (before, after) in self._readings.items()
        }


class TimerTap:
    """Cuts the user's timers into windows for a callback.

    It is for the training thread. The first cut begins when the tap is made.
    """

    def __init__(self, timers: Timers, guard: Guard, device: DeviceClock | None = None) -> None:
        self._timers, self._context, self._guard = timers, timers._context, guard
        self._guard_before = self._context.guard
        self._context.guard = guard
        self._context.now_ns = clock.current.now_ns
        self._previous: dict[str, TallyReading] = {}
        self._builtins: list[BuiltinTimer] = []
        self._closed = False
        self.use_device(device)
        self._cut(everything=True)

    def use_device(self, device: DeviceClock | None) -> None:
        """Set the device whose clock the timers follow.

        With None, the timers look for CUDA by themselves, as they do outside a fit.
        """
        if not self._closed:
            self._context.use_device(device)

    def book_waits(self, waits: WaitBook) -> None:
        self._context.waits = waits

    def cut(self) -> TimerCut:
        return self._cut(everything=False)

    def add_builtin(self, name: str, level: int, total_seconds: Callable[[], float]) -> None:
        """Add a read-only timer, if the log level allows it.

        `total_seconds` counts this fit alone. It is called when the user reads, and once by `close`.
        """
        timers = self._timers
        if not timers._enabled or level > timers._log_level:
            return
        timer = timers._timers.get(name)
        if not isinstance(timer, BuiltinTimer):
            timer = timers._timers[name] = BuiltinTimer(name, level, self._context)
        timer.follow(total_seconds)
        self._builtins.append(timer)

    def barrier(self, name: str) -> None:
        if self._timers._enabled:
            self._context.synchronize()
            self._context.meet(f"callback {name}", f"The barrier {name!r}")

    def close(self) -> None:
        if self._closed:
            return
        self.use_device(None)
        self._closed = True
        for timer in self._builtins:
            timer.follow(None)
        self._context.guard, self._context.waits = self._guard_before, None
        rest(_THREAD_JOIN_SECONDS)

    def _cut(self, everything: bool) -> TimerCut:
        now: dict[str, TallyReading] = {}
        for name, timer in list(self._timers._timers.items()):
            if isinstance(timer, BuiltinTimer):
                continue
            running = timer._running_span()
            if everything or timer._ran or running is not None:
                timer._ran = False
                now[name] = timer._work.reading(running)
            if timer._waited or (everything and timer._wait_ns):
                timer._waited = False
                now[name + BARRIER_WAIT_SUFFIX] = TallyReading(timer._wait_ns)
        readings = {name: (self._previous.get(name, _ZERO), reading) for name, reading in now.items()}
        self._previous.update(now)
        return TimerCut(readings, self._guard)
