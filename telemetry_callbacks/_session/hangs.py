"""Reports a job that has stopped moving. It ends nothing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping

from .._core import alert_names, categories
from .._core.guard import Guard, log
from .._core.parts import ROLLOUT
from .._core.records import Event
from .._core.text import duration, name_ranks, printable
from .._platform.ranks.flight_recorder import Collective, pending_collective
from .causes.frames import all_stacks
from .peers import Busy, Moving, Peers, Stuck
from .recording import timeline as tl
from .recording.events import State

LONG_PHASE_TIMEOUTS = 6
_LONG_PHASES = frozenset(
    {
        categories.COMPILATION,
        categories.CHECKPOINT_SAVE,
        categories.CHECKPOINT_RESTORE,
        categories.DEVICE_INIT,
        categories.TRAINING_PREPARATION,
    }
)
_UNSEEN_COMPILERS = ("jax", "tensorflow", "torch_xla")  # they compile inside the first step, with no word
_GRACE_SECONDS = 2.0  # for the other ranks' reports
_MAX_STACK_CHARACTERS = 64_000


class HangWatch:
    """Watches this rank for a hang.

    While any rank is in a phase that is long by nature, all allow it more time.
    """

    def __init__(self, timeout: float, on_hang: Callable[[str], object] | None, guard: Guard) -> None:
        self._timeout, self._on_hang, self._guard = timeout, on_hang, guard
        self._moved_at = time.monotonic()
        self._has_said: set[str] = set()  # since it last moved
        self._waits_for_another = False

    def check(
        self,
        moved: bool,
        at: int,
        rank: int,
        here: Stuck,
        peers: Peers,
        *,
        is_first_step: bool = False,
        part: str | None = None,
    ) -> Event | None:
        """Give an event if this rank has stood still for too long.

        `part` is the productive part under way. A rollout can take many minutes, with no sign of life.
        """
        now = time.monotonic()
        if moved:
            if self._has_said:
                peers.report(Moving())
            self._has_said.clear()
        # The ranks that waited for a long phase get a whole timeout in which to move again.
        if moved or (self._waits_for_another and not peers.bulletin.is_in_long_phase):
            self._moved_at = now
        self._waits_for_another = peers.bulletin.is_in_long_phase
        still, is_long = now - self._moved_at, part == ROLLOUT or _is_long_phase(here.state, is_first_step)
        limit = self._timeout * (LONG_PHASE_TIMEOUTS if is_long or self._waits_for_another else 1)
        if still >= limit and self._is_first(alert_names.HANG):
            here.seconds = limit
            return self._hang(at, rank, here, peers)
        # Early, so that the other ranks have heard of it before their own timeouts pass.
        if is_long and still >= self._timeout / 4 and self._is_first("busy"):
            peers.report(Busy())
        if is_long and still >= self._timeout and self._is_first(alert_names.SLOW_PHASE):
            message = (
                f"Slow phase: {tl.describe(here.state)} has gone on for {duration(self._timeout)}, at step "
                f"{here.step}. It counts as a hang after {duration(limit)}."
            )
            if rank == 0:
                log.warning("telemetry: %s", printable(message))
            return Event(at, here.step, alert_names.SLOW_PHASE, message, rank, seconds=self._timeout)
        return None

    def _is_first(self, saying: str) -> bool:
        is_first = saying not in self._has_said
        self._has_said.add(saying)
        return is_first

    def _hang(self, at: int, rank: int, here: Stuck, peers: Peers) -> Event:
        here.pending = pending_collective(self._guard)
        peers.report(here)
        message = (
            f"Hang: rank {rank} has made no progress for {duration(here.seconds)}, at step {here.step} "
            f"in {tl.describe(here.state)}."
        )
        if here.pending is not None:
            message += f" Pending: {_in_words(here.pending)}."
        stacks = _stacks()
        log.warning("telemetry: %s\n%s", printable(message), stacks)
        return Event(at, here.step, alert_names.HANG, message, rank, stacks, here.seconds)

    def tell_user(self, message: str) -> None:
        def call(function: Callable[[str], object]) -> None:
            with self._guard.outside("on_hang"):
                function(message)

        # On a thread of its own, so that the heartbeat goes on whatever it does.
        if self._on_hang is not None:
            threading.Thread(
                target=call, args=(self._on_hang,), name="telemetry-on-hang", daemon=True
            ).start()


class HangVerdict:
    """Gathers the ranks' reports of one hang on rank zero, and says who holds whom up."""

    def __init__(self, timeout: float, size: int) -> None:
        self._timeout, self._size = timeout, size
        self._stuck: set[int] = set()  # as of now
        self._reports: dict[int, Stuck] = {}  # since the last verdict, and for the ranks that are still stuck
        self._due: float | None = None

    def hear(self, rank: int, progress: Stuck | Moving) -> None:
        if isinstance(progress, Moving):
            self._stuck.discard(rank)
            # A hang that ends within the grace period still gets its verdict.
            if self._due is None:
                self._reports.pop(rank, None)
            return
        is_late = 0 in self._stuck and self._due is None  # for the hang that has had its verdict
        self._stuck.add(rank)
        self._reports[rank] = progress
        if not is_late:
            self._due = self._due or time.monotonic() + _GRACE_SECONDS

    def give_if_due(self, at: int, step: int, ended: Collection[int]) -> list[Event]:
        if self._due is None or (time.monotonic() < self._due and len(self._reports) < self._size):
            return []
        verdict = judge_ranks(self._reports, self._size, ended)
        behind = _sole_holder(self._reports, self._size, ended)
        seconds = max(report.seconds for report in self._reports.values()) or self._timeout
        self._reports, self._due = {rank: self._reports[rank] for rank in self._stuck}, None
        message = f"Hang: no progress for {duration(seconds)}. {verdict}"
        return [Event(at, step, alert_names.HANG_RANKS, message, seconds=seconds, behind=behind)]


def judge_ranks(stuck: Mapping[int, Stuck], size: int, ended: Collection[int] = ()) -> str:
    """Say in sentences which ranks are behind, waiting or silent.

    The ranks furthest back hold the others up. One that has not entered its step is further back.
    """
    place = {rank: _place(at) for rank, at in stuck.items()}
    rear, front = min(place.values()), max(place.values())
    groups: dict[tuple[bool, int, str, str], list[int]] = {}
    for rank, at in sorted(stuck.items()):
        is_behind = rear != front and place[rank] == rear
        # Ranks that are all at one place outside a collective wait for nobody.
        is_waiting = rear != front or at.state in tl.IN_A_COLLECTIVE
        label = "Behind" if is_behind else "Waiting" if is_waiting else "Stuck"
        groups.setdefault((not is_behind, at.step, tl.describe(at.state), label), []).append(rank)
    sentences = []
    unheard = [rank for rank in range(size) if rank not in stuck and rank not in ended]
    if unheard and 0 in stuck:
        sentences.append(f"Silent: {name_ranks(unheard)}.")
    if finished := sorted(rank for rank in ended if rank not in stuck):
        sentences.append(f"Ended: {name_ranks(finished)}.")
    for (_, step, doing, label), ranks in sorted(groups.items())[:8]:
        sentences.append(f"{label}: {name_ranks(ranks)}, at step {step} in {doing}.")
    if 0 not in stuck:
        sentences.append(f"No hang was reported by {name_ranks(unheard)}.")
    return " ".join(sentences + _compare_collectives(stuck))


def _is_long_phase(state: State, is_first_step: bool) -> bool:
    may_compile = is_first_step and state in tl.COMPUTING and any(map(sys.modules.get, _UNSEEN_COMPILERS))
    return state in _LONG_PHASES or may_compile


def _place(at: Stuck) -> tuple[int, bool, bool]:
    return at.step, at.state in tl.IN_A_COLLECTIVE, at.state in tl.COMPUTING


def _sole_holder(stuck: Mapping[int, Stuck], size: int, ended: Collection[int]) -> int | None:
    rear = min(map(_place, stuck.values()))
    silent = [rank for rank in range(size) if rank not in stuck and rank not in ended] if 0 in stuck else []
    holders = silent or [rank for rank, at in stuck.items() if _place(at) == rear]
    return holders[0] if len(holders) == 1 else None


def _compare_collectives(stuck: Mapping[int, Stuck]) -> list[str]:
    """Say which collectives the ranks wait in, and how they differ.

    Ranks of one group must make the same calls in the same order.
    """
    callers: dict[Collective, list[int]] = {}
    for rank, at in sorted(stuck.items()):
        if at.pending is not None:
            callers.setdefault(at.pending, []).append(rank)
    if not callers:
        return []
    calls = [f"{_in_words(call)} on {name_ranks(ranks)}" for call, ranks in list(callers.items())[:8]]
    sentences = [f"Pending: {'; '.join(calls)}."]
    places = len({(call.group, call.number) for call in callers})
    if len({(call.group, call.number, call.name) for call in callers}) > places:
        sentences.append("These calls differ, so they can never meet.")
    elif len(callers) > places:
        sentences.append("The sizes of their tensors differ.")
    elif places > len({call.group for call in callers}):
        sentences.append("Their numbers differ: some ranks have made more calls than others.")
    return sentences


def _in_words(call: Collective) -> str:
    return f"{call.name}({call.shapes}), call {call.number} of group {call.group}"


def _stacks() -> str:
    """Format the stacks of the job's threads, with files, lines and functions only.

    Source text could hold a secret.
    """
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for ident, stack in sorted(all_stacks().items(), key=lambda item: names.get(item[0]) != "MainThread"):
        name = names.get(ident, "unnamed")
        if not name.startswith("telemetry-"):
            lines.append(f"Thread {printable(name)}, most recent call last:")
            lines += [
                f'  File "{printable(code.co_filename)}", line {line}, in {code.co_name}'
                for code, line, _ in reversed(stack)
            ]
    return "\n".join(lines)[:_MAX_STACK_CHARACTERS]
