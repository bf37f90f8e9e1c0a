"""The worker's view of the other ranks, and the messages that ranks exchange."""

from __future__ import annotations

import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._core import alert_names
from .._core.records import (
    CAUSE_RANKS,
    Causes,
    Dropped,
    Event,
    Exit,
    JournalRecord,
    Note,
    Pipeline,
    Profile,
    Survey,
    System,
    TraceNews,
)
from .._ledger.reduction.shares import Share, ShareBuilder
from .._platform.ranks.flight_recorder import Collective
from .._platform.ranks.mailbox import Mailbox
from .._platform.ranks.world import World
from .recording.events import State
from .traces.orders import TraceOrder

_PIPELINE_RANKS = 64
_NAME_WAIT_SECONDS = 30.0
DROPPED_MESSAGES = "ranks"  # the key of a `Dropped` count


class Hello(Struct, array_like=True, tag="hello", gc=False):
    """The message in which a rank tells rank zero its host, its device and its process."""

    host: str
    device_uuid: str
    pid: int = 0
    process: str = ""
    pod: str = ""


class Stuck(Struct, array_like=True, tag="stuck"):
    """The message that a rank has made no progress for the hang timeout."""

    step: int
    state: State
    pending: Collective | None = None
    seconds: float = 0.0


class Busy(Struct, array_like=True, tag="busy"):
    """The message that a rank is in a long phase, such as a save, for which the others may be waiting."""


class Moving(Struct, array_like=True, tag="moving"):
    """The message that a rank is no longer stuck or busy."""


class Present(Struct, array_like=True, tag="present"):
    """The message with which a rank answers a roll call."""


_Forwardable = System | Pipeline | Event | Note | Dropped | Exit | Causes | Profile | Survey | TraceNews


class Forwarded(Struct, array_like=True, tag="forwarded"):
    """The message that carries one of a rank's journal records to rank zero."""

    record: _Forwardable


class Bulletin(Struct, frozen=True, omit_defaults=True):
    """All that rank zero tells the other ranks. Each new one replaces the last, so none can be missed."""

    run_name: str | None = None
    roll_call: bool = False
    slowdowns: int = 0  # so far; at a new one, each rank looks for its cause
    is_in_long_phase: bool = False  # some rank is busy
    trace: TraceOrder | None = None  # the latest
    restored_count: int | None = None  # of steps or batches, where only the saved weights tell it


encode_message = msgspec.msgpack.Encoder().encode


class Peers:
    """The worker's interface to the other ranks, which `Alone`, `Follower` and `Leader` implement.

    No call but `close` waits.
    """

    bulletin = Bulletin()
    hang_event = alert_names.HANG  # the event that `on_hang` hears of

    @property
    def awaits_name(self) -> bool:
        """Whether the run's name may still come from rank zero."""
        return False

    @property
    def is_waiting(self) -> bool:
        """Whether figures of this rank's finished windows are still to come from other ranks."""
        return False

    @property
    def awaits_roll(self) -> bool:
        return False

    @property
    def dropped(self) -> int:
        """The number of messages for rank zero that were lost."""
        return 0

    def share(self, records: list[JournalRecord]) -> list[JournalRecord]:
        """Take this rank's new records, and give those for its journal."""
        return records

    def poll(self, at: int, step: int) -> list[JournalRecord]:
        """Take in what has come, and give the records that follow from it."""
        return []

    def announce(self, **news: object) -> None:
        """Change those fields of the bulletin. Only rank zero's word counts."""
        self.bulletin = replace(self.bulletin, **news)

    def report(self, progress: Stuck | Busy | Moving) -> None:
        """Tell rank zero that this rank is stuck, busy or moving again, for its verdict on a hang."""

    def call_roll(self) -> None:
        """Have rank zero find out whether another rank ended first, as this one is ending badly."""

    def hurry(self) -> None:
        """Poll the store quickly from now on, as the end is near."""

    def close(self, timeout: float) -> list[JournalRecord]:
        """Give the last records, without the ranks that have not reported."""
        return []


class Alone(Peers):
    """The `Peers` of the only rank, or of one with no store to meet the others in."""


class Connected(Peers):
    """The base of `Leader` and `Follower`: a rank that reaches the others through a mailbox."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def hurry(self) -> None:
        self._mailbox.hurry()


class Follower(Connected):
    """The `Peers` of every rank but zero, which sends its records to rank zero."""

    def __init__(self, mailbox: Mailbox, world: World, hello: Hello) -> None:
        super().__init__(mailbox)
        self._world, self._shares = world, ShareBuilder()
        self._heard: bytes | None = None
        self._name_due = time.monotonic() + _NAME_WAIT_SECONDS
        self._send(hello)

    @property
    def awaits_name(self) -> bool:
        may_come = not self._mailbox.broken and time.monotonic() < self._name_due
        return self.bulletin.run_name is None and may_come

    @property
    def dropped(self) -> int:
        return self._mailbox.dropped

    def share(self, records: list[JournalRecord]) -> list[JournalRecord]:
        for record in records:
            if isinstance(record, _Forwardable):
                if self._is_news(record):
                    self._send(Forwarded(record))
            elif (share := self._shares.add(record)) is not None:
                self._send(share)
        return records

    def poll(self, at: int, step: int) -> list[JournalRecord]:
        if (heard := self._mailbox.announcement()) is not None and heard != self._heard:
            self._heard, self.bulletin = heard, msgspec.msgpack.decode(heard, type=Bulletin)
            if self.bulletin.roll_call:
                self._mailbox.hurry()
                self._send(Present())
        return []

    def announce(self, **news: object) -> None:
        pass

    def report(self, progress: Stuck | Busy | Moving) -> None:
        self._send(progress)

    def close(self, timeout: float) -> list[JournalRecord]:
        self._mailbox.close(timeout)
        self._name_due = 0.0
        return self.poll(0, 0)

    def _send(self, message: Share | Hello | Stuck | Busy | Moving | Present | Forwarded) -> None:
        self._mailbox.send(encode_message(message))

    def _is_news(self, record: JournalRecord) -> bool:
        if isinstance(record, Pipeline):
            return self._world.rank < _PIPELINE_RANKS
        if isinstance(record, Causes | Profile | Survey):
            return self._world.rank < CAUSE_RANKS
        if isinstance(record, Dropped):
            return not self._mailbox.broken  # or each count would be one more loss
        # `Stuck` says it without the stacks.
        return not (isinstance(record, Event) and record.name == alert_names.HANG)
