"""Where a fit stands, for adapters to read."""

from __future__ import annotations

from .._core.categories import CUSTOM_PREFIX
from .._session.session import Session
from .preemption import Preemption


class Progress:
    """Shows adapters where a fit stands.

    Only `Training` writes it. What is read in every step is a plain attribute.
    """

    __slots__ = ("_preemption", "_session", "evaluating", "in_batch", "step", "window_end")

    def __init__(self, session: Session, preemption: Preemption) -> None:
        self._session, self._preemption = session, preemption
        self.step = 0  # optimizer steps finished
        self.window_end = 0  # the present window ends once so many are
        self.in_batch = False  # a training batch is at work
        self.evaluating = False

    @property
    def begun(self) -> bool:
        return self._session.begun

    @property
    def closed(self) -> bool:
        return self._session.closed

    @property
    def rank(self) -> int:
        return self._session.world.rank

    @property
    def ranks(self) -> int:
        return self._session.find_world().size

    @property
    def in_custom_phase(self) -> bool:
        return any(str(frame[0]).startswith(CUSTOM_PREFIX) for frame in self._session.timeline.stack)

    @property
    def is_stopping(self) -> bool:
        """Whether the ranks have agreed to stop here, after a notice of preemption."""
        return self._preemption.is_due
