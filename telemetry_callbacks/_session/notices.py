"""An attempt's notices of preemption: a SIGTERM or a call of `request_stop`, on this rank or another."""

from __future__ import annotations

import time
from collections.abc import Callable

from .._core import clock
from .._core.guard import Guard
from .._platform.ranks.agreement import Agreement
from .._platform.ranks.stores import find_store
from .._platform.ranks.world import World
from .process import Process
from .sigterm import SigtermWatch

# A job that is still setting up has nothing to lose, and should end in good order before it is killed.
_SET_UP_SECONDS = 4.0
_NO_AGREEMENT = "The ranks could not agree on a step to stop at, so none saves."
_NOT_BEGUN = "A notice of preemption came before training began, so there is nothing to save."


class Notices:
    """Takes notices from the first hook on, and hands them to the ranks' agreement once there is one."""

    def __init__(self, sigterm: SigtermWatch, guard: Guard) -> None:
        self.agreement: Agreement | None = None
        self.heard_at = 0.0  # the wall time of the first notice to this rank
        self.has_given_up = False
        self.on_tick: Callable[[], None] = lambda: None
        self._sigterm, self._guard = sigterm, guard
        self._signalled_at: float | None = None  # by the monotonic clock

    @property
    def has_stopped(self) -> bool:
        """Whether the ranks have agreed to stop where they are."""
        return self.agreement is not None and self.agreement.is_due and not self.has_given_up

    @property
    def is_pending(self) -> bool:
        """Whether this rank knows of a notice to any rank."""
        return bool(self.heard_at or (self.agreement and self.agreement.held_since))

    def hear(self) -> None:
        """Take a notice. It is safe on any thread, and in a signal handler."""
        self.heard_at = self.heard_at or clock.current.wall()
        if (agreement := self.agreement) is not None:
            agreement.notice()

    def divert_sigterm(self, previous: object, *, passes_on_at_once: bool) -> bool:
        """Make SIGTERM a notice, if this is the main thread. `previous` is the user's handler."""
        is_diverted = self._sigterm.divert(self._hear_signal, previous, passes_on_at_once)
        if passes_on_at_once:
            self._sigterm.pass_on()
        return is_diverted

    def start_agreeing(self, world: World) -> None:
        """Join the other ranks, which must all be up by now."""
        source = find_store() if world.size > 1 else None
        if source is None and world.size > 1:
            self.give_up("The ranks have no store to meet in, so they cannot stop on a notice.")
            return
        connect = source.connect if source else None
        self.agreement = Agreement(world, f"fit{Process.shared_fits}", connect, self.give_up, self._guard)
        if Process.has_notice:
            self._hear_signal()
        elif self.heard_at:
            self.hear()

    def give_up(self, why: str = _NO_AGREEMENT) -> None:
        """Say why nothing is saved, and let SIGTERM take its usual course."""
        if not self.has_given_up:
            self.has_given_up = True
            self._guard.warn("notice", why)
            self._sigterm.stop_diverting()

    def pass_sigterm_on(self) -> None:
        self._sigterm.pass_on()

    def tick(self) -> None:
        """Keep the deadlines. The worker calls it twice a second."""
        if self.agreement is not None:
            self.agreement.check_deadline()
            self.on_tick()
        elif self._signalled_at is not None and time.monotonic() > self._signalled_at + _SET_UP_SECONDS:
            self.give_up(_NOT_BEGUN)

    def close(self, timeout: float, *, has_failed: bool) -> None:
        """Leave the agreement. A signal that came too late for this fit is kept for the next."""
        if self.agreement is not None:
            self.agreement.close(timeout, has_failed=has_failed)
            Process.has_notice = self._signalled_at is not None and not self.agreement.is_due
        elif self._signalled_at is not None:
            Process.has_notice = True

    def _hear_signal(self) -> None:
        self._signalled_at = self._signalled_at or time.monotonic()
        self.hear()
