"""Stops a fit after a notice of preemption, at the first place where a checkpoint would be whole."""

from __future__ import annotations

import enum
import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from ..._core.alert_names import PREEMPTION
from ..._core.notice_obstacles import NOTICE_OBSTACLES
from ..._core.patches import Patches, Wrapper
from ..._core.records import Ending
from ..._platform.ranks import barrier
from ..._platform.ranks.agreement import StopPoint
from ..._session.recording.events import Occurrence
from ..._session.session import Session
from . import launchers
from .checkpoint_folder import CheckpointFolder
from .interrupter import Interrupter
from .worker_shield import shield_workers

EXIT_CODE = 128 + signal.SIGTERM  # what a shell shows for a process that SIGTERM has ended
MARKER_VARIABLE = "TELEMETRY_PREEMPTED_FILE"
_PATIENCE_SECONDS = 1.0  # a wait that ends by itself leaves the loader in a cleaner state
_OWN_CODE = str(Path(__file__).parents[2]) + os.sep


class Place(enum.Enum):
    """Where a fit has come to. It is there until the adapter names another place."""

    STEP_END = enum.auto()  # every rank comes here after every optimizer step
    INPUT = enum.auto()  # it asks for a step's first batch
    ACCUMULATING_INPUT = enum.auto()  # it asks for a later one, so finishing the step is better if it can
    PAUSE = enum.auto()  # it is outside any step and collective, as before a batch of an evaluation
    EVALUATING = enum.auto()  # the weights stay as they are, but other ranks may be waiting for this one
    BUSY = enum.auto()  # no checkpoint would be whole


def _may_break_into(frame: FrameType | None) -> bool:
    """Whether a save may interrupt the code that `frame` is running.

    A save needs our own bookkeeping in order, and may need a module that is being imported.
    """
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)] if frame else [_OWN_CODE]
    return not files[0].startswith(_OWN_CODE) and "<frozen importlib._bootstrap>" not in files


@dataclass(frozen=True)
class LastSave:
    """How a framework writes one ordinary checkpoint."""

    name: str  # with `{step}` in it
    write: Callable[[str], object]  # called on every rank with the path to write, which ends in that name
    # Takes the handler of SIGTERM. If that is the framework's, it gives the one that was there before.
    users_handler: Callable[[Any], Any] = lambda handler: handler
    is_possible: Callable[[], bool] = lambda: True  # at this moment, between two steps
    has_caught_up: Callable[[], bool] = lambda: False  # the fit has done what its checkpoint still owed
    is_needed: Callable[[], bool] = lambda: True  # false if the framework has just written the same
    replaces_own: Callable[[], bool] = lambda: False  # the framework has saved this step under that name


class Preemption:
    """Stops one fit after a notice of preemption, and has its checkpoint written.

    Call it on the training thread.
    """

    def __init__(self, session: Session, patches: Patches, timed_as_save: Wrapper) -> None:
        self.is_due = self.is_listening = False
        self._session, self._patches, self._guard = session, patches, session.guard
        self._notices, self._timed_as_save = session.notices, timed_as_save
        self._has_option = session.options.save_on_preemption is not None
        self._save: LastSave | None = None
        self._users_save: Callable[[int], object] | None = None  # for a loop's present wait
        self._first_step = 0
        self._point = StopPoint(0)
        self._waiting_since: float | None = None  # while the present place may be interrupted
        self._has_saved = False
        self._status: Ending | None = None
        self._interrupter = Interrupter(self._on_interrupt)
        self.obstacle = launchers.find_obstacle(session.framework)
        if self._has_option:
            self._notices.divert_sigterm(signal.getsignal(signal.SIGTERM), passes_on_at_once=False)
            self._protect_processes()

    def listen(self, save: LastSave | None, step: int) -> None:
        """Start to agree with the other ranks, once the fit has begun. With no `save`, the user saves."""
        session = self._session
        self._save, self._first_step, self._point = save, step, StopPoint(step)
        if not self._has_option:
            self._protect_processes()
        elif save is not None and not self._folder().is_writable():
            self._guard.warn("preemption", "save_on_preemption names a folder that cannot be written to.")
        if session.world.rank == 0 and self.obstacle:
            self._guard.warn("obstacle", f"A preemption may go unsaved. {NOTICE_OBSTACLES[self.obstacle]}")
        self._notices.start_agreeing(session.world)
        if (agreement := self._notices.agreement) is None:
            return
        agreement.pass_by(self._point)
        self.is_listening = True
        handler = signal.getsignal(signal.SIGTERM)
        users_handler = save.users_handler(handler) if save else handler
        self._notices.divert_sigterm(users_handler, passes_on_at_once=save is None)
        self._interrupter.install()
        self._patches.on_undo(self._interrupter.remove)
        self._notices.on_tick = self._interrupt_if_overdue

    def arrive(self, place: Place, step: int, users_save: Callable[[int], object] | None = None) -> None:
        """Note where the fit is, with `step` steps finished. After a notice, it may save and exit.

        A hand-written loop's wait can be cut short only if it has a `users_save`, which takes the step.
        """
        self._users_save = users_save
        agreement, self._waiting_since = self._notices.agreement, None
        if agreement is None:
            return
        if not self.is_due:
            with self._guard("Agreeing on a step to stop at"):
                self._move_to(place, step)
        if self.is_due and self._save is not None and place is not Place.BUSY:
            self._timed_as_save(self._save_and_exit)(self._save)

    def give_up(self, why: str) -> None:
        self._notices.give_up(why)

    def _move_to(self, place: Place, step: int) -> None:
        agreement, last = self._notices.agreement, self._point
        assert agreement is not None
        if place is Place.STEP_END and (step > last.step or self._save is None):
            self._point = StopPoint(step)
            self._try_to_stop()
        elif place in (Place.STEP_END, Place.BUSY):
            agreement.pass_by(last)
        else:
            if place in (Place.INPUT, Place.ACCUMULATING_INPUT):
                self._point = StopPoint(last.step, last.fetches + 1)
            else:
                self._point = StopPoint(last.step, last.fetches, last.pauses + 1)
            if self._save is None and self._users_save is None:
                self._try_to_stop()
            elif place is not Place.EVALUATING or self._session.world.size == 1:
                agreement.stay_at(self._point)
                if place in (Place.INPUT, Place.PAUSE) and agreement.held_since is not None:
                    self._try_to_stop()
                self._waiting_since = time.monotonic()

    def _try_to_stop(self) -> None:
        agreement, point, save = self._notices.agreement, self._point, self._save
        assert agreement is not None
        if not (point.is_step_end or save is None or save.is_possible()):
            return
        if agreement.reach(point):
            self.is_due = True
            if self._session.world.rank == 0:
                message = f"Preemption: a notice came, so all ranks stop to save after step {point.step:,}."
                self._session.timeline.append(Occurrence(PREEMPTION, message))

    def _interrupt_if_overdue(self) -> None:
        """Wake a training thread that has stayed in one place since a notice.

        It runs on the worker's thread.
        """
        if self._is_overdue():
            self._interrupter.interrupt()

    def _is_overdue(self) -> bool:
        agreement, since = self._notices.agreement, self._waiting_since
        if agreement is None or agreement.held_since is None or since is None or self.is_due:
            return False
        return time.monotonic() > max(since, agreement.held_since) + _PATIENCE_SECONDS

    def _on_interrupt(self, frame: FrameType | None) -> None:
        """Save from inside a long wait or evaluation. If the moment is bad, the worker soon tries again."""
        if self._session.closed or not self._is_overdue() or not _may_break_into(frame):
            return
        since, self._waiting_since = self._waiting_since, None
        with self._guard("Agreeing on a step to stop at"):
            self._try_to_stop()
        if self.is_due and self._save is not None:
            self._timed_as_save(self._save_and_exit)(self._save)
        elif self.is_due and self._users_save is not None:
            self._timed_as_save(self._users_save)(int(self._point.step))
            raise SystemExit(EXIT_CODE)
        self._waiting_since = since

    def _save_and_exit(self, save: LastSave) -> None:
        """Write the checkpoint, and end the fit. An error of the save is the job's, and passes through."""
        step = int(self._point.step)
        has_trained = step > self._first_step
        # A job that has done nothing since it resumed still has that checkpoint.
        if not self._has_saved and (has_trained or step == 0 or save.has_caught_up()) and save.is_needed():
            replaces = not has_trained or save.replaces_own()
            self._folder().save(save.name.format(step=step), save.write, replaces=replaces)
        self._has_saved = True  # in case a loader's `except:` swallows the exit
        self._notices.pass_sigterm_on()
        raise SystemExit(EXIT_CODE)

    def _folder(self) -> CheckpointFolder:
        folder, world = self._session.options.save_on_preemption, self._session.world
        assert folder is not None
        return CheckpointFolder(folder, world.rank, world.size, self._guard)

    def _protect_processes(self) -> None:
        """Keep alive what the save needs, and see to a good exit afterwards."""
        session = self._session
        shield_workers(
            self._patches, lambda: self._notices.is_pending, with_pools=session.framework == "keras"
        )
        launchers.outlive_spawning_parent(self._patches)
        session.before_close.append(self._leave_marker)
        session.after_close.append(self._wait_for_rank_zero)

    def _leave_marker(self, status: Ending | None) -> None:
        """Tell a batch script that the job should run again, as torchrun loses the exit code."""
        self._status, self._save, self._users_save = status, None, None
        marker = os.environ.get(MARKER_VARIABLE)
        if marker and status == "preempted" and (self._session.world.rank == 0 or self._notices.heard_at):
            with self._guard.outside(f"Writing the file that {MARKER_VARIABLE} names"):
                Path(marker).parent.mkdir(parents=True, exist_ok=True)
                open(marker, "a").close()

    def _wait_for_rank_zero(self) -> None:
        """Let rank zero finish its save and its report, since a launcher ends all ranks once one exits."""
        options, world = self._session.options, self._session.world
        if not self._notices.has_stopped or world.size == 1:
            return
        seconds = options.barrier_timeout_seconds if self._status == "preempted" else 0.0
        own_pid = str(os.getpid()).encode()
        pids = barrier.meet("preemption closed", seconds, None, own_pid, lambda posts: posts.get(0, b""))
        barrier.rest(1.0)
        if pids.result == str(os.getppid()).encode():
            launchers.exit_after_parent(options.close_timeout_seconds)
