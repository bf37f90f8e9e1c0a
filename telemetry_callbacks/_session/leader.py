"""Rank zero's side of the exchange: it turns what the ranks send into journal records."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._core import alert_names
from .._core.guard import Guard
from .._core.records import (
    Causes,
    Dropped,
    Event,
    Exit,
    JournalRecord,
    Note,
    Pipeline,
    Profile,
    RankSums,
    Roster,
    Survey,
    System,
    TraceNews,
)
from .._core.text import duration, name_ranks
from .._ledger.reduction.reduction import Reducer
from .._ledger.reduction.shares import LAST, Share, ShareBuilder
from .._ledger.reduction.stragglers import LagTotals, is_group
from .._platform.ranks.mailbox import Mailbox
from .._platform.ranks.world import World
from .hangs import HangVerdict
from .peers import DROPPED_MESSAGES, Busy, Connected, Forwarded, Hello, Moving, Present, Stuck, encode_message
from .roll_call import RollCall

WINDOW_DEADLINE_SECONDS = 10.0
_MAX_HELD_WINDOWS = 512
_MAX_PEER_MESSAGES = 32  # notes and events; thousands of ranks tend to say the same thing
_MAX_ANNOUNCED = 8
_SLOW_IN = {"data": "in data", "compute": "in compute", "other": "between steps"}


class _ShareHead(Struct, array_like=True, tag="share"):
    """The key at the head of a share, whose rest stays encoded until its window is reduced."""

    key: int


_decode = msgspec.msgpack.Decoder(_ShareHead | Hello | Stuck | Busy | Moving | Present | Forwarded).decode
_decode_share = msgspec.msgpack.Decoder(Share).decode


class Leader(Connected):
    """Rank zero's `Peers`, which gathers and reduces what the other ranks send.

    A window is reduced once all ranks are in, or at its deadline without the rest.
    """

    hang_event = alert_names.HANG_RANKS

    def __init__(
        self, mailbox: Mailbox, world: World, hello: Hello, hang_timeout: float | None, guard: Guard
    ) -> None:
        super().__init__(mailbox)
        self._size, self._guard = world.size, guard
        self._verdict = HangVerdict(hang_timeout or 0.0, world.size)
        self._roll = RollCall(world.size)
        self._ended: set[int] = set()
        self._busy: set[int] = set()
        self._dropped: dict[int, int] = {}
        self._builder = ShareBuilder()
        self._reducer = Reducer(world.size)
        self._own: deque[tuple[Share, float]] = deque()
        self._theirs: dict[int, dict[int, bytes]] = {}
        self._done_until = -(2**62)
        self._lags = LagTotals()
        self._compared_until = (0, 0)
        self._announced: set[int] = set()
        self._hellos = {0: hello}
        self._roster_size = 0
        self._uuids: set[str] = set()
        self._samplers = {hello.host: 0}  # by host, the one rank whose samples count
        self._first_pods = {hello.host: hello.pod}
        self._heard: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._own)

    @property
    def awaits_roll(self) -> bool:
        return self._roll.is_open

    @property
    def dropped(self) -> int:
        return sum(self._dropped.values())

    def share(self, records: list[JournalRecord]) -> list[JournalRecord]:
        for record in records:
            if (share := self._builder.add(record)) is not None:
                self._own.append((share, time.monotonic()))
        return [self._narrowed(record) if isinstance(record, System) else record for record in records]

    def poll(self, at: int, step: int) -> list[JournalRecord]:
        return [
            *self._collect(),
            *self._roll.conclude(self._hellos, self._ended, not self._mailbox.broken),
            *self._verdict.give_if_due(at, step, self._ended),
        ]

    def call_roll(self) -> None:
        self._roll.open()
        if self._roll.is_open:
            self.announce(roll_call=True)

    def announce(self, **news: object) -> None:
        super().announce(**news)
        self._mailbox.announce(encode_message(self.bulletin))

    def report(self, progress: Stuck | Busy | Moving) -> None:
        self._hear(0, progress)

    def close(self, timeout: float) -> list[JournalRecord]:
        records = self._collect(give_up=True)
        self._mailbox.close(timeout)
        return records

    def _hear(self, rank: int, progress: Stuck | Busy | Moving) -> None:
        if isinstance(progress, Busy):
            self._busy.add(rank)
        else:
            self._verdict.hear(rank, progress)
        if isinstance(progress, Moving):
            self._busy.discard(rank)
        if bool(self._busy) != self.bulletin.is_in_long_phase:
            self.announce(is_in_long_phase=bool(self._busy))

    def _collect(self, *, give_up: bool = False) -> list[JournalRecord]:
        records: list[JournalRecord] = []
        for rank, payload in self._mailbox.received():
            with self._guard.outside("Reading another rank's message"):
                self._file(rank, payload, records)
        give_up = give_up or self._mailbox.broken
        while self._own:
            own, since = self._own[0]
            theirs = self._theirs.get(own.key, {})
            all_in = len(theirs.keys() | self._ended) >= self._size - 1
            overdue = time.monotonic() - since > WINDOW_DEADLINE_SECONDS or len(self._own) > _MAX_HELD_WINDOWS
            if not (all_in or overdue or give_up):
                break
            self._own.popleft()
            self._theirs.pop(own.key, None)
            self._done_until = max(self._done_until, own.key)
            records += self._roster()
            records += self._reduce(own, theirs, leave=give_up and not theirs)
        return records

    def _reduce(self, own: Share, theirs: dict[int, bytes], *, leave: bool) -> list[JournalRecord]:
        """Reduce one window's shares to records.

        With `leave`, a report reduces it instead, from the journals of the ranks that were lost.
        """
        records: list[JournalRecord] = []
        records += self._reducer.take_sums() if leave else self._reducer.reduce_each(own, self._read(theirs))
        if len(theirs) < self._size - 1 and own.blocks:
            missing = [rank for rank in range(1, self._size) if rank not in theirs]
            message = f"No figures came from {name_ranks(missing)} for the steps from {own.key}."
            self._guard.warn("missing ranks", message, noted=False)
        if records and isinstance(sums := records[-1], RankSums):
            self._lags.add(sums)
            self._compared_until = (sums.at, sums.step)
        elif own.key != LAST:
            return records
        return records + self._name_stragglers(is_last=own.key == LAST)

    def _read(self, theirs: dict[int, bytes]) -> Iterator[tuple[int, Share]]:
        for rank in sorted(theirs):
            try:
                yield rank, _decode_share(theirs[rank])
            except msgspec.DecodeError as error:
                self._guard.fault("Reading another rank's message", error)

    def _name_stragglers(self, *, is_last: bool) -> list[JournalRecord]:
        """Give an event for each slow rank that has not been announced yet."""
        at, step = self._compared_until
        events: list[JournalRecord] = []
        stragglers = self._lags.stragglers(so_far=not is_last)
        slow = {straggler.rank for straggler in stragglers}
        hosts = [
            self._hellos[rank].host if rank in self._hellos else "" for rank in range(self._size) if slow
        ]
        if is_group(slow, self._size, hosts) and len(self._announced) < _MAX_ANNOUNCED:
            if slow - self._announced and not is_group(self._announced, self._size, hosts):
                where = _SLOW_IN[stragglers[0].cause]
                message = f"Stragglers: {name_ranks(slow)} are slow {where}, as of step {step}."
                events.append(Event(at, step, alert_names.STRAGGLER, message, stragglers[0].rank))
            self._announced |= slow
        for rank, cause, lost in stragglers:
            if rank not in self._announced and len(self._announced) < _MAX_ANNOUNCED:
                self._announced.add(rank)
                where = f" on {self._hellos[rank].host}" if rank in self._hellos else ""
                message = (
                    f"Straggler: rank {rank}{where} is slow {_SLOW_IN[cause]}, and had held the job up for "
                    f"{duration(lost / 1e6)} by step {step}."
                )
                events.append(Event(at, step, alert_names.STRAGGLER, message, rank))
        return events

    def _file(self, rank: int, payload: bytes, records: list[JournalRecord]) -> None:
        message = _decode(payload)
        if isinstance(message, _ShareHead):
            if message.key == LAST:
                self._ended.add(rank)
                self._hear(rank, Moving())
            has_room = message.key in self._theirs or len(self._theirs) < _MAX_HELD_WINDOWS
            if message.key == LAST or (message.key > self._done_until and has_room):
                self._theirs.setdefault(message.key, {})[rank] = payload
        elif isinstance(message, Stuck | Busy | Moving):
            self._hear(rank, message)
        elif isinstance(message, Hello):
            self._hellos[rank] = message
        elif isinstance(message, Present):
            self._roll.hear_answer(rank)
        elif isinstance(record := message.record, System):
            # Pods that share a node each have their own memory and devices.
            pod = self._hellos[rank].pod if rank in self._hellos else ""
            if self._first_pods.setdefault(record.host, pod) != pod:
                record = replace(record, host=f"{record.host}/{pod}")
            sampler = self._samplers[record.host] = min(rank, self._samplers.get(record.host, rank))
            if rank == sampler:
                records.append(self._narrowed(record))
        elif isinstance(record, Pipeline | Causes | Profile | Survey | TraceNews):
            records.append(record)
        elif isinstance(record, Exit):
            records += self._roll.hear_exit(record)
        elif isinstance(record, Dropped):
            self._dropped[rank] = record.counts.get(DROPPED_MESSAGES, 0)
        else:
            text = record.text if isinstance(record, Note) else record.message
            if text not in self._heard and len(self._heard) < _MAX_PEER_MESSAGES:
                self._heard.add(text)
                if isinstance(record, Event):
                    records.append(replace(record, rank=rank, message=f"Rank {rank}: {text}"))
                elif not self._guard.has_noted(text):
                    records.append(Note(f"Rank {rank}: {text}"))

    def _roster(self) -> list[Roster]:
        if len(self._hellos) == self._roster_size:
            return []
        self._roster_size = len(self._hellos)
        hellos = [self._hellos.get(rank, Hello("", "")) for rank in range(self._size)]
        uuids = [hello.device_uuid for hello in hellos]
        self._uuids = set(uuids) if all(uuids) else set()
        return [Roster([hello.host for hello in hellos], uuids if any(uuids) else [])]

    def _narrowed(self, sample: System) -> System:
        """Keep only this job's devices in a hardware sample.

        Another job's GPU on a shared host is not ours to report.
        """
        ours = [device for device in sample.devices if device.uuid in self._uuids]
        return replace(sample, devices=ours) if ours else sample
