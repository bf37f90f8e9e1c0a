"""What this process has done so far, across its fits, and what the way it leaves one means."""

from __future__ import annotations

import os
import sys
import weakref
from typing import ClassVar, Protocol

from .._core import clock
from .._core.records import FIT, Ending
from .sigterm import SigtermWatch
from .stages import seconds_in_stages


class UnseenError(Exception):
    """Stands for an exception that left a fit where it could not be seen."""


class _OpenSession(Protocol):
    def close_if_abandoned(self) -> None: ...

    def forget_in_child(self) -> None: ...

    def runs_on_this_thread(self) -> bool: ...


class Process:
    """The state that all fits of this process share: their counts, and which are still open."""

    fits = 0
    shared_fits = 0  # those with other ranks, which all count alike
    shared_stages = 0  # counted apart, as one rank may predict alone
    has_notice = False  # of a preemption, which came too late for the last fit
    live: ClassVar[weakref.WeakSet[_OpenSession]] = weakref.WeakSet()
    # Of attempts that were closed off the main thread, where a signal handler cannot be removed.
    left_watches: ClassVar[list[SigtermWatch]] = []

    @classmethod
    def close_abandoned_fits(cls) -> None:
        """Close the fits that were left open, before the next one starts and may patch the same objects."""
        for session in list(cls.live):
            session.close_if_abandoned()

    @classmethod
    def is_recording_this_thread(cls) -> bool:
        cls.close_abandoned_fits()
        return any(session.runs_on_this_thread() for session in list(cls.live))


def start_up_seconds(stage: str) -> float:
    """The time before now that belongs to a fit or stage which starts now. A fit's leaves out any stages."""
    is_interactive = "ipykernel" in sys.modules or hasattr(sys, "ps1")
    in_stages = seconds_in_stages()
    is_older = Process.fits or is_interactive or may_be_reused_ray_worker() or (in_stages and stage != FIT)
    return 0.0 if is_older else clock.current.process_age() - in_stages


def may_be_reused_ray_worker() -> bool:
    """Whether this process may be a Ray worker that did other work before.

    Ray gives tasks and actors to idle processes. Ray Train has its workers started for the purpose.
    """
    ray = sys.modules.get("ray._private.worker")
    mode = getattr(getattr(ray, "global_worker", None), "mode", None)
    in_train = getattr(sys.modules.get("ray.train.v2._internal.execution.context"), "_train_context", None)
    return mode is not None and mode == getattr(ray, "WORKER_MODE", None) and in_train is None


def status_after(error: BaseException | None) -> Ending:
    # Lightning's two packages each have a class of this name.
    if type(error).__name__ == "SIGTERMException":
        return "preempted"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if (
        error is None
        or isinstance(error, GeneratorExit)
        or (isinstance(error, SystemExit) and not error.code)
    ):
        return "completed"
    return "failed"


def _after_fork_in_child() -> None:
    Process.fits, Process.has_notice = 0, False
    for session in list(Process.live):
        session.forget_in_child()
    Process.live.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
