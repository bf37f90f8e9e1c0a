"""One named timer, and the two kinds that cannot be started."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any

from ..._core.clock import Marker
from ..ranks.barrier import skip
from ..ranks.world import torch_distributed
from .context import Context
from .tally import Tally, TallyReading, TimerSpan


class Timer:
    """Adds up the time between `start` and `stop`, or inside a `with` block. Made by calling a `Timers`.

    Use each timer from one thread at a time.
    """

    def __init__(self, name: str, level: int, context: Context) -> None:
        self.name = name
        self._level, self._context = level, context
        self._members: tuple[int, ...] | None = None
        self._barrier = self._block_has_barrier = False
        self._start_ns: int | None = None
        self._start_marker: Marker | None = None
        # Totals only grow, so that a reset by the user and a window of the callback never meet.
        self._work = Tally()
        self._discarded = Tally()
        self._wait_ns = 0
        self._work_at_reset = TallyReading()
        self._offset_ns = 0
        self._ran = self._waited = False
        self._ignored_blocks = 0

    def start(self, barrier: bool = False) -> None:
        """Start the timer. With `barrier`, first wait for the device and for the other ranks."""
        context = self._context
        if self._start_ns is not None:
            context.misuse(RuntimeError, f"Timer {self.name!r} has already been started.")
            return
        if barrier:
            context.synchronize()
            self._meet("start")
        if context.device_hint._initialized:
            self._start_marker = context.mark()
        self._start_ns = context.now_ns()

    def stop(self, barrier: bool = False) -> None:
        """Stop the timer.

        With `barrier`, first wait for the device and for the other ranks. Both waits count.
        """
        context = self._context
        start_ns = self._start_ns
        if start_ns is None:
            context.misuse(RuntimeError, f"Timer {self.name!r} is not started.")
            return
        if barrier:
            context.synchronize()
        stop_ns = context.now_ns()
        self._start_ns = None
        self._ran = True
        if self._start_marker is None and not context.device_hint._initialized:
            self._work.ns += stop_ns - start_ns
        else:
            span = TimerSpan(start_ns, self._start_marker, stop_ns, None if barrier else context.mark())
            self._start_marker = None
            self._work.add(span, context.guard)
        if barrier:
            self._meet("stop")
            self._wait_ns += context.now_ns() - stop_ns
            self._waited = True

    def reset(self) -> None:
        """Set the elapsed time to zero. A running timer is stopped, and that run is not counted."""
        running = self._running_span()
        if running is not None:
            self._start_ns, self._start_marker, self._ran = None, None, True
            self._work.add(running, self._context.guard)
            self._discarded.add(running, self._context.guard)
        self.set_elapsed(0.0)

    def set_elapsed(self, value: float) -> None:
        """Replace the elapsed time with `value` seconds, measured some other way."""
        self._work_at_reset = self._work.reading()
        self._offset_ns = round(value * 1e9) - self._wait_ns

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Seconds since the last reset, once the device has caught up. A running timer keeps running."""
        guard, running = self._context.guard, self._start_ns is not None
        if running:
            self.stop(barrier)
        ns = self._work.total_ns(guard) - self._work_at_reset.ns(guard) + self._wait_ns + self._offset_ns
        if reset:
            self.reset()
        if running:
            self.start(barrier)
        return max(ns, 0) / 1e9

    def active_time(self) -> float:
        """Seconds in all finished runs, whatever the resets."""
        guard = self._context.guard
        return (self._work.total_ns(guard) - self._discarded.total_ns(guard) + self._wait_ns) / 1e9

    def barrier_wait_time(self) -> float:
        """The part of `active_time` spent waiting for other ranks at closing barriers."""
        return self._wait_ns / 1e9

    def with_barrier(self, barrier: bool = True) -> Timer:
        """Choose whether a `with` block starts and ends with a barrier."""
        self._barrier = barrier
        return self

    def set_barrier_group(self, barrier_group: Any) -> None:
        """Limit barriers to a torch process group or a list of ranks. None means all ranks."""
        distributed = torch_distributed()
        if barrier_group is None:
            self._members = None
        elif isinstance(barrier_group, Iterable) and not isinstance(barrier_group, str):
            self._members = tuple(sorted(set(map(int, barrier_group))))
        elif distributed is not None and isinstance(barrier_group, distributed.ProcessGroup):
            self._members = tuple(sorted(distributed.get_process_group_ranks(barrier_group)))
        elif distributed is not None and barrier_group == distributed.GroupMember.NON_GROUP_MEMBER:
            self._members = ()
        else:
            self._context.misuse(TypeError, "A barrier group is a process group, a list of ranks or None.")

    def __enter__(self) -> Timer:
        if self._start_ns is not None:
            self.start()  # misuse
            self._ignored_blocks += 1
            return self
        # Kept apart, because looking the timer up again inside the block sets `_barrier` anew.
        self._block_has_barrier = self._barrier
        self.start(self._barrier)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._ignored_blocks:
            self._ignored_blocks -= 1
        elif kind is None:
            self.stop(self._block_has_barrier)
        elif self._start_ns is not None:
            self.stop()
            if self._block_has_barrier:
                with self._context.guard("a barrier"):
                    skip(f"stop {self.name}", self._members)

    def __getstate__(self) -> dict[str, Any]:
        """Give the state for a pickle or a copy.

        A copy has the totals so far and is not running: clocks mean nothing in another process.
        """
        guard = self._context.guard
        return vars(self) | {
            "_start_ns": None,
            "_start_marker": None,
            "_work": Tally(self._work.total_ns(guard)),
            "_discarded": Tally(self._discarded.total_ns(guard)),
            "_work_at_reset": TallyReading(self._work_at_reset.ns(guard)),
        }

    def _meet(self, edge: str) -> None:
        what = f"The barrier at the {edge} of timer {self.name!r}"
        self._context.meet(f"{edge} {self.name}", what, self._members)

    def _running_span(self) -> TimerSpan | None:
        if self._start_ns is None:
            return None
        return TimerSpan(self._start_ns, self._start_marker, self._context.now_ns(), self._context.mark())


class IdleTimer(Timer):
    """Stands in for a timer that is switched off. Reading it is misuse if there is a `complaint`."""

    def __init__(self, context: Context, complaint: str | None) -> None:
        super().__init__("idle timer", 0, context)
        self._complaint = complaint

    def start(self, barrier: bool = False) -> None:
        pass

    def stop(self, barrier: bool = False) -> None:
        pass

    def set_barrier_group(self, barrier_group: Any) -> None:
        pass

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        return self.active_time()

    def active_time(self) -> float:
        if self._complaint is not None:
            self._context.misuse(RuntimeError, self._complaint)
        return 0.0


class BuiltinTimer(Timer):
    """A read-only timer. The callback does the timing, and is asked for its total when the user reads."""

    def __init__(self, name: str, level: int, context: Context) -> None:
        super().__init__(name, level, context)
        self._total_seconds: Callable[[], float] | None = None
        self._earlier_fits_ns = 0

    def follow(self, total_seconds: Callable[[], float] | None) -> None:
        """Keep the total so far, and add to it from a new source, if any."""
        self._refresh()
        self._total_seconds, self._earlier_fits_ns = total_seconds, self._work.ns

    def start(self, barrier: bool = False) -> None:
        self._context.misuse(RuntimeError, f"Timer {self.name!r} is built in, and can only be read.")

    def stop(self, barrier: bool = False) -> None:
        self.start()

    def set_elapsed(self, value: float) -> None:
        self._refresh()
        super().set_elapsed(value)

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        self._refresh()
        seconds = super().elapsed(reset=False)
        if reset:
            # Without asking again: the total may have moved on since it was read.
            super().set_elapsed(0.0)
        return seconds

    def active_time(self) -> float:
        self._refresh()
        return super().active_time()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_total_seconds": None}

    def _refresh(self) -> None:
        if self._total_seconds is not None:
            with self._context.guard("reading a built-in timer"):
                self._work.ns = self._earlier_fits_ns + round(self._total_seconds() * 1e9)
