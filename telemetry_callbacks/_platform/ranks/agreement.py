"""How all ranks come to stop at the same point, once any of them has had a notice.

Each rank that hears of the notice holds its training thread at the next point, and posts the earliest point
that it can still stop at. The last to post names the latest of those. A rank that has waited too long calls
it off instead. Only the first of those two words counts, so no rank can stop alone.

Every rank comes to a step's end, so the first one from the named point on is sure. Ranks need not share the
points between two steps: one may have fewer batches to validate. There they stop only if all arrive.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ..._core.guard import Guard
from .greeting import Greeter, GreetingListener
from .mailbox import poll_seconds
from .store_thread import StoreThread
from .stores import Store, StoreGone
from .world import World

DEADLINE_SECONDS = 10.0
_GRACE_SECONDS = 1.0  # for a word that has been claimed to be written
_IDLE_SECONDS, _BUSY_SECONDS = 0.1, 0.005
_GATHERING_SECONDS = 3.0  # how long a rank waits for the others at a point between two steps
_MAX_GATHERINGS = 4
_STOP, _GO_ON = b"stop", b"go on"


class StopPoint(NamedTuple):
    """A place in a fit where a checkpoint would be whole. Later places compare as greater."""

    step: float  # optimizer steps finished
    fetches: float = 0  # of training batches, since that step
    pauses: float = 0  # other places since that fetch, as between an evaluation's batches

    @property
    def is_step_end(self) -> bool:
        return not self.fetches and not self.pauses

    def just_after(self) -> StopPoint:
        return StopPoint(self.step, self.fetches, self.pauses + 0.5)

    def to_bytes(self) -> bytes:
        return b"%r %r %r" % tuple(map(float, self))

    @classmethod
    def from_bytes(cls, text: bytes) -> StopPoint:
        return cls(*map(float, text.split()))


_CALLED_OFF, _NEVER = StopPoint(-1), StopPoint(math.inf)


class Agreement:
    """One rank's part in agreeing on a point at which all ranks stop.

    `connect` is None for a single rank. `on_failure` is called once, on any thread.
    """

    def __init__(
        self,
        world: World,
        channel: str,
        connect: Callable[[], Store] | None,
        on_failure: Callable[[], None],
        guard: Guard,
    ) -> None:
        self.is_due = False  # all ranks stop where this one is
        self.held_since: float | None = None  # when this rank learnt of a notice, by the monotonic clock
        self._world, self._topic, self._guard = world, f"stop/{channel}", guard
        self._on_failure = [on_failure]
        self._earliest = StopPoint(0)
        self._has_notice = self._has_failed = False
        self._verdict: dict[str, StopPoint] = {}  # `setdefault` keeps the first
        self._waiting_at: StopPoint | None = None
        self._gatherings: dict[StopPoint, bool] = {}  # whether all ranks came
        self._decided, self._closing = threading.Event(), threading.Event()
        self._store: Store | None = None
        self._thread = None
        if connect is not None:
            self._thread = StoreThread(
                "telemetry-preemption", lambda: self._run(connect), lambda _: self._closing.set(), self._own
            )
            self._thread.start()

    def notice(self) -> None:
        """Tell this rank of a notice. It is safe in a signal handler."""
        self._has_notice = True
        self._hold()

    def stay_at(self, point: StopPoint) -> None:
        """Say that the training thread can stop at `point`, until it says something else."""
        self._earliest = point

    def pass_by(self, point: StopPoint) -> None:
        """Say that the training thread can no longer stop at `point`."""
        self._earliest = point.just_after()

    def reach(self, point: StopPoint) -> bool:
        """Give whether to stop at `point`, where the training thread is. That may take a moment to learn."""
        if self.held_since is None:
            self.pass_by(point)
            if self.held_since is None:  # read again, so that the other thread has seen this point or we it
                return False
        if self._thread is None:
            self.is_due = True
            return True
        while not self._decided.wait(0.05):
            self.check_deadline()
        if (verdict := self._verdict["point"]) == _CALLED_OFF:
            self.check_deadline()
        elif point >= verdict:
            self.is_due = point.is_step_end or self._wait_for_others(point, self._thread)
        return self.is_due

    def check_deadline(self) -> None:
        """Call the stop off if it is overdue.

        Any thread may do so, as a call to a frozen store never returns.
        """
        if self._thread is None or self.held_since is None:
            return
        if time.monotonic() > self.held_since + DEADLINE_SECONDS + 2 * _GRACE_SECONDS:
            self._decide(_CALLED_OFF)
        if self._verdict.get("point") == _CALLED_OFF and self._has_notice and self._on_failure:
            self._on_failure.pop()()

    def close(self, timeout: float, *, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._closing.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _own(self) -> Store | None:
        return self._store

    def _hold(self) -> None:
        self.held_since = self.held_since or time.monotonic()

    def _decide(self, point: StopPoint) -> None:
        self._verdict.setdefault("point", point)
        self._decided.set()

    def _wait_for_others(self, point: StopPoint, thread: StoreThread) -> bool:
        if len(self._gatherings) >= _MAX_GATHERINGS:
            return False
        self._waiting_at, deadline = point, time.monotonic() + _GATHERING_SECONDS + DEADLINE_SECONDS
        while point not in self._gatherings and thread.is_alive():
            if time.monotonic() > deadline:
                self._verdict["point"] = _CALLED_OFF  # the store is frozen
                self.check_deadline()
                break
            time.sleep(_BUSY_SECONDS)
        return self._gatherings.get(point, False)

    # The rest runs on the store's thread.

    def _run(self, connect: Callable[[], Store]) -> None:
        with self._guard("Agreeing on a step to stop at"):
            try:
                store = self._store = connect()
                try:
                    if (keys := self._reach_verdict(store)) is not None:
                        self._serve_gatherings(store, keys)
                finally:
                    self._store = None
                    store.close()
            except StoreGone:
                pass  # the mailbox says so
        self._decide(_NEVER if self._closing.is_set() else _CALLED_OFF)
        self.check_deadline()

    def _reach_verdict(self, store: Store) -> str | None:
        """Wait for a notice and then for the verdict. Give the keys' prefix, if there was one.

        The keys lie under a token of rank zero's, as a launcher's store outlives its workers.
        """
        leads = self._world.rank == 0
        token = os.urandom(6).hex().encode() if leads else None
        greeter, listener = (
            Greeter(store, self._topic),
            None if leads else GreetingListener(store, self._topic),
        )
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
                    self._decide(StopPoint.from_bytes(word))
                    return keys
                if time.monotonic() > deadline:
                    _say(store, keys, _CALLED_OFF.to_bytes())
            if is_closing or time.monotonic() > deadline + _GRACE_SECONDS:
                return None
            self._pause()

    def _post(self, store: Store, keys: str, is_closing: bool) -> None:
        """Post the earliest point at which this rank can stop.

        The last rank to post names the verdict. A rank whose fit is over can stop nowhere, so the others
        finish theirs too, unless it failed.
        """
        if is_closing and self._has_failed:
            _say(store, keys, _CALLED_OFF.to_bytes())
            return
        if not is_closing:
            self._hold()
            store.set(f"{keys}/notice", b"1")
        store.post(f"{keys}/points", self._world.rank, (_NEVER if is_closing else self._earliest).to_bytes())
        if store.add(f"{keys}/posted", 1) == self._world.size:
            _say(
                store, keys, max(map(StopPoint.from_bytes, store.posts(f"{keys}/points").values())).to_bytes()
            )

    def _serve_gatherings(self, store: Store, keys: str) -> None:
        verdict, has_declined = self._verdict["point"], False
        while verdict not in (_CALLED_OFF, _NEVER) and not self.is_due and not self._closing.is_set():
            if (point := self._waiting_at) is not None and point not in self._gatherings:
                self._gatherings[point] = self._gather(store, f"{keys}/{point.to_bytes().decode()}")
            elif self._earliest > verdict and not has_declined:
                # This rank's batch has come after all, so nobody need wait for it there.
                has_declined = True
                _say(store, f"{keys}/{verdict.to_bytes().decode()}", _GO_ON)
            self._pause()

    def _gather(self, store: Store, keys: str) -> bool:
        deadline = time.monotonic() + _GATHERING_SECONDS
        if store.add(f"{keys}/arrived", 1) == self._world.size:
            _say(store, keys, _STOP)
        while (word := store.get(f"{keys}/word")) is None and not self._closing.is_set():
            if time.monotonic() > deadline:
                _say(store, keys, _GO_ON)
            self._pause()
        return word == _STOP

    def _pause(self) -> None:
        seconds = _IDLE_SECONDS if self.held_since is None else _BUSY_SECONDS
        self._closing.wait(max(seconds, poll_seconds(self._world.size)))


def _say(store: Store, keys: str, word: bytes) -> None:
    """Write the word under `keys`, unless another rank has been first."""
    if store.add(f"{keys}/speakers", 1) == 1:
        store.set(f"{keys}/word", word)
