"""Barriers and gathers that end by a deadline, whatever the other ranks and the store do.

They belong to the process, so ranks meet by name however many `Timers` each has made.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, TimeoutError

from ..._core.guard import Guard
from ..._core.text import name_ranks
from .meeting import Combine, MeetingCall, Meetings, Outcome
from .store_thread import StoreThread
from .stores import Store, StoreGone, StoreSource, find_store
from .world import detect_world

# How long past its deadline a meeting may take to find out who is missing.
_GRACE_SECONDS = 1.0
_TEND_SECONDS = 0.05
_NO_ANSWER = "the store, which rank 0 or its launcher hosts, does not answer"

_MeetingRequest = tuple[MeetingCall, "Future[Outcome]"]


class Barrier:
    """Lets a group of ranks meet by a deadline.

    It hands each meeting to a thread, because a call to a frozen store never returns.
    """

    def __init__(self, source: StoreSource, rank: int, members: Sequence[int]) -> None:
        self.source, self._rank, self._members = source, rank, members
        self._numbers: Counter[str] = Counter()
        self._turn = threading.Lock()
        self._handover = threading.Lock()
        self._requests: queue.SimpleQueue[_MeetingRequest | None] = queue.SimpleQueue()
        self._latest: _MeetingRequest | None = None
        self._thread: StoreThread | None = None
        self._store: Store | None = None
        self._meetings: Meetings | None = None
        self._trouble: str | None = None

    def meet(
        self, name: str, timeout: float, payload: bytes = b"", combine: Combine | None = None
    ) -> Outcome:
        with self._turn:
            self._numbers[name] += 1
            if self._trouble is not None:
                return Outcome(trouble=self._trouble)
            if self._latest is not None and not self._latest[1].done():
                return Outcome(trouble=_NO_ANSWER)
            call = MeetingCall(name, self._numbers[name], time.monotonic() + timeout, payload, combine)
            answer: Future[Outcome] = Future()
            self._latest = (call, answer)
            with self._handover:
                self._requests.put(self._latest)
                if self._thread is None:
                    thread = StoreThread("telemetry-barrier", self._run, self._abandon, lambda: self._store)
                    thread.start()
                    self._thread = thread
            try:
                return answer.result(min(timeout + _GRACE_SECONDS, threading.TIMEOUT_MAX))
            except TimeoutError:
                return Outcome(timed_out=True, trouble=_NO_ANSWER)
            except KeyboardInterrupt:
                call.abandoned = True
                raise

    def skip(self, name: str) -> None:
        """Stay away from a meeting, and still count it, so that the next one is the same on all ranks."""
        self._numbers[name] += 1

    def rest(self, timeout: float) -> None:
        """End the thread. The next meeting starts another."""
        thread = self._thread
        if thread is not None:
            self._requests.put(None)
            if self._latest is None or self._latest[1].done():
                thread.join(timeout)

    def retire(self) -> None:
        """End the barrier for good, once its process group is gone."""
        self._trouble = "its process group was destroyed"
        self._abandon(0.0)
        with self._handover:
            if self._thread is None:
                self._disconnect()

    def _abandon(self, seconds: float) -> None:
        if self._latest is not None:
            self._latest[0].abandoned = True
        self._requests.put(None)

    def _disconnect(self) -> None:
        store, self._store, self._meetings = self._store, None, None
        if store is not None:
            store.close()

    def _run(self) -> None:
        while True:
            tending = self._meetings is not None and self._meetings.needs_tending and self.source.is_current()
            try:
                request = self._requests.get(timeout=_TEND_SECONDS if tending else None)
            except queue.Empty:
                if self.source.is_current():
                    self._serve(None)
                continue
            if request is not None:
                request[1].set_result(self._serve(request[0]))
                continue
            with self._handover:
                if self._requests.empty():
                    if self._trouble is not None:
                        self._disconnect()
                    self._thread = None
                    return

    def _serve(self, call: MeetingCall | None) -> Outcome:
        with Guard()("a barrier") as shield:
            try:
                if self._meetings is None:
                    self._store = self.source.connect()
                    self._meetings = Meetings(self._store, self._rank, self._members)
                if call is not None:
                    return self._meetings.attend(call)
                self._meetings.tend()
                return Outcome()
            except StoreGone as error:
                self._trouble = f"the store, which rank 0 or its launcher hosts, is out of use ({error})"
        if shield.error is not None:
            self._trouble = f"it failed with {type(shield.error).__name__}"
        self._disconnect()
        return Outcome(trouble=self._trouble)


_barriers: dict[tuple[int, ...] | None, Barrier] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_barriers.clear)


def meet(
    name: str,
    timeout: float,
    members: tuple[int, ...] | None = None,
    payload: bytes = b"",
    combine: Combine | None = None,
) -> Outcome:
    """Wait for `members` (sorted; all ranks by default) to make their same call with this `name`.

    One of them runs `combine` over the payloads of those who came, and all get its result.
    """
    barrier = _barrier_for(members)
    return barrier if isinstance(barrier, Outcome) else barrier.meet(name, timeout, payload, combine)


def skip(name: str, members: tuple[int, ...] | None = None) -> None:
    barrier = _barrier_for(members)
    if isinstance(barrier, Barrier):
        barrier.skip(name)


def rest(timeout: float) -> None:
    """End the barriers' threads, until the next meeting."""
    for barrier in list(_barriers.values()):
        barrier.rest(timeout)


def _barrier_for(members: tuple[int, ...] | None) -> Barrier | Outcome:
    """The group's barrier, or the outcome of any meeting where there cannot be one."""
    barrier = _barriers.get(members)
    if barrier is not None:
        if barrier.source.is_current():
            return barrier
        _barriers.pop(members).retire()
    world = detect_world()
    everyone = range(world.size)
    ranks = everyone if members is None else tuple(rank for rank in members if rank in everyone)
    if len(ranks) <= 1 or world.rank not in ranks:
        return Outcome()
    if members is not None and len(ranks) == world.size:
        return _barrier_for(None)
    source = find_store()
    if source is None:
        return Outcome(trouble="there is no torch process group or jax.distributed client to meet through")
    return _barriers.setdefault(members, Barrier(source, world.rank, ranks))


def complaint(outcome: Outcome, what: str, timeout: float) -> str | None:
    """What to tell the user about a meeting, or None if all came."""
    if outcome.trouble is not None:
        return f"{what} went on without the other ranks: {outcome.trouble}."
    if outcome.late:
        return f"{what} was reached by this rank after the others had gone on."
    if not outcome.missing:
        return None
    if outcome.timed_out:
        return (
            f"{what} waited {timeout:g} s for {name_ranks(outcome.missing)} and went on. "
            "A missing rank is not waited for again until it comes back."
        )
    return f"{what} went on without {name_ranks(outcome.missing)}, missing since an earlier deadline."
