"""What the host does to a job's time: its wall clock jumps, and its processors serve other programs."""

from __future__ import annotations

from .._core import clock
from .._core.records import Note
from .._core.text import duration
from .recording.timeline import Timeline

_LEAST_JUMP_SECONDS = 2.0
_LONGEST_READING_NS = 100_000_000


class WallClockWatch:
    """Follows how far the wall clock has moved from the monotonic one, which stops while a host sleeps."""

    def __init__(self) -> None:
        self.shift = 0.0  # seconds, since the attempt began
        self._clock = clock.current
        self._first_offset = self._clock.wall() - self._clock.now_ns() / 1e9

    def check(self, step: int) -> list[Note]:
        """Bring `shift` up to date. Gives a note if it has changed."""
        before, wall, after = self._clock.now_ns(), self._clock.wall(), self._clock.now_ns()
        jump = wall - after / 1e9 - self._first_offset - self.shift
        if after - before > _LONGEST_READING_NS or abs(jump) < _LEAST_JUMP_SECONDS:
            return []
        self.shift = round(self.shift + jump, 3)
        how = "ahead, as when a host sleeps" if jump > 0 else "back"
        text = f"Near step {step:,}, the wall clock jumped {duration(abs(jump))} {how}. That is not job time."
        return [Note(text)]


class ProcessorTime:
    """Measures the shares of its time in which the training thread ran, and waited for a free processor."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.restart()

    def restart(self) -> None:
        self._thread = self._timeline.native_id
        self._since_ns, self._before_ns = self._timeline.now_ns(), clock.current.processor_ns(self._thread)

    def shares(self) -> tuple[float, float]:
        """Give both shares since the last `restart`, or 0 where the system does not say."""
        elapsed = max(1, self._timeline.now_ns() - self._since_ns)
        times = zip(clock.current.processor_ns(self._thread), self._before_ns, strict=True)
        running, waiting = (round(min(1.0, max(0, now - before) / elapsed), 4) for now, before in times)
        return running, waiting
