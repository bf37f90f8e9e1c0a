"""The protocol of a barrier or gather in a store.

The n-th meeting of a name on one rank is the n-th on all. Each rank posts on that meeting's board and
counts itself in. The last to come, or the first to run out of time, writes the verdict and clears the
board; the rest poll the verdict. A name has one verdict key, overwritten, so keys do not pile up.

A rank that missed a meeting is excused from later ones until it signals that it is back.
"""

from __future__ import annotations

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from .greeting import Greeter, GreetingListener
from .stores import Store

_MIN_POLL_SECONDS = 0.0001
_MAX_POLL_SECONDS = 0.02
_REQUESTS_PER_SECOND = 50_000
_VERDICT_SECONDS = 0.5

Combine = Callable[[dict[int, bytes]], bytes]


@dataclass
class MeetingCall:
    """One rank's request to attend a meeting, with its deadline and payload."""

    name: str
    number: int
    deadline: float
    payload: bytes = b""
    combine: Combine | None = None
    abandoned: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a meeting went for this rank: who was missing, or what went wrong.

    `result` is what `combine` made of the payloads, if this rank got to see it.
    """

    missing: Sequence[int] = ()
    result: bytes | None = None
    timed_out: bool = False
    late: bool = False
    trouble: str | None = None


class _MeetingResult(msgspec.Struct, array_like=True):
    number: int = 0
    missing: tuple[int, ...] = ()
    result: bytes | None = None
    timed_out: bool = False
    # Timeouts since a rank last came back, and the first meeting at which one may do so again.
    strikes: int = 0
    readmit_at: int = 0


_verdict_decoder = msgspec.msgpack.Decoder(_MeetingResult)


class Meetings:
    """One rank's part in the meetings of a group of ranks. For one thread at a time."""

    def __init__(self, store: Store, rank: int, members: Sequence[int]) -> None:
        self._store, self._rank, self._members = store, rank, members
        # Added to a meeting's count by a rank that wants to write the verdict. The first to do so may.
        # No larger than it has to be: JAX's counters hold 32 bits.
        self._claim = len(members) + 1
        topic = f"meet/{_digest(repr(members))}"
        self._greeter = Greeter(store, topic) if rank == members[0] else None
        self._listener = None if self._greeter else GreetingListener(store, topic)
        self._prefix = f"{topic}/{secrets.token_hex(8)}" if self._greeter else None
        self._all_have_met = False
        self._left_before_greeting: dict[str, MeetingCall] = {}
        self._silent: set[int] = set()
        self._signalled: dict[str, int] = {}

    @property
    def needs_tending(self) -> bool:
        """Whether a rank may be waiting for `tend` to be called."""
        return bool(self._left_before_greeting) or (self._greeter is not None and not self._all_have_met)

    def tend(self) -> None:
        """Agree on this set of workers' key prefix, which the group's first rank chooses."""
        if self._greeter is not None and self._prefix is not None and not self._all_have_met:
            self._greeter.greet(self._prefix.encode())
        if self._listener is not None and self._prefix is None and (greeting := self._listener.greeting()):
            self._prefix = greeting.decode()
            # The leader has come at last, and must not wait at meetings that we have already left.
            while self._left_before_greeting:
                self._meet(self._left_before_greeting.popitem()[1])

    def attend(self, call: MeetingCall) -> Outcome:
        began = time.monotonic()
        self.tend()
        while self._prefix is None:
            excused = bool(self._left_before_greeting)
            if excused or call.abandoned or time.monotonic() >= call.deadline:
                call.deadline = began
                self._left_before_greeting[call.name] = call
                return Outcome(missing=self._members[:1], timed_out=not excused)
            self._pause(began)
            self.tend()
        return self._meet(call)

    def _meet(self, call: MeetingCall) -> Outcome:
        store, began = self._store, time.monotonic()
        key = f"{self._prefix}/{_digest(call.name)}"
        board, counter = f"{key}/board{call.number}", f"{key}/count{call.number}"
        verdict = self._verdict(key)
        if verdict.number >= call.number:
            return self._leave(call, key, verdict)

        store.post(board, self._rank, call.payload)
        count = store.add(counter, 1)
        excused = self._silent.union(verdict.missing)
        checked = 0
        while not call.abandoned:
            now = time.monotonic()
            complete = count != checked and self._is_complete(call, key, verdict, excused, count)
            checked = count
            if (complete or now >= call.deadline) and count < self._claim:
                count = store.add(counter, self._claim)
                if count < 2 * self._claim and (verdict := self._verdict(key)).number < call.number:
                    verdict = self._decide(call, key, verdict, timed_out=not complete)
            if verdict.number < call.number:
                verdict = self._verdict(key)
            if verdict.number >= call.number:
                # Whoever may have written to these keys after the verdict removes them.
                if count >= self._claim or excused or verdict.missing or verdict.number > call.number:
                    store.delete(board)
                    store.delete(counter)
                self._let_rank_zero_leave_last(call, key, verdict)
                return self._leave(call, key, verdict)
            if now >= max(call.deadline, began) + _VERDICT_SECONDS:
                break
            self._pause(began)
            self.tend()
            if excused and count < self._claim:
                count = int(store.get(counter) or 0)
        return Outcome(timed_out=True, trouble="the rank that was closing it fell silent")

    def _is_complete(
        self, call: MeetingCall, key: str, last: _MeetingResult, excused: set[int], count: int
    ) -> bool:
        if count == len(self._members):
            return True
        if not len(self._members) - len(excused) <= count < self._claim:
            return False
        if call.number >= last.readmit_at:
            excused = excused.difference(self._store.posts(f"{key}/back"))
        return excused.union(self._store.posts(f"{key}/board{call.number}")).issuperset(self._members)

    def _decide(self, call: MeetingCall, key: str, last: _MeetingResult, timed_out: bool) -> _MeetingResult:
        posts = self._store.posts(f"{key}/board{call.number}")
        missing = tuple(rank for rank in self._members if rank not in posts)
        result = None if call.combine is None else call.combine(posts)
        verdict = _MeetingResult(call.number, missing, result, timed_out and bool(missing))
        if not any(rank in posts for rank in last.missing):
            verdict.strikes, verdict.readmit_at = last.strikes, last.readmit_at
        if verdict.timed_out:
            # A rank that skipped a call is for ever one behind, and would cost a timeout on every return.
            verdict.readmit_at = call.number + 16 ** min(verdict.strikes, 8)
            verdict.strikes += 1
        if last.missing:
            self._store.delete(f"{key}/back")
        self._store.set(f"{key}/verdict", msgspec.msgpack.encode(verdict))
        return verdict

    def _let_rank_zero_leave_last(self, call: MeetingCall, key: str, verdict: _MeetingResult) -> None:
        """Keep rank zero in the meeting until the others have left.

        It may take the store with it, as in `timers.log(); destroy_process_group()`.
        """
        if verdict.number != call.number or self._members[0] != 0 or {0, self._rank} & set(verdict.missing):
            return
        gone, began = f"{key}/gone{call.number}", time.monotonic()
        if self._rank != 0:
            self._store.add(gone, 1)
            return
        others = len(self._members) - len(verdict.missing) - 1
        give_up_at = min(began + 2 * _VERDICT_SECONDS, max(began, call.deadline) + _VERDICT_SECONDS / 2)
        while self._store.add(gone, 0) < others and time.monotonic() < give_up_at:
            self._pause(began)
        self._store.delete(gone)

    def _leave(self, call: MeetingCall, key: str, verdict: _MeetingResult) -> Outcome:
        self._all_have_met |= not verdict.missing
        self._silent.intersection_update(verdict.missing)
        if verdict.timed_out:
            self._silent.update(verdict.missing)
        if self._rank in verdict.missing and self._signalled.get(call.name) != verdict.number:
            self._signalled[call.name] = verdict.number
            self._store.post(f"{key}/back", self._rank, b"")
        if verdict.number > call.number:
            return Outcome(late=True)
        return Outcome(verdict.missing, verdict.result, verdict.timed_out, self._rank in verdict.missing)

    def _verdict(self, key: str) -> _MeetingResult:
        data = self._store.get(f"{key}/verdict")
        return _MeetingResult() if data is None else _verdict_decoder.decode(data)

    def _pause(self, waiting_since: float) -> None:
        # Polling, because a blocking wait that times out makes torch print warnings.
        pause = min(max((time.monotonic() - waiting_since) / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        time.sleep(max(pause, len(self._members) / _REQUESTS_PER_SECOND))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
