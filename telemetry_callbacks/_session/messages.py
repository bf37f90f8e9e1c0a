"""What other threads post to the worker, and the snapshot that it publishes for them."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._core.records import Carried, Ending, Exit, JournalRecord, StageTotals, Start
from ..sinks import Record
from ..sinks._dispatcher import Dispatcher
from .naming import Identity
from .peers import Peers


@dataclass(frozen=True)
class Launch:
    """What an attempt knows for sure just before its first step, or at its end if it had none."""

    identity: Identity
    start: Start
    start_step: int | None
    carried: Carried | None
    peers: Peers
    dispatcher: Dispatcher | None
    before_call: int = 0  # the microseconds of start-up before the framework was called


class Wake:
    """Tells the worker that there is work that should not wait for the next tick."""


@dataclass(frozen=True)
class Refresh:
    """Asks the worker for a snapshot of the present."""

    with_totals: bool
    with_summary: bool = False
    done: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Close:
    """Tells the worker to end the attempt within `seconds`.

    With `discard`, this was no fit after all, and nothing of it remains.
    """

    status: Ending
    error: str
    seconds: float
    page: bool = False
    discard: bool = False
    exit: Exit | None = None  # unless it ends in good order
    awaits_exit_code: bool = False  # it closes as if completed, but is recorded as "exited"
    began: float = field(default_factory=time.monotonic)

    @property
    def device_share(self) -> float:
        """The share of the deadline in which a device may finish its work and give up its values."""
        return 0.3 if self.status == "completed" else 0.1

    def until(self, share: float = 1.0) -> float:
        """When `share` of the deadline will have passed. Each part leaves time for those after it."""
        return self.began + share * self.seconds

    def left(self, share: float = 1.0) -> float:
        return max(0.0, self.until(share) - time.monotonic())


Message = JournalRecord | Launch | Wake | Refresh | Close


@dataclass(frozen=True)
class Snapshot:
    """The worker's latest figures, which other threads may read."""

    timer_seconds: Mapping[str, float] = field(default_factory=dict)  # the built-in timers
    carried: Carried | None = None  # the run's totals, as of the latest request for them
    summary: Record | None = None  # as sinks get it, but of the run so far; only on request
    stage: StageTotals | None = None  # of a stage that has ended
