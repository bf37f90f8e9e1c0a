"""How all ranks come to stop after the same step, once any of them has had a notice.

Each rank that hears of the notice holds its training thread at the next step's end, and posts the earliest
step that it can still stop after. The last to post names the latest of those. A rank that has waited too long
calls it off instead. Only the first of those two words counts, so no rank can stop alone.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable

from ..._core.guard import Guard
from .greeting import Greeter, Listener
from .mailbox import poll_seconds
from .store_thread import StoreThread
from .stores import Store, StoreGone
from .world import World

DEADLINE_SECONDS = 10.0
_GRACE_SECONDS = 1.0  # for a word that has been claimed to be written
_IDLE_SECONDS, _BUSY_SECONDS = 0.1, 0.005
_CALLED_OFF = -1.0


class Agreement:
    """`connect` is None for a single rank. `on_failure` is called once, on any thread."""

    def __init__(
        self,
        world: World,
        channel: str,
        connect: Callable[[], Store] | None,
        on_failure: Callable[[], None],
        guard: Guard,
    ) -> None:
        self.is_due = False  # the agreed step is over
        self._world, self._topic, self._guard = world, f"stop/{channel}", guard
        self._on_failure = [on_failure]
        self._passed = -1
        self._has_notice = self._has_failed = False
        self._held_since: float | None = None
        self._verdict: dict[str, float] = {}  # `setdefault` keeps the first
        self._decided, self._closing = threading.Event(), threading.Event()
        self._store: Store | None = None
        self._thread = None
        if connect is not None:
            self._thread = StoreThread(
                "telemetry-preemption", lambda: self._run(connect), lambda _: self._closing.set(), self._own
            )
            self._thread.start()

    def notice(self) -> None:
        """Safe in a signal handler."""
        self._has_notice = True
        self._hold()

    def reach(self, step: int) -> bool:
        """The training thread has finished `step`. Whether to stop, which may take a moment to learn."""
        if self._held_since is None:
            self._passed = step
            if self._held_since is None:  # read again, so that the other thread has seen this step or we it
                return False
        if self._thread is None:
            self._decide(step)
        while not self._decided.wait(0.05):
            self.check_deadline()
        if self._verdict["step"] == _CALLED_OFF:
            self.check_deadline()
        else:
            self.is_due = step >= self._verdict["step"]
        return self.is_due

    def check_deadline(self) -> None:
        """From any thread, since a call to a frozen store never returns."""
        if self._thread is None or self._held_since is None:
            return
        if time.monotonic() > self._held_since + DEADLINE_SECONDS + 2 * _GRACE_SECONDS:
            self._decide(_CALLED_OFF)
        if self._verdict.get("step") == _CALLED_OFF and self._has_notice and self._on_failure:
            self._on_failure.pop()()

    def close(self, timeout: float, *, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._closing.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _own(self) -> Store | None:
        return self._store

    def _hold(self) -> None:
        self._held_since = self._held_since or time.monotonic()

    def _decide(self, step: float) -> None:
        self._verdict.setdefault("step", step)
        self._decided.set()

    def _run(self, connect: Callable[[], Store]) -> None:
        with self._guard("Agreeing on a step to stop at"):
            try:
                store = self._store = connect()
                try:
                    self._take_part(store)
                finally:
                    self._store = None
                    store.close()
            except StoreGone:
                pass  # the mailbox says so
        self._decide(math.inf if self._closing.is_set() else _CALLED_OFF)
        self.check_deadline()

    def _take_part(self, store: Store) -> None:
        """The keys lie under a token of rank zero's, as a launcher's store outlives its workers."""
        leads = self._world.rank == 0
        token = os.urandom(6).hex().encode() if leads else None
        greeter, listener = Greeter(store, self._topic), None if leads else Listener(store, self._topic)
        has_posted, deadline = False, math.inf
        while True:
            is_closing = self._closing.is_set()
            if listener is not None:
                token = token or listener.greeting()
            elif token is not None:
                greeter.greet(token)
            if token is not None:
                keys = f"{self._topic}/{token.decode()}"
                if not has_posted and (is_closing or self._has_notice or store.get(f"{keys}/notice")):
                    has_posted, deadline = True, time.monotonic() + DEADLINE_SECONDS
                    self._post(store, keys, is_closing)
                if has_posted and (word := store.get(f"{keys}/word")) is not None:
                    return self._decide(float(word))
                if time.monotonic() > deadline:
                    _say(store, keys, _CALLED_OFF)
            if is_closing or time.monotonic() > deadline + _GRACE_SECONDS:
                return None
            pause = _IDLE_SECONDS if self._held_since is None else _BUSY_SECONDS
            self._closing.wait(max(pause, poll_seconds(self._world.size)))

    def _post(self, store: Store, keys: str, is_closing: bool) -> None:
        """A rank whose fit is over can stop at no step, so the others finish theirs too, unless it failed."""
        if is_closing and self._has_failed:
            _say(store, keys, _CALLED_OFF)
            return
        if not is_closing:
            self._hold()
            store.set(f"{keys}/notice", b"1")
        store.post(f"{keys}/steps", self._world.rank, b"inf" if is_closing else b"%d" % (self._passed + 1))
        if store.add(f"{keys}/posted", 1) == self._world.size:
            _say(store, keys, max(map(float, store.posts(f"{keys}/steps").values())))


def _say(store: Store, keys: str, step: float) -> None:
    if store.add(f"{keys}/speakers", 1) == 1:
        store.set(f"{keys}/word", repr(step).encode())
