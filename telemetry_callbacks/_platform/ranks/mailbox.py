"""Messages from every rank to rank zero, and rank zero's latest announcement back.

Each rank has one slot in the store, and fills it only when rank zero has emptied it. So the store holds at
most one batch a rank whatever rank zero does, and what does not fit waits in the sender's bounded queue.
"""

from __future__ import annotations

import hashlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable

import msgspec

from ..._core.guard import Guard
from .greeting import Greeter, GreetingListener
from .store_thread import StoreThread
from .stores import Store, StoreGone, find_store
from .world import World

MAX_PAYLOAD_BYTES = 1 << 20
_BATCH_BYTES = 64 << 10
_OUTBOX_MESSAGES = 512
_OUTBOX_BYTES = 4 << 20
_INBOX_BYTES = 64 << 20
_MESSAGE_OVERHEAD_BYTES = 128
_POLL_SECONDS = 0.25
_QUICK_POLL_SECONDS = 0.005
# Senders that poll together keep to about this many requests a second.
_REQUESTS_PER_SECOND = 10_000
_LINGER_SECONDS = 1.0

_batch_decoder = msgspec.msgpack.Decoder(tuple[int, list[bytes]])


def deliver(store: Store, channel: str, rank: int, serial: int, payloads: list[bytes]) -> bool:
    """Put a batch in a rank's slot unless that is still full. `serial` differs from the previous batch's."""
    return store.offer(f"{_topic(channel)}/slots", rank, msgspec.msgpack.encode((serial, payloads)))


def round_trip_seconds(ranks: int) -> float:
    """Give ample time for every living rank to hear an announcement and answer it."""
    return 1.0 + 3 * poll_seconds(ranks)


def poll_seconds(ranks: int) -> float:
    """The shortest pause at which all ranks together leave the store time for other work."""
    return ranks / _REQUESTS_PER_SECOND


def _topic(channel: str) -> str:
    return "mail/" + hashlib.sha256(channel.encode(errors="backslashreplace")).hexdigest()[:16]


class Mailbox:
    """Carries messages from every rank to rank zero, and its announcements back.

    Every method but `close` returns at once, and any thread may call them.
    """

    def __init__(
        self, world: World, channel: str, guard: Guard, connect: Callable[[], Store] | None = None
    ) -> None:
        self.dropped = 0
        self.broken = False
        self.on_announcement: Callable[[], None] = lambda: None  # called on the mailbox's thread
        self._world, self._channel, self._topic, self._guard = world, channel, _topic(channel), guard
        source = find_store() if connect is None else None
        self._connect = connect if source is None else source.connect
        self._store: Store | None = None
        self._lock = threading.Lock()
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._inbox: list[tuple[int, bytes]] = []
        self._inbox_bytes = 0
        self._announcement: bytes | None = None
        self._hurried = self._ended = self._only_listening = False
        self._close_by = self._linger_until = math.inf
        self._wake = threading.Event()
        self._thread = StoreThread("telemetry-mailbox", self._run, self._ask_to_stop, lambda: self._store)
        self._thread.start()

    def send(self, payload: bytes) -> None:
        with self._lock:
            if self._ended or len(payload) > MAX_PAYLOAD_BYTES:
                self.dropped += 1
                return
            self._outbox.append(payload)
            self._outbox_bytes += len(payload)
            while len(self._outbox) > _OUTBOX_MESSAGES or self._outbox_bytes > _OUTBOX_BYTES:
                self._outbox_bytes -= len(self._outbox.popleft())
                self.dropped += 1
            first = len(self._outbox) == 1
        if first:
            self._wake.set()

    def received(self) -> list[tuple[int, bytes]]:
        """Give the messages that have come since the last call, each rank's in order.

        It also works after `close`.
        """
        with self._lock:
            messages, self._inbox, self._inbox_bytes = self._inbox, [], 0
        return messages

    def announce(self, payload: bytes) -> None:
        """Announce `payload` to all ranks.

        It replaces the last announcement, which a rank may then never see.
        """
        self._announcement = payload
        self._wake.set()

    def announcement(self) -> bytes | None:
        return self._announcement

    def hurry(self) -> None:
        if not self._hurried:
            self._hurried = True
            self._wake.set()

    def close(self, timeout: float) -> None:
        self._ask_to_stop(timeout * 0.9)
        self._thread.join(max(0.0, timeout))
        self._end()

    def _ask_to_stop(self, seconds: float) -> None:
        now = time.monotonic()
        self._linger_until = min(self._linger_until, now + min(seconds / 2, _LINGER_SECONDS))
        self._close_by = min(self._close_by, now + seconds)
        self._hurried = True
        self._wake.set()

    def _end(self) -> None:
        with self._lock:
            self._ended = True
            self.dropped += len(self._outbox)
            self._outbox.clear()
            self._outbox_bytes = 0

    def _run(self) -> None:
        with self._guard("the exchange between ranks") as shield:
            try:
                if self._connect is None:
                    raise StoreGone("there is none")
                store = self._store = self._connect()
                if store.caveat:
                    self._guard.note(store.caveat)
                try:
                    (self._collect if self._world.rank == 0 else self._forward)(store)
                finally:
                    self._store = None
                    store.close()
            except StoreGone as error:
                self.broken = True
                # Rank zero leaving first is how many healthy jobs end.
                if not self._hurried and not self._only_listening:
                    self._guard.warn(
                        "store gone",
                        f"The store that joins the ranks is out of use ({error}). "
                        "Each rank still writes its own journal.",
                    )
        self.broken |= shield.error is not None
        self._end()

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _interval(self, waiting_since: float) -> float:
        """Give the pause before the next poll: short at first, when an answer is likely, and then longer."""
        if self._hurried:
            return _QUICK_POLL_SECONDS
        return min(max((time.monotonic() - waiting_since) / 10, _QUICK_POLL_SECONDS), _POLL_SECONDS)

    def _collect(self, store: Store) -> None:
        rack, heard = f"{self._topic}/slots", f"{self._topic}/heard"
        store.open_rack(rack, self._world.size)
        store.delete(heard)
        greeter, all_heard, busy_at = Greeter(store, self._topic), False, time.monotonic()
        said: bytes | None = None
        while True:
            now, announcement = time.monotonic(), self._announcement
            closing = self._close_by < math.inf
            if not all_heard or announcement != said:
                said = announcement
                greeter.greet(b"" if announcement is None else b"!" + announcement)
                all_heard = store.add(heard, 0) >= self._world.size - 1
            if self._take(store, rack):
                busy_at = now
            if closing and (all_heard or announcement is None or now >= self._linger_until):
                break
            self._pause(self._interval(busy_at))
        greeter.withdraw()
        for key in (heard, *store.rack_keys(rack)):
            if time.monotonic() >= self._close_by:
                break
            store.delete(key)

    def _take(self, store: Store, rack: str) -> bool:
        """Move batches to the inbox while it has room. True if some rank seems to have more waiting."""
        backlog = False
        if self._inbox_bytes >= _INBOX_BYTES:
            return False
        for batches in store.take(rack):
            messages = [(rank, each) for rank, batch in batches for each in _batch_decoder.decode(batch)[1]]
            sizes = [len(batch) for _, batch in batches]
            backlog = backlog or max(sizes, default=0) > _BATCH_BYTES // 2
            with self._lock:
                self._inbox += messages
                self._inbox_bytes += sum(sizes) + len(messages) * _MESSAGE_OVERHEAD_BYTES
            if self._inbox_bytes >= _INBOX_BYTES or time.monotonic() >= self._close_by:
                break
        return backlog

    def _forward(self, store: Store) -> None:
        listener, greeted = GreetingListener(store, self._topic), False
        batch: list[bytes] = []
        serial, waiting_since = 0, time.monotonic()
        try:
            while True:
                closing = self._close_by < math.inf
                self._only_listening = self._announcement is not None and not batch and not self._outbox
                if (greeting := listener.greeting()) is not None:
                    greeted = True
                    if greeting and greeting[1:] != self._announcement:
                        is_first, self._announcement = self._announcement is None, greeting[1:]
                        self.on_announcement()
                        if is_first:
                            store.add(f"{self._topic}/heard", 1)
                if greeted and not batch and (batch := self._next_batch()):
                    waiting_since = time.monotonic()
                if batch and deliver(store, self._channel, self._world.rank, serial, batch):
                    batch, serial = [], serial + 1
                idle = not batch and not self._outbox
                if (closing and idle) or time.monotonic() >= self._close_by:
                    return
                listening = idle and self._announcement is not None
                interval = _POLL_SECONDS if listening else self._interval(waiting_since)
                self._pause(max(interval, poll_seconds(self._world.size)))
        finally:
            with self._lock:
                self.dropped += len(batch)

    def _next_batch(self) -> list[bytes]:
        batch: list[bytes] = []
        size = 0
        with self._lock:
            while self._outbox and (not batch or size + len(self._outbox[0]) <= _BATCH_BYTES):
                batch.append(self._outbox.popleft())
                size += len(batch[-1])
            self._outbox_bytes -= size
        return batch
